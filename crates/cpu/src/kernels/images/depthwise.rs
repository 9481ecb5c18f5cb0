//! Convolution in which each channel has a kernel of its own.
//!
//! A register of channels is summed for a few neighbouring pixels at once. With the common kernels, an input is loaded
//! once for all of those that see it.

use std::ops::Range;

use super::grid::{Grid, Pixel};
use super::{Job, Outputs};
use crate::gemm::{PANEL, Vector, VectorLoop};
use crate::threads::Disjoint;
use crate::weights::Matrix;

/// The pixels that are summed together.
const PIXELS: usize = 8;
/// A larger input is not in the second-level cache.
const NEAR_BYTES: usize = 512 << 10;

impl Job<'_> {
    /// The weights must be fp32, with a column for each channel.
    pub(super) fn depthwise(&self, weight: &Matrix, result: &mut [f32]) {
        let panels = weight.group_floats(0);
        self.for_blocks(result, self.line_block(PIXELS), 1, &|grid, pixels, _, Outputs { result, bias }| {
            let block = Block { job: self, grid, pixels, panels, bias, result };
            let columns = &grid.columns;
            let is_dense = columns.taps.iter().enumerate().all(|(index, tap)| {
                tap.index == index && tap.offset == columns.taps[0].offset + index as isize
            });
            let isa = self.machine.isa;
            match (columns.taps.len(), columns.stride) {
                (3, 1) if is_dense => isa.run(Shaped::<3, 1>(block)),
                (3, 2) if is_dense => isa.run(Shaped::<3, 2>(block)),
                (5, 1) if is_dense => isa.run(Shaped::<5, 1>(block)),
                (5, 2) if is_dense => isa.run(Shaped::<5, 2>(block)),
                (7, 1) if is_dense => isa.run(Shaped::<7, 1>(block)),
                _ => isa.run(Shaped::<1, 1>(block)),
            }
        });
    }
}

/// Some pixels, which no other block has.
struct Block<'a> {
    job: &'a Job<'a>,
    grid: &'a Grid,
    pixels: Range<usize>,
    panels: &'a [f32],
    bias: &'a [f32],
    result: Disjoint<'a, f32>,
}

/// A block whose kernel has rows of `TAPS` adjacent taps, and moves by `STRIDE`. With one tap, it may be any kernel.
struct Shaped<'a, const TAPS: usize, const STRIDE: usize>(Block<'a>);

/// Spells out a loop over the inputs that [`PIXELS`] pixels see in a row. The compiler would not always unroll it, and
/// the sums could then not stay in registers.
macro_rules! for_each_input {
    ($index:ident < $count:expr => $body:block) => {
        for_each_input!($index, $count, $body; 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18)
    };
    ($index:ident, $count:expr, $body:block; $($number:literal)+) => {
        $(if const { $number < $count } {
            let $index: usize = $number;
            $body
        })+
    };
}

impl<const TAPS: usize, const STRIDE: usize> VectorLoop for Shaped<'_, TAPS, STRIDE> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Block { job, grid, ref pixels, bias, .. } = self.0;
        let is_far = size_of_val(job.x) > NEAR_BYTES;
        let whole = bias.len() / V::LANES * V::LANES;
        let mut pixel = grid.pixel(pixels.start);
        let mut left = pixels.len();
        while left > 0 {
            let count = PIXELS.min(left).min(grid.columns.positions - pixel.column);
            // SAFETY: the caller has the instructions, and these pixels and channels exist.
            unsafe {
                for channel in (0..whole).step_by(V::LANES) {
                    if is_far {
                        self.prefetch::<V>(pixel, channel);
                    }
                    self.sum::<V>(pixel, count, channel, V::LANES);
                }
                if whole < bias.len() {
                    self.sum::<V>(pixel, count, whole, bias.len() % V::LANES);
                }
            }
            grid.advance(&mut pixel, count);
            left -= count;
        }
    }
}

