//! Normalisations.

use anekit_mil::{DType, OpKind, Result, args, ensure, shape};

use super::{Definition, Node, Value, op, several};

const EPSILON: f64 = 1e-5;
/// Each channel of an LRN's window is one more addition. Real models have 3 to 9.
const WIDEST_RESPONSE: usize = 1024;
const LAST_AXES: &str = "axis epsilon stash_type";

pub const OPS: &[Definition] = &[
    several("LayerNormalization", 3, LAST_AXES, layer),
    op("RMSNormalization", 2, LAST_AXES, |node| {
        over_last_axes(node, OpKind::RmsNorm, node.input(0)?, node.input(1)?, None)
    }),
    op("SimplifiedLayerNormalization", 2, LAST_AXES, |node| {
        over_last_axes(node, OpKind::RmsNorm, node.input(0)?, node.input(1)?, None)
    }),
    several("BatchNormalization", 5, "epsilon momentum spatial training_mode", batch).in_fp32(),
    op("InstanceNormalization", 3, "epsilon", |node| grouped(node, node.input(0)?.shape_from_rank(2)?[1])),
    op("GroupNormalization", 3, "epsilon num_groups stash_type", |node| {
        grouped(node, node.count("num_groups", None)?)
    }),
    op("MeanVarianceNormalization", 1, "across_channels axes epsilon normalize_variance", |node| {
        let x = node.input(0)?;
        let usual = if node.flag("across_channels", false)? { vec![0, 1, 2, 3] } else { vec![0, 2, 3] };
        let mut axes = shape::axes(&node.ints("axes")?.unwrap_or(usual), x.rank())?;
        if axes.is_empty() {
            axes.extend(0..x.rank());
        }
        let (mean, variance) = moments(x, &axes)?;
        if !node.flag("normalize_variance", true)? {
            return x.sub(mean);
        }
        x.sub(mean)?.div(variance.sqrt()?.add(node.float("epsilon", 1e-9)?)?)
    })
    .in_fp32(),
    op("LpNormalization", 1, "axis p", |node| {
        let x = node.input(0)?;
        let order = node.int("p", 2)?;
        ensure!(matches!(order, 1 | 2), "`p` must be 1 or 2, not {order}");
        let norm = x.reduce(
            if order == 1 { OpKind::ReduceL1Norm } else { OpKind::ReduceL2Norm },
            &[x.axis(node.int("axis", -1)?)?],
        )?;
        x.div(norm.only_where(norm.differs(0.0)?, 1.0)?)
    }),
    op("LRN", 1, "alpha beta bias size", local_response).in_fp32().limited("`size` up to 1,024"),
];

pub fn moments<'a>(x: Value<'a>, axes: &[usize]) -> Result<(Value<'a>, Value<'a>)> {
    let mean = x.reduce(OpKind::ReduceMean, axes)?;
    Ok((mean, x.sub(mean)?.square()?.reduce(OpKind::ReduceMean, axes)?))
}

fn last_axes(node: Node, x: Value) -> Result<Vec<usize>> {
    Ok((x.axis(node.int("axis", -1)?)?..x.rank()).collect())
}

fn over_last_axes<'a>(
    node: Node<'a>,
    kind: OpKind,
    x: Value<'a>,
    scale: Value<'a>,
    shift: Option<Value<'a>>,
) -> Result<Value<'a>> {
    let axes = last_axes(node, x)?;
    let epsilon = node.float("epsilon", EPSILON)? as f32;
    let fits = |factor: Value| factor.ty() == x.ty().with_shape(&x.shape()[axes[0]..]);
    if fits(scale) && shift.is_none_or(fits) {
        return x.apply(kind, args![axes = &axes[..], epsilon = epsilon, gamma = scale, beta = shift]);
    }
    x.apply(kind, args![axes = &axes[..], epsilon = epsilon])?
        .cast(scale.dtype())?
        .mul(scale)?
        .add_optional(shift)
}

