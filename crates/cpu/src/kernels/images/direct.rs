//! Convolution that reads each patch where it lies, for layers with too few outputs to repay a copy of it.
//!
//! A strip of pixels times a few registers of outputs stays in registers for the whole kernel. A tap that is padding
//! for some of the pixels reads zeros there, and one that is padding for them all is left out.

use std::array::from_fn;
use std::marker::PhantomData;
use std::ops::Range;

use super::grid::{Grid, Pixel};
use super::{Job, Outputs};
use crate::gemm::{PANEL, Vector, VectorLoop};
use crate::threads::Disjoint;
use crate::weights::Matrix;

/// Every height of strip divides this.
const STRIP_MULTIPLE: usize = 24;
const MOST_ROWS: usize = 8;
/// Weights of this size stay in the second-level cache from one strip to the next.
pub const CACHED_BYTES: usize = 384 << 10;
/// Larger ones are cut into slabs of this many outputs, each of which meets many pixels in one task.
const SLAB_OUTPUTS: usize = 96;
const SLAB_PIXELS: usize = 10 * STRIP_MULTIPLE;
/// The products in a task, unless its results would overflow the nearest cache.
const TASK_PRODUCTS: usize = 1 << 18;
const TASK_RESULTS: usize = 4096;

impl Job<'_> {
    /// The weights must be fp32, as `[tap][channel]`.
    pub(super) fn convolve_directly(&self, weight: &Matrix, result: &mut [f32]) {
        let (inputs, outputs) = self.group_channels();
        let groups = self.conv.groups;
        let depth = inputs * self.conv.taps();
        let is_cached = 4 * depth * outputs * groups <= CACHED_BYTES;
        let slab = if is_cached { outputs } else { SLAB_OUTPUTS };
        let pixels = if is_cached {
            (TASK_RESULTS.min(TASK_PRODUCTS / depth) / (groups * outputs))
                .max(1)
                .next_multiple_of(STRIP_MULTIPLE)
        } else {
            SLAB_PIXELS
        };
        let slabs = outputs.div_ceil(slab);
        let parts = if is_cached { 1 } else { groups * slabs };
        let zeros = vec![0.0; groups * inputs];
        self.for_blocks(result, pixels, parts, &|grid, pixels, part, Outputs { result, bias }| {
            let first = part % slabs * slab;
            self.machine.isa.run(Block {
                job: self,
                grid,
                pixels,
                groups: if is_cached { 0..groups } else { part / slabs..part / slabs + 1 },
                columns: first..outputs.min(first + slab),
                weight,
                bias,
                zeros: &zeros,
                result,
            });
        });
    }
}

/// Some outputs of some groups, for some pixels. No other block has the same.
struct Block<'a> {
    job: &'a Job<'a>,
    grid: &'a Grid,
    pixels: Range<usize>,
    groups: Range<usize>,
    columns: Range<usize>,
    weight: &'a Matrix,
    bias: &'a [f32],
    /// A pixel of padding.
    zeros: &'a [f32],
    result: Disjoint<'a, f32>,
}

/// Inputs that lie together for each pixel of a strip, and meet weights that lie together.
#[derive(Clone, Copy)]
struct Run<Start> {
    start: Start,
    /// The step of the panels at which it begins.
    step: usize,
    length: usize,
}

type StripRun = Run<[*const f32; MOST_ROWS]>;

impl VectorLoop for Block<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        // SAFETY: the caller's promise is the same.
        unsafe {
            if const { V::REGISTERS >= 32 } { self.strips::<V, 8, 3>() } else { self.strips::<V, 6, 2>() }
        }
    }
}

