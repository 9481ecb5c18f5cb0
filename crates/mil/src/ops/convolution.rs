//! Convolution in one and two dimensions.

use super::matrix::dot;
use super::{Call, OpDef, option, tensor};
use crate::{Result, Tensor, TensorType, bail, ensure};

pub(super) const OPS: &[OpDef] = &[OpDef::new(
    "conv",
    &[
        tensor("x"),
        tensor("weight"),
        tensor("bias").optional(),
        option("strides"),
        option("pad_type"),
        option("pad"),
        option("dilations"),
        option("groups"),
    ],
    conv_type,
    conv,
)
.with_macs(|call| Ok(call.result_type().count() * Conv::of(call)?.patch_length()))];

/// How a window moves along one spatial axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub input: usize,
    pub output: usize,
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    pub pad_before: usize,
    pub pad_after: usize,
}

impl Window {
    const POINT: Self =
        Self { input: 1, output: 1, size: 1, stride: 1, dilation: 1, pad_before: 0, pad_after: 0 };

    /// Height and width windows for a kernel of one or two axes, from an op's `strides`, `dilations` and padding.
    pub fn pair(call: &Call, input: &[usize], kernel: &[usize]) -> Result<[Self; 2]> {
        let axes = input.len();
        let (strides, dilations) =
            (call.integers_or("strides", vec![1; axes])?, call.integers_or("dilations", vec![1; axes])?);
        let pad = call.integers_or("pad", vec![0; 2 * axes])?;
        ensure!(
            strides.iter().chain(&dilations).all(|&step| step > 0),
            "strides and dilations must be positive"
        );
        ensure!(pad.iter().all(|&margin| margin >= 0), "padding cannot be negative");
        let mut windows = [Self::POINT; 2];
        for axis in 0..axes {
            let (input, size, stride, dilation) =
                (input[axis], kernel[axis], strides[axis] as usize, dilations[axis] as usize);
            ensure!(size > 0 && input > 0, "neither the input nor the kernel may be empty");
            let reach = (size - 1) * dilation + 1;
            let same = ((input.div_ceil(stride) - 1) * stride + reach).saturating_sub(input);
            let (pad_before, pad_after) = match call.text_or("pad_type", "valid")? {
                "valid" => (0, 0),
                "custom" => (pad[2 * axis] as usize, pad[2 * axis + 1] as usize),
                "same" => (same / 2, same.div_ceil(2)),
                "same_lower" => (same.div_ceil(2), same / 2),
                other => bail!("`pad_type` must be valid, custom, same or same_lower, not {other:?}"),
            };
            let padded = pad_before + input + pad_after;
            ensure!(
                padded >= reach,
                "a kernel that spans {reach} does not fit an input of {padded}, padding included"
            );
            let output = (padded - reach) / stride + 1;
            windows[2 - axes + axis] = Self { input, output, size, stride, dilation, pad_before, pad_after };
        }
        Ok(windows)
    }

    /// The input position under `tap` at an output position, unless it is padding.
    pub fn source(&self, position: usize, tap: usize) -> Option<usize> {
        (position * self.stride + tap * self.dilation)
            .checked_sub(self.pad_before)
            .filter(|&at| at < self.input)
    }

    /// Whether each output sees just the input at its own position.
    pub fn is_pointwise(&self) -> bool {
        self.size == 1 && self.stride == 1 && self.output == self.input
    }
}

/// A convolution's geometry. One with a single spatial axis has a height of 1.
#[derive(Clone, Copy, Debug)]
pub struct Conv {
    pub batch: usize,
    pub groups: usize,
    /// Input and output channels in one group.
    pub group_inputs: usize,
    pub group_outputs: usize,
    pub height: Window,
    pub width: Window,
}

