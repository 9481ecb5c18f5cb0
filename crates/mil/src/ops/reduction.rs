//! Ops that combine the elements along axes: reductions, softmax and norms.

use super::elementwise::{maximum, minimum};
use super::{Call, OpDef, Param, like_float_x, number, option, tensor};
use crate::{OpKind, Result, Tensor, TensorType, ensure, shape};

/// A reduction of floats, and its exact form if it has one for integers.
macro_rules! reduction {
    ($floats:expr, $integers:expr) => {
        OpDef::new(&[tensor("x"), option("axes"), option("keep_dims")], reduced_type, |call| {
            reduce(call, $floats, $integers)
        })
    };
}

pub(super) const NORM_EPSILON: Param = number("epsilon", 1e-5);

type Exact = fn(&[i128]) -> Option<i128>;

pub(super) const REDUCE_SUM: OpDef =
    reduction!(|group| group.iter().sum(), Some(|group| Some(group.iter().sum())));

pub(super) const REDUCE_MEAN: OpDef =
    reduction!(mean, Some(|group| group.iter().sum::<i128>().checked_div(group.len() as i128)));

pub(super) const REDUCE_PROD: OpDef = reduction!(
    |group| group.iter().product(),
    Some(|group| Some(group.iter().fold(1, |product, &x| product.wrapping_mul(x))))
);

pub(super) const REDUCE_MAX: OpDef = reduction!(largest, Some(|group| group.iter().copied().max()));

pub(super) const REDUCE_MIN: OpDef = reduction!(
    |group| group.iter().copied().fold(f64::INFINITY, minimum),
    Some(|group| group.iter().copied().min())
);

pub(super) const REDUCE_L2_NORM: OpDef =
    reduction!(|group| group.iter().map(|x| x * x).sum::<f64>().sqrt(), None);
pub(super) const REDUCE_LOG_SUM_EXP: OpDef = reduction!(log_sum_exp, None);

pub(super) const SOFTMAX: OpDef = OpDef::new(
    &[tensor("x"), option("axis")],
    |call| softmax_axis(call).and(like_float_x(call)),
    |call| map_groups(call, &[softmax_axis(call)?], softmax),
);

pub(super) const LAYER_NORM: OpDef = OpDef::new(
    &[tensor("x"), option("axes"), tensor("gamma").optional(), tensor("beta").optional(), NORM_EPSILON],
    norm_type,
    norm,
);

/// Not MIL's: `x / sqrt(mean(x^2) + epsilon) * gamma`, kept whole so that lowering can pick a safe form.
pub(super) const RMS_NORM: OpDef =
    OpDef::new(&[tensor("x"), option("axes"), tensor("gamma").optional(), NORM_EPSILON], norm_type, norm);

/// The op's `axes` in ascending order; all of them by default.
pub fn axes(call: &Call) -> Result<Vec<usize>> {
    let rank = call.ty("x")?.rank();
    let mut axes =
        if call.has("axes") { shape::axes(&call.integers("axes")?, rank)? } else { (0..rank).collect() };
    axes.sort_unstable();
    Ok(axes)
}

pub fn softmax_axis(call: &Call) -> Result<usize> {
    shape::axis(call.integer_or("axis", -1)?, call.ty("x")?.rank())
}

/// For each position on the other axes, the indices of the elements along `axes`.
pub fn groups(ty: &TensorType, axes: &[usize]) -> Vec<Vec<usize>> {
    let strides = shape::strides(&ty.shape);
    let offsets = |inside: bool| {
        let chosen = (0..ty.rank()).filter(|axis| axes.contains(axis) == inside);
        let (extents, strides): (Vec<_>, Vec<_>) = chosen.map(|axis| (ty.shape[axis], strides[axis])).unzip();
        (0..extents.iter().product())
            .map(|index| shape::offset(index, &extents, &strides) as usize)
            .collect::<Vec<_>>()
    };
    let members = offsets(true);
    offsets(false).into_iter().map(|first| members.iter().map(|member| first + member).collect()).collect()
}

fn mean(group: &[f64]) -> f64 {
    group.iter().sum::<f64>() / group.len() as f64
}

