//! Ops that move floats without changing them: transposes, slices, repeats, gathers, joins and padding.

use anekit_mil::ops::Call;
use anekit_mil::ops::layout::{self, Span};
use anekit_mil::ops::movement::{self, Pad};
use anekit_mil::{Result, Tensor, shape};

use super::TASK_ELEMENTS;
use crate::buffers::Buffer;
use crate::channel_last::permuted;
use crate::gemm::{self, Machine};
use crate::view::{View, merged_axes};

/// The side of the squares in which a transpose is copied, so that both ends stay in cache.
const SQUARE: usize = 32;

pub fn transpose(machine: &Machine, call: &Call) -> Result<Tensor> {
    Ok(machine.permute(call.tensor("x")?, &layout::permutation(call)?))
}

pub fn slice(machine: &Machine, call: &Call) -> Result<Option<Tensor>> {
    let x = call.tensor("x")?;
    let Some(floats) = x.as_slice::<f32>() else { return Ok(None) };
    let ty = call.result_type();
    let (extents, start, strides) = Span::view(&layout::spans(call)?, x.shape());
    let view = View::new(extents.into_iter().zip(strides));
    if view.is_contiguous() {
        return Ok(Some(x.reshape([x.count()]).narrow(0, start, ty.count()).reshape(&ty.shape[..])));
    }
    Ok(Some(machine.copy(floats, start, &view, ty.count()).into_tensor(&ty.shape)))
}

pub fn tile(machine: &Machine, call: &Call) -> Result<Option<Buffer>> {
    let x = call.tensor("x")?;
    let Some(floats) = x.as_slice::<f32>() else { return Ok(None) };
    let axes = x.shape().iter().copied().zip(shape::strides(x.shape()));
    let axes = movement::repeats(call)?.into_iter().zip(axes).flat_map(|(times, axis)| [(times, 0), axis]);
    Ok(Some(machine.copy(floats, 0, &View::new(axes), call.result_type().count())))
}

pub fn gather(machine: &Machine, call: &Call) -> Result<Option<Buffer>> {
    let x = call.tensor("x")?;
    let Some(floats) = x.as_slice::<f32>() else { return Ok(None) };
    let (_, extent, run) = shape::around(x.shape(), call.axis_or("axis", 0, "x")?);
    let resolve = |index: i128| {
        let index = if index < 0 { index + extent as i128 } else { index };
        usize::try_from(index).ok().filter(|&index| index < extent)
    };
    // Plain evaluation has the message for an index outside the axis.
    let picks: Option<Vec<_>> = call.tensor("indices")?.integers().map(resolve).collect();
    let (Some(picks), false) = (picks, call.is_composite()) else { return Ok(None) };
    Ok(Some(machine.fill(call.result_type().count(), run, &[], |start, part| {
        let mut targets = part.chunks_exact_mut(run);
        let mut first = start / run % picks.len();
        for block in floats.chunks(extent * run).skip(start / run / picks.len()) {
            for (&pick, target) in picks[first..].iter().zip(&mut targets) {
                match target {
                    [only] => *only = block[pick],
                    _ => target.copy_from_slice(&block[pick * run..][..run]),
                }
            }
            first = 0;
            if targets.len() == 0 {
                break;
            }
        }
    })))
}

pub fn concat(machine: &Machine, call: &Call) -> Result<Option<Buffer>> {
    let ty = call.result_type();
    if call.flag("interleave")? {
        return Ok(None);
    }
    let (rows, _, _) = shape::around(&ty.shape, layout::concat_axis(call)?);
    let mut parts = Vec::new();
    for &part in call.op.list("values") {
        let Some(floats) = call.value(part)?.as_slice::<f32>() else { return Ok(None) };
        parts.push((floats, floats.len() / rows));
    }
    let width = ty.count() / rows;
    Ok(Some(machine.fill(ty.count(), 1, &[], |start, mut target| {
        let mut skipped = start % width;
        for row in start / width..(start + target.len()).div_ceil(width) {
            for &(floats, length) in &parts {
                let source = &floats[row * length..][skipped.min(length)..length];
                skipped = skipped.saturating_sub(length);
                let (filled, rest) = target.split_at_mut(source.len().min(target.len()));
                filled.copy_from_slice(&source[..filled.len()]);
                target = rest;
            }
        }
    })))
}