impl<const TAPS: usize, const STRIDE: usize> Shaped<'_, TAPS, STRIDE> {
    /// Requests one register's share of what the next pixels will see first: their part of the lowest lines.
    #[inline(always)]
    unsafe fn prefetch<V: Vector>(&self, pixel: Pixel, channel: usize) {
        const CACHE_LINE: usize = 16;
        let Block { job, grid, bias, .. } = self.0;
        let column = (pixel.column + PIXELS) * STRIDE + TAPS / 2;
        for &down in grid.rows.taps.iter().rev().take(grid.rows.stride) {
            let Some(line) = grid.source_line(pixel, down) else { continue };
            let start = job.x.as_ptr().wrapping_add((line + column) * bias.len() + channel * PIXELS * STRIDE);
            for offset in (0..PIXELS * STRIDE * V::LANES).step_by(CACHE_LINE) {
                // SAFETY: the caller has the instructions, and a prefetch never faults.
                unsafe { V::prefetch(start.wrapping_add(offset).cast()) };
            }
        }
    }

    /// Sets `lanes` channels of `count` pixels in a line.
    ///
    /// # Safety
    /// `V`'s instructions must be available, and the pixels and channels must be the block's.
    #[inline(always)]
    unsafe fn sum<V: Vector>(&self, pixel: Pixel, count: usize, channel: usize, lanes: usize) {
        let Block { job, grid, panels, bias, result, .. } = self.0;
        let channels = bias.len();
        let columns = &grid.columns;
        let gap = if TAPS == 1 { columns.stride } else { 1 };
        // SAFETY: an input is read only if it lies in its line, and panels are padded to whole registers.
        unsafe {
            let kernel = panels.as_ptr().add(channel / PANEL * job.conv.taps() * PANEL + channel % PANEL);
            let mut sums = [V::load_some(bias.as_ptr().add(channel), lanes); PIXELS];
            for &down in &grid.rows.taps {
                let Some(line) = grid.source_line(pixel, down) else { continue };
                for across in columns.taps.iter().step_by(TAPS) {
                    let mut weights = [V::splat(0.0); TAPS];
                    for (tap, weight) in weights.iter_mut().enumerate() {
                        *weight = V::load_f32(
                            kernel.add((down.index * job.conv.width.size + across.index + tap) * PANEL),
                        );
                    }
                    let mut column = (pixel.column * columns.stride).wrapping_add_signed(across.offset);
                    let mut source = job
                        .x
                        .as_ptr()
                        .wrapping_add(line.wrapping_add(column).wrapping_mul(channels).wrapping_add(channel));
                    for_each_input!(input < (PIXELS - 1) * STRIDE + TAPS => {
                        if input > 0 {
                            column = column.wrapping_add(gap);
                            source = source.wrapping_add(gap * channels);
                        }
                        if column < columns.input {
                            add_input::<V, TAPS, STRIDE>(&mut sums, &weights, input, V::load_some(source, lanes));
                        }
                    });
                }
            }
            let target = result.as_ptr().cast_mut().add(grid.place(pixel) * channels + channel);
            for (index, sum) in sums.into_iter().enumerate() {
                if index < count {
                    sum.store_some(target.add(index * columns.spacing * channels), lanes);
                }
            }
        }
    }
}

/// Adds the `input`-th input of a row to each pixel that sees it.
///
/// # Safety
/// `V`'s instructions must be available.
#[inline(always)]
unsafe fn add_input<V: Vector, const TAPS: usize, const STRIDE: usize>(
    sums: &mut [V; PIXELS],
    weights: &[V; TAPS],
    input: usize,
    x: V,
) {
    for (tap, &weight) in weights.iter().enumerate() {
        let distance = input.wrapping_sub(tap);
        if distance < PIXELS * STRIDE && distance.is_multiple_of(STRIDE) {
            // SAFETY: the caller's promise is the same.
            sums[distance / STRIDE] = unsafe { sums[distance / STRIDE].add_product(x, weight) };
        }
    }
}
