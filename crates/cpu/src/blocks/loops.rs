//! The inner loops, written once for every form and instruction set.

use anekit_mil::BlockForm;
use bytemuck::{Pod, Zeroable};

use super::forms::{self, float};
use super::lanes::{Codes, Lanes};
use super::rounding::Rounded;
use super::{RUNS, SPAN};
use crate::gemm::{Line, PANEL};

/// How far ahead of a single row's loop the weights are requested from memory, in bytes.
const PREFETCH_DISTANCE: usize = 4096;

/// One span of a panel's columns, side by side as a tile reads them.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Unpacked {
    /// Each word is four codes of one column.
    codes: [[u32; PANEL]; SPAN / 4],
    scales: [Line; RUNS],
    offsets: [Line; RUNS],
}

// SAFETY: it is numbers alone, and its size is a multiple of its alignment.
unsafe impl Zeroable for Unpacked {}
// SAFETY: as above.
unsafe impl Pod for Unpacked {}

/// Repeats a block with constant indices. The compiler does not always unroll a loop, and addresses would not fold.
macro_rules! unrolled {
    ($index:ident in [$($value:literal)+] below $count:expr => $body:block) => {
        $(if $value < $count {
            let $index: usize = $value;
            $body
        })+
    };
}

/// One row times one column, whose blocks are read as they lie.
///
/// # Safety
/// `V`'s instructions must be available, and `column` must have as many whole spans as `row`.
#[inline(always)]
pub unsafe fn dot<V: Lanes>(form: BlockForm, row: &[Rounded], column: *const u8) -> f32 {
    let range = forms::range(form);
    // SAFETY: the caller's promise is the same, and each load lies within a span of the row.
    unsafe {
        let zero = V::splat(0);
        let mut sums = [zero; 4];
        let mut shifted = zero;
        for (index, left) in row.iter().enumerate() {
            let span = column.add(index * forms::span_bytes(form));
            for line in 0..forms::span_bytes(form).div_ceil(64) {
                V::prefetch(span.wrapping_add(PREFETCH_DISTANCE + 64 * line));
            }
            unrolled!(part in [0 1] below RUNS / V::FLOATS => {
                let (scales, offsets) = forms::scales_and_offsets::<V>(form, span, part);
                let scales = scales.multiply(V::load(left.scales.as_ptr().add(part * V::FLOATS).cast()));
                shifted = shifted.add_product(offsets, V::load(left.sums.as_ptr().add(part * V::FLOATS).cast()));
                unrolled!(quarter in [0 1 2 3] below 4 => {
                    let run = part * V::FLOATS + quarter * V::RUNS;
                    let codes = forms::codes::<V>(form, [(span, run), (span, run + 1), (span, run + 2), (span, run + 3)]);
                    let products = zero.dot(codes, V::load(left.integers.as_ptr().add(16 * run).cast()), range);
                    sums[quarter] = sums[quarter].add_product(products.total(range), scales.spread(quarter));
                });
            });
        }
        let one = float(1.0);
        let [first, second, third, fourth] = sums;
        first
            .add_product(second, one)
            .add_product(third.add_product(fourth, one).add_product(shifted, one), one)
            .sum()
    }
}

