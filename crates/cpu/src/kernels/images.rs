//! Convolution of every kind, and pooling, on channel-last images.

use std::ops::Range;

use anekit_mil::ops::Call;
use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::ops::convolution::{Conv, Window};
use anekit_mil::{OpKind, Result, Tensor};

use super::TASK_ELEMENTS;
use crate::buffers::Buffer;
use crate::channel_last::{permuted, to_first, to_last};
use crate::gemm::{CHUNK, Line, Machine, PANEL, Sink, Stage, StripWriter};
use crate::pointwise::Binary;
use crate::weights::{Matrix, Order, Request};
use crate::winograd;

fn is_depthwise(conv: &Conv) -> bool {
    conv.groups > 1 && conv.group_inputs == 1 && conv.group_outputs == 1
}

/// The form in which a convolution's kernel wants its weight.
pub fn request(kind: OpKind, conv: &Conv, tensor: Tensor, coding: Option<Coding>) -> Request {
    let Conv { groups, group_inputs, group_outputs, .. } = *conv;
    let dense = || match coding.clone() {
        Some(coding) => Compressed { codes: tensor.clone(), coding }.dense(),
        None => tensor.clone(),
    };
    if is_depthwise(conv) {
        Request {
            tensor: dense().cast(anekit_mil::DType::Fp32),
            coding: None,
            groups: 1,
            order: Order::Taps(1),
        }
    } else if kind == OpKind::ConvTranspose {
        // Each input pixel gives a row of its share in every tap's output.
        let by_tap =
            dense().reshape([groups, group_outputs, group_inputs, conv.taps()]).permute(&[0, 3, 2, 1]);
        let tensor = by_tap.reshape([groups * conv.patch_length(), group_outputs]);
        Request { tensor, coding: None, groups, order: Order::Taps(1) }
    } else if coding.is_none() && winograd::pays(conv) {
        Request { tensor, coding, groups, order: Order::Winograd }
    } else {
        Request { tensor, coding, groups, order: Order::Taps(conv.taps()) }
    }
}

/// Runs an op whose `x` and result are channel-last.
pub fn run(
    machine: &Machine,
    call: &Call,
    conv: &Conv,
    weight: Option<&Matrix>,
    stages: &[Stage],
) -> Result<Tensor> {
    let job = Job { machine, conv, x: &call.tensor("x")?.to_f32(), stages };
    Ok(job.run(call, weight)?.into_tensor(&call.result_type().shape))
}

/// Runs an op in the ordinary layout.
pub fn run_channel_first(
    machine: &Machine,
    call: &Call,
    conv: &Conv,
    weight: Option<&Matrix>,
    stages: &[Stage],
) -> Result<Tensor> {
    let shape = &call.result_type().shape;
    let x = machine.permute(call.tensor("x")?, &to_last(shape.len()));
    let result = Job { machine, conv, x: &x.to_f32(), stages }.run(call, weight)?;
    Ok(machine.permute(&result.into_tensor(&permuted(shape, &to_last(shape.len()))), &to_first(shape.len())))
}

struct Job<'a> {
    machine: &'a Machine,
    conv: &'a Conv,
    x: &'a [f32],
    stages: &'a [Stage<'a>],
}

/// A tap along one axis, and the position on the op's input that it reads.
type Reach = (usize, usize);

/// For each position on one axis of the op's result, what it reads.
fn reaches(window: &Window, is_transposed: bool) -> Vec<Vec<Reach>> {
    let mut reaches = vec![Vec::new(); if is_transposed { window.input } else { window.output }];
    for (position, tap) in
        (0..window.output).flat_map(|position| (0..window.size).map(move |tap| (position, tap)))
    {
        match window.source(position, tap) {
            Some(source) if is_transposed => reaches[source].push((tap, position)),
            Some(source) => reaches[position].push((tap, source)),
            None => {}
        }
    }
    reaches
}

