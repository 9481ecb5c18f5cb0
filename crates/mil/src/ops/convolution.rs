//! Convolution and transposed convolution.

use super::matrix::dot;
use super::{Call, OpDef, Param, decomposition, option, tensor, volume};
use crate::{Result, Tensor, TensorType, bail, ensure};

macro_rules! conv_params {
    ($($extra:expr)?) => {{
        const PARAMS: &[Param] = &[
            tensor("x"), tensor("weight"), tensor("bias").optional(), option("strides"), option("pad_type"),
            option("pad"), option("dilations"), option("groups"), $($extra)?
        ];
        PARAMS
    }};
}

pub(super) const CONV: OpDef = OpDef::new(conv_params![], conv_type, conv)
    .with_macs(|call| Ok(call.result_type().count() * shape_after_first(call, "weight")?))
    .decomposed_when(volume::is_volume, volume::conv);

pub(super) const CONV_TRANSPOSE: OpDef =
    OpDef::new(conv_params![option("output_shape")], transposed_type, transposed)
        .with_macs(|call| Ok(call.ty("x")?.count() * shape_after_first(call, "weight")?))
        .decomposed_when(volume::is_volume, volume::conv);

fn shape_after_first(call: &Call, name: &str) -> Result<usize> {
    Ok(call.ty(name)?.shape.iter().skip(1).product())
}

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
    pub(super) const POINT: Self =
        Self { input: 1, output: 1, size: 1, stride: 1, dilation: 1, pad_before: 0, pad_after: 0 };

    /// Height and width windows for a kernel of one or two axes, from an op's `strides`, `dilations` and padding.
    pub fn pair(call: &Call, input: &[usize], kernel: &[usize]) -> Result<[Self; 2]> {
        Self::planar(Self::all(call, input, kernel)?)
    }

    fn planar(windows: Vec<Self>) -> Result<[Self; 2]> {
        match windows[..] {
            [width] => Ok([Self::POINT, width]),
            [height, width] => Ok([height, width]),
            _ => bail!("only one or two spatial axes are possible here, not {}", windows.len()),
        }
    }

    /// The windows as the op states them, with `custom` padding only, and `output` still to be worked out.
    fn stated(call: &Call, input: &[usize], kernel: &[usize]) -> Result<Vec<Self>> {
        let axes = input.len();
        let strides = call.integers_or("strides", vec![1; axes])?;
        let dilations = call.integers_or("dilations", vec![1; axes])?;
        ensure!(
            strides.iter().chain(&dilations).all(|&step| step > 0),
            "strides and dilations must be positive"
        );
        ensure!(!input.contains(&0) && !kernel.contains(&0), "neither the input nor the kernel may be empty");
        let pad = match call.text_or("pad_type", "valid")? {
            "custom" => call.integers_or("pad", vec![0; 2 * axes])?,
            "valid" | "same" | "same_lower" => vec![0; 2 * axes],
            other => bail!("`pad_type` must be valid, custom, same or same_lower, not {other:?}"),
        };
        ensure!(pad.iter().all(|&margin| margin >= 0), "padding cannot be negative");
        let window = |axis: usize| Self {
            input: input[axis],
            output: 0,
            size: kernel[axis],
            stride: strides[axis] as usize,
            dilation: dilations[axis] as usize,
            pad_before: pad[2 * axis] as usize,
            pad_after: pad[2 * axis + 1] as usize,
        };
        Ok((0..axes).map(window).collect())
    }

    /// How many positions the kernel spans.
    pub fn reach(&self) -> usize {
        (self.size - 1) * self.dilation + 1
    }

    /// Pads just enough for `output` positions, if the op asks for that.
    fn pad_same(&mut self, call: &Call, output: usize) -> Result<()> {
        let total = ((output - 1) * self.stride + self.reach()).saturating_sub(self.input);
        match call.text_or("pad_type", "valid")? {
            "same" => (self.pad_before, self.pad_after) = (total / 2, total.div_ceil(2)),
            "same_lower" => (self.pad_before, self.pad_after) = (total.div_ceil(2), total / 2),
            _ => {}
        }
        Ok(())
    }

    /// A window for each spatial axis. Under `ceil_mode` the last position may overhang the padding.
    pub(super) fn all(call: &Call, input: &[usize], kernel: &[usize]) -> Result<Vec<Self>> {
        let mut windows = Self::stated(call, input, kernel)?;
        for window in &mut windows {
            window.pad_same(call, window.input.div_ceil(window.stride))?;
            let padded = window.pad_before + window.input + window.pad_after;
            let reach = window.reach();
            let overhang = if call.flag("ceil_mode")? { window.stride - 1 } else { 0 };
            ensure!(
                padded + overhang >= reach,
                "a kernel that spans {reach} does not fit an input of {padded}, padding included"
            );
            window.output = (padded + overhang - reach) / window.stride + 1;
            if call.flag("ceil_mode")?
                && (window.output - 1) * window.stride >= window.pad_before + window.input
            {
                window.output -= 1;
            }
        }
        Ok(windows)
    }

    /// The windows of the convolution that a `conv_transpose` is the adjoint of: `output` is the op's input.
    pub(super) fn transposed(call: &Call, input: &[usize], kernel: &[usize]) -> Result<Vec<Self>> {
        let mut windows = Self::stated(call, input, kernel)?;
        let stated = call.integers_or("output_shape", vec![0; 2 + input.len()])?;
        for (window, &stated) in windows.iter_mut().zip(&stated[2..]) {
            window.output = window.input;
            let whole = (window.output - 1) * window.stride + window.reach();
            window.input = match call.text_or("pad_type", "valid")? {
                _ if call.has("output_shape") => stated.max(0) as usize,
                "same" | "same_lower" => window.output * window.stride,
                _ => whole.saturating_sub(window.pad_before + window.pad_after),
            };
            ensure!(window.input > 0, "the padding or `output_shape` leaves nothing of {whole} positions");
            window.pad_same(call, window.output)?;
        }
        Ok(windows)
    }

    /// The input position under `tap` at an output position, unless it is padding.
    #[inline]
    pub fn source(&self, position: usize, tap: usize) -> Option<usize> {
        (position * self.stride + tap * self.dilation)
            .checked_sub(self.pad_before)
            .filter(|&at| at < self.input)
    }

    /// Whether each output sees just the input at its own position.
    #[inline]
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

