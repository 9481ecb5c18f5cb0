//! The norms and reductions that are decomposed into simpler ones.

use super::decomposition::Decomposer;
use super::reduction::NORM_EPSILON;
use super::{OpDef, Param, attribute, number, option, tensor};
use crate::{DType, OpKind, Result, ValueId, args, ensure};

const REDUCTION: &[Param] = &[tensor("x"), option("axes"), option("keep_dims")];

pub(super) const BATCH_NORM: OpDef = OpDef::composite(
    &[
        tensor("x"),
        tensor("mean"),
        tensor("variance"),
        tensor("gamma").optional(),
        tensor("beta").optional(),
        NORM_EPSILON,
    ],
    batch_norm,
);

pub(super) const INSTANCE_NORM: OpDef = OpDef::composite(
    &[tensor("x"), tensor("gamma").optional(), tensor("beta").optional(), NORM_EPSILON],
    instance_norm,
);

pub(super) const L2_NORM: OpDef = OpDef::composite(&[tensor("x"), number("epsilon", 1e-6)], l2_norm);

pub(super) const LOCAL_RESPONSE_NORM: OpDef = OpDef::composite(
    &[tensor("x"), attribute("size"), option("alpha"), option("beta"), option("k")],
    local_response_norm,
);

pub(super) const REDUCE_L1_NORM: OpDef = OpDef::composite(REDUCTION, |s| Ok(vec![sum_of(s, OpKind::Abs)?]));
pub(super) const REDUCE_SUM_SQUARE: OpDef =
    OpDef::composite(REDUCTION, |s| Ok(vec![sum_of(s, OpKind::Square)?]));

pub(super) const REDUCE_LOG_SUM: OpDef = OpDef::composite(REDUCTION, |s| {
    let sum = sum_of(s, OpKind::Identity)?;
    Ok(vec![s.op(OpKind::Log, args![x = sum, epsilon = 0f32])?])
});

fn sum_of(s: &mut Decomposer, kind: OpKind) -> Result<ValueId> {
    let x = s.get("x")?;
    let axes = s.optional("axes")?;
    let keep_dims = s.optional("keep_dims")?;
    let terms = s.unary(kind, x)?;
    s.op(OpKind::ReduceSum, args![x = terms, axes = axes, keep_dims = keep_dims])
}

/// Applies the operand `name`, if there is one, to each channel.
fn adjust(s: &mut Decomposer, kind: OpKind, x: ValueId, name: &str) -> Result<ValueId> {
    if !s.call.has(name) {
        return Ok(x);
    }
    let y = s.per_channel(name, s.dtype(x))?;
    s.binary(kind, x, y)
}

/// One scale and one shift for each channel, worked out in fp32 because a variance may be tiny.
fn batch_norm(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let x = s.get("x")?;
    let dtype = s.call.float("x")?.dtype;
    let epsilon = s.call.number("epsilon")?;
    let mean = s.per_channel("mean", DType::Fp32)?;
    let variance = s.per_channel("variance", DType::Fp32)?;
    let scale = s.op(OpKind::Rsqrt, args![x = variance, epsilon = epsilon as f32])?;
    let scale = adjust(s, OpKind::Mul, scale, "gamma")?;
    let shift = s.binary(OpKind::Mul, mean, scale)?;
    let shift = s.with(OpKind::Mul, shift, -1.0)?;
    let shift = adjust(s, OpKind::Add, shift, "beta")?;
    let scale = s.cast(scale, dtype)?;
    let shift = s.cast(shift, dtype)?;
    let scaled = s.binary(OpKind::Mul, x, scale)?;
    Ok(vec![s.binary(OpKind::Add, scaled, shift)?])
}

fn spatial_shape(s: &Decomposer) -> Result<Vec<usize>> {
    let shape = &s.call.float("x")?.shape;
    ensure!(shape.len() >= 3, "`x` needs at least 3 axes, but is {shape:?}");
    Ok(shape.clone())
}

fn instance_norm(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let axes: Vec<_> = (2..spatial_shape(s)?.len()).collect();
    let x = s.get("x")?;
    let epsilon = s.optional("epsilon")?;
    let bare = s.op(OpKind::LayerNorm, args![x = x, axes = &axes[..], epsilon = epsilon])?;
    let scaled = adjust(s, OpKind::Mul, bare, "gamma")?;
    Ok(vec![adjust(s, OpKind::Add, scaled, "beta")?])
}

/// An `rms_norm`, for which lowering has a form whose squares cannot overflow.
fn l2_norm(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let x = s.get("x")?;
    let shape = spatial_shape(s)?;
    let first = shape.len() - 3;
    let count = shape[first..].iter().product::<usize>() as f64;
    let axes = [first, first + 1, first + 2];
    let epsilon = s.call.number("epsilon")? / count.max(1.0);
    let bare = s.op(OpKind::RmsNorm, args![x = x, axes = axes, epsilon = epsilon as f32])?;
    Ok(vec![s.with(OpKind::Mul, bare, count.sqrt().recip())?])
}

fn local_response_norm(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let call = s.call;
    let x = s.get("x")?;
    let shape = spatial_shape(s)?;
    let size = call.positive_or("size", 1)?;
    let squares = s.unary(OpKind::Square, x)?;
    let channels_as_rows = s.reshape(squares, &[shape[0], 1, shape[1], shape[2..].iter().product()])?;
    let pad = [size / 2, (size - 1) / 2, 0, 0];
    let mean = s.op(
        OpKind::AvgPool,
        args![x = channels_as_rows, kernel_sizes = [size, 1], pad_type = "custom", pad = pad],
    )?;
    let mean = s.reshape(mean, &shape)?;
    let scaled = s.with(OpKind::Mul, mean, call.number_or("alpha", 1e-4)?)?;
    let base = s.with(OpKind::Add, scaled, call.number_or("k", 1.0)?)?;
    let factor = s.with(OpKind::Pow, base, -call.number_or("beta", 0.75)?)?;
    Ok(vec![s.binary(OpKind::Mul, x, factor)?])
}