impl Block<'_> {
    /// The runs of a pixel that sees no padding, each from its [origin](Grid::origin).
    fn interior_runs(&self) -> Vec<Run<isize>> {
        let (inputs, _) = self.job.group_channels();
        let Grid { rows, columns, .. } = self.grid;
        let mut runs: Vec<Run<isize>> = Vec::new();
        for down in &rows.taps {
            for across in &columns.taps {
                let start =
                    (down.offset * columns.input as isize + across.offset) * self.zeros.len() as isize;
                let step = (down.index * self.job.conv.width.size + across.index) * inputs;
                match runs.last_mut() {
                    Some(last)
                        if last.start + last.length as isize == start && last.step + last.length == step =>
                    {
                        last.length += inputs;
                    }
                    _ => runs.push(Run { start, step, length: inputs }),
                }
            }
        }
        runs
    }

    /// Appends a run for each tap at which any of the pixels sees the input.
    #[inline(never)]
    fn push_border_runs(&self, pixels: &[Pixel], runs: &mut Vec<StripRun>) {
        let (inputs, _) = self.job.group_channels();
        let channels = self.zeros.len();
        for &down in &self.grid.rows.taps {
            let lines: [_; MOST_ROWS] = from_fn(|row| self.grid.source_line(*pixels.get(row)?, down));
            for &across in &self.grid.columns.taps {
                let mut start = [self.zeros.as_ptr(); MOST_ROWS];
                let mut is_seen = false;
                for ((start, line), pixel) in start.iter_mut().zip(lines).zip(pixels) {
                    if let Some((line, column)) = line.zip(self.grid.columns.source(pixel.column, across)) {
                        *start = self.job.x[(line + column) * channels..][..channels].as_ptr();
                        is_seen = true;
                    }
                }
                if is_seen {
                    let step = (down.index * self.job.conv.width.size + across.index) * inputs;
                    runs.push(Run { start, step, length: inputs });
                }
            }
        }
    }

    /// Goes through the pixels `ROWS` at a time, and their outputs up to `WIDTH` registers at a time.
    #[inline(always)]
    unsafe fn strips<V: Vector, const ROWS: usize, const WIDTH: usize>(&self) {
        let grid = self.grid;
        let (inputs, outputs) = self.job.group_channels();
        let channels = self.zeros.len();
        let depth = inputs * self.job.conv.taps();
        let width = self.bias.len();
        let weights: Vec<_> = self.groups.clone().map(|group| self.weight.group_floats(group)).collect();
        let interior = self.interior_runs();
        let mut runs = Vec::with_capacity(self.job.conv.taps());
        let mut next = grid.pixel(self.pixels.start);
        for first in self.pixels.clone().step_by(ROWS) {
            let count = ROWS.min(self.pixels.end - first);
            let last = Pixel { column: next.column + ROWS - 1, ..next };
            let is_in_line = count == ROWS && last.column < grid.columns.positions;
            let places: [usize; ROWS];
            let mut origins = [0; MOST_ROWS];
            runs.clear();
            let is_interior;
            if is_in_line && grid.is_interior(next) && grid.is_interior(last) {
                let place = grid.place(next);
                let origin = grid.origin(next);
                places = from_fn(|row| place + row * grid.columns.spacing);
                origins = from_fn(|row| origin + row * grid.columns.stride);
                grid.advance(&mut next, ROWS);
                is_interior = true;
            } else {
                // A short strip repeats its last pixel.
                let mut pixels = [next; ROWS];
                for row in 0..count {
                    pixels[row..].fill(next);
                    grid.advance(&mut next, 1);
                }
                places = pixels.map(|pixel| grid.place(pixel));
                origins[..ROWS].copy_from_slice(&pixels.map(|pixel| grid.origin(pixel)));
                is_interior = pixels.iter().all(|&pixel| grid.is_interior(pixel));
                if !is_interior {
                    self.push_border_runs(&pixels, &mut runs);
                }
            }
            if is_interior {
                let origins = origins.map(|origin| self.job.x.as_ptr().wrapping_add(origin * channels));
                for &Run { start, step, length } in &interior {
                    runs.push(Run {
                        start: origins.map(|origin| origin.wrapping_offset(start)),
                        step,
                        length,
                    });
                }
            }
            let targets = places.map(|place| self.result.as_ptr().cast_mut().wrapping_add(place * width));
            // The rows of a strip are read side by side, which hardware does not see coming.
            if let Some(run) = runs.last() {
                // SAFETY: the caller has the instructions.
                unsafe {
                    prefetch_later_strip::<V>(run.start[0], ROWS * grid.columns.stride * channels);
                    prefetch_later_strip::<V>(targets[0], ROWS * grid.columns.spacing * width);
                }
            }
            for (group, &panels) in self.groups.clone().zip(&weights) {
                let mut column = self.columns.start;
                while column < self.columns.end {
                    let registers = match (self.columns.end - column).div_ceil(V::LANES) {
                        // One register alone has a load for each product.
                        4 => 2,
                        registers => registers.min(WIDTH),
                    };
                    let count = (registers * V::LANES).min(self.columns.end - column);
                    let tile = Tile::<V, ROWS> {
                        runs: &runs,
                        channel: group * inputs,
                        panels,
                        depth,
                        column,
                        bias: &self.bias[group * outputs + column..][..count],
                        targets: &targets,
                        target_column: group * outputs + column,
                        vector: PhantomData,
                    };
                    // SAFETY: the runs lie in the input or in the zeros, and the targets are this block's own.
                    unsafe {
                        match registers {
                            1 => tile.multiply::<1>(),
                            2 => tile.multiply::<2>(),
                            _ => tile.multiply::<WIDTH>(),
                        }
                    }
                    column += count;
                }
            }
        }
    }
}

