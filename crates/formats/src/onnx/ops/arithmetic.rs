//! Functions of several tensors, which broadcast.

use anekit_mil::{DType, Result, ensure};

use super::{ANY, Definition, Node, Value, op};
use crate::onnx::value::Operand;

macro_rules! same {
    ($name:literal, $kind:literal) => {
        op($name, 2, "", |node| node.input(0)?.binary($kind, node.input(1)?))
    };
}

const NARROW: &str = "Integers of up to 32 bits";

pub const OPS: &[Definition] = &[
    op("Add", 2, "", |node| wrapping(node, Value::add)),
    op("Sub", 2, "", |node| wrapping(node, Value::sub)),
    op("Mul", 2, "", |node| wrapping(node, Value::mul)),
    op("Div", 2, "", |node| wrapping(node, divide)),
    op("Mod", 2, "fmod", modulo),
    op("Pow", 2, "", power),
    same!("And", "logical_and"),
    same!("Or", "logical_or"),
    same!("Xor", "logical_xor"),
    same!("Equal", "equal"),
    same!("Greater", "greater"),
    same!("GreaterOrEqual", "greater_equal"),
    same!("Less", "less"),
    same!("LessOrEqual", "less_equal"),
    op("Where", 3, "", |node| node.input(1)?.only_where(node.input(0)?, node.input(2)?)),
    op("Max", ANY, "", |node| combine(node, "maximum")),
    op("Min", ANY, "", |node| combine(node, "minimum")),
    op("Sum", ANY, "", |node| combine(node, "add")),
    op("Mean", ANY, "", |node| combine(node, "add")?.div(node.items.len() as f64)),
    op("BitShift", 2, "direction", shift).limited(NARROW),
    op("BitwiseAnd", 2, "", |node| bitwise(node, "logical_and")).limited(NARROW),
    op("BitwiseOr", 2, "", |node| bitwise(node, "logical_or")).limited(NARROW),
    op("BitwiseXor", 2, "", |node| bitwise(node, "logical_xor")).limited(NARROW),
    op("BitwiseNot", 1, "", |node| widened(node.input(0)?)?.taken_from(-1.0)?.wrap_to(node.input(0)?.dtype())).limited(NARROW),
];

fn combine<'a>(node: Node<'a>, kind: &str) -> Result<Value<'a>> {
    node.all_inputs()?.into_iter().skip(1).try_fold(node.input(0)?, |total, part| total.binary(kind, part))
}

/// Integer results keep their low bits in ONNX, where MIL's would stop at the end of their range.
fn wrapping<'a>(node: Node<'a>, run: fn(Value<'a>, Value<'a>) -> Result<Value<'a>>) -> Result<Value<'a>> {
    let [x, y] = node.inputs()?;
    let dtype = x.dtype();
    let overflows_easily = dtype.is_integer() && (dtype.bits() < 32 || dtype == DType::UInt32);
    if overflows_easily && dtype == y.dtype() { run(widened(x)?, widened(y)?)?.wrap_to(dtype) } else { run(x, y) }
}

fn widened(x: Value) -> Result<Value> {
    ensure!(x.dtype().is_integer() && x.dtype().bits() <= 32, "only integers of up to 32 bits are supported, not {}", x.dtype());
    x.cast(DType::Int64)
}

/// Where rounding the quotient down differs from rounding it toward zero.
fn rounds_differently<'a>(x: Value<'a>, y: Value<'a>) -> Result<Value<'a>> {
    x.modulo(y)?.differs(0.0)?.and(x.below(0.0)?.binary("logical_xor", y.below(0.0)?)?)
}

fn divide<'a>(x: Value<'a>, y: Value<'a>) -> Result<Value<'a>> {
    if x.dtype().is_float() { x.div(y) } else { x.floor_div(y)?.add(rounds_differently(x, y)?.cast(x.dtype())?) }
}

fn modulo(node: Node) -> Result<Value> {
    let [x, y] = node.inputs()?;
    match node.flag("fmod", false)? {
        false => x.modulo(y),
        true if x.dtype().is_float() => x.abs()?.modulo(y.abs()?)?.mul(x.sign()?),
        true => x.modulo(y)?.sub(y.only_where(rounds_differently(x, y)?, 0.0)?),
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
    let dtype = node.input(0)?.dtype();
    let (x, places, bits) = (widened(node.input(0)?)?, widened(node.input(1)?)?, dtype.bits() as f64);
    // A negative shift moves every bit out, as one that is too long does.
    let places = places.min(bits)?.only_where(places.at_least(0.0)?, bits)?;
    let power_of_two = |exponent| 2f64.beside(x).pow(exponent);
    ensure!(node.has("direction"), "`direction` is missing");
    match node.choice("direction", &["LEFT", "RIGHT"])? {
        "LEFT" => x.modulo(power_of_two(places.taken_from(bits)?)?)?.mul(power_of_two(places)?)?.wrap_to(dtype),
        _ => x.floor_div(power_of_two(places)?)?.cast(dtype),
    }
}

/// MIL has logic on bools only, so the bits are spread along a new last axis.
fn bitwise<'a>(node: Node<'a>, kind: &str) -> Result<Value<'a>> {
    let dtype = node.input(0)?.dtype();
    let weights = node.emitter.table(DType::Int64, &[dtype.bits()], |bit| (bit as f64).exp2())?;
    let bits = |x: Value<'a>| widened(x)?.insert_axis(x.rank())?.floor_div(weights)?.modulo(2.0)?.equals(1.0);
    let combined = bits(node.input(0)?)?.binary(kind, bits(node.input(1)?)?)?;
    let last = combined.rank() - 1;
    weights.only_where(combined, 0.0)?.reduce("reduce_sum", &[last])?.pick(last, 0)?.wrap_to(dtype)
}