/// Checks a convolution's ranks, channels and bias, and gives its groups and output channels.
pub(super) fn check_channels(call: &Call, is_transposed: bool) -> Result<(usize, usize)> {
    let x = &call.float("x")?.shape;
    let weight = &call.float("weight")?.shape;
    let groups = call.positive_or("groups", 1)?;
    ensure!(
        matches!(x.len(), 3..=5) && weight.len() == x.len(),
        "`x` {x:?} and `weight` {weight:?} must have one rank, from 3 to 5"
    );
    let (inputs, outputs) =
        if is_transposed { (weight[0], weight[1] * groups) } else { (weight[1] * groups, weight[0]) };
    ensure!(
        weight[1] > 0 && x[1] == inputs && weight[0].is_multiple_of(groups),
        "`x` {x:?} has {} channels, which does not fit `weight` {weight:?} with groups = {groups}",
        x[1]
    );
    call.check_optional("bias", &[outputs])?;
    if call.has("output_shape") {
        let stated = call.integers("output_shape")?;
        ensure!(
            stated.starts_with(&[x[0] as i64, outputs as i64]),
            "`output_shape` {stated:?} must start with {} and {outputs}",
            x[0]
        );
    }
    Ok((groups, outputs))
}

impl Conv {
    pub fn of(call: &Call) -> Result<Self> {
        Self::with_windows(call, check_channels(call, false)?.0, Window::all)
    }

    /// The convolution that a `conv_transpose` is the adjoint of. It has the same weights, and takes the
    /// op's result to the op's input.
    pub fn of_transposed(call: &Call) -> Result<Self> {
        Self::with_windows(call, check_channels(call, true)?.0, Window::transposed)
    }

    fn with_windows(
        call: &Call,
        groups: usize,
        windows: impl Fn(&Call, &[usize], &[usize]) -> Result<Vec<Window>>,
    ) -> Result<Self> {
        let x = &call.ty("x")?.shape;
        let weight = &call.ty("weight")?.shape;
        let [height, width] = Window::planar(windows(call, &x[2..], &weight[2..])?)?;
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

    #[inline]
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
            let position = index / self.taps();
            let tap = index % self.taps();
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
        let plane = self.height.input * self.width.input;
        let mut at = 0;
        let first = (item * self.groups + group) * self.group_inputs;
        for window in sources.chunks_exact(self.taps()) {
            for channel in first..first + self.group_inputs {
                for source in window {
                    for source in source.iter() {
                        visit(at, channel * plane + source);
                    }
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
    if volume::is_volume(call) {
        return decomposition::types(call);
    }
    let x = call.ty("x")?;
    let conv = Conv::of(call)?;
    let mut shape = vec![conv.batch, conv.groups * conv.group_outputs];
    shape.extend((x.rank() == 4).then_some(conv.height.output));
    shape.push(conv.width.output);
    crate::shape::checked_count(&[conv.height.output, conv.width.output, conv.patch_length()])?;
    Ok(vec![x.with_shape(shape)])
}

fn conv(call: &Call) -> Result<Vec<Tensor>> {
    let conv = Conv::of(call)?;
    let x = call.numbers("x")?;
    let weight = call.numbers("weight")?;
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

fn transposed_type(call: &Call) -> Result<Vec<TensorType>> {
    if volume::is_volume(call) {
        return decomposition::types(call);
    }
    let x = call.ty("x")?;
    let conv @ Conv { height, width, .. } = Conv::of_transposed(call)?;
    crate::shape::checked_count(&[height.output, width.output, conv.patch_length()])?;
    let channels = [conv.batch, conv.groups * conv.group_inputs];
    Ok(vec![x.with_shape([&channels, &[height.input, width.input][4 - x.rank()..]].concat())])
}

fn transposed(call: &Call) -> Result<Vec<Tensor>> {
    let conv = Conv::of_transposed(call)?;
    let x = call.numbers("x")?;
    let weight = call.numbers("weight")?;
    let bias = call.numbers_or("bias", 0.0, conv.groups * conv.group_inputs)?;
    let plane = conv.height.input * conv.width.input;
    let mut result: Vec<_> =
        (0..call.result_type().count()).map(|at| bias[at / plane % bias.len()]).collect();
    let sources = conv.sources();
    let length = conv.patch_length();
    for (item, group) in (0..conv.batch).flat_map(|item| (0..conv.groups).map(move |group| (item, group))) {
        let mut patches = vec![0.0; conv.positions() * length];
        for channel in group * conv.group_outputs..(group + 1) * conv.group_outputs {
            let inputs = &x[(item * conv.groups * conv.group_outputs + channel) * conv.positions()..];
            for (patch, input) in patches.chunks_exact_mut(length).zip(inputs) {
                for (sum, weight) in patch.iter_mut().zip(&weight[channel * length..]) {
                    *sum += input * weight;
                }
            }
        }
        conv.for_patches(&sources, item, group, |patch, output| result[output] += patches[patch]);
    }
    call.result(result)
}
