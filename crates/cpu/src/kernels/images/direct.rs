//! Convolution that reads each patch where it lies, for layers with too few outputs to repay a copy of it.
//!
//! A strip of pixels times a few registers of outputs stays in registers for the whole kernel. A tap that is padding
//! for some of the pixels reads zeros there, and one that is padding for them all is left out.

use std::array::from_fn;
use std::ops::Range;

use super::grid::{Grid, Pixel};
use super::strip::{MOST_ROWS, Run, StripRun, Tiles};
use super::{Job, Outputs};
use crate::gemm::{Vector, VectorLoop};
use crate::threads::Disjoint;
use crate::weights::Matrix;

/// Every height of strip divides this.
const STRIP_MULTIPLE: usize = 24;
/// Weights of this size stay in the second-level cache from one strip to the next.
pub const CACHED_BYTES: usize = 384 << 10;
/// Larger ones are cut into slabs of this many outputs, each of which meets many pixels in one task.
const SLAB_OUTPUTS: usize = 48;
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

    /// Sets `runs` for the strip at `next`, of at most `left` pixels, and moves `next` past all that they serve.
    #[inline(always)]
    fn plan<const ROWS: usize>(
        &self,
        next: &mut Pixel,
        left: usize,
        interior: &[Run<isize>],
        runs: &mut Vec<StripRun>,
    ) -> Stretch<ROWS> {
        let grid = self.grid;
        let channels = self.zeros.len();
        let inside = grid.columns.interior.end.min(grid.columns.positions).saturating_sub(next.column);
        let strips = if grid.is_interior(*next) { inside.min(left) / ROWS } else { 0 };
        let count = if strips > 0 { strips * ROWS } else { ROWS.min(left) };
        let mut pixels = [*next; ROWS];
        if strips > 0 {
            pixels = from_fn(|row| Pixel { column: next.column + row, ..*next });
            grid.advance(next, count);
        } else {
            // A short strip repeats its last pixel.
            for row in 0..count {
                pixels[row..].fill(*next);
                grid.advance(next, 1);
            }
        }
        runs.clear();
        if strips > 0 || pixels.iter().all(|&pixel| grid.is_interior(pixel)) {
            let origins: [_; MOST_ROWS] =
                from_fn(|row| self.job.x.as_ptr().wrapping_add(grid.origin(pixels[row % ROWS]) * channels));
            for &Run { start, step, length } in interior {
                runs.push(Run { start: origins.map(|origin| origin.wrapping_offset(start)), step, length });
            }
        } else {
            self.push_border_runs(&pixels, runs);
        }
        let result = self.result.as_ptr().cast_mut();
        Stretch {
            count,
            targets: pixels.map(|pixel| result.wrapping_add(grid.place(pixel) * self.bias.len())),
        }
    }

    /// Goes through the pixels `ROWS` at a time, and their outputs up to `WIDTH` registers at a time.
    #[inline(always)]
    unsafe fn strips<V: Vector, const ROWS: usize, const WIDTH: usize>(&self) {
        let (inputs, outputs) = self.job.group_channels();
        let input_step = ROWS * self.grid.columns.stride * self.zeros.len();
        let output_step = ROWS * self.grid.columns.spacing * self.bias.len();
        let weights: Vec<_> = self.groups.clone().map(|group| self.weight.group_floats(group)).collect();
        let interior = self.interior_runs();
        let mut runs = Vec::with_capacity(self.job.conv.taps());
        let mut next = self.grid.pixel(self.pixels.start);
        let mut left = self.pixels.len();
        while left > 0 {
            let Stretch { count, targets } = self.plan::<ROWS>(&mut next, left, &interior, &mut runs);
            left -= count;
            for strip in 0..count.div_ceil(ROWS) {
                // SAFETY: the caller has the instructions, the runs lie in the input or in the zeros, and the targets
                // are this block's own.
                unsafe {
                    if let Some(run) = runs.last() {
                        prefetch_later_strip::<V>(run.start[0].wrapping_add(strip * input_step), input_step);
                        prefetch_later_strip::<V>(targets[0].wrapping_add(strip * output_step), output_step);
                    }
                    for (group, &panels) in self.groups.clone().zip(&weights) {
                        let tiles = Tiles {
                            runs: &runs,
                            first_input: strip * input_step + group * inputs,
                            panels,
                            depth: inputs * self.job.conv.taps(),
                            bias: &self.bias[group * outputs..][..outputs],
                            targets: &targets,
                            first_output: strip * output_step + group * outputs,
                        };
                        tiles.multiply_all::<V, WIDTH>(self.columns.clone());
                    }
                }
            }
        }
    }
}

/// Pixels whose strips have the same runs but for an offset: the interior of a line, or else one strip.
struct Stretch<const ROWS: usize> {
    count: usize,
    /// The results of the first strip's pixels.
    targets: [*mut f32; ROWS],
}

/// Requests the floats of the strip after the next, if each strip has `length` of them. Its rows are read side by side,
/// which hardware does not see coming, unless they are long enough to be streams of their own.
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
