//! Copies a forward function, spelling out the ops that are simpler to differentiate in parts.

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::Call;
use anekit_mil::ops::convolution::Conv;
use anekit_mil::ops::{activation, elementwise, reduction};
use anekit_mil::{Arg, Builder, Context, Function, Result, Tensor, ValueId, args, invalid};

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
        let (call, is_active) = (Call::new(function, op), active.contains(&op.results[0]));
        let result = match op.kind.as_str() {
            "conv" if is_active => conv(&mut builder, &call, operands),
            "rms_norm" | "layer_norm" if is_active => norm(&mut builder, &call, operands),
            "clip" | "leaky_relu" if is_active => piecewise(&mut builder, &call, operands),
            kind => {
                let results = builder.op_with_results(kind, operands).at(|| function.describe(op))?;
                copies.extend(op.results.iter().copied().zip(results));
                continue;
            }
        };
        copies.insert(op.results[0], result.at(|| function.describe(op))?);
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
    kind: &str,
    x: ValueId,
    y: Option<Arg>,
    shape: &[usize],
) -> Result<ValueId> {
    let Some(y) = y else { return Ok(x) };
    let mut y = match y {
        Arg::Values(values) if builder.ty(values[0]).shape == shape => values[0],
        y => builder.op("reshape", args![x = y, shape = shape])?,
    };
    let dtype = builder.ty(x).dtype;
    if builder.ty(y).dtype != dtype {
        y = builder.op("cast", args![x = y, dtype = dtype.name()])?;
    }
    builder.op(kind, args![x = x, y = y])
}

/// Straight pieces, as maxima and minima.
fn piecewise(builder: &mut Builder, call: &Call, mut operands: Operands) -> Result<ValueId> {
    let (x, ty) = (take(&mut operands, "x").unwrap_or(Arg::Absent), call.result_type());
    let number = |number: f64| Tensor::from_numbers(ty.with_shape([]), [number]);
    if call.op.kind == "clip" {
        let (low, high) = elementwise::bounds(call)?;
        let raised = builder.op("maximum", args![x = x, y = number(low)])?;
        return builder.op("minimum", args![x = raised, y = number(high)]);
    }
    let slope = activation::leak(call)?;
    let leaked = builder.op("mul", args![x = x.clone(), y = number(slope)])?;
    builder.op(if slope <= 1.0 { "maximum" } else { "minimum" }, args![x = x, y = leaked])
}

/// A bare norm, then its gain and its offset.
fn norm(builder: &mut Builder, call: &Call, mut operands: Operands) -> Result<ValueId> {
    let (gamma, beta) = (take(&mut operands, "gamma"), take(&mut operands, "beta"));
    let (shape, axes) = (&call.ty("x")?.shape, reduction::axes(call)?);
    let first = axes.first().copied().unwrap_or(shape.len());
    let spread: Vec<_> =
        (first..shape.len()).map(|axis| if axes.contains(&axis) { shape[axis] } else { 1 }).collect();
    let bare = builder.op(&call.op.kind, operands)?;
    let scaled = combine(builder, "mul", bare, gamma, &spread)?;
    combine(builder, "add", scaled, beta, &spread)
}

/// A matrix product over unfolded patches. The engine takes no batch through a `conv` with a run-time weight.
fn conv(builder: &mut Builder, call: &Call, mut operands: Operands) -> Result<ValueId> {
    let conv @ Conv { batch, groups, group_outputs, .. } = Conv::of(call)?;
    let (weight, bias) = (take(&mut operands, "weight"), take(&mut operands, "bias"));
    operands.extend(args![kernel_sizes = &call.ty("weight")?.shape[2..]]);
    let patches = builder.op("unfold", operands)?;
    let by_position = if groups == 1 {
        let weight =
            builder.op("reshape", args![x = weight, shape = [group_outputs, conv.patch_length()]])?;
        builder.op("linear", args![x = patches, weight = weight])?
    } else {
        let weight =
            builder.op("reshape", args![x = weight, shape = [groups, group_outputs, conv.patch_length()]])?;
        builder.op("matmul", args![x = patches, y = weight, transpose_y = true])?
    };
    let biased = combine(builder, "add", by_position, bias, &[groups, 1, group_outputs])?;
    let split =
        builder.op("reshape", args![x = biased, shape = [groups, batch, conv.positions(), group_outputs]])?;
    let by_channel = builder.op("transpose", args![x = split, perm = [1, 0, 3, 2]])?;
    builder.op("reshape", args![x = by_channel, shape = &call.result_type().shape[..]])
}
