//! The table of ONNX ops. Each is declared once, with its inputs, its attributes and its translation.

mod arithmetic;
mod attention;
mod control;
mod convolution;
mod creation;
mod dynamic;
mod elementwise;
mod indexing;
mod layout;
mod legacy;
mod lookup;
mod losses;
mod matrix;
mod microsoft;
mod norms;
mod pooling;
mod quantized;
mod random;
mod recurrent;
mod reduction;
mod resize;
mod sampling;
mod selection;
mod signal;
mod weight;
mod window;

use std::collections::HashMap;
use std::sync::LazyLock;

use anekit_mil::{DType, Result};

use super::node::{Item, Node};
use super::schema;
use super::value::Value;

/// The number of inputs of an op that takes as many as it is given.
const ANY: usize = usize::MAX;

pub struct Definition {
    /// With its domain in front, unless that is the standard one.
    name: &'static str,
    most_inputs: usize,
    /// The names, separated by spaces, over all opsets.
    attributes: &'static str,
    translation: Translation,
    /// Whether 16-bit floats are widened on the way in and rounded on the way out.
    in_fp32: bool,
    /// Where we support less than the standard defines.
    limits: &'static str,
}

enum Translation {
    One(fn(Node) -> Result<Value>),
    Several(fn(Node) -> Result<Vec<Value>>),
    Items(fn(Node) -> Result<Vec<Item>>),
}

const fn define(
    name: &'static str,
    most_inputs: usize,
    attributes: &'static str,
    translation: Translation,
) -> Definition {
    Definition { name, most_inputs, attributes, translation, in_fp32: false, limits: "" }
}

/// An op with one output.
const fn op(
    name: &'static str,
    inputs: usize,
    attributes: &'static str,
    run: fn(Node) -> Result<Value>,
) -> Definition {
    define(name, inputs, attributes, Translation::One(run))
}

const fn several(
    name: &'static str,
    inputs: usize,
    attributes: &'static str,
    run: fn(Node) -> Result<Vec<Value>>,
) -> Definition {
    define(name, inputs, attributes, Translation::Several(run))
}

/// An op whose outputs may be sequences.
const fn items(
    name: &'static str,
    inputs: usize,
    attributes: &'static str,
    run: fn(Node) -> Result<Vec<Item>>,
) -> Definition {
    define(name, inputs, attributes, Translation::Items(run))
}

impl Definition {
    /// For a translation whose own constants would lose too much in 16 bits.
    const fn in_fp32(self) -> Self {
        Self { in_fp32: true, ..self }
    }

    const fn limited(self, limits: &'static str) -> Self {
        Self { limits, ..self }
    }

    pub fn translate(&self, node: Node) -> Result<Vec<Item>> {
        let is_narrow = |value: &Value| self.in_fp32 && matches!(value.dtype(), DType::Fp16 | DType::Bf16);
        let narrow = node.input(0).ok().filter(is_narrow).map(Value::dtype);
        let mut items = node.items.to_vec();
        for (index, item) in items.iter_mut().enumerate() {
            if let Some(value) = node.input(index).ok().filter(is_narrow) {
                *item = Some(value.cast(DType::Fp32)?.into());
            }
        }
        let node = Node { items: &items, ..node };
        let results = match self.translation {
            Translation::One(run) => vec![run(node)?],
            Translation::Several(run) => run(node)?,
            Translation::Items(run) => return run(node),
        };
        let restore = |result: Value| match narrow {
            Some(dtype) if result.dtype() == DType::Fp32 => result.cast(dtype).map(Item::from),
            _ => Ok(result.into()),
        };
        results.into_iter().map(restore).collect()
    }
}

fn all() -> impl Iterator<Item = &'static Definition> {
    [
        arithmetic::OPS,
        attention::OPS,
        control::OPS,
        convolution::OPS,
        creation::OPS,
        dynamic::OPS,
        elementwise::OPS,
        indexing::OPS,
        layout::OPS,
        legacy::OPS,
        losses::OPS,
        matrix::OPS,
        norms::OPS,
        pooling::OPS,
        quantized::OPS,
        random::OPS,
        recurrent::OPS,
        reduction::OPS,
        resize::OPS,
        sampling::OPS,
        selection::OPS,
        signal::OPS,
    ]
    .into_iter()
    .chain(microsoft::FAMILIES)
    .flatten()
}

static TABLE: LazyLock<HashMap<&str, &Definition>> =
    LazyLock::new(|| all().map(|op| (op.name, op)).collect());

/// The first result of the op of this name, with the node's attributes and other inputs.
fn as_op<'a>(node: Node<'a>, name: &str, inputs: &[Option<Value<'a>>]) -> Result<Value<'a>> {
    let items: Vec<_> = inputs.iter().map(|input| input.map(Item::from)).collect();
    let results = TABLE[name].translate(Node { items: &items, ..node })?;
    Ok(node.emitter.value(results[0].tensor()?))
}

pub fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

pub fn is_random(node: &schema::Node) -> bool {
    is_standard(&node.domain) && random::OPS.iter().any(|op| op.name == node.op_type)
}

/// If the size of a node's result depends on its inputs' values, the axes of it that a later stage may pad.
pub fn sized_by_data(node: &schema::Node) -> Option<&'static [usize]> {
    selection::counted_axes(&node.op_type).filter(|_| is_standard(&node.domain))
}

pub fn makes_sequence(node: &schema::Node) -> bool {
    let makers = ["SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SequenceErase", "SplitToSequence"];
    is_standard(&node.domain) && makers.contains(&node.op_type.as_str())
}

pub fn full_name(node: &schema::Node) -> String {
    let name = if is_standard(&node.domain) {
        node.op_type.clone()
    } else {
        format!("{}.{}", node.domain, node.op_type)
    };
    name.escape_debug().to_string()
}

pub fn is_supported(full_name: &str) -> bool {
    TABLE.contains_key(full_name)
}

/// A node's definition, or a phrase for what about the node we do not support.
pub fn lookup(node: &schema::Node) -> Result<&'static Definition, String> {
    let name = full_name(node);
    let definition = *TABLE.get(name.as_str()).ok_or_else(|| format!("the op {name}"))?;
    // ONNX leaves names that start with two underscores to tools, for notes of their own.
    let is_known = |attribute: &str| {
        attribute.starts_with("__")
            || definition.attributes.split_whitespace().any(|known| known == attribute)
    };
    if let Some(unknown) = node.attribute.iter().find(|attribute| !is_known(&attribute.name)) {
        return Err(format!("the attribute `{}` of {name}", unknown.name.escape_debug()));
    }
    if node.input.iter().skip(definition.most_inputs).any(|input| !input.is_empty()) {
        return Err(format!("{name} with {} inputs", node.input.len()));
    }
    Ok(definition)
}

/// The supported ops, as a Markdown table.
pub fn support_table() -> String {
    let mut definitions: Vec<_> = all().filter(|op| !op.name.starts_with(super::fusion::DOMAIN)).collect();
    definitions.sort_by_key(|op| op.name);
    let row =
        |op: &Definition| format!("| {} | {} | {} |\n", op.name, op.attributes.replace(' ', ", "), op.limits);
    "| Op | Attributes | Limits |\n|---|---|---|\n".to_string()
        + &definitions.into_iter().map(row).collect::<String>()
}
