//! The loss, and the composites that gradients are written in. None is MIL's.

use super::elementwise::{Gelu, sigmoid};
use super::reduction::{Norm, softmax};
use super::{Call, OpDef, attribute, option, tensor};
use crate::{DType, OpKind, Result, Tensor, TensorType, bail, ensure, shape};

/// The mean over rows of `-log(softmax(logits)[target])`. A row whose target is negative is left out.
pub(super) const CROSS_ENTROPY: OpDef = OpDef::new(
    &[tensor("logits"), tensor("targets")],
    |call| Ok(vec![logits_type(call)?.with_shape([])]),
    cross_entropy,
);

pub(super) const CROSS_ENTROPY_GRAD: OpDef = OpDef::new(
    &[tensor("logits"), tensor("targets"), tensor("gradient")],
    |call| call.check_optional("gradient", &[]).and(Ok(vec![logits_type(call)?.clone()])),
    cross_entropy_grad,
);

/// `gradient` times the derivative at `x` of the activation that `of` names.
pub(super) const ACTIVATION_GRAD: OpDef = OpDef::new(
    &[tensor("x"), tensor("gradient"), attribute("of"), option("mode")],
    |call| Activation::of(call).and(like_gradient(call)),
    |call| {
        let activation = Activation::of(call)?;
        call.result(
            call.numbers("x")?
                .into_iter()
                .zip(call.numbers("gradient")?)
                .map(|(x, gradient)| gradient * activation.slope(x)),
        )
    },
);

/// The gradient at `x` of the norm that `of` names, without its gain.
pub(super) const NORM_GRAD: OpDef = OpDef::new(
    &[tensor("x"), tensor("gradient"), attribute("of"), option("axes"), super::reduction::NORM_EPSILON],
    |call| Norm::of(call).and(like_gradient(call)),
    norm_grad,
);

/// A function whose derivative has a form of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Relu,
    Silu,
    Gelu(Gelu),
}

impl Activation {
    pub fn of(call: &Call) -> Result<Self> {
        match call.forward_kind()? {
            OpKind::Relu => Ok(Self::Relu),
            OpKind::Silu => Ok(Self::Silu),
            OpKind::Gelu => Gelu::of(call).map(Self::Gelu),
            other => bail!("{other} is not relu, silu or gelu"),
        }
    }

    /// The coefficients of `x * sigmoid(linear * x + cubic * x^3)`; for the exact GELU, of its tanh form.
    pub fn gate(self) -> Option<[f64; 2]> {
        match self {
            Self::Relu => None,
            Self::Silu => Some([1.0, 0.0]),
            Self::Gelu(Gelu::Sigmoid) => Some([Gelu::SLOPE, 0.0]),
            Self::Gelu(_) => Some([2.0 * Gelu::LINEAR, 2.0 * Gelu::CUBIC]),
        }
    }

    fn slope(self, x: f64) -> f64 {
        use std::f64::consts::{SQRT_2, TAU};
        match self.gate() {
            None => f64::from(x > 0.0),
            _ if self == Self::Gelu(Gelu::Exact) => {
                0.5 * (1.0 + libm::erf(x / SQRT_2)) + x * (-x * x / 2.0).exp() / TAU.sqrt()
            }
            Some([linear, cubic]) => {
                let gate = sigmoid(x * (linear + cubic * x * x));
                gate + x * gate * (1.0 - gate) * (linear + 3.0 * cubic * x * x)
            }
        }
    }
}

fn like_gradient(call: &Call) -> Result<Vec<TensorType>> {
    let x = call.float("x")?;
    call.check_optional("gradient", &x.shape).and(Ok(vec![x.clone()]))
}

fn logits_type<'a>(call: &Call<'a>) -> Result<&'a TensorType> {
    let logits = call.float("logits")?;
    let targets = call.ty("targets")?;
    ensure!(
        targets.dtype.is_integer()
            && logits.count() > 0
            && logits.shape.split_last().is_some_and(|(_, rows)| rows == targets.shape),
        "`targets` must hold one integer for each row of `logits` {:?}, but is {targets}",
        logits.shape
    );
    Ok(logits)
}

