//! Convolutions of every kind, as plain ones whose kernels every chip takes.

use anekit_mil::ops::Call;
use anekit_mil::ops::convolution::{Conv, Window};
use anekit_mil::{OpKind, Result, Tensor, ValueId, args};

use super::Lowerer;
use super::kernel::Kernel;
use super::layout::Layout;
use super::linear::{Bounded, point};
use super::storage::Storage;
use crate::estimate::is_in_notch;
use crate::features::STREAMING_NOTCH;
use crate::witness::{
    LARGEST_DILATED_KERNEL, LARGEST_GROUPED_KERNEL, LARGEST_KERNEL, MOST_DILATION, MOST_PADDING, MOST_STRIDE,
    MOST_TERMS,
};

/// A convolution is split along its inputs in multiples of this many channels.
const CHANNEL_STEP: usize = 64;

impl Lowerer<'_, '_> {
    pub(super) fn conv(&mut self, call: &Call) -> Result<Storage> {
        let conv @ Conv { batch, groups, height, width, .. } = Conv::of(call)?;
        let shape = [groups * conv.group_outputs, conv.group_inputs, height.size, width.size];
        let kernel = self.kernel(call.id("weight")?, shape)?;
        // Nobody has been seen to compile compressed weights in groups.
        let kernel = if groups > 1 { kernel.expanded() } else { kernel };
        let x =
            self.plain_as(call.id("x")?, [batch, groups * conv.group_inputs, height.input, width.input])?;
        let input = self.bounded(call, x, &kernel, shared_axes([height, width]))?;
        let kernel = input.with_own_bias(call, kernel);
        let y = self.scaled_conv(&input, &kernel, [height, width], groups)?;
        Ok(Storage::Plain(if kernel.has_bias() { y } else { self.add_bias(call, y, 1, 0)? }))
    }

    /// Each phase of a stride is a plain convolution by some of the taps, so all are made at once and interleaved.
    pub(super) fn conv_transpose(&mut self, call: &Call) -> Result<Storage> {
        // In the adjoint, a window's input is this op's output.
        let adjoint @ Conv { batch, groups, height, width, .. } = Conv::of_transposed(call)?;
        let inputs = adjoint.group_outputs;
        let outputs = adjoint.group_inputs;
        let kernel = self.kernel(call.id("weight")?, [groups * inputs, outputs, height.size, width.size])?;
        let kernel = kernel.expanded().within_outputs((groups, height, width), true, |weights| {
            let [down, across] = [height, width].map(|window| window.reach().div_ceil(window.stride));
            let spread = phases(&phases(weights, 3, width), 2, height);
            let split = [groups, inputs, outputs, height.stride, down, width.stride, across];
            let by_phase = spread.reshape(split).permute(&[0, 2, 3, 5, 1, 4, 6]);
            by_phase.reshape([groups * outputs * height.stride * width.stride, inputs, down, across])
        });
        let plain = |adjoint: Window| {
            let size = adjoint.reach().div_ceil(adjoint.stride);
            let skipped = (adjoint.pad_before / adjoint.stride).min(size - 1);
            let end = (adjoint.pad_before + adjoint.input)
                .div_ceil(adjoint.stride)
                .max(adjoint.output)
                .max(skipped + 1);
            let pad_before = size - 1 - skipped;
            let pad_after = end - adjoint.output;
            let window =
                Window { output: end - skipped, size, pad_before, pad_after, ..point(adjoint.output) };
            (window, adjoint.pad_before - skipped * adjoint.stride)
        };
        let [(down, top), (across, left)] = [height, width].map(plain);
        let x = self.plain_as(call.id("x")?, [batch, groups * inputs, down.input, across.input])?;
        let input = self.bounded(call, x, &kernel, shared_axes([down, across]))?;
        let y = self.scaled_conv(&input, &kernel, [down, across], groups)?;
        let interleaved = [batch * groups * outputs, down.output, height.stride, across.output, width.stride];
        let y = self.rearrange(
            y,
            &Layout::ordered(&interleaved, &[0, 2, 4, 1, 3]),
            &Layout::plain(interleaved.iter().product()),
        )?;
        let y = self.reshape(
            y,
            [batch, groups * outputs, down.output * height.stride, across.output * width.stride],
        )?;
        let y = self.cut(y, 2, top, height.input)?;
        let y = self.cut(y, 3, left, width.input)?;
        Ok(Storage::Plain(self.add_bias(call, y, 1, 0)?))
    }

    fn scaled_conv(
        &mut self,
        input: &Bounded,
        kernel: &Kernel,
        windows: [Window; 2],
        groups: usize,
    ) -> Result<ValueId> {
        let sums = self.convolve(input.x, kernel, input.scaling.weights, windows, groups)?;
        self.restore(sums, input.scaling.total(), &input.divisors)
    }

