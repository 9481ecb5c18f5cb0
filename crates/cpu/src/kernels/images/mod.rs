//! Convolution of every kind, and pooling, on channel-last images.

mod depthwise;
mod direct;
mod grid;
mod patches;
mod pooling;
mod strip;
pub mod winograd;

use std::ops::Range;

use anekit_mil::ops::Call;
use anekit_mil::ops::compressed::Coding;
use anekit_mil::ops::convolution::{Conv, Window};
use anekit_mil::{DType, OpKind, Result, Tensor};

use self::grid::Grid;
use self::pooling::Pooling;
use super::{TASK_ELEMENTS, elementwise};
use crate::buffers::Buffer;
use crate::channel_last::{has_empty_tensor, permuted, to_first, to_last};
use crate::gemm::Machine;
use crate::stages::{self, Stage};
use crate::threads::Disjoint;
use crate::weights::{Conversion, Matrix, Order, Request};

/// With fewer pixels, most of a direct convolution's strip would be empty.
const FEW_PIXELS: usize = 6;
const MANY_PIXELS: usize = 400;

/// The kernel for a convolution.
#[derive(Clone, Copy, PartialEq)]
enum Method {
    Depthwise,
    Direct,
    Patches,
    Winograd,
}

impl Method {
    fn of(kind: OpKind, conv: &Conv, is_coded: bool) -> Self {
        let is_small = 4 * conv.patch_length() * conv.group_outputs <= direct::CACHED_BYTES;
        let pixels = conv.batch * conv.positions();
        // Copies of overlapping patches cost more than reading the weights from further off.
        let is_long = conv.taps() > 1 && pixels >= MANY_PIXELS;
        let is_mostly_padding = share_of_inputs(&conv.height) * share_of_inputs(&conv.width) < 0.7;
        if conv.groups > 1 && conv.group_inputs == 1 && conv.group_outputs == 1 {
            Self::Depthwise
        } else if kind == OpKind::ConvTranspose {
            Self::Direct
        } else if !is_coded && winograd::pays(conv) {
            Self::Winograd
        } else if pixels >= FEW_PIXELS && (is_small || is_long || is_mostly_padding) {
            Self::Direct
        } else {
            Self::Patches
        }
    }
}

/// The share of a window's taps, over all its positions, that are not padding.
fn share_of_inputs(window: &Window) -> f32 {
    let positions_before = |end: usize, tap: usize| {
        end.saturating_sub(tap * window.dilation).div_ceil(window.stride).min(window.output)
    };
    let seeing = |tap| {
        positions_before(window.pad_before + window.input, tap) - positions_before(window.pad_before, tap)
    };
    (0..window.size).map(seeing).sum::<usize>() as f32 / (window.size * window.output) as f32
}

/// A `linear` as a pointwise convolution, if its weight is fp32 and the direct kernel suits it.
pub fn of_small_linear(call: &Call) -> Option<Conv> {
    if call.op.kind != OpKind::Linear || has_empty_tensor(call) {
        return None;
    }
    let weight =
        call.function.constant(call.op.arg("weight")?).filter(|weight| weight.dtype() == DType::Fp32)?;
    let point = Window { input: 1, output: 1, size: 1, stride: 1, dilation: 1, pad_before: 0, pad_after: 0 };
    let conv = Conv {
        batch: call.result_type().rows(),
        groups: 1,
        group_inputs: weight.ty().width(),
        group_outputs: weight.ty().rows(),
        height: point,
        width: point,
    };
    (Method::of(OpKind::Conv, &conv, false) == Method::Direct).then_some(conv)
}

/// The form in which a convolution's kernel wants its weight.
pub fn request(kind: OpKind, conv: &Conv, tensor: Tensor, coding: Option<Coding>) -> Request {
    let by_tap = Order::Taps(conv.taps());
    let (conversion, groups, order) = match Method::of(kind, conv, coding.is_some()) {
        Method::Depthwise => (Conversion::Floats, 1, Order::Taps(1)),
        Method::Direct if kind == OpKind::ConvTranspose => (Conversion::Transposed, conv.groups, by_tap),
        Method::Direct => (Conversion::Floats, conv.groups, by_tap),
        Method::Patches => (Conversion::None, conv.groups, by_tap),
        Method::Winograd => (Conversion::None, conv.groups, Order::Winograd),
    };
    Request { tensor, coding, conversion, groups, order }
}

/// Runs an op whose `x` and result are channel-last.
pub fn run(
    machine: &Machine,
    call: &Call,
    conv: &Conv,
    weight: Option<&Matrix>,
    stages: &[Stage],
) -> Result<Buffer> {
    Job::new(machine, call, conv, &call.tensor("x")?.to_f32(), stages).run(call, weight)
}

