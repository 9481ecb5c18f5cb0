//! Functions of several tensors, which broadcast.

use anekit_mil::{DType, OpKind, Result, ensure};

use super::{ANY, Definition, Node, Value, op};
use crate::onnx::value::Operand;

macro_rules! same {
    ($name:literal, $kind:expr) => {
        op($name, 2, "", |node| node.input(0)?.binary($kind, node.input(1)?))
    };
}

pub const OPS: &[Definition] = &[
    same!("Add", OpKind::Add),
    same!("Sub", OpKind::Sub),
    same!("Mul", OpKind::Mul),
    same!("Div", OpKind::RealDiv),
    op("Mod", 2, "fmod", modulo),
    op("Pow", 2, "", power),
    same!("And", OpKind::LogicalAnd),
    same!("Or", OpKind::LogicalOr),
    same!("Xor", OpKind::LogicalXor),
    same!("Equal", OpKind::Equal),
    same!("Greater", OpKind::Greater),
    same!("GreaterOrEqual", OpKind::GreaterEqual),
    same!("Less", OpKind::Less),
    same!("LessOrEqual", OpKind::LessEqual),
    op("Where", 3, "", |node| node.input(1)?.only_where(node.input(0)?, node.input(2)?)),
    op("Max", ANY, "", |node| combine(node, OpKind::Maximum)),
    op("Min", ANY, "", |node| combine(node, OpKind::Minimum)),
    op("Sum", ANY, "", |node| combine(node, OpKind::Add)),
    op("Mean", ANY, "", |node| combine(node, OpKind::Add)?.div(node.items.len() as f64)),
    op("BitShift", 2, "direction", shift),
    op("BitwiseAnd", 2, "", |node| bitwise(node, OpKind::LogicalAnd)),
    op("BitwiseOr", 2, "", |node| bitwise(node, OpKind::LogicalOr)),
    op("BitwiseXor", 2, "", |node| bitwise(node, OpKind::LogicalXor)),
    op("BitwiseNot", 1, "", |node| integers(node, 0)?.negate()?.sub(1.0)),
];

fn combine<'a>(node: Node<'a>, kind: OpKind) -> Result<Value<'a>> {
    node.all_inputs()?.into_iter().skip(1).try_fold(node.input(0)?, |total, part| total.binary(kind, part))
}

fn integers(node: Node, input: usize) -> Result<Value> {
    let x = node.input(input)?;
    ensure!(x.dtype().is_integer(), "it takes integers, not {}", x.dtype());
    Ok(x)
}

fn modulo(node: Node) -> Result<Value> {
    let [x, y] = node.inputs()?;
    match node.flag("fmod", false)? {
        false => x.modulo(y),
        true if x.dtype().is_float() => x.abs()?.modulo(y.abs()?)?.mul(x.sign()?),
        true => x.sub(x.div(y)?.mul(y)?),
    }
}

fn power(node: Node) -> Result<Value> {
    let [x, y] = node.inputs()?;
    match y.constant_number() {
        Some(2.0) if y.rank() <= x.rank() => x.square(),
        _ if x.dtype().is_float() => x.pow(y.cast(x.dtype())?),
        _ if y.dtype().is_float() => x.cast(y.dtype())?.pow(y)?.cast(x.dtype()),
        _ => x.pow(y.cast(x.dtype())?),
    }
}

fn shift(node: Node) -> Result<Value> {
    let x = integers(node, 0)?;
    let places = integers(node, 1)?;
    let bits = x.dtype().bits() as f64;
    // A negative shift moves every bit out, as one that is too long does.
    let places = places.min(bits)?.only_where(places.at_least(0.0)?, bits)?;
    ensure!(node.has("direction"), "`direction` is missing");
    if node.choice("direction", &["LEFT", "RIGHT"])? == "LEFT" {
        return x.mul(2f64.beside(x).pow(places)?);
    }
    // In three steps, so that each divisor fits the type.
    let part = |offset| 2f64.beside(x).pow(places.add(offset)?.floor_div(3.0)?);
    x.floor_div(part(0.0)?)?.floor_div(part(1.0)?)?.floor_div(part(2.0)?)
}

/// MIL has logic on bools only, so the bits are spread along a new last axis.
fn bitwise<'a>(node: Node<'a>, kind: OpKind) -> Result<Value<'a>> {
    let dtype = node.input(0)?.dtype();
    let weights = node.emitter.table(DType::UInt64, &[dtype.bits()], |bit| (bit as f64).exp2())?;
    let bits = |x: Value<'a>| {
        x.cast(DType::UInt64)?.insert_axis(x.rank())?.floor_div(weights)?.modulo(2.0)?.equals(1.0)
    };
    let combined = bits(integers(node, 0)?)?.binary(kind, bits(integers(node, 1)?)?)?;
    let last = combined.rank() - 1;
    weights.only_where(combined, 0.0)?.reduce(OpKind::ReduceSum, &[last])?.pick(last, 0)?.cast(dtype)
}