    /// Convolves by a kernel of any size, times `scale`.
    pub(super) fn convolve(
        &mut self,
        mut x: ValueId,
        kernel: &Kernel,
        scale: f64,
        windows: [Window; 2],
        groups: usize,
    ) -> Result<ValueId> {
        let mut windows =
            windows.map(|window| if window.size == 1 { Window { dilation: 1, ..window } } else { window });
        let longest = longest_parts(windows, groups);
        let is_unfit =
            |&axis: &usize| windows[axis].size > longest[axis] || windows[axis].stride > MOST_STRIDE;
        let unfit = (0..2).find(is_unfit);
        let overhangs = windows[0].size > windows[0].input;
        let is_padded_widely =
            windows.iter().any(|window| window.pad_before.max(window.pad_after) > MOST_PADDING);
        if unfit.is_none() && !overhangs && !is_padded_widely {
            return self.split_inputs(x, kernel, scale, windows, groups);
        }
        let rule = if unfit == Some(1) { "R-KERNEL-W" } else { "R-KERNEL-H" };
        for (axis, window) in windows.iter_mut().enumerate() {
            x = self.pad_with_zeros(x, axis + 2, [window.pad_before, window.pad_after])?;
            *window = Window { input: self.shape(x)[axis + 2], pad_before: 0, pad_after: 0, ..*window };
        }
        let Some(axis) = unfit else {
            self.repaired(rule, "its input is padded first");
            return self.convolve(x, kernel, scale, windows, groups);
        };
        let whole = windows[axis];
        if whole.size == 1 {
            let seen = self.strided(x, axis + 2, 0, whole.stride, whole.output)?;
            windows[axis] = point(whole.output);
            return self.convolve(seen, kernel, scale, windows, groups);
        }
        if can_fold(whole) {
            self.repaired(rule, "the phases of its stride become channels, which leaves a small kernel");
            return self.fold_strides(x, kernel, scale, windows, groups);
        }
        self.repaired(rule, "it is a sum of convolutions by parts of its kernel");
        let mut parts = Vec::new();
        let most = whole.size.div_ceil(whole.size.div_ceil(longest[axis]));
        for first in (0..whole.size).step_by(most) {
            let part = Window { size: most.min(whole.size - first), ..whole };
            windows[axis] = Window { input: (part.output - 1) * part.stride + part.reach(), ..part };
            let seen = self.cut(x, axis + 2, first * whole.dilation, windows[axis].input)?;
            parts.push(self.convolve(
                seen,
                &kernel.narrow(axis + 2, first, part.size),
                scale,
                windows,
                groups,
            )?);
        }
        self.sum(&parts)
    }

    /// Moves each phase of a stride into channels of its own. Patches, whose stride is their size, leave a 1x1 kernel.
    fn fold_strides(
        &mut self,
        mut x: ValueId,
        kernel: &Kernel,
        scale: f64,
        mut windows: [Window; 2],
        groups: usize,
    ) -> Result<ValueId> {
        let phases = windows.map(|window| if can_fold(window) { window.stride } else { 1 });
        for (axis, window) in windows.iter_mut().enumerate().filter(|(_, window)| can_fold(**window)) {
            let size = window.size.div_ceil(window.stride);
            let input = window.output + size - 1;
            let present = window.input;
            x = self.narrow(x, axis + 2, 0, present.min(input * window.stride))?;
            x = self.pad_with_zeros(x, axis + 2, [0, (input * window.stride).saturating_sub(present)])?;
            *window = Window { input, size, stride: 1, ..*window };
        }
        let [batch, channels, ..] = self.shape(x);
        let [height, width] = windows;
        let split = [batch * channels, height.input, phases[0], width.input, phases[1]];
        let x = self.rearrange(
            x,
            &Layout::plain(split.iter().product()),
            &Layout::ordered(&split, &[0, 2, 4, 1, 3]),
        )?;
        let x = self.reshape(x, [batch, channels * phases[0] * phases[1], height.input, width.input])?;
        let [outputs, inputs, ..] = kernel.shape;
        let padded = [height.size * phases[0], width.size * phases[1]];
        let kernel = kernel.within_outputs(phases, padded != kernel.shape[2..], |weights| {
            let weights = extended(&extended(weights, 2, padded[0]), 3, padded[1]);
            let split = weights.reshape([outputs, inputs, height.size, phases[0], width.size, phases[1]]);
            split.permute(&[0, 1, 3, 5, 2, 4]).reshape([
                outputs,
                inputs * phases[0] * phases[1],
                height.size,
                width.size,
            ])
        });
        self.convolve(x, &kernel, scale, windows, groups)
    }

