//! Convolution and pooling in three dimensions, decomposed into two so that every device's kernels serve.

use super::Call;
use super::convolution::{Window, check_channels};
use super::decomposition::Decomposer;
use crate::{Arg, OpKind, Result, ValueId, args, ensure};

/// The deepest kernel; each of its planes becomes a convolution.
const MAX_DEPTH: usize = 1024;

pub(super) fn is_volume(call: &Call) -> bool {
    call.ty("x").is_ok_and(|x| x.rank() == 5)
}

fn geometry_args(windows: [Window; 2]) -> Vec<(&'static str, Arg)> {
    let margins = windows.map(|window| [window.pad_before, window.pad_after]);
    args![strides = windows.map(|window| window.stride), pad_type = "custom", pad = margins.as_flattened()]
}

/// A sum over the kernel's planes, with the depth moved into the batch.
pub(super) fn conv(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let call = s.call;
    let x = s.get("x")?;
    let weight = s.get("weight")?;
    let is_transposed = call.op.kind == OpKind::ConvTranspose;
    let shape = s.shape(x);
    let kernel = s.shape(weight);
    let (groups, outputs) = check_channels(&call, is_transposed)?;
    let windows = if is_transposed {
        Window::transposed(&call, &shape[2..], &kernel[2..])?
    } else {
        Window::all(&call, &shape[2..], &kernel[2..])?
    };
    let depth = windows[0];
    let plane = [windows[1], windows[2]];
    ensure!(depth.size <= MAX_DEPTH, "the kernel is {} deep; the limit is {MAX_DEPTH}", depth.size);
    let sizes =
        [depth, plane[0], plane[1]].map(|window| if is_transposed { window.input } else { window.output });
    let batch = shape[0];
    let channels = shape[1];
    crate::shape::checked_count(&[batch, outputs, sizes[0], sizes[1], sizes[2]])?;
    let x = s.shuffle(x, &shape, &[0, 2, 1, 3, 4], &[batch, shape[2], channels * shape[3] * shape[4]])?;
    let (x, step) = if is_transposed {
        (spaced(s, x, depth)?, 1)
    } else {
        (s.pad(x, 1, depth.pad_before, depth.pad_after)?, depth.stride)
    };
    let mut sum = None;
    for tap in 0..depth.size {
        let planes = s.every(x, 1, tap * depth.dilation, step, sizes[0])?;
        let planes = s.reshape(planes, &[batch * sizes[0], channels, shape[3], shape[4]])?;
        let weight = s.narrow(weight, 2, if is_transposed { depth.size - 1 - tap } else { tap }, 1)?;
        let weight = s.reshape(weight, &[kernel[0], kernel[1], kernel[3], kernel[4]])?;
        let mut operands = geometry_args(plane);
        operands.extend(args![
            x = planes,
            weight = weight,
            bias = if tap == 0 { s.optional("bias")? } else { None },
            groups = groups,
            dilations = plane.map(|window| window.dilation),
            output_shape = is_transposed.then_some([batch * sizes[0], outputs, sizes[1], sizes[2]]),
        ]);
        let term = s.op(call.op.kind, operands)?;
        sum = Some(sum.map_or(Ok(term), |sum| s.binary(OpKind::Add, sum, term))?);
    }
    let sum = sum.expect("a kernel is not empty");
    let parts = [batch, sizes[0], outputs, sizes[1] * sizes[2]];
    Ok(vec![s.shuffle(sum, &parts, &[0, 2, 1, 3], &[batch, outputs, sizes[0], sizes[1], sizes[2]])?])
}

/// Puts zeros between and around the planes of `[batch, depth, rest]`, so that the flipped kernel slides by 1.
fn spaced(s: &mut Decomposer, x: ValueId, depth: Window) -> Result<ValueId> {
    let shape = s.shape(x);
    let overhang = (depth.size - 1) * depth.dilation;
    let apart = s.reshape(x, &[shape[0], shape[1], 1, shape[2]])?;
    let apart = s.pad(apart, 2, 0, depth.stride - 1)?;
    let apart = s.reshape(apart, &[shape[0], shape[1] * depth.stride, shape[2]])?;
    let after = (depth.pad_before + depth.input).saturating_sub(shape[1] * depth.stride);
    let padded = s.pad(apart, 1, overhang, after)?;
    s.narrow(padded, 1, depth.pad_before, depth.input + overhang)
}

/// Pools each plane and then along the depth, which comes to the same for maxima and for means.
pub(super) fn pool(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let call = s.call;
    let x = s.get("x")?;
    let shape = s.shape(x);
    let windows = Window::all(&call, &shape[2..], &super::windows::kernel_sizes(&call)?)?;
    let pass = |s: &mut Decomposer, x, view: [usize; 4], windows: [Window; 2]| {
        let mut operands = geometry_args(windows);
        operands.extend(args![
            x = s.reshape(x, &view)?,
            kernel_sizes = windows.map(|window| window.size),
            ceil_mode = s.optional("ceil_mode")?,
            exclude_padding_from_average = s.optional("exclude_padding_from_average")?,
        ]);
        s.op(call.op.kind, operands)
    };
    let [depth, height, width] = [0, 1, 2].map(|axis| windows[axis].output);
    let planes = pass(s, x, [shape[0], shape[1] * shape[2], shape[3], shape[4]], [windows[1], windows[2]])?;
    let pooled =
        pass(s, planes, [shape[0], shape[1], shape[2], height * width], [windows[0], Window::POINT])?;
    Ok(vec![s.reshape(pooled, &[shape[0], shape[1], depth, height, width])?])
}