impl Conv {
    pub fn of(call: &Call) -> Result<Self> {
        let (x, weight, groups) =
            (&call.float("x")?.shape, &call.float("weight")?.shape, call.positive_or("groups", 1)?);
        ensure!(
            matches!(x.len(), 3 | 4) && weight.len() == x.len(),
            "`x` {x:?} and `weight` {weight:?} must both have rank 3 or both rank 4"
        );
        ensure!(
            weight[1] > 0 && x[1] == weight[1] * groups && weight[0].is_multiple_of(groups),
            "`x` {x:?} has {} channels, which does not fit `weight` {weight:?} with groups = {groups}",
            x[1]
        );
        let [height, width] = Window::pair(call, &x[2..], &weight[2..])?;
        Ok(Self {
            batch: x[0],
            groups,
            group_inputs: weight[1],
            group_outputs: weight[0] / groups,
            height,
            width,
        })
    }

    pub fn patch_length(&self) -> usize {
        self.group_inputs * self.height.size * self.width.size
    }

    pub fn positions(&self) -> usize {
        self.height.output * self.width.output
    }

    pub fn is_pointwise(&self) -> bool {
        self.height.is_pointwise() && self.width.is_pointwise()
    }

    pub fn taps(&self) -> usize {
        self.height.size * self.width.size
    }

    /// For each output position and each tap, the place in an input plane, unless it is padding.
    pub fn sources(&self) -> Vec<Option<usize>> {
        let Self { height, width, .. } = self;
        let source = |index: usize| {
            let (position, tap) = (index / self.taps(), index % self.taps());
            Some(
                height.source(position / width.output, tap / width.size)? * width.input
                    + width.source(position % width.output, tap % width.size)?,
            )
        };
        (0..self.positions() * self.taps()).map(source).collect()
    }

    /// Calls `visit` with each index in one group's [patches](Self::patches) and the input's index that it holds.
    pub fn for_patches(
        &self,
        sources: &[Option<usize>],
        item: usize,
        group: usize,
        mut visit: impl FnMut(usize, usize),
    ) {
        let (plane, mut at) = (self.height.input * self.width.input, 0);
        let first = (item * self.groups + group) * self.group_inputs;
        for window in sources.chunks_exact(self.taps()) {
            for channel in first..first + self.group_inputs {
                for source in window {
                    source.iter().for_each(|source| visit(at, channel * plane + source));
                    at += 1;
                }
            }
        }
    }

    /// For each output position of one group of one batch item, the inputs that it sees, in the weights' order.
    pub fn patches<T: Copy + Default>(&self, x: &[T], item: usize, group: usize) -> Vec<T> {
        let mut patches = vec![T::default(); self.positions() * self.patch_length()];
        self.for_patches(&self.sources(), item, group, |patch, input| patches[patch] = x[input]);
        patches
    }
}

fn conv_type(call: &Call) -> Result<Vec<TensorType>> {
    let (x, conv) = (call.ty("x")?, Conv::of(call)?);
    let mut shape = vec![conv.batch, conv.groups * conv.group_outputs];
    call.check_optional("bias", &shape[1..])?;
    shape.extend((x.rank() == 4).then_some(conv.height.output));
    shape.push(conv.width.output);
    crate::shape::checked_count(&[conv.height.output, conv.width.output, conv.patch_length()])?;
    Ok(vec![x.with_shape(shape)])
}

fn conv(call: &Call) -> Result<Vec<Tensor>> {
    let (conv, x, weight) = (Conv::of(call)?, call.numbers("x")?, call.numbers("weight")?);
    let bias = call.numbers_or("bias", 0.0, conv.groups * conv.group_outputs)?;
    let length = conv.patch_length();
    let mut result = Vec::new();
    for (item, group) in (0..conv.batch).flat_map(|item| (0..conv.groups).map(move |group| (item, group))) {
        let patches = conv.patches(&x, item, group);
        for channel in group * conv.group_outputs..(group + 1) * conv.group_outputs {
            let kernel = &weight[channel * length..][..length];
            result.extend(patches.chunks_exact(length).map(|patch| bias[channel] + dot(patch, kernel)));
        }
    }
    call.result(result)
}
