//! Turns an ML program's protobuf into the program that `coremlc` would print for it.

use std::collections::{BTreeMap, HashMap};

use anekit_mil::text::{MAX_TEXT_BYTES, is_identifier};
use anekit_mil::{
    Block, Context, Dialect, Error, Function, Literal, Op, OpKind, Origin, Program, Result, ValueId, bail,
    ensure, invalid,
};

use super::schema::{self, Model, OtherKind};
use super::{Stage, description, literals, pipeline};

/// The first specification whose text has bare scalar types.
const BARE_SCALARS: i32 = 9;

pub(super) fn read(bytes: &[u8]) -> Result<Stage> {
    if bytes.len() > MAX_TEXT_BYTES {
        // An old network holds its weights in this file, and is better refused by its name.
        let kind = schema::decode::<schema::Kind>(bytes)?.other;
        return Err(kind.map_or_else(
            || invalid!("it is over {} MiB, the limit for a program", MAX_TEXT_BYTES >> 20),
            refusal,
        ));
    }
    stage(schema::decode(bytes)?)
}

pub(super) fn old_network() -> Error {
    invalid!(
        "this is an old neural network model (NeuralNetwork), not an ML program; convert its source again with coremltools and convert_to=\"mlprogram\""
    )
}

fn refusal(kind: OtherKind) -> Error {
    match format!("{kind:?}").split('(').next().unwrap_or_default() {
        name if name.starts_with("NeuralNetwork") => old_network(),
        name => invalid!("this is a {name} model; only ML programs, and pipelines of them, are supported"),
    }
}

fn stage(model: Model) -> Result<Stage> {
    let interface = model.description.unwrap_or_default();
    if let Some(pipeline) =
        model.pipeline.or(model.classifier.or(model.regressor).and_then(|wrapped| wrapped.pipeline))
    {
        let stages = pipeline
            .models
            .into_iter()
            .enumerate()
            .map(|(index, model)| stage(model).at(|| format!("stage {index}")));
        return pipeline::join(stages.collect::<Result<_>>()?, interface);
    }
    let Some(source) = model.program.filter(|program| !program.functions.is_empty()) else {
        return Err(model.other.map_or_else(
            || invalid!("it holds no ML program: it is truncated, or another kind of model"),
            refusal,
        ));
    };
    let mut functions = Vec::new();
    let inputs = interface.inputs_by_function();
    for (name, source) in &source.functions {
        let mut function = function(name, source).at(|| format!("function {name:?}"))?;
        description::note_flexible_shapes(&mut function, inputs.of(name))?;
        functions.push(function);
    }
    let dialect = if model.specification >= BARE_SCALARS { Dialect::V1_3 } else { Dialect::V1_0 };
    Ok(Stage {
        program: Program { dialect, attributes: attributes(&source.attributes)?, functions },
        interface,
        count: 1,
    })
}

fn identifier(name: &str) -> Result<String> {
    ensure!(is_identifier(name), "{name:?} is not a name that MIL allows");
    Ok(name.into())
}

fn attributes(source: &BTreeMap<String, schema::Value>) -> Result<Vec<(String, Literal)>> {
    source
        .iter()
        .map(|(name, value)| Ok((identifier(name)?, literals::literal(value).at(|| name)?)))
        .collect()
}

fn function(name: &str, source: &schema::Function) -> Result<Function> {
    let Some(body) = source.blocks.get(&source.opset) else {
        bail!("it has no body for its opset {:?}", source.opset)
    };
    let opset = match source.opset.strip_prefix("CoreML").and_then(|number| number.parse::<u8>().ok()) {
        Some(number @ 5..=8) => format!("ios{}", number + 10),
        // Apple's systems went from version 18 to 26.
        Some(number @ 9..=99) => format!("ios{}", number + 17),
        _ => bail!("the opset {:?} is not one of Core ML's", source.opset),
    };
    let function =
        Function { opset, attributes: attributes(&source.attributes)?, ..Function::new(&identifier(name)?) };
    let mut reader = Reader { function, scopes: Vec::new() };
    let mut inputs: Vec<_> = source.inputs.iter().collect();
    inputs.sort_by_key(|input| &input.name);
    reader.function.body = reader.block(body, inputs)?;
    Ok(reader.function)
}

struct Reader<'a> {
    function: Function,
    /// The names that each enclosing block has defined so far.
    scopes: Vec<HashMap<&'a str, ValueId>>,
}

impl<'a> Reader<'a> {
    fn block(&mut self, source: &'a schema::Block, inputs: Vec<&'a schema::Declaration>) -> Result<Block> {
        self.scopes.push(HashMap::new());
        let inputs = inputs.into_iter().map(|input| self.define(input)).collect::<Result<_>>()?;
        let place = |op: &schema::Op| {
            format!("{:?} for {:?}", op.kind, op.results.first().map_or("", |result| &result.name))
        };
        let ops = source.ops.iter().map(|op| self.op(op).at(|| place(op))).collect::<Result<_>>()?;
        let outputs = source.outputs.iter().map(|name| self.find(name)).collect::<Result<_>>()?;
        self.scopes.pop();
        Ok(Block { inputs, ops, outputs })
    }

    fn define(&mut self, declaration: &'a schema::Declaration) -> Result<ValueId> {
        let name = &declaration.name;
        let ty = literals::ty(declaration.ty.as_ref()).at(|| format!("{name:?}"))?;
        let value = self.function.add_value(identifier(name)?, ty, None);
        let scope = self.scopes.last_mut().expect("a block is open");
        ensure!(scope.insert(name, value).is_none(), "`{name}` is defined twice");
        Ok(value)
    }

    fn find(&self, name: &str) -> Result<ValueId> {
        self.scopes
            .iter()
            .rev()
            .find_map(|scope| scope.get(name).copied())
            .ok_or_else(|| invalid!("{name:?} is not defined"))
    }

    fn operand(&mut self, binding: &schema::Binding) -> Result<ValueId> {
        let Some(value) = &binding.value else { return self.find(&binding.name) };
        let literal = literals::literal(value)?;
        Ok(self.function.add_value(String::new(), literal.ty(), Some(literal)))
    }

    fn op(&mut self, source: &'a schema::Op) -> Result<Op> {
        let mut op =
            Op::new(OpKind::from_name(&identifier(&source.kind)?), Vec::new(), Vec::new(), Origin::default());
        for (name, argument) in &source.args {
            let values =
                argument.bindings.iter().map(|binding| self.operand(binding)).collect::<Result<_>>()?;
            op.args.push((identifier(name)?, values));
        }
        op.attributes = attributes(&source.attributes)?;
        op.blocks = source
            .blocks
            .iter()
            .map(|block| self.block(block, block.inputs.iter().collect()))
            .collect::<Result<_>>()?;
        op.results = source.results.iter().map(|result| self.define(result)).collect::<Result<_>>()?;
        op.origin.scope = source.results.first().map(|result| result.name.as_str().into());
        self.function.adopt_attributes(&mut op)?;
        Ok(op)
    }
}
