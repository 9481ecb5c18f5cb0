//! The tile loop of a [direct](super::direct) convolution.

use std::array::from_fn;
use std::ops::Range;

use crate::gemm::{PANEL, Vector, for_steps};

/// The most pixels in a strip.
pub const MOST_ROWS: usize = 8;

/// Inputs that lie together for each pixel of a strip, and meet weights that lie together.
#[derive(Clone, Copy)]
pub struct Run<Start> {
    pub start: Start,
    /// The step of the panels at which it begins.
    pub step: usize,
    pub length: usize,
}

pub type StripRun = Run<[*const f32; MOST_ROWS]>;

/// The product of one strip with one group's weights.
pub struct Tiles<'a, const ROWS: usize> {
    pub runs: &'a [StripRun],
    /// What to add to the starts of the runs.
    pub first_input: usize,
    pub panels: &'a [f32],
    pub depth: usize,
    pub bias: &'a [f32],
    pub targets: &'a [*mut f32; ROWS],
    /// What to add to the targets.
    pub first_output: usize,
}

impl<const ROWS: usize> Tiles<'_, ROWS> {
    /// # Safety
    /// `V`'s instructions must be available, the columns must start at a whole register, and the pointers must be good
    /// for the runs and the outputs.
    #[inline(always)]
    pub unsafe fn multiply_all<V: Vector, const WIDTH: usize>(&self, mut columns: Range<usize>) {
        while !columns.is_empty() {
            let registers = match columns.len().div_ceil(V::LANES) {
                // One register alone would have a load for each product.
                4 => 2,
                registers => registers.min(WIDTH),
            };
            let tile = columns.start..columns.end.min(columns.start + registers * V::LANES);
            columns.start = tile.end;
            // SAFETY: the caller's promise is the same.
            unsafe {
                match registers {
                    1 => self.multiply::<V, 1>(tile),
                    2 => self.multiply::<V, 2>(tile),
                    _ => self.multiply::<V, WIDTH>(tile),
                }
            }
        }
    }

    /// The same for columns that reach into the last of `WIDTH` registers.
    #[inline(always)]
    unsafe fn multiply<V: Vector, const WIDTH: usize>(&self, columns: Range<usize>) {
        let starts: [usize; WIDTH] = from_fn(|part| columns.start + part * V::LANES);
        let panels = starts.map(|column| {
            self.panels.as_ptr().wrapping_add(column / PANEL * self.depth * PANEL + column % PANEL)
        });
        // SAFETY: as the caller promises. Panels are padded, so whole registers can be loaded from them.
        unsafe {
            let mut sums = [[V::splat(0.0); WIDTH]; ROWS];
            for run in self.runs {
                for_steps::<V>(
                    run.length,
                    ROWS * WIDTH,
                    #[inline(always)]
                    |index| {
                        let mut weights = [V::splat(0.0); WIDTH];
                        for (weight, panel) in weights.iter_mut().zip(panels) {
                            *weight = V::load_f32(panel.add((run.step + index) * PANEL));
                        }
                        for (sums, start) in sums.iter_mut().zip(run.start) {
                            let factor = V::splat(*start.add(self.first_input + index));
                            for (sum, &weight) in sums.iter_mut().zip(&weights) {
                                *sum = sum.add_product(factor, weight);
                            }
                        }
                    },
                );
            }
            // The bias comes last, as in a packed product, so that a row's result does not depend on its company.
            for (part, column) in starts.into_iter().enumerate() {
                let lanes = if part + 1 < WIDTH { V::LANES } else { columns.end - column };
                let bias = V::load_some(self.bias.as_ptr().add(column), lanes);
                for (sums, target) in sums.iter().zip(self.targets) {
                    sums[part].add(bias).store_some(target.add(self.first_output + column), lanes);
                }
            }
        }
    }
}
