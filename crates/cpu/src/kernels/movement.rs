//! Transposes of any axes.

use anekit_mil::ops::{Call, layout};
use anekit_mil::{Result, Tensor, shape};

use super::TASK_ELEMENTS;
use crate::gemm::{self, Machine};
use crate::layout::permuted;

/// The side of the squares in which a transpose is copied, so that both ends stay in cache.
const SQUARE: usize = 32;

pub fn transpose(machine: &Machine, call: &Call) -> Result<Tensor> {
    Ok(machine.permute(call.tensor("x")?, &layout::permutation(call)?))
}

impl Machine {
    pub fn permute(&self, x: &Tensor, order: &[usize]) -> Tensor {
        let (shape, strides) = (permuted(x.shape(), order), shape::strides(x.shape()));
        // The result's axes with their strides in `x`, merged where they run on from each other.
        let (mut extents, mut steps): (Vec<usize>, Vec<isize>) = Default::default();
        for (&extent, stride) in
            shape.iter().zip(order.iter().map(|&axis| strides[axis])).filter(|axis| *axis.0 > 1)
        {
            match (extents.last_mut(), steps.last_mut()) {
                (Some(outer), Some(step)) if *step == stride * extent as isize => {
                    (*outer, *step) = (*outer * extent, stride)
                }
                _ => (extents.push(extent), steps.push(stride)).0,
            }
        }
        if extents.len() < 2 {
            return x.reshape(shape);
        }
        let (Some(source), Some(inner)) = (x.as_slice::<f32>(), steps.iter().position(|&step| step == 1))
        else {
            return x.permute(order);
        };
        let last = extents.len() - 1;
        let start_of = |index, axes: std::ops::Range<usize>| {
            shape::offset(index, &extents[axes.clone()], &steps[axes]) as usize
        };
        let (width, mut result) = (extents[last], self.buffers.take(source.len()));
        if inner == last {
            let (height, stride) = (extents[last - 1], steps[last - 1] as usize);
            self.threads.for_chunks(
                &mut result,
                TASK_ELEMENTS.next_multiple_of(height * width),
                |start, planes| {
                    for (plane, rows) in
                        (start / (height * width)..).zip(planes.chunks_exact_mut(height * width))
                    {
                        let source = &source[start_of(plane, 0..last - 1)..];
                        rows.chunks_exact_mut(width)
                            .zip(source.chunks(stride))
                            .for_each(|(row, source)| row.copy_from_slice(&source[..width]));
                    }
                },
            );
            return result.into_tensor(&shape);
        }
        // The axis that is contiguous in `x` is cut into bands, each of which is one run of the result.
        let (_, length, after) = shape::around(&extents, inner);
        let (band, stride) = (TASK_ELEMENTS.div_ceil(after).next_multiple_of(SQUARE), steps[last] as usize);
        let block =
            if length > band { length * after } else { TASK_ELEMENTS.next_multiple_of(length * after) };
        self.threads.for_batch_chunks(&mut result, block, |start, blocks| {
            for (outer, block) in (start / (length * after)..).zip(blocks.chunks_exact_mut(length * after)) {
                self.threads.for_chunks(block, band * after, |start, target| {
                    for middle in 0..after / width {
                        let source = &source
                            [start_of(outer, 0..inner) + start / after + start_of(middle, inner + 1..last)..];
                        for top in (0..width).step_by(SQUARE) {
                            let size = [SQUARE.min(width - top), target.len() / after];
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
