//! Copies a forward function, spelling out the ops that are simpler to differentiate in parts.

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::convolution::Conv;
use anekit_mil::ops::{Call, elementwise, reduction};
use anekit_mil::{Arg, Builder, Context, Function, OpKind, Result, Tensor, ValueId, args, invalid};

type Operands<'a> = Vec<(&'a str, Arg)>;

/// Returns the copy, still open, and its loss.
pub fn rebuild(function: &Function, active: &HashSet<ValueId>) -> Result<(Builder, ValueId)> {
    let mut builder = Builder::new(&function.name);
    let mut copies = HashMap::new();
    for &input in &function.body.inputs {
        copies.insert(input, builder.input(&function[input].name, function[input].ty.clone())?);
    }
    for op in function.computations() {
        builder.origin = op.origin.clone();
        let mut copy = |value: &ValueId| {
            function[*value]
                .constant
                .clone()
                .map_or_else(|| copies[value], |literal| builder.constant(literal))
        };
        let operands = op
            .args
            .iter()
            .map(|(name, values)| (name.as_str(), Arg::Values(values.iter().map(&mut copy).collect())))
            .collect();
        let call = Call::new(function, op);
        let is_active = active.contains(&op.results[0]);
        let result = match op.kind {
            OpKind::Conv if is_active => conv(&mut builder, &call, operands),
            OpKind::RmsNorm | OpKind::LayerNorm if is_active => norm(&mut builder, &call, operands),
            OpKind::Clip | OpKind::LeakyRelu if is_active => piecewise(&mut builder, &call, operands),
            OpKind::Attention if is_active => super::spelt::inline(&mut builder, &call, operands),
            kind => {
                let results = builder.op_with_results(kind, operands).in_op(function, op)?;
                copies.extend(op.results.iter().copied().zip(results));
                continue;
            }
        };
        copies.insert(op.results[0], result.in_op(function, op)?);
    }
    let loss = copies.get(&function.body.outputs[0]).ok_or_else(|| invalid!("the loss is a constant"))?;
    Ok((builder, *loss))
}

fn take(operands: &mut Operands, name: &str) -> Option<Arg> {
    operands.iter().position(|(known, _)| *known == name).map(|index| operands.remove(index).1)
}

/// Applies an optional operand, viewed as `shape`, with a broadcasting op.
fn combine(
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

/// A matrix product over unfolded patches. The engine takes no batch through a `conv` with a run-time weight.
fn conv(builder: &mut Builder, call: &Call, mut operands: Operands) -> Result<ValueId> {
    let conv @ Conv { batch, groups, group_outputs, .. } = Conv::of(call)?;
    let weight = take(&mut operands, "weight");
    let bias = take(&mut operands, "bias");
    operands.extend(args![kernel_sizes = &call.ty("weight")?.shape[2..]]);
    let patches = builder.op(OpKind::Unfold, operands)?;
    let by_position = if groups == 1 {
        let weight =
            builder.op(OpKind::Reshape, args![x = weight, shape = [group_outputs, conv.patch_length()]])?;
        builder.op(OpKind::Linear, args![x = patches, weight = weight])?
    } else {
        let weight = builder
            .op(OpKind::Reshape, args![x = weight, shape = [groups, group_outputs, conv.patch_length()]])?;
        builder.op(OpKind::Matmul, args![x = patches, y = weight, transpose_y = true])?
    };
    let biased = combine(builder, OpKind::Add, by_position, bias, &[groups, 1, group_outputs])?;
    let split = builder
        .op(OpKind::Reshape, args![x = biased, shape = [groups, batch, conv.positions(), group_outputs]])?;
    let by_channel = builder.op(OpKind::Transpose, args![x = split, perm = [1, 0, 3, 2]])?;
    builder.op(OpKind::Reshape, args![x = by_channel, shape = &call.result_type().shape[..]])
}
