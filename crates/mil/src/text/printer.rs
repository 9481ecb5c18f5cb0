//! Prints programs.

use std::fmt;

use super::lexer::quote;
use super::number::print_float;
use crate::{Block, DType, Dialect, Function, Literal, Op, Payload, Program, Tensor, Type, ValueId, ops};

pub fn print(program: &Program) -> String {
    let printer = Printer(program.dialect);
    let version = match program.dialect {
        Dialect::V1_0 => "1.0",
        Dialect::V1_3 => "1.3",
    };
    let mut text = format!("program({version})\n");
    if !program.attributes.is_empty() {
        text += &(printer.attributes(program.attributes.iter().map(borrowed)) + "\n");
    }
    text += "{\n";
    for function in &program.functions {
        let inputs = printer.declarations(function, &function.body.inputs);
        text += &format!("    func {}<{}>({inputs}) ", function.name, function.opset);
        if !function.attributes.is_empty() {
            text += &(printer.attributes(function.attributes.iter().map(borrowed)) + " ");
        }
        printer.block(&mut text, function, &function.body, 2);
        text += ";\n";
    }
    text + "}\n"
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Printer(Dialect::V1_3).ty(self))
    }
}

fn borrowed((name, literal): &(String, Literal)) -> (&str, &Literal) {
    (name, literal)
}

/// The attributes, operands among them, of a compressed weight in the form that has no arguments.
fn operands_as_attributes<'a>(function: &'a Function, op: &'a Op) -> Option<Vec<(&'a str, &'a Literal)>> {
    if !ops::has_operands_as_attributes(op.kind, op.args.iter().map(|(name, _)| name.as_str())) {
        return None;
    }
    let mut attributes: Vec<_> = op.attributes.iter().map(borrowed).collect();
    for (name, values) in &op.args {
        let [value] = values[..] else { return None };
        attributes.push((name, function[value].constant.as_ref()?));
    }
    // `coremlc` sorts them, with the op's name in its place.
    if op.args.is_sorted_by_key(|(name, _)| name) {
        attributes.sort_by_key(|(name, _)| *name);
    }
    Some(attributes)
}

fn commas(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

struct Printer(Dialect);

impl Printer {
    fn block(&self, text: &mut String, function: &Function, block: &Block, level: usize) {
        *text += "{\n";
        for op in &block.ops {
            *text += &"    ".repeat(level + 1);
            self.op(text, function, op, level);
            *text += ";\n";
        }
        let outputs = commas(block.outputs.iter().map(|&output| function[output].name.clone()));
        *text += &format!("{}}} -> ({outputs})", "    ".repeat(level));
    }

    fn op(&self, text: &mut String, function: &Function, op: &Op, level: usize) {
        if !op.results.is_empty() {
            *text += &(self.declarations(function, &op.results) + " = ");
        }
        if let Some(attributes) = operands_as_attributes(function, op) {
            *text += &format!("{}(){}", op.kind, self.attributes(attributes.into_iter()));
            return;
        }
        let args = op.args.iter().map(|(name, values)| {
            let list = commas(values.iter().map(|&value| match &function[value].constant {
                Some(literal) if function[value].name.is_empty() => self.literal(literal),
                _ => function[value].name.clone(),
            }));
            let is_list = values.len() != 1 || ops::is_variadic(op.kind, name);
            if is_list { format!("{name} = ({list})") } else { format!("{name} = {list}") }
        });
        *text += &format!("{}({})", op.kind, commas(args));
        let content = op.results.first().and_then(|&result| function[result].constant.as_ref());
        if content.is_some() || !op.attributes.is_empty() {
            *text += &self.attributes(
                op.attributes.iter().map(borrowed).chain(content.map(|literal| ("val", literal))),
            );
        }
        for block in &op.blocks {
            *text += &format!(" ({}) ", self.declarations(function, &block.inputs));
            self.block(text, function, block, level + 1);
        }
    }

    fn declarations(&self, function: &Function, values: &[ValueId]) -> String {
        commas(
            values.iter().map(|&value| format!("{} {}", self.ty(&function[value].ty), function[value].name)),
        )
    }

    fn attributes<'a>(&self, attributes: impl Iterator<Item = (&'a str, &'a Literal)>) -> String {
        format!(
            "[{}]",
            commas(attributes.map(|(name, literal)| format!("{name} = {}", self.literal(literal))))
        )
    }

    fn ty(&self, ty: &Type) -> String {
        let dim = |dim: &Option<usize>| dim.map_or("?".into(), |extent| extent.to_string());
        match ty {
            Type::Tensor(tensor) if tensor.rank() == 0 && self.0 == Dialect::V1_3 => tensor.dtype.to_string(),
            Type::Tensor(tensor) => format!("tensor<{}, {:?}>", tensor.dtype, tensor.shape),
            Type::Flexible(dtype, dims) => format!("tensor<{dtype}, [{}]>", commas(dims.iter().map(dim))),
            Type::State(content) => format!("state<{}>", self.ty(content)),
            Type::List(item, length) => format!("list<{}, {}>", self.ty(item), dim(length)),
            Type::Dict(key, value) => format!("dict<{}, {}>", self.ty(key), self.ty(value)),
            Type::Tuple(items) => format!("tuple<{}>", commas(items.iter().map(|item| self.ty(item)))),
        }
    }

    fn literal(&self, literal: &Literal) -> String {
        let content = match literal {
            Literal::Tensor(tensor) => elements(tensor),
            Literal::Text(text) => quote(text),
            Literal::Structured(_, content) => payload(content),
            Literal::Blob(blob) => format!(
                "BLOBFILE(path = {}, offset = {})",
                self.literal(&Literal::Text(blob.path.clone())),
                self.literal(&Literal::Tensor(Tensor::scalar(blob.offset))),
            ),
        };
        format!("{}({content})", self.ty(&literal.ty()))
    }
}

fn elements(tensor: &Tensor) -> String {
    fn nest(shape: &[usize], words: &mut impl Iterator<Item = String>) -> String {
        match shape.split_first() {
            None => words.next().unwrap_or_default(),
            Some((&extent, inner)) => format!("[{}]", commas((0..extent).map(|_| nest(inner, words)))),
        }
    }
    let integers = (0..tensor.count()).map(|index| tensor.integer(index));
    match tensor.dtype() {
        // Its other axes may be vast, so it is one flat list.
        _ if tensor.count() == 0 => "[]".into(),
        dtype if dtype.is_float() => nest(tensor.shape(), &mut tensor.to_f64().into_iter().map(print_float)),
        DType::Bool => nest(tensor.shape(), &mut integers.map(|integer| (integer != 0).to_string())),
        _ => nest(tensor.shape(), &mut integers.map(|integer| integer.to_string())),
    }
}

fn payload(content: &Payload) -> String {
    match content {
        Payload::Word(word) => word.clone(),
        Payload::Text(text) => quote(text),
        Payload::List(items) => format!("[{}]", commas(items.iter().map(payload))),
        Payload::Tuple(items) => format!("({})", commas(items.iter().map(payload))),
        Payload::Dict(entries) => {
            let entries =
                entries.iter().map(|(key, value)| format!("{{{}, {}}}", payload(key), payload(value)));
            format!("{{{}}}", commas(entries))
        }
    }
}