    /// Takes a convolution in parts along its inputs if its sums are longer than any that has been seen, or if its
    /// weights are of a size that streams at a third of the speed.
    fn split_inputs(
        &mut self,
        x: ValueId,
        kernel: &Kernel,
        scale: f64,
        windows: [Window; 2],
        groups: usize,
    ) -> Result<ValueId> {
        let can_split = groups == 1 && is_in_notch(kernel.shape[0], kernel.depth());
        let [_, inputs, height, width] = kernel.shape;
        let mut fewest = 1;
        if groups == 1 && kernel.depth() > MOST_TERMS {
            self.repaired("R-DEPTH", "its sums are taken in parts");
            fewest = inputs.div_ceil(MOST_TERMS / (height * width) / CHANNEL_STEP * CHANNEL_STEP);
        }
        let longest = |parts: usize| inputs.div_ceil(parts.max(fewest)).next_multiple_of(CHANNEL_STEP);
        let mut choices = if can_split { vec![1, 2, 3, 5] } else { vec![1] };
        // Entries that cut a kernel differently could not share it, so the width of this one must not decide.
        if self.analysis.kernels.are_shared {
            let has_notch = STREAMING_NOTCH.applies_to(self.chip()) && kernel.is_dense();
            let is_slowed =
                |parts| has_notch && is_in_notch(kernel.shape[0], longest(parts) * height * width);
            choices = vec![choices.into_iter().find(|&parts| !is_slowed(parts)).unwrap_or(1)];
        }
        let lower = |this: &mut Lowerer, [x]: [ValueId; 1], parts: usize| {
            let most = longest(parts);
            let mut sums = Vec::new();
            for first in (0..inputs).step_by(most) {
                let length = most.min(inputs - first);
                let seen = this.narrow(x, 1, first, length * groups)?;
                sums.push(this.native_conv(
                    seen,
                    &kernel.narrow(1, first, length),
                    scale,
                    windows,
                    groups,
                )?);
            }
            this.sum(&sums)
        };
        self.cheapest(&choices, [x], lower)
    }

    fn native_conv(
        &mut self,
        x: ValueId,
        kernel: &Kernel,
        scale: f64,
        [height, width]: [Window; 2],
        groups: usize,
    ) -> Result<ValueId> {
        let pad = [height.pad_before, height.pad_after, width.pad_before, width.pad_after];
        let arguments = args![
            strides = [height.stride, width.stride],
            pad_type = if pad == [0; 4] { "valid" } else { "custom" },
            pad = pad,
            dilations = [height.dilation, width.dilation],
            groups = groups,
            x = x,
            weight = self.bake(kernel, scale)?,
            bias = self.bake_bias(kernel, scale)?
        ];
        self.emit(OpKind::Conv, arguments)
    }
}

/// Positions that meet in one sum must share their divisor.
fn shared_axes(windows: [Window; 2]) -> &'static [usize] {
    if windows.iter().all(Window::is_pointwise) { &[1] } else { &[1, 2, 3] }
}

/// The most taps along the height and the width that one convolution with these windows may have.
fn longest_parts(windows: [Window; 2], groups: usize) -> [usize; 2] {
    let is_dilated = windows.iter().any(|window| window.dilation > 1);
    [0, 1].map(|axis| {
        let Window { stride, dilation, .. } = windows[axis];
        if dilation > MOST_DILATION || (dilation > 1 && stride > MOST_STRIDE) {
            1
        } else if is_dilated {
            LARGEST_DILATED_KERNEL
        } else if groups > 1 {
            LARGEST_GROUPED_KERNEL
        } else {
            LARGEST_KERNEL[axis]
        }
    })
}

fn can_fold(window: Window) -> bool {
    window.stride > 1 && window.dilation == 1 && window.size > 1
}

/// Adds zeros to the end of an axis.
fn extended(tensor: &Tensor, axis: usize, extent: usize) -> Tensor {
    let mut shape = tensor.shape().to_vec();
    shape[axis] = extent - shape[axis];
    match shape[axis] {
        0 => tensor.clone(),
        _ => Tensor::concat(&[tensor.clone(), Tensor::zeros(tensor.ty().with_shape(shape))], axis),
    }
}

/// Lays out the taps on an axis of a transposed convolution's weights phase by phase, the last tap first.
fn phases(weights: &Tensor, axis: usize, window: Window) -> Tensor {
    let size = window.reach().div_ceil(window.stride);
    let zero = window.size;
    let padded = extended(weights, axis, zero + 1);
    let tap = |index: usize| {
        let offset = index / size + (size - 1 - index % size) * window.stride;
        let tap =
            if offset.is_multiple_of(window.dilation) { zero.min(offset / window.dilation) } else { zero };
        padded.narrow(axis, tap, 1)
    };
    Tensor::concat(&(0..window.stride * size).map(tap).collect::<Vec<_>>(), axis)
}

#[cfg(test)]
mod tests {
    use anekit_mil::{Builder, DType, TensorType};

    use super::*;
    use crate::{PlanOptions, plan};

    #[test]
    fn a_weight_in_the_notch_is_split_on_the_chips_that_have_one() -> Result<()> {
        let mut builder = Builder::new("main");
        let x = builder.input("x", TensorType::new(DType::Fp16, [1, 2048]))?;
        let y = builder.op(
            OpKind::Linear,
            args![x = x, weight = Tensor::zeros(TensorType::new(DType::Fp16, [4096, 2048]))],
        )?;
        builder.output("y", y)?;
        let functions = [builder.finish()];
        for (chip, parts) in [("m4", 2), ("m5", 1)] {
            let plan = plan(&functions, &PlanOptions::new(chip.parse()?))?;
            assert_eq!(plan.programs[0].text.matches("conv(").count(), parts, "{chip}");
        }
        Ok(())
    }
}
