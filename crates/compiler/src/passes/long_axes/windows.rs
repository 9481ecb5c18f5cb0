//! Convolutions, pools and upsampling along a folded axis. Each row of the result is made from one frame of the input.

use anekit_mil::ops::compressed::Compressed;
use anekit_mil::ops::convolution::{Conv, Window};
use anekit_mil::ops::{Call, resize, windows};
use anekit_mil::{Arg, OpKind, Result, ValueId, args};

use super::Folder;
use super::rows::{Frames, ROW};
use crate::rules::MAX_EXTENT;

/// An op whose window moves along just one axis.
pub struct Sliding {
    axis: usize,
    /// For a transposed convolution, that of its adjoint, whose input is the op's result.
    window: Window,
}

impl Sliding {
    pub fn of(call: &Call) -> Option<Self> {
        let Conv { height, width, .. } = match call.op.kind {
            OpKind::Conv => Conv::of(call).ok()?,
            OpKind::ConvTranspose => Conv::of_transposed(call).ok()?,
            OpKind::MaxPool | OpKind::AvgPool => windows::geometry(call).ok()?,
            _ => return None,
        };
        let is_flat = |window: Window| window.input == 1 && window.is_pointwise() && window.pad_before == 0;
        match (is_flat(height), is_flat(width)) {
            (true, _) => Some(Self { axis: call.result_type().rank() - 1, window: width }),
            (_, true) => Some(Self { axis: 2, window: height }),
            _ => None,
        }
    }

    pub fn lengths(&self) -> [usize; 2] {
        [self.window.input, self.window.output]
    }

    /// The longest that lowering makes the axis, with its padding and in whole strides.
    pub fn span(&self) -> usize {
        let Window { input, pad_before, pad_after, stride, .. } = self.window;
        (pad_before + input + pad_after).next_multiple_of(stride)
    }
}

/// How many strides a row has, if a frame of them and of `extra` positions is to fit any chip.
fn strides_in_row(stride: usize, extra: usize) -> Option<usize> {
    let most = MAX_EXTENT.checked_sub(extra)? / stride;
    Some(ROW.min(1 << most.checked_ilog2()?))
}