/// Unpacks the spans at `columns`, and requests what lies `ahead` bytes after each.
///
/// # Safety
/// `V`'s instructions must be available, and each pointer must start a whole span.
#[inline(always)]
pub unsafe fn unpack<V: Lanes>(
    form: BlockForm,
    columns: &[*const u8; PANEL],
    ahead: usize,
    target: &mut Unpacked,
) {
    // SAFETY: the caller's promise is the same, and each store lies within a line.
    unsafe {
        for first in (0..PANEL).step_by(V::FLOATS) {
            let mut numbers = [[[0f32; RUNS]; 16]; 2];
            for column in 0..V::FLOATS {
                let span = columns[first + column];
                for line in 0..forms::span_bytes(form).div_ceil(64) {
                    V::prefetch_far(span.wrapping_add(ahead + 64 * line));
                }
                unrolled!(part in [0 1] below RUNS / V::FLOATS => {
                    let (scales, offsets) = forms::scales_and_offsets::<V>(form, span, part);
                    scales.store(numbers[0][column].as_mut_ptr().add(part * V::FLOATS).cast());
                    offsets.store(numbers[1][column].as_mut_ptr().add(part * V::FLOATS).cast());
                });
            }
            // A register takes its runs from every fourth column, so transposing four leaves the columns in order.
            for group in 0..RUNS / 2 {
                unrolled!(side in [0 1] below 2 => {
                    let run = 2 * group + side;
                    let mut four = [V::splat(0); 4];
                    unrolled!(column in [0 1 2 3] below 4 => {
                        let place = |index: usize| (columns[first + 4 * (index % V::RUNS) + column], run);
                        four[column] = forms::codes(form, [place(0), place(1), place(2), place(3)]);
                    });
                    store_transposed(four, target.codes.as_mut_ptr().add(4 * run).cast::<u32>().add(first));
                });
            }
            for (numbers, lines) in numbers.iter().zip([&mut target.scales, &mut target.offsets]) {
                for run in (0..RUNS).step_by(4) {
                    let mut four = [V::splat(0); 4];
                    unrolled!(column in [0 1 2 3] below 4 => {
                        let source = |index: usize| numbers[4 * index + column][run..].as_ptr().cast();
                        four[column] = V::gather([source(0), source(1), source(2), source(3)]);
                    });
                    store_transposed(four, lines.as_mut_ptr().add(run).cast::<u32>().add(first));
                }
            }
        }
    }
}

/// Stores a register in each of four lines.
#[inline(always)]
unsafe fn store_transposed<V: Lanes>(four: [V; 4], target: *mut u32) {
    // SAFETY: the caller has the instructions, and the lines.
    unsafe {
        let four = V::transpose(four);
        unrolled!(line in [0 1 2 3] below 4 => {
            four[line].store(target.add(line * PANEL).cast());
        });
    }
}

/// Sets `ROWS` lines to a strip times a panel, two registers of columns at a time. The strip is `[span][ROWS]`.
///
/// # Safety
/// `V`'s instructions must be available.
#[inline(always)]
pub unsafe fn tile<V: Lanes, const ROWS: usize>(
    range: Codes,
    runs_per_scale: usize,
    strip: &[Rounded],
    panel: &[Unpacked],
    lines: &mut [Line],
) {
    // SAFETY: the caller's promise is the same, and each access lies within a line or a span.
    unsafe {
        for first in (0..PANEL).step_by(2 * V::FLOATS) {
            let pair = |line: *const Line| {
                let start = line.cast::<f32>().add(first);
                [start.cast::<u8>(), start.add(V::FLOATS).cast()]
            };
            let mut sums = [[V::splat(0); 2]; ROWS];
            for (left, right) in strip.as_chunks::<ROWS>().0.iter().zip(panel) {
                for group in 0..RUNS / runs_per_scale {
                    let run = group * runs_per_scale;
                    let mut products = [[V::splat(0); 2]; ROWS];
                    for step in 4 * run..4 * (run + runs_per_scale) {
                        let codes = pair(right.codes.as_ptr().add(step).cast());
                        let codes = [V::load(codes[0]), V::load(codes[1])];
                        for row in 0..ROWS {
                            let four = V::splat(left[row].integers.as_ptr().cast::<u32>().add(step).read());
                            for side in 0..2 {
                                products[row][side] = products[row][side].dot(codes[side], four, range);
                            }
                        }
                    }
                    let scales = pair(&right.scales[run]);
                    let offsets = pair(&right.offsets[run]);
                    for row in 0..ROWS {
                        for side in 0..2 {
                            let scaled = products[row][side].total(range).multiply(V::load(scales[side]));
                            sums[row][side] = sums[row][side]
                                .add_product(scaled, float(left[row].scales[run]))
                                .add_product(V::load(offsets[side]), float(left[row].sums[run]));
                        }
                    }
                }
            }
            for (line, sums) in lines[..ROWS].iter_mut().zip(sums) {
                sums[0].store(line.as_mut_ptr().add(first).cast());
                sums[1].store(line.as_mut_ptr().add(first + V::FLOATS).cast());
            }
        }
    }
}