fn layer(node: Node) -> Result<Vec<Value>> {
    let [x, scale] = node.inputs()?;
    let mut results = vec![over_last_axes(node, OpKind::LayerNorm, x, scale, node.optional(2)?)?];
    if node.wants(1) || node.wants(2) {
        let (mean, variance) = moments(x.cast(DType::Fp32)?, &last_axes(node, x)?)?;
        let inverse =
            variance.apply(OpKind::Rsqrt, args![epsilon = node.float("epsilon", EPSILON)? as f32])?;
        let dtype = node.dtype("stash_type")?.unwrap_or(DType::Fp32);
        results.extend([mean.cast(dtype)?, inverse.cast(dtype)?]);
    }
    Ok(results)
}

fn batch(node: Node) -> Result<Vec<Value>> {
    let [x, scale, shift, mean, variance] = node.inputs()?;
    let epsilon = node.float("epsilon", EPSILON)?;
    let channel = usize::from(x.rank() > 1);
    let normalize = |mean: Value<'_>, variance: Value<'_>| {
        let [mean, variance] = [mean, variance].map(|value| node.emitter.value(value.id));
        let factor = scale.div(variance.add(epsilon)?.sqrt()?)?;
        let offset = shift.sub(mean.mul(factor)?)?;
        if !node.flag("spatial", true)? {
            // Each element of an item has statistics of its own.
            return x.mul(factor)?.add(offset);
        }
        x.mul(factor.along(channel, x.rank())?)?.add(offset.along(channel, x.rank())?)
    };
    if !node.flag("training_mode", false)? {
        return Ok(vec![normalize(mean, variance)?]);
    }
    let (own_mean, own_variance) = moments(x, &(0..x.rank()).filter(|&axis| axis != 1).collect::<Vec<_>>())?;
    let own_mean = own_mean.flatten()?;
    let own_variance = own_variance.flatten()?;
    let momentum = node.float("momentum", 0.9)?;
    Ok(vec![
        normalize(own_mean, own_variance)?,
        mean.mul(momentum)?.add(own_mean.mul(1.0 - momentum)?)?,
        variance.mul(momentum)?.add(own_variance.mul(1.0 - momentum)?)?,
    ])
}

/// Opset 18 has a scale for each group, and opset 21 one for each channel.
fn grouped(node: Node, groups: usize) -> Result<Value> {
    let [x, scale, shift] = node.inputs()?;
    let own = x.shape_from_rank(2)?;
    ensure!(
        groups > 0 && own[1].is_multiple_of(groups),
        "{own:?} does not split into {groups} groups of channels"
    );
    let factors = if node.has("num_groups") && node.opset < 21 { groups } else { own[1] };
    ensure!(
        scale.count() == factors && shift.count() == factors,
        "the scale and the bias must have {factors} elements"
    );
    let length = own[1..].iter().product::<usize>() / groups;
    let args = args![axes = [2], epsilon = node.float("epsilon", EPSILON)? as f32];
    let normalized = x.reshape(&[own[0], groups, length])?.apply(OpKind::LayerNorm, args)?;
    let normalized = if factors == own[1] { normalized.reshape(&own)? } else { normalized };
    normalized.mul(scale.along(1, normalized.rank())?)?.add(shift.along(1, normalized.rank())?)?.reshape(&own)
}

fn local_response(node: Node) -> Result<Value> {
    let x = node.input(0)?;
    let size = node.count("size", None)?;
    let channels = x.shape_from_rank(2)?[1];
    ensure!(size <= WIDEST_RESPONSE, "its `size` is {size}; the limit is {WIDEST_RESPONSE}");
    // A window that reaches past every channel only adds more zeros.
    let [before, after] = [(size - 1) / 2, size / 2].map(|reach| reach.min(channels.saturating_sub(1)));
    let squares = x.square()?.extend(1, [before, after], 0.0)?;
    let sum = (1..=before + after).try_fold(squares.narrow(1, 0, channels)?, |sum, start| {
        sum.add(squares.narrow(1, start, channels)?)
    })?;
    let divisor = sum.mul(node.float("alpha", 1e-4)? / size as f64)?.add(node.float("bias", 1.0)?)?;
    x.div(divisor.pow(node.float("beta", 0.75)?)?)
}