impl Job<'_> {
    fn run(&self, call: &Call, weight: Option<&Matrix>) -> Result<Buffer> {
        let kind = call.op.kind;
        let mut result = self.machine.buffers.take(call.result_type().count());
        if !call.has("weight") {
            self.pool(kind == OpKind::MaxPool, call.flag("exclude_padding_from_average")?, &mut result);
            return Ok(result);
        }
        let packed_now;
        let weight = match weight {
            Some(weight) => weight,
            None => {
                packed_now =
                    request(kind, self.conv, call.tensor("weight")?.clone(), None).pack_now(self.machine);
                &packed_now
            }
        };
        let is_transposed = kind == OpKind::ConvTranspose;
        if is_depthwise(self.conv) {
            self.depthwise(weight, is_transposed, &mut result);
        } else if is_transposed {
            self.transposed(weight, &mut result);
        } else {
            self.convolve(weight, &mut result);
        }
        Ok(result)
    }

    fn convolve(&self, weight: &Matrix, result: &mut [f32]) {
        let Self { machine, conv, x, stages } = *self;
        let sink = Sink::new(machine.isa, result, conv.groups * conv.group_outputs, stages);
        if weight.order == Order::Winograd {
            return winograd::convolve(machine, conv, x, weight.panels(0), &sink);
        }
        machine.threads.for_batch(conv.groups, |group| {
            machine.multiply(
                #[inline(always)]
                |pixel, steps, writer| self.write_patch(pixel, group, steps, writer),
                if conv.is_pointwise() { CHUNK } else { conv.width.size * conv.group_inputs },
                weight.panels(group),
                [conv.batch * conv.positions(), conv.patch_length()],
                group * conv.group_outputs..(group + 1) * conv.group_outputs,
                &sink,
            );
        });
    }

    /// Writes what one output pixel sees of one group, as `[tap][channel]`.
    ///
    /// Unless the convolution is pointwise, `steps` must cover whole rows of the kernel.
    #[inline(always)]
    fn write_patch(&self, pixel: usize, group: usize, steps: Range<usize>, writer: &mut StripWriter) {
        let Conv { groups, group_inputs, height, width, .. } = *self.conv;
        let run = |pixel: usize, pixels: usize| {
            &self.x[(pixel * groups + group) * group_inputs..][..pixels * group_inputs]
        };
        if self.conv.is_pointwise() {
            return writer.push(&run(pixel, 1)[steps]);
        }
        let line = pixel / width.output;
        let column = pixel % width.output;
        let item = line / height.output;
        let row = line % height.output;
        let is_one_run = groups == 1 && width.dilation == 1 && width.source(column, width.size - 1).is_some();
        let first = if is_one_run { width.source(column, 0) } else { None };
        let span = width.size * group_inputs;
        for tap in steps.start / span..steps.end / span {
            let Some(start) = height.source(row, tap).map(|row| (item * height.input + row) * width.input)
            else {
                writer.push_zeros(span);
                continue;
            };
            if let Some(first) = first {
                writer.push(run(start + first, width.size));
                continue;
            }
            for tap in 0..width.size {
                match width.source(column, tap) {
                    Some(column) => writer.push(run(start + column, 1)),
                    None => writer.push_zeros(group_inputs),
                }
            }
        }
    }

    /// Makes each pixel of the result from zeros, by `add` with the pixel, a tap and the input pixel under it,
    /// then `finish` with the pixel, its row and column and the number of its taps, then the stages.
    #[inline(always)]
    fn gather(
        &self,
        is_transposed: bool,
        result: &mut [f32],
        start: f32,
        add: impl Fn(&mut [f32], usize, usize) + Sync,
        finish: impl Fn(&mut [f32], [usize; 2], usize) + Sync,
    ) {
        let Conv { batch, height, width, .. } = *self.conv;
        let [rows, columns] = [height, width].map(|window| reaches(&window, is_transposed));
        let [high, wide] =
            [height, width].map(|window| if is_transposed { window.output } else { window.input });
        let channels = result.len() / (batch * rows.len() * columns.len());
        let chunk = (TASK_ELEMENTS / self.conv.taps()).max(1).next_multiple_of(channels);
        self.machine.threads.for_chunks(result, chunk, |first, pixels| {
            self.machine.isa.vectorized(
                #[inline(always)]
                || {
                    for (index, pixel) in (first / channels..).zip(pixels.chunks_exact_mut(channels)) {
                        let line = index / columns.len();
                        let column = index % columns.len();
                        let item = line / rows.len();
                        let row = line % rows.len();
                        pixel.fill(start);
                        for &(down, y) in &rows[row] {
                            for &(across, x) in &columns[column] {
                                add(pixel, down * width.size + across, (item * high + y) * wide + x);
                            }
                        }
                        finish(pixel, [row, column], rows[row].len() * columns[column].len());
                        for stage in self.stages {
                            stage.apply(index, pixel);
                        }
                    }
                },
            );
        });
    }

    fn depthwise(&self, weight: &Matrix, is_transposed: bool, result: &mut [f32]) {
        let panels: &[Line] = bytemuck::cast_slice(weight.panels(0).bytes);
        let taps = self.conv.taps();
        self.gather(
            is_transposed,
            result,
            0.0,
            #[inline(always)]
            |pixel, tap, source| {
                let (whole, rest) = self.x[source * pixel.len()..][..pixel.len()].as_chunks::<PANEL>();
                let (sums, last) = pixel.as_chunks_mut::<PANEL>();
                for (panel, (sums, &inputs)) in sums.iter_mut().zip(whole).enumerate() {
                    let weights = panels[panel * taps + tap];
                    (0..PANEL).for_each(|lane| sums[lane] += inputs[lane] * weights[lane]);
                }
                let weights = panels.get(whole.len() * taps + tap).unwrap_or(&[0.0; PANEL]);
                last.iter_mut()
                    .zip(rest.iter().zip(weights))
                    .for_each(|(sum, (x, weight))| *sum += x * weight);
            },
            |_, _, _| {},
        );
    }

    /// Multiplies each input pixel by every tap, then sums the shares that land on each pixel of the result.
    fn transposed(&self, weight: &Matrix, result: &mut [f32]) {
        let Self { machine, conv, x, .. } = *self;
        let depth = conv.group_outputs;
        let pixels = conv.batch * conv.positions();
        let span = conv.patch_length();
        let mut shares = machine.buffers.take(pixels * conv.groups * span);
        let sink = Sink::new(machine.isa, &mut shares, conv.groups * span, &[]);
        machine.threads.for_batch(conv.groups, |group| {
            machine.multiply(
                |pixel, steps, writer| writer.push(&x[(pixel * conv.groups + group) * depth..][steps]),
                CHUNK,
                weight.panels(group),
                [pixels, depth],
                group * span..(group + 1) * span,
                &sink,
            );
        });
        let add = |pixel: &mut [f32], tap: usize, source: usize| {
            for (group, sums) in pixel.chunks_exact_mut(conv.group_inputs).enumerate() {
                let start = (source * conv.groups + group) * span + tap * sums.len();
                Binary::Add.apply(sums, &shares[start..start + sums.len()]);
            }
        };
        self.gather(true, result, 0.0, add, |_, _, _| {});
    }

    fn pool(&self, takes_largest: bool, skips_padding: bool, result: &mut [f32]) {
        let (operation, start) =
            if takes_largest { (Binary::Max, f32::NEG_INFINITY) } else { (Binary::Add, 0.0) };
        // Under `ceil_mode` a window may overhang the padding, and that part never counts.
        let padded_taps = |window: Window, position: usize| {
            window.size.min(window.pad_before + window.input + window.pad_after - position * window.stride)
        };
        self.gather(
            false,
            result,
            start,
            #[inline(always)]
            |pixel, _, source| operation.apply(pixel, &self.x[source * pixel.len()..][..pixel.len()]),
            #[inline(always)]
            |pixel, [row, column], taps| match taps {
                0 => pixel.fill(0.0),
                _ if takes_largest => {}
                _ if skips_padding => Binary::Mul.apply(pixel, &[(taps as f32).recip()]),
                _ => {
                    let taps = padded_taps(self.conv.height, row) * padded_taps(self.conv.width, column);
                    Binary::Mul.apply(pixel, &[(taps as f32).recip()]);
                }
            },
        );
    }
}
