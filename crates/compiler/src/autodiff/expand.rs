//! Copies a forward function, spelling out the ops that are simpler to differentiate in parts.

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::{Call, elementwise, reduction};
use anekit_mil::{Arg, Builder, Context, Function, OpKind, Result, Tensor, ValueId, args, ensure};

use super::Tape;

pub type Operands<'a> = Vec<(&'a str, Arg)>;

/// Returns the copy, still open, and its outputs.
pub fn rebuild(function: &Function, active: &HashSet<ValueId>) -> Result<(Builder, Vec<ValueId>)> {
    let mut tape = Tape::new(Builder::new(&function.name));
    let mut copies = HashMap::new();
    for &input in &function.body.inputs {
        copies.insert(input, tape.builder.input(&function[input].name, function[input].ty.clone())?);
    }
    for op in function.computations() {
        let builder = &mut tape.builder;
        builder.origin = op.origin.clone();
        let mut copy = |value: &ValueId| copy_of(builder, function, &copies, *value);
        let operands = op
            .args
            .iter()
            .map(|(name, values)| (name.as_str(), Arg::Values(values.iter().map(&mut copy).collect())))
            .collect();
        let call = Call::new(function, op);
        let is_active = active.contains(&op.results[0]);
        let is_computed = |name| op.arg(name).is_some_and(|value| function.constant(value).is_none());
        let is_frozen = !is_computed("weight") && !is_computed("bias");
        let result = match op.kind {
            OpKind::Conv if !is_frozen => tape.spell_convolution(&call, operands),
            OpKind::ConvTranspose if is_active || !is_frozen => tape.spell_convolution(&call, operands),
            OpKind::RmsNorm | OpKind::LayerNorm if is_active => norm(builder, &call, operands),
            OpKind::Clip | OpKind::LeakyRelu if is_active => piecewise(builder, &call, operands),
            OpKind::Attention if is_active => super::spelt::inline(builder, &call, operands),
            kind => {
                let results = builder.op_with_results(kind, operands).in_op(function, op)?;
                copies.extend(op.results.iter().copied().zip(results));
                continue;
            }
        };
        copies.insert(op.results[0], result.in_op(function, op)?);
    }
    ensure!(copies.contains_key(&function.body.outputs[0]), "the loss is a constant");
    let mut builder = tape.builder;
    let outputs =
        function.body.outputs.iter().map(|&output| copy_of(&mut builder, function, &copies, output));
    let outputs = outputs.collect();
    Ok((builder, outputs))
}

fn copy_of(
    builder: &mut Builder,
    function: &Function,
    copies: &HashMap<ValueId, ValueId>,
    value: ValueId,
) -> ValueId {
    function[value].constant.clone().map_or_else(|| copies[&value], |literal| builder.constant(literal))
}

pub fn take(operands: &mut Operands, name: &str) -> Option<Arg> {
    operands.iter().position(|(known, _)| *known == name).map(|index| operands.remove(index).1)
}

/// Applies an optional operand, viewed as `shape`, with a broadcasting op.
pub fn combine(
    builder: &mut Builder,
    kind: OpKind,
    x: ValueId,
    y: Option<Arg>,
    shape: &[usize],
) -> Result<ValueId> {
    let Some(y) = y else { return Ok(x) };
    let mut y = match y {
        Arg::Values(values) if builder.ty(values[0]).shape == shape => values[0],
        y => builder.op(OpKind::Reshape, args![x = y, shape = shape])?,
    };
    let dtype = builder.ty(x).dtype;
    if builder.ty(y).dtype != dtype {
        y = builder.op(OpKind::Cast, args![x = y, dtype = dtype.name()])?;
    }
    builder.op(kind, args![x = x, y = y])
}

/// Straight pieces, as maxima and minima.
fn piecewise(builder: &mut Builder, call: &Call, mut operands: Operands) -> Result<ValueId> {
    let x = take(&mut operands, "x").unwrap_or(Arg::Absent);
    let ty = call.result_type();
    let number = |number: f64| Tensor::from_numbers(ty.with_shape([]), [number]);
    if call.op.kind == OpKind::Clip {
        let (low, high) = elementwise::bounds(call)?;
        let raised = builder.op(OpKind::Maximum, args![x = x, y = number(low)])?;
        return builder.op(OpKind::Minimum, args![x = raised, y = number(high)]);
    }
    let slope = call.number("alpha")?;
    let leaked = builder.op(OpKind::Mul, args![x = x.clone(), y = number(slope)])?;
    builder.op(if slope <= 1.0 { OpKind::Maximum } else { OpKind::Minimum }, args![x = x, y = leaked])
}

/// A bare norm, then its gain and its offset.
fn norm(builder: &mut Builder, call: &Call, mut operands: Operands) -> Result<ValueId> {
    let gamma = take(&mut operands, "gamma");
    let beta = take(&mut operands, "beta");
    let shape = &call.ty("x")?.shape;
    let axes = reduction::axes(call)?;
    let first = axes.first().copied().unwrap_or(shape.len());
    let spread: Vec<_> =
        (first..shape.len()).map(|axis| if axes.contains(&axis) { shape[axis] } else { 1 }).collect();
    let bare = builder.op(call.op.kind, operands)?;
    let scaled = combine(builder, OpKind::Mul, bare, gamma, &spread)?;
    combine(builder, OpKind::Add, scaled, beta, &spread)
}
