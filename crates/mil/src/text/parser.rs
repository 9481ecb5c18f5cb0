//! Parses programs by recursive descent, resolving names as it goes.

use std::collections::{HashMap, HashSet};

use super::MAX_TEXT_BYTES;
use super::lexer::{Cursor, Kind, Token};
use crate::{
    Block, Defect, Dialect, Function, Literal, Op, OpKind, Origin, Program, Result, Type, ValueId, ensure,
};

/// Parses MIL text. Weights stay [`Literal::Blob`]s, and types are not yet [verified](crate::verify).
pub fn parse(source: &str) -> Result<Program> {
    ensure!(
        source.len() <= MAX_TEXT_BYTES,
        "the MIL text has {} bytes; the limit is {MAX_TEXT_BYTES}",
        source.len()
    );
    let cursor = &mut Cursor::new(source);
    if cursor.following.text == "[" && cursor.current.kind == Kind::Word {
        let message =
            "this looks like coremltools' debug print, not MIL text; use the model.mil of an .mlmodelc";
        return Err(cursor.error(&cursor.current, message));
    }
    cursor.expect("program")?;
    cursor.expect("(")?;
    let dialect = match cursor.current.text {
        "1.0" => Dialect::V1_0,
        "1.3" => Dialect::V1_3,
        _ => return Err(cursor.expected("the version 1.0 or 1.3")),
    };
    cursor.advance();
    cursor.expect(")")?;
    let mut program = Program { dialect, attributes: cursor.attributes()?, functions: Vec::new() };
    cursor.expect("{")?;
    let mut function_names = HashSet::new();
    while program.functions.is_empty() || !cursor.eat("}") {
        cursor.expect("func")?;
        let name = cursor.take(Kind::Word, "a function's name")?;
        if !function_names.insert(name.text) {
            return Err(cursor.error(&name, format!("two functions are named `{}`", name.text)));
        }
        let scope =
            Scope { function: Function::new(name.text), names: HashMap::new(), hidden: Vec::new(), depth: 0 };
        program.functions.push(scope.function(cursor)?);
    }
    cursor.take(Kind::End, "the end of the text")?;
    Ok(program)
}

/// A function being parsed, and the names visible at this point.
struct Scope<'a> {
    function: Function,
    /// Each name's value, and the depth of the block that defines it.
    names: HashMap<&'a str, (ValueId, usize)>,
    /// Every definition so far, with what it hid, to be undone when its block ends.
    hidden: Vec<(&'a str, Option<(ValueId, usize)>)>,
    depth: usize,
}

impl<'a> Scope<'a> {
    fn function(mut self, cursor: &mut Cursor<'a>) -> Result<Function> {
        cursor.expect("<")?;
        self.function.opset = cursor.take(Kind::Word, "an opset such as ios18")?.text.into();
        cursor.expect(">")?;
        let inputs = self.inputs(cursor)?;
        self.function.attributes = cursor.attributes()?;
        self.function.body = self.block(cursor, inputs)?;
        cursor.expect(";")?;
        Ok(self.function)
    }

    fn inputs(&mut self, cursor: &mut Cursor<'a>) -> Result<Vec<ValueId>> {
        cursor.list(["(", ")"], |cursor| {
            let declaration = Self::declaration(cursor)?;
            self.define(cursor, declaration)
        })
    }

    fn block(&mut self, cursor: &mut Cursor<'a>, inputs: Vec<ValueId>) -> Result<Block> {
        let mut ops = Vec::new();
        cursor.open("{")?;
        while !cursor.at("}") {
            ops.push(self.op(cursor)?);
        }
        cursor.close("}")?;
        cursor.expect("->")?;
        let outputs = cursor.list(["(", ")"], |cursor| match &cursor.current {
            name if name.kind == Kind::Word && !self.names.contains_key(name.text) => {
                let message = format!("`{}` is not defined, yet it is returned", name.text);
                Err(cursor.defect(name, Defect::UndefinedOutput, message))
            }
            _ => self.reference(cursor),
        })?;
        Ok(Block { inputs, ops, outputs })
    }