/// Pads one axis after another.
pub fn pad(machine: &Machine, call: &Call) -> Result<Option<Tensor>> {
    let pad = Pad::of(call)?;
    let mut x = call.tensor("x")?.clone();
    for (axis, &[before, after]) in pad.margins.iter().enumerate().rev() {
        let Some(floats) = x.as_slice::<f32>() else { return Ok(None) };
        if before + after == 0 {
            continue;
        }
        let (_, extent, run) = shape::around(x.shape(), axis);
        let mut shape = x.shape().to_vec();
        shape[axis] += before + after;
        let margins: Vec<_> = pad
            .sources(axis, extent)
            .enumerate()
            .filter(|(at, _)| !(before..before + extent).contains(at))
            .collect();
        let block = shape[axis] * run;
        let padded = machine.fill(shape.iter().product(), block, &[], |start, blocks| {
            let sources = floats.chunks(extent * run).skip(start / block);
            for (target, source) in blocks.chunks_mut(block).zip(sources) {
                target[before * run..][..source.len()].copy_from_slice(source);
                for &(at, copied) in &margins {
                    let target = &mut target[at * run..][..run];
                    match copied {
                        Some(copied) => target.copy_from_slice(&source[copied * run..][..run]),
                        None => target.fill(pad.value as f32),
                    }
                }
            }
        });
        x = padded.into_tensor(&shape);
    }
    Ok(Some(x))
}

impl Machine {
    /// The `count` elements that a view sees, from `origin` on.
    fn copy(&self, source: &[f32], origin: usize, view: &View, count: usize) -> Buffer {
        self.fill(count, 1, &[], |start, target| {
            view.for_runs(start, target.len(), |part, offset| {
                let target = &mut target[part];
                let first = origin.wrapping_add_signed(offset);
                match view.step {
                    0 => target.fill(source[first]),
                    1 => target.copy_from_slice(&source[first..][..target.len()]),
                    step => {
                        for (index, number) in target.iter_mut().enumerate() {
                            *number = source[first.wrapping_add_signed(index as isize * step)];
                        }
                    }
                }
            });
        })
    }

    pub fn permute(&self, x: &Tensor, order: &[usize]) -> Tensor {
        let shape = permuted(x.shape(), order);
        let strides = shape::strides(x.shape());
        let (extents, steps) = merged_axes(order.iter().map(|&axis| (x.shape()[axis], strides[axis])));
        if extents.len() < 2 {
            return x.reshape(shape);
        }
        let Some(source) = x.as_slice::<f32>() else { return x.permute(order) };
        let Some(inner) = steps.iter().position(|&step| step == 1) else { return x.permute(order) };
        let last = extents.len() - 1;
        let start_of = |index, axes: std::ops::Range<usize>| {
            shape::offset(index, &extents[axes.clone()], &steps[axes]) as usize
        };
        let width = extents[last];
        if inner == last {
            let view = View::new(extents.iter().copied().zip(steps.iter().copied()));
            return self.copy(source, 0, &view, source.len()).into_tensor(&shape);
        }
        let mut result = self.buffers.take(source.len());
        // The axis that is contiguous in `x` is cut into bands, each of which is one run of the result.
        let (_, length, after) = shape::around(&extents, inner);
        // Only a long line of a few channels is better not cut up.
        let side = if length < 4 { width } else { SQUARE };
        let band = TASK_ELEMENTS.div_ceil(after).next_multiple_of(SQUARE);
        let stride = steps[last] as usize;
        let block =
            if length > band { length * after } else { TASK_ELEMENTS.next_multiple_of(length * after) };
        self.threads.for_batch_chunks(&mut result, block, |start, blocks| {
            for (outer, block) in (start / (length * after)..).zip(blocks.chunks_exact_mut(length * after)) {
                self.threads.for_chunks(block, band * after, |start, target| {
                    for middle in 0..after / width {
                        let source = &source
                            [start_of(outer, 0..inner) + start / after + start_of(middle, inner + 1..last)..];
                        for top in (0..width).step_by(side) {
                            let size = [side.min(width - top), target.len() / after];
                            gemm::transpose(
                                &source[top * stride..],
                                stride,
                                size,
                                &mut target[middle * width + top..],
                                after,
                            );
                        }
                    }
                });
            }
        });
        result.into_tensor(&shape)
    }
}