/// Runs an op in the ordinary layout.
pub fn run_channel_first(
    machine: &Machine,
    call: &Call,
    conv: &Conv,
    weight: Option<&Matrix>,
    stages: &[Stage],
) -> Result<Buffer> {
    let ty = call.result_type();
    let rank = ty.rank();
    let x = machine.permute(call.tensor("x")?, &to_last(rank));
    let result = Job::new(machine, call, conv, &x.to_f32(), stages).run(call, weight)?;
    let result = machine.permute(&result.into_tensor(&permuted(&ty.shape, &to_last(rank))), &to_first(rank));
    Ok(elementwise::chain(machine, &result, ty, &[]))
}

struct Job<'a> {
    machine: &'a Machine,
    conv: &'a Conv,
    is_transposed: bool,
    x: &'a [f32],
    /// Those of a pixel of the result.
    channels: usize,
    stages: &'a [Stage<'a>],
}

/// Where a kernel writes, and the number that it adds to each channel.
#[derive(Clone, Copy)]
struct Outputs<'a> {
    result: Disjoint<'a, f32>,
    bias: &'a [f32],
}

/// Sets one part of the channels of some pixels of a grid, and nothing else.
type BlockWork<'a> = dyn Fn(&Grid, Range<usize>, usize, Outputs) + Sync + 'a;

impl<'a> Job<'a> {
    fn new(machine: &'a Machine, call: &Call, conv: &'a Conv, x: &'a [f32], stages: &'a [Stage<'a>]) -> Self {
        let is_transposed = call.op.kind == OpKind::ConvTranspose;
        let positions = if is_transposed { conv.height.input * conv.width.input } else { conv.positions() };
        let channels = call.result_type().count() / (conv.batch * positions);
        Self { machine, conv, is_transposed, x, channels, stages }
    }

    fn run(&self, call: &Call, weight: Option<&Matrix>) -> Result<Buffer> {
        let Self { machine, conv, .. } = *self;
        let kind = call.op.kind;
        let mut result = machine.buffers.take(call.result_type().count());
        if !call.has("weight") {
            let pooling = match kind {
                OpKind::MaxPool => Pooling::Max,
                _ if call.flag("exclude_padding_from_average")? => Pooling::MeanOfInputs,
                _ => Pooling::Mean,
            };
            self.pool(pooling, &mut result);
            return Ok(result);
        }
        let packed_now;
        let weight = match weight {
            Some(weight) => weight,
            None => {
                packed_now = request(kind, conv, call.tensor("weight")?.clone(), None).pack_now(machine);
                &packed_now
            }
        };
        match Method::of(kind, conv, weight.is_coded) {
            Method::Depthwise => self.depthwise(weight, &mut result),
            Method::Direct => self.convolve_directly(weight, &mut result),
            Method::Patches => self.multiply_patches(weight, &mut result),
            Method::Winograd => self.convolve_by_squares(weight.panels(0), &mut result),
        }
        Ok(result)
    }

    /// The channels that one group reads and writes.
    fn group_channels(&self) -> (usize, usize) {
        let Conv { group_inputs, group_outputs, .. } = *self.conv;
        if self.is_transposed { (group_outputs, group_inputs) } else { (group_inputs, group_outputs) }
    }

    /// The pixels in a task that goes along lines, `unit` at a time: whole lines, unless those are long.
    fn line_block(&self, unit: usize) -> usize {
        let pixels = (TASK_ELEMENTS / 2).div_ceil(self.channels);
        let line = self.conv.width.output;
        pixels.next_multiple_of(if line <= 4 * pixels.max(unit) { line } else { unit })
    }

    /// Shares out the result as blocks of `pixels` pixels, each in `parts` parts, and applies the stages.
    fn for_blocks(&self, result: &mut [f32], pixels: usize, parts: usize, work: &BlockWork) {
        let Self { machine, channels, .. } = *self;
        let grids = Grid::phases(self.conv, self.is_transposed);
        let (bias, stages) = stages::split_bias(self.stages, channels);
        let zeros = vec![-0.0; if bias.is_some() { 0 } else { channels }];
        let outputs = Outputs { result: Disjoint::new(result), bias: bias.unwrap_or(&zeros) };
        let is_block_one_run = grids.len() == 1 && parts == 1;
        // The first phase has the most pixels.
        let blocks = grids[0].pixels().div_ceil(pixels);
        machine.threads.for_each(blocks * grids.len() * parts, |task| {
            let grid = &grids[task / parts % grids.len()];
            let first = task / parts / grids.len() * pixels;
            let end = grid.pixels().min(first + pixels);
            if first >= end {
                return;
            }
            work(grid, first..end, task % parts, outputs);
            if is_block_one_run {
                // SAFETY: no other task has these pixels.
                let block = unsafe { outputs.result.part(first * channels..end * channels) };
                stages::apply(machine.isa, stages, first * channels, block);
            }
        });
        if !is_block_one_run && !stages.is_empty() {
            machine.threads.for_chunks(result, TASK_ELEMENTS, |start, part| {
                stages::apply(machine.isa, stages, start, part)
            });
        }
    }
}