    fn inner_block(&mut self, cursor: &mut Cursor<'a>) -> Result<Block> {
        let outer_definitions = self.hidden.len();
        self.depth += 1;
        let inputs = self.inputs(cursor)?;
        let block = self.block(cursor, inputs)?;
        self.depth -= 1;
        for (name, outer) in self.hidden.drain(outer_definitions..).rev() {
            match outer {
                Some(outer) => self.names.insert(name, outer),
                None => self.names.remove(name),
            };
        }
        Ok(block)
    }

    fn op(&mut self, cursor: &mut Cursor<'a>) -> Result<Op> {
        let origin = Origin { line: Some(cursor.line()), ..Origin::default() };
        let mut declarations = Vec::new();
        if cursor.following.text != "(" {
            while declarations.is_empty() || cursor.eat(",") {
                declarations.push(Self::declaration(cursor)?);
            }
            cursor.expect("=")?;
        }
        let kind = cursor.take(Kind::Word, "an op")?;
        let args = cursor.list(["(", ")"], |cursor| {
            let name = cursor.take(Kind::Word, "an argument's name")?.text.to_string();
            cursor.expect("=")?;
            let values = if cursor.at("(") {
                cursor.list(["(", ")"], |cursor| self.operand(cursor))?
            } else {
                vec![self.operand(cursor)?]
            };
            Ok((name, values))
        })?;
        let mut op = Op {
            attributes: cursor.attributes()?,
            ..Op::new(OpKind::from_name(kind.text), args, Vec::new(), origin)
        };
        while cursor.at("(") {
            op.blocks.push(self.inner_block(cursor)?);
        }
        cursor.expect(";")?;
        for declaration in declarations {
            op.results.push(self.define(cursor, declaration)?);
        }
        self.function.adopt_attributes(&mut op).map_err(|fault| cursor.error(&kind, fault))?;
        Ok(op)
    }

    fn operand(&mut self, cursor: &mut Cursor<'a>) -> Result<ValueId> {
        if !matches!(cursor.following.text, "<" | "(") {
            return self.reference(cursor);
        }
        let literal: Literal = cursor.literal()?;
        Ok(self.function.add_value(String::new(), literal.ty(), Some(literal)))
    }

    fn reference(&self, cursor: &mut Cursor<'a>) -> Result<ValueId> {
        let token = cursor.current.clone();
        let is_bare_literal =
            token.kind == Kind::Number || token.kind == Kind::Text || token.text.parse::<bool>().is_ok();
        match self.names.get(token.text) {
            Some(&(value, _)) => {
                cursor.advance();
                Ok(value)
            }
            None if is_bare_literal => Err(cursor.defect(
                &token,
                Defect::UntypedLiteral,
                "a literal needs its type, as in `bool(true)` or `int32(1)`, or a named const",
            )),
            None if token.kind == Kind::Word => {
                Err(cursor.error(&token, format!("`{}` is not defined", token.text)))
            }
            None => Err(cursor.expected("a value's name")),
        }
    }

    fn declaration(cursor: &mut Cursor<'a>) -> Result<(Type, Token<'a>)> {
        Ok((cursor.ty()?, cursor.take(Kind::Word, "a name")?))
    }

    fn define(&mut self, cursor: &Cursor<'a>, (ty, name): (Type, Token<'a>)) -> Result<ValueId> {
        let value = self.function.add_value(name.text.into(), ty, None);
        let outer = self.names.insert(name.text, (value, self.depth));
        if outer.is_some_and(|(_, depth)| depth == self.depth) {
            return Err(cursor.error(&name, format!("`{}` is defined twice", name.text)));
        }
        self.hidden.push((name.text, outer));
        Ok(value)
    }
}