impl Folder<'_> {
    pub(super) fn slide(&mut self, call: &Call) -> Result<bool> {
        let Some(Sliding { axis, window }) = Sliding::of(call).filter(|sliding| sliding.span() > MAX_EXTENT)
        else {
            return Ok(false);
        };
        let Some(steps) = strides_in_row(window.stride, 2 * window.stride + window.reach()) else {
            return Ok(false);
        };
        let last = (window.output - 1) * window.stride + window.reach();
        let sees_end = last > window.pad_before + window.input;
        let is_padded = sees_end || window.pad_before > 0;
        let rows = match call.op.kind {
            OpKind::ConvTranspose => match self.transposed(call, axis, window)? {
                Some(rows) => rows,
                None => return Ok(false),
            },
            // Zeros are no padding for these.
            OpKind::MaxPool if is_padded => return Ok(false),
            OpKind::AvgPool if is_padded && call.flag("exclude_padding_from_average")? => return Ok(false),
            OpKind::AvgPool if last > window.pad_before + window.input + window.pad_after => {
                return Ok(false);
            }
            _ => {
                let frames = Frames {
                    start: -(window.pad_before as isize),
                    step: steps * window.stride,
                    width: (steps - 1) * window.stride + window.reach(),
                    count: window.output.div_ceil(steps),
                };
                self.on_frames(call, axis, window, frames, sees_end, [0, 0])?
            }
        };
        let rows = self.with_width(rows, 2, ROW, call.result_type().shape[axis].div_ceil(ROW))?;
        self.define(call, rows, axis, 1)
    }

    /// A row of the result takes the inputs under it, and those of its neighbours whose kernels reach into it.
    fn transposed(&mut self, call: &Call, axis: usize, adjoint: Window) -> Result<Option<ValueId>> {
        let Window { stride, pad_before, .. } = adjoint;
        let reach = adjoint.reach();
        let before = (reach - 1).saturating_sub(pad_before) / stride;
        let after = (pad_before + stride.saturating_sub(reach)).div_ceil(stride);
        let Some(steps) = strides_in_row(stride, (before + after + 1) * stride + reach) else {
            return Ok(None);
        };
        let width = before + steps + after;
        let count = adjoint.input.div_ceil(steps * stride);
        let frames = Frames { start: -(before as isize), step: steps, width, count };
        let front = pad_before + before * stride;
        let back = (width - 1) * stride + reach - front - steps * stride;
        self.on_frames(call, axis, adjoint, frames, true, [front, back]).map(Some)
    }

    /// The op on `[batch, channels, frames, width]`, with a window of height 1.
    fn on_frames(
        &mut self,
        call: &Call,
        axis: usize,
        window: Window,
        frames: Frames,
        sees_end: bool,
        [front, back]: [usize; 2],
    ) -> Result<ValueId> {
        let mut x = self.signal(call.id("x")?, axis)?;
        if sees_end {
            x = self.clear(x)?;
        }
        let shape = &call.ty("x")?.shape;
        let framed = self.frames(x, frames)?;
        let framed = self.editor.reshape(framed, &[shape[0], shape[1], frames.count, frames.width])?;
        let mut args =
            args![x = framed, strides = [1, window.stride], pad_type = "custom", pad = [0, 0, front, back]];
        match call.op.arg("weight") {
            Some(weight) => {
                if let Some(bias) = call.op.arg("bias") {
                    self.make_whole(bias)?;
                }
                let weight = self.flat_kernel(weight, window.size)?;
                args.extend(args![
                    weight = weight,
                    dilations = [1, window.dilation],
                    output_shape = Arg::Absent
                ]);
            }
            None => args.extend(args![kernel_sizes = [1, window.size], ceil_mode = Arg::Absent]),
        }
        self.editor.like(call.op, args)
    }

    fn flat_kernel(&mut self, weight: ValueId, size: usize) -> Result<ValueId> {
        self.make_whole(weight)?;
        let shape = [&self.source.ty(weight).shape[..2], &[1, size]].concat();
        let is_computed = self.source.constant(weight).is_none();
        if is_computed && let Some(compressed) = Compressed::of(self.source, weight) {
            let (kind, args) = compressed.reshape(&shape).definition();
            return self.editor.op(kind, args);
        }
        self.editor.reshape(weight, &shape)
    }

    /// Repeats each position of the last axis.
    pub(super) fn upsample(&mut self, call: &Call) -> Result<bool> {
        let source = call.id("x")?;
        let shape = &call.ty("x")?.shape;
        let result = &call.result_type().shape;
        let axis = shape.len() - 1;
        let is_long = [source, call.op.results[0]].iter().any(|&value| self.long_axis(value) == Some(axis));
        if !is_long || shape[..axis] != result[..axis] {
            return Ok(false);
        }
        let times = result[axis] / shape[axis];
        let repeats = |(_, taps): &(usize, Vec<resize::Tap>)| {
            taps.len() == times * shape[axis]
                && taps.iter().enumerate().all(|(place, tap)| tap.low == place / times)
        };
        if times == 0 || !resize::taps(call)?.last().is_some_and(repeats) {
            return Ok(false);
        }
        let Some(steps) = strides_in_row(times, 0) else { return Ok(false) };
        let x = self.signal(source, axis)?;
        let count = x.length.div_ceil(steps);
        let narrow = self.with_width(x.rows, axis, steps, count)?;
        let narrow = self.editor.reshape(narrow, &[1, shape[..axis].iter().product(), count, steps])?;
        let args = args![x = narrow, scale_factor_height = 1, scale_factor_width = times];
        let wide = self.editor.op(OpKind::UpsampleNearestNeighbor, args)?;
        let rows = self.with_width(wide, 2, ROW, result[axis].div_ceil(ROW))?;
        self.define(call, rows, axis, 1)
    }
}