/// Requests the floats of the strip after the next, if each strip has `length` of them. Longer rows are streams that
/// hardware follows by itself.
#[inline(always)]
unsafe fn prefetch_later_strip<V: Vector>(start: *const f32, length: usize) {
    const LINE: usize = 16;
    if length <= 64 * LINE {
        for offset in (2 * length..3 * length).step_by(LINE) {
            // SAFETY: the caller has the instructions, and a prefetch never faults.
            unsafe { V::prefetch(start.wrapping_add(offset).cast()) };
        }
    }
}

/// The outputs of a strip that are summed together: as many as there are in `bias`, from `column` of a group on.
struct Tile<'a, V, const ROWS: usize> {
    runs: &'a [StripRun],
    /// The group's first input.
    channel: usize,
    panels: &'a [f32],
    depth: usize,
    column: usize,
    bias: &'a [f32],
    targets: &'a [*mut f32; ROWS],
    target_column: usize,
    vector: PhantomData<V>,
}

impl<V: Vector, const ROWS: usize> Tile<'_, V, ROWS> {
    /// # Safety
    /// `V`'s instructions must be available, the outputs must reach into the last of `WIDTH` registers, and the
    /// pointers must be good for the runs and the outputs.
    #[inline(always)]
    unsafe fn multiply<const WIDTH: usize>(&self) {
        let lanes = |part: usize| if part + 1 < WIDTH { V::LANES } else { self.bias.len() - part * V::LANES };
        // SAFETY: as the caller promises. Panels are padded, so whole registers can be loaded from them.
        unsafe {
            let mut columns = [self.panels.as_ptr(); WIDTH];
            let mut bias = [V::splat(0.0); WIDTH];
            for part in 0..WIDTH {
                let column = self.column + part * V::LANES;
                columns[part] = columns[part].add(column / PANEL * self.depth * PANEL + column % PANEL);
                bias[part] = V::load_some(self.bias.as_ptr().add(part * V::LANES), lanes(part));
            }
            let mut sums = [bias; ROWS];
            for run in self.runs {
                let mut step = run.step * PANEL;
                for input in self.channel..self.channel + run.length {
                    let mut weights = bias;
                    for (weight, column) in weights.iter_mut().zip(columns) {
                        *weight = V::load_f32(column.add(step));
                    }
                    for (sums, start) in sums.iter_mut().zip(run.start) {
                        let factor = V::splat(*start.add(input));
                        for (sum, &weight) in sums.iter_mut().zip(&weights) {
                            *sum = sum.add_product(factor, weight);
                        }
                    }
                    step += PANEL;
                }
            }
            for (sums, target) in sums.iter().zip(self.targets) {
                for (part, sum) in sums.iter().enumerate() {
                    sum.store_some(target.add(self.target_column + part * V::LANES), lanes(part));
                }
            }
        }
    }
}
