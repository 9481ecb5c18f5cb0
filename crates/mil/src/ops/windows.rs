//! Pooling, and the unfolding that turns a convolution into a matrix product so that it can be trained.

use super::convolution::{Conv, Window};
use super::decomposition::{self, Decomposer};
use super::{Call, OpDef, Param, attribute, option, tensor, volume};
use crate::{OpKind, Result, Tensor, TensorType, ValueId, args, ensure};

macro_rules! window_params {
    ($($extra:expr),*) => {{
        const PARAMS: &[Param] = &[
            tensor("x"), attribute("kernel_sizes"), option("strides"), option("pad_type"), option("pad"),
            $($extra),*
        ];
        PARAMS
    }};
}

pub(super) const MAX_POOL: OpDef = OpDef::new(window_params![option("ceil_mode")], pool_type, pool)
    .decomposed_when(volume::is_volume, volume::pool);

pub(super) const AVG_POOL: OpDef =
    OpDef::new(window_params![option("ceil_mode"), option("exclude_padding_from_average")], pool_type, pool)
        .decomposed_when(volume::is_volume, volume::pool);

pub(super) const L2_POOL: OpDef = OpDef::composite(window_params![option("ceil_mode")], l2_pool);

/// Not MIL's: the gradient at `x` of the pooling op that `of` names.
pub(super) const POOL_GRAD: OpDef = OpDef::new(
    window_params![
        option("ceil_mode"),
        option("exclude_padding_from_average"),
        tensor("gradient"),
        attribute("of")
    ],
    |call| call.check_optional("gradient", &pool_type(call)?[0].shape).and(super::like_float_x(call)),
    pool_grad,
);

/// Not MIL's: what each output position of a convolution sees, as `[groups, batch * positions, patch]`.
pub(super) const UNFOLD: OpDef =
    OpDef::new(window_params![option("dilations"), option("groups")], unfold_type, unfold);

pub(super) const UNFOLD_GRAD: OpDef = OpDef::new(
    window_params![option("dilations"), option("groups"), tensor("gradient")],
    |call| call.check_optional("gradient", &unfold_type(call)?[0].shape).and(super::like_float_x(call)),
    unfold_grad,
);

pub(super) fn kernel_sizes(call: &Call) -> Result<Vec<usize>> {
    let sizes = call.integers_or("kernel_sizes", vec![0; call.ty("x")?.rank().saturating_sub(2)])?;
    Ok(sizes.into_iter().map(|size| size.max(0) as usize).collect())
}

/// The windows of a pooling op with one or two spatial axes, or of `unfold`.
pub fn geometry(call: &Call) -> Result<Conv> {
    let x = &call.float("x")?.shape;
    let groups = call.positive_or("groups", 1)?;
    ensure!(
        matches!(x.len(), 3 | 4) && x[1] > 0 && x[1].is_multiple_of(groups),
        "`x` {x:?} must be [batch, channels] and one or two more axes"
    );
    let [height, width] = Window::pair(call, &x[2..], &kernel_sizes(call)?)?;
    crate::shape::checked_count(&[height.output, width.output, height.size, width.size])?;
    Ok(Conv { batch: x[0], groups, group_inputs: x[1] / groups, group_outputs: 0, height, width })
}

/// The root of each window's sum of squares, as a mean over windows that are all made whole with zeros.
fn l2_pool(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let call = s.call;
    let x = s.get("x")?;
    let shape = s.shape(x);
    let sizes = kernel_sizes(&call)?;
    ensure!(shape.len() >= 3, "`x` {shape:?} must be [batch, channels] and up to three more axes");
    let margins = |window: &Window| {
        let needed = (window.output - 1) * window.stride + window.size;
        [window.pad_before, needed.saturating_sub(window.pad_before + window.input)]
    };
    let pad: Vec<_> = Window::all(&call, &shape[2..], &sizes)?.iter().flat_map(margins).collect();
    let squares = s.unary(OpKind::Square, x)?;
    let strides = s.optional("strides")?;
    let mean = s.op(
        OpKind::AvgPool,
        args![x = squares, kernel_sizes = &sizes[..], strides = strides, pad_type = "custom", pad = &pad[..]],
    )?;
    let root = s.unary(OpKind::Sqrt, mean)?;
    Ok(vec![s.with(OpKind::Mul, root, sizes.iter().map(|&size| size as f64).product::<f64>().sqrt())?])
}

