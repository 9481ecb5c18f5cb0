//! Convolution as a matrix product whose rows are the patches that the output pixels see.
//!
//! Copying a patch only pays when it meets many outputs. In return the weights may have any stored type and size.

use std::ops::Range;

use anekit_mil::ops::convolution::Conv;

use super::Job;
use crate::gemm::{CHUNK, Sink, StripWriter};
use crate::weights::Matrix;

impl Job<'_> {
    pub(super) fn multiply_patches(&self, weight: &Matrix, result: &mut [f32]) {
        let Self { machine, conv, .. } = *self;
        let sink = &Sink::new(machine.isa, result, self.channels, self.stages);
        machine.threads.for_batch(conv.groups, |group| {
            machine.multiply(
                #[inline(always)]
                |pixel, steps, writer| self.write_patch(pixel, group, steps, writer),
                if conv.is_pointwise() { CHUNK } else { conv.width.size * conv.group_inputs },
                weight.panels(group),
                [conv.batch * conv.positions(), conv.patch_length()],
                group * conv.group_outputs..(group + 1) * conv.group_outputs,
                sink,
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
}
