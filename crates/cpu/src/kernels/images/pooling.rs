//! The largest or the mean of each window.

use std::ops::Range;

use anekit_mil::ops::convolution::Window;

use super::grid::{Grid, Pixel};
use super::{Job, Outputs};
use crate::gemm::{Vector, VectorLoop};
use crate::threads::Disjoint;

#[derive(Clone, Copy, PartialEq)]
pub enum Pooling {
    Max,
    /// Over the taps that are not padding.
    MeanOfInputs,
    /// The padding counts as zeros.
    Mean,
}

impl Job<'_> {
    pub(super) fn pool(&self, pooling: Pooling, result: &mut [f32]) {
        self.for_blocks(result, self.line_block(1), 1, &|grid, pixels, _, Outputs { result, bias }| {
            self.machine.isa.run(Block { job: self, pooling, grid, pixels, bias, result });
        });
    }
}

/// Some pixels, which no other block has.
struct Block<'a> {
    job: &'a Job<'a>,
    pooling: Pooling,
    grid: &'a Grid,
    pixels: Range<usize>,
    bias: &'a [f32],
    result: Disjoint<'a, f32>,
}

impl VectorLoop for Block<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let grid = self.grid;
        let channels = self.bias.len();
        let mut sources = Vec::with_capacity(self.job.conv.taps());
        let mut pixel = grid.pixel(self.pixels.start);
        for _ in self.pixels.clone() {
            sources.clear();
            for line in grid.rows.taps.iter().filter_map(|&down| grid.source_line(pixel, down)) {
                for column in
                    grid.columns.taps.iter().filter_map(|&across| grid.columns.source(pixel.column, across))
                {
                    sources.push(self.job.x[(line + column) * channels..][..channels].as_ptr());
                }
            }
            let takes_largest = self.pooling == Pooling::Max && !sources.is_empty();
            let factor = if takes_largest { 1.0 } else { self.share(pixel, sources.len()) };
            let start = grid.place(pixel) * channels;
            // SAFETY: the caller has the instructions, the pixel is this block's, and each pixel has these channels.
            unsafe {
                let target = self.result.part(start..start + channels).as_mut_ptr();
                for channel in (0..channels).step_by(V::LANES) {
                    let lanes = V::LANES.min(channels - channel);
                    let mut pooled = V::splat(if takes_largest { f32::NEG_INFINITY } else { 0.0 });
                    for source in &sources {
                        let x = V::load_some(source.add(channel), lanes);
                        pooled = if takes_largest { pooled.max(x) } else { pooled.add(x) };
                    }
                    let bias = V::load_some(self.bias.as_ptr().add(channel), lanes);
                    bias.add_product(pooled, V::splat(factor)).store_some(target.add(channel), lanes);
                }
            }
            grid.advance(&mut pixel, 1);
        }
    }
}

impl Block<'_> {
    /// The share in a mean of each of the `inputs` that a pixel sees.
    #[inline(always)]
    fn share(&self, pixel: Pixel, inputs: usize) -> f32 {
        // Under `ceil_mode` a window may overhang the padding, and that part never counts.
        let padded_taps = |window: Window, position: usize| {
            window.size.min(window.pad_before + window.input + window.pad_after - position * window.stride)
        };
        let conv = self.job.conv;
        let taps = if self.pooling == Pooling::Mean && (1..conv.taps()).contains(&inputs) {
            padded_taps(conv.height, pixel.row) * padded_taps(conv.width, pixel.column)
        } else {
            inputs.max(1)
        };
        (taps as f32).recip()
    }
}