/// What the sum at an output position of `avg_pool` is divided by. An overhang under `ceil_mode` never counts.
pub fn divisor(conv: &Conv, position: usize, skips_padding: bool) -> usize {
    let counted = |window: Window, position: usize| {
        let start = position * window.stride;
        let end = window.pad_before + window.input;
        let (first, last) =
            if skips_padding { (window.pad_before, end) } else { (0, end + window.pad_after) };
        (start + window.size).min(last).saturating_sub(start.max(first))
    };
    counted(conv.height, position / conv.width.output) * counted(conv.width, position % conv.width.output)
}

fn pool_type(call: &Call) -> Result<Vec<TensorType>> {
    if volume::is_volume(call) {
        return decomposition::types(call);
    }
    let x = call.ty("x")?;
    let Conv { height, width, .. } = geometry(call)?;
    Ok(vec![x.with_shape([&x.shape[..2], &[height.output, width.output][4 - x.rank()..]].concat())])
}

/// Calls `visit` with an output's index, an input's index and that input's share in the output.
fn pool_shares(call: &Call, mut visit: impl FnMut(usize, usize, f32)) -> Result<()> {
    let conv = geometry(call)?;
    let x = call.tensor("x")?.to_f32();
    let takes_largest = call.forward_kind()? == OpKind::MaxPool;
    let skips_padding = call.flag("exclude_padding_from_average")?;
    let sources = conv.sources();
    let plane = conv.height.input * conv.width.input;
    for (index, inputs) in x.chunks_exact(plane).enumerate() {
        for (position, window) in sources.chunks_exact(conv.taps()).enumerate() {
            let output = index * conv.positions() + position;
            let seen = window.iter().flatten().copied();
            if takes_largest {
                let largest = seen.reduce(|best, next| {
                    if inputs[next] > inputs[best] || inputs[next].is_nan() { next } else { best }
                });
                for input in largest.into_iter() {
                    visit(output, index * plane + input, 1.0);
                }
            } else {
                let share = (divisor(&conv, position, skips_padding) as f32).recip();
                for input in seen {
                    visit(output, index * plane + input, share);
                }
            }
        }
    }
    Ok(())
}

fn pool(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.tensor("x")?.to_f32();
    let mut result = vec![0f32; call.result_type().count()];
    pool_shares(call, |output, input, share| result[output] += share * x[input])?;
    Ok(vec![Tensor::new(call.result_type().shape.clone(), result)])
}

fn pool_grad(call: &Call) -> Result<Vec<Tensor>> {
    let gradient = call.tensor("gradient")?.to_f32();
    let mut result = vec![0f32; call.result_type().count()];
    pool_shares(call, |output, input, share| result[input] += share * gradient[output])?;
    Ok(vec![Tensor::new(call.result_type().shape.clone(), result)])
}

fn unfold_type(call: &Call) -> Result<Vec<TensorType>> {
    let conv = geometry(call)?;
    Ok(vec![call.ty("x")?.with_shape([conv.groups, conv.batch * conv.positions(), conv.patch_length()])])
}

/// Calls `visit` with each unfolded element's index and the index in `x` that it comes from.
fn unfolded(conv: &Conv, mut visit: impl FnMut(usize, usize)) {
    let sources = conv.sources();
    let size = conv.positions() * conv.patch_length();
    for (block, (group, item)) in
        (0..conv.groups).flat_map(|group| (0..conv.batch).map(move |item| (group, item))).enumerate()
    {
        conv.for_patches(&sources, item, group, |patch, input| visit(block * size + patch, input));
    }
}

fn unfold(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.tensor("x")?.to_f32();
    let mut result = vec![0f32; call.result_type().count()];
    unfolded(&geometry(call)?, |patch, input| result[patch] = x[input]);
    Ok(vec![Tensor::new(call.result_type().shape.clone(), result)])
}

fn unfold_grad(call: &Call) -> Result<Vec<Tensor>> {
    let gradient = call.tensor("gradient")?.to_f32();
    let mut result = vec![0f32; call.result_type().count()];
    unfolded(&geometry(call)?, |patch, input| result[input] += gradient[patch]);
    Ok(vec![Tensor::new(call.result_type().shape.clone(), result)])
}