fn largest(group: &[f64]) -> f64 {
    group.iter().copied().fold(f64::NEG_INFINITY, maximum)
}

fn log_sum_exp(group: &[f64]) -> f64 {
    let top = largest(group);
    if top.is_finite() { top + group.iter().map(|x| (x - top).exp()).sum::<f64>().ln() } else { top }
}

fn reduce(call: &Call, floats: fn(&[f64]) -> f64, integers: Option<Exact>) -> Result<Vec<Tensor>> {
    let x = call.tensor("x")?;
    let groups = groups(call.ty("x")?, &axes(call)?);
    if let Some(exact) = integers
        && !x.dtype().is_float()
    {
        // An empty group has the float's answer, brought into range: the lowest integer for a maximum.
        let (low, high) = x.dtype().integer_range().into_inner();
        let of_nothing = (floats(&[]) as i128).clamp(low, high);
        let members = |group: &Vec<usize>| group.iter().map(|&at| x.integer(at)).collect::<Vec<_>>();
        return call.exact_result(groups.iter().map(|group| exact(&members(group)).unwrap_or(of_nothing)));
    }
    let numbers = x.to_f64();
    call.result(groups.iter().map(|group| floats(&group.iter().map(|&at| numbers[at]).collect::<Vec<_>>())))
}

pub(super) fn softmax(group: &mut [f64]) {
    let top = largest(group);
    for x in group.iter_mut() {
        *x = (*x - top).exp();
    }
    let total: f64 = group.iter().sum();
    for x in group.iter_mut() {
        *x /= total;
    }
}

fn reduced_type(call: &Call) -> Result<Vec<TensorType>> {
    let x = call.ty("x")?;
    let axes = axes(call)?;
    let keep = call.flag("keep_dims")?;
    let extent = |axis| if axes.contains(&axis) { keep.then_some(1) } else { Some(x.shape[axis]) };
    Ok(vec![x.with_shape((0..x.rank()).filter_map(extent).collect::<Vec<_>>())])
}

fn map_groups(call: &Call, axes: &[usize], update: impl Fn(&mut [f64])) -> Result<Vec<Tensor>> {
    let mut numbers = call.numbers("x")?;
    for group in groups(call.ty("x")?, axes) {
        let mut members: Vec<_> = group.iter().map(|&at| numbers[at]).collect();
        update(&mut members);
        for (at, number) in group.into_iter().zip(members) {
            numbers[at] = number;
        }
    }
    call.result(numbers)
}

/// The settings of a `layer_norm` or an `rms_norm`.
pub struct Norm {
    pub axes: Vec<usize>,
    /// The mean is subtracted first.
    pub centred: bool,
    pub epsilon: f64,
}

impl Norm {
    pub fn of(call: &Call) -> Result<Self> {
        let epsilon = call.number("epsilon")?;
        ensure!(epsilon >= 0.0, "`epsilon` cannot be {epsilon}");
        Ok(Self { axes: axes(call)?, centred: call.forward_kind()? == OpKind::LayerNorm, epsilon })
    }
}

fn norm_type(call: &Call) -> Result<Vec<TensorType>> {
    let x = call.float("x")?;
    let normalised: Vec<_> = Norm::of(call)?.axes.iter().map(|&axis| x.shape[axis]).collect();
    call.check_optional("gamma", &normalised)?;
    call.check_optional("beta", &normalised)?;
    Ok(vec![x.clone()])
}

fn norm(call: &Call) -> Result<Vec<Tensor>> {
    let norm = Norm::of(call)?;
    let x = call.ty("x")?;
    let length = norm.axes.iter().map(|&axis| x.shape[axis]).product();
    let gamma = call.numbers_or("gamma", 1.0, length)?;
    let beta = call.numbers_or("beta", 0.0, length)?;
    map_groups(call, &norm.axes, |group| {
        let centre = if norm.centred { mean(group) } else { 0.0 };
        let variance = group.iter().map(|x| (x - centre).powi(2)).sum::<f64>() / length as f64;
        for (index, x) in group.iter_mut().enumerate() {
            *x = (*x - centre) / (variance + norm.epsilon).sqrt() * gamma[index] + beta[index];
        }
    })
}