/// Each row's class, unless it is left out, and the weight of a row in the mean.
pub fn targets(call: &Call) -> Result<(Vec<Option<usize>>, f64)> {
    let classes = call.ty("logits")?.width();
    let targets: Vec<_> =
        call.integers("targets")?.into_iter().map(|target| usize::try_from(target).ok()).collect();
    if let Some(target) = targets.iter().flatten().find(|&&target| target >= classes) {
        bail!("the target {target} is not one of the {classes} classes");
    }
    let weight = (targets.iter().flatten().count().max(1) as f64).recip();
    Ok((targets, weight))
}

fn cross_entropy(call: &Call) -> Result<Vec<Tensor>> {
    let logits = call.numbers("logits")?;
    let (targets, weight) = targets(call)?;
    let loss = |(row, target): (&[f64], Option<usize>)| {
        let top = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        Some(top + row.iter().map(|logit| (logit - top).exp()).sum::<f64>().ln() - row[target?])
    };
    call.result([
        weight * logits.chunks(call.ty("logits")?.width()).zip(targets).filter_map(loss).sum::<f64>()
    ])
}

fn cross_entropy_grad(call: &Call) -> Result<Vec<Tensor>> {
    let mut logits = call.numbers("logits")?;
    let (targets, weight) = targets(call)?;
    let factor = weight * call.number_or("gradient", 1.0)?;
    for (row, target) in logits.chunks_mut(call.ty("logits")?.width()).zip(targets) {
        softmax(row);
        for (class, share) in row.iter_mut().enumerate() {
            *share = target.map_or(0.0, |target| factor * (*share - f64::from(class == target)));
        }
    }
    call.result(logits)
}

fn norm_grad(call: &Call) -> Result<Vec<Tensor>> {
    let norm = Norm::of(call)?;
    let x = call.numbers("x")?;
    let mut gradient = call.numbers("gradient")?;
    for group in super::reduction::groups(call.ty("x")?, &norm.axes) {
        let mean =
            |term: &dyn Fn(usize) -> f64| group.iter().map(|&at| term(at)).sum::<f64>() / group.len() as f64;
        let (centre, drift) =
            if norm.centred { (mean(&|at| x[at]), mean(&|at| gradient[at])) } else { (0.0, 0.0) };
        let variance = mean(&|at| (x[at] - centre).powi(2)) + norm.epsilon;
        let along = mean(&|at| gradient[at] * (x[at] - centre)) / variance;
        for &at in group.iter() {
            gradient[at] = (gradient[at] - drift - along * (x[at] - centre)) / variance.sqrt()
        }
    }
    call.result(gradient)
}

/// Adds the updates to `data`, which holds the operand of that name.
pub fn scatter_into(call: &Call, data: &mut [f32]) -> Result<()> {
    let ty = call.ty("data")?;
    let indices = call.integers("indices")?;
    let updates = call.tensor("updates")?.to_f32();
    let (_, extent, run) = shape::around(&ty.shape, shape::axis(call.integer_or("axis", 0)?, ty.rank())?);
    for (position, update) in updates.chunks(run.max(1)).enumerate() {
        let index = indices[position % indices.len()];
        ensure!(
            (-(extent as i64)..extent as i64).contains(&index),
            "the index {index} is outside an axis of {extent} elements"
        );
        let start = (position / indices.len() * extent + index.rem_euclid(extent as i64) as usize) * run;
        for (sum, update) in data[start..].iter_mut().zip(update) {
            *sum += update;
        }
    }
    Ok(())
}

pub(super) fn scatter_add(call: &Call) -> Result<Vec<Tensor>> {
    let data = call.tensor("data")?.cast(DType::Fp32);
    let mut sums = data.to_f32().into_owned();
    scatter_into(call, &mut sums)?;
    Ok(vec![Tensor::new(data.shape(), sums)])
}
