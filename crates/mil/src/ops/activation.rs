//! Activations with parameters. Most are decomposed into the plain elementwise ops.

use super::decomposition::Decomposer;
use super::elementwise::{bounds, like_x, map};
use super::{OpDef, Param, attribute, like_float_x, number, option, tensor};
use crate::{OpKind, Result, ValueId, args};

const ALPHA: &[Param] = &[tensor("x"), attribute("alpha")];
const ALPHA_BETA: &[Param] = &[tensor("x"), attribute("alpha"), attribute("beta")];

/// An activation built from `x` and the numbers `alpha` and `beta`.
macro_rules! composite {
    ($params:expr, $decompose:expr) => {
        OpDef::composite($params, |s| {
            let decompose: fn(&mut Decomposer, ValueId, f64, f64) -> Result<ValueId> = $decompose;
            s.call.float("x")?;
            let x = s.get("x")?;
            let alpha = s.call.number_or("alpha", 1.0)?;
            let beta = s.call.number_or("beta", 0.0)?;
            Ok(vec![decompose(s, x, alpha, beta)?])
        })
    };
}

pub(super) const CLIP: OpDef = OpDef::new(
    ALPHA_BETA,
    |call| bounds(call).and(like_x(call)),
    |call| {
        let (low, high) = bounds(call)?;
        if call.result_type().dtype.is_float() {
            return map(call, |x| if x.is_nan() { x } else { x.max(low).min(high) });
        }
        let exact = |name, bound: f64| match call.tensor(name) {
            Ok(tensor) if tensor.dtype().is_integer() => tensor.integer(0),
            _ => bound as i128,
        };
        let low = exact("alpha", low);
        let high = exact("beta", high);
        call.exact_result(call.tensor("x")?.integers().map(|x| x.max(low).min(high)))
    },
);

pub(super) const LEAKY_RELU: OpDef = OpDef::new(
    &[tensor("x"), number("alpha", 0.01)],
    |call| call.number("alpha").and(like_float_x(call)),
    |call| {
        let alpha = call.number("alpha")?;
        map(call, |x| if x < 0.0 { alpha * x } else { x })
    },
);

pub(super) const RELU6: OpDef = composite!(&[tensor("x")], |s, x, _, _| s.clip(x, 0.0, 6.0));
pub(super) const LINEAR_ACTIVATION: OpDef =
    composite!(&[tensor("x"), attribute("alpha"), option("beta")], affine);
pub(super) const SIGMOID_HARD: OpDef = composite!(ALPHA_BETA, hard_sigmoid);

pub(super) const CLAMPED_RELU: OpDef = composite!(ALPHA_BETA, |s, x, alpha, beta| {
    let leaky = s.op(OpKind::LeakyRelu, args![x = x, alpha = alpha as f32])?;
    s.with(OpKind::Minimum, leaky, beta)
});

pub(super) const SCALED_TANH: OpDef = composite!(ALPHA_BETA, |s, x, alpha, beta| {
    let scaled = s.with(OpKind::Mul, x, beta)?;
    let tanh = s.unary(OpKind::Tanh, scaled)?;
    s.with(OpKind::Mul, tanh, alpha)
});

pub(super) const ELU: OpDef = composite!(ALPHA, |s, x, alpha, _| {
    let negative = s.with(OpKind::Minimum, x, 0.0)?;
    let decay = s.unary(OpKind::Exp, negative)?;
    let tail = affine(s, decay, alpha, -alpha)?;
    let positive = s.unary(OpKind::Relu, x)?;
    s.binary(OpKind::Add, positive, tail)
});

pub(super) const THRESHOLDED_RELU: OpDef = composite!(ALPHA, |s, x, alpha, _| {
    let is_below = s.with(OpKind::Less, x, alpha)?;
    let zero = s.scalar(s.dtype(x), 0.0);
    s.op(OpKind::Select, args![cond = is_below, a = zero, b = x])
});

pub(super) const THRESHOLD: OpDef = OpDef::composite(ALPHA, |s| {
    let x = s.get("x")?;
    Ok(vec![s.with(OpKind::Maximum, x, s.call.number_or("alpha", 0.0)?)?])
});

pub(super) const PRELU: OpDef = OpDef::composite(&[tensor("x"), tensor("alpha")], |s| {
    let x = s.get("x")?;
    let slope = s.per_channel("alpha", s.call.float("x")?.dtype)?;
    let negative = s.with(OpKind::Minimum, x, 0.0)?;
    let tail = s.binary(OpKind::Mul, negative, slope)?;
    let positive = s.unary(OpKind::Relu, x)?;
    Ok(vec![s.binary(OpKind::Add, positive, tail)?])
});

pub(super) const SOFTPLUS_PARAMETRIC: OpDef =
    OpDef::composite(&[tensor("x"), tensor("alpha"), tensor("beta")], |s| {
        let dtype = s.call.float("x")?.dtype;
        let x = s.get("x")?;
        let alpha = s.per_channel("alpha", dtype)?;
        let beta = s.per_channel("beta", dtype)?;
        let scaled = s.binary(OpKind::Mul, x, beta)?;
        let softplus = s.unary(OpKind::Softplus, scaled)?;
        Ok(vec![s.binary(OpKind::Mul, softplus, alpha)?])
    });

fn affine(s: &mut Decomposer, x: ValueId, alpha: f64, beta: f64) -> Result<ValueId> {
    let scaled = s.with(OpKind::Mul, x, alpha)?;
    s.with(OpKind::Add, scaled, beta)
}

pub(super) fn hard_sigmoid(s: &mut Decomposer, x: ValueId, alpha: f64, beta: f64) -> Result<ValueId> {
    let line = affine(s, x, alpha, beta)?;
    s.clip(line, 0.0, 1.0)
}
