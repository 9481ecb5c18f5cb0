//! Transposes of any axes.

use anekit_mil::ops::{Call, layout};
use anekit_mil::{Result, Tensor, shape};

use super::TASK_ELEMENTS;
use crate::channel_last::permuted;
use crate::gemm::{self, Machine};

/// The side of the squares in which a transpose is copied, so that both ends stay in cache.
const SQUARE: usize = 32;

pub fn transpose(machine: &Machine, call: &Call) -> Result<Tensor> {
    Ok(machine.permute(call.tensor("x")?, &layout::permutation(call)?))
}

impl Machine {
    pub fn permute(&self, x: &Tensor, order: &[usize]) -> Tensor {
        let shape = permuted(x.shape(), order);
        let (extents, steps) = merged_axes(x.shape(), order);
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
        let mut result = self.buffers.take(source.len());
        if inner == last {
            let height = extents[last - 1];
            let stride = steps[last - 1] as usize;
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

/// The extents of a permuted tensor's axes and their strides in the source, merged where one runs on from another.
fn merged_axes(shape: &[usize], order: &[usize]) -> (Vec<usize>, Vec<isize>) {
    let source_strides = shape::strides(shape);
    let mut axes: Vec<(usize, isize)> = Vec::new();
    for &axis in order.iter().filter(|&&axis| shape[axis] > 1) {
        let extent = shape[axis];
        let stride = source_strides[axis];
        if let Some((outer_extent, outer_stride)) = axes.last_mut()
            && *outer_stride == stride * extent as isize
        {
            *outer_extent *= extent;
            *outer_stride = stride;
        } else {
            axes.push((extent, stride));
        }
    }
    axes.into_iter().unzip()
}
