//! The vectorised sums. One loop over integers is compiled for each instruction set.
//!
//! It is only used for pairs of rows whose magnitudes rule out an overflow, so order cannot matter.

use anekit_mil::f16;
use anekit_mil::halves::widen;

use super::{CEILING, LOWEST_EXPONENT_SUM, STEPS_PER_UNIT, dot, exponent, round_ties_away};

/// Rows are padded with zeros to a multiple of this, so that no scalar loop is left over.
const ALIGNMENT: usize = 16;

/// Some rows, widened, with what bounds their products.
pub struct Block<'a> {
    halves: &'a [&'a [f16]],
    stride: usize,
    /// Each operand carries half of the factor that turns a product into steps.
    floats: Vec<f32>,
    exponents: Vec<i32>,
    norms: Vec<Norms>,
}

#[derive(Clone, Copy)]
struct Norms {
    largest: f32,
    total: f32,
    length: f32,
    /// Only zeros follow this many elements.
    used: usize,
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Kernel(Features);

#[derive(Clone, Copy, Debug)]
enum Features {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// On Arm this includes NEON.
    Baseline,
}

/// Evaluates an expression in a function that is compiled for the kernel's instruction set.
macro_rules! compiled_for {
    ($kernel:expr, $work:expr) => {{
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq")]
        fn avx512<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,fma")]
        fn avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        match $kernel.0 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a `Kernel` is only made for instructions that are present.
            Features::Avx512 => unsafe {
                avx512(
                    #[inline(always)]
                    || $work,
                )
            },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: as above.
            Features::Avx2 => unsafe {
                avx2(
                    #[inline(always)]
                    || $work,
                )
            },
            Features::Baseline => $work,
        }
    }};
}

impl Kernel {
    /// Fastest first.
    pub fn available() -> Vec<Self> {
        let candidates = [
            #[cfg(target_arch = "x86_64")]
            (
                Features::Avx512,
                is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512vl")
                    && is_x86_feature_detected!("avx512dq"),
            ),
            #[cfg(target_arch = "x86_64")]
            (Features::Avx2, is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")),
            (Features::Baseline, true),
        ];
        candidates.into_iter().filter(|(_, present)| *present).map(|(features, _)| Self(features)).collect()
    }

    pub fn prepare<'a>(self, rows: &'a [&'a [f16]], depth: usize) -> Block<'a> {
        compiled_for!(self, prepare(rows, depth))
    }

    /// The sum for each pair of rows, as `[left rows, right rows]`.
    pub fn multiply(self, left: &Block, right: &Block) -> Vec<f16> {
        compiled_for!(self, multiply(left, right))
    }
}

#[inline(always)]
fn prepare<'a>(halves: &'a [&'a [f16]], depth: usize) -> Block<'a> {
    let stride = depth.next_multiple_of(ALIGNMENT);
    let (mut floats, mut exponents) = (vec![0.0; halves.len() * stride], vec![0; halves.len() * stride]);
    let mut norms = Vec::with_capacity(halves.len());
    for (index, row) in halves.iter().enumerate() {
        let (floats, exponents) =
            (&mut floats[index * stride..][..stride], &mut exponents[index * stride..][..depth]);
        widen(row, &mut floats[..depth]);
        let mut largest = 0;
        for (target, &half) in exponents.iter_mut().zip(*row) {
            *target = exponent(half);
            largest = largest.max(half.to_bits() & 0x7FFF);
        }
        let (mut totals, mut squares) = ([0f32; ALIGNMENT], [0f32; ALIGNMENT]);
        for chunk in floats.as_chunks_mut::<ALIGNMENT>().0 {
            for lane in 0..ALIGNMENT {
                totals[lane] += chunk[lane].abs();
                squares[lane] += chunk[lane] * chunk[lane];
                chunk[lane] *= STEPS_PER_UNIT.sqrt() as f32;
            }
        }
        let is_zero = |chunk: &&[f32; ALIGNMENT]| chunk.iter().fold(0, |bits, x| bits | x.to_bits()) == 0;
        let used = stride - ALIGNMENT * floats.as_chunks().0.iter().rev().take_while(is_zero).count();
        let (total, length) = (totals.iter().sum(), squares.iter().sum::<f32>().sqrt());
        norms.push(Norms { largest: f16::from_bits(largest).to_f32(), total, length, used });
    }
    Block { halves, stride, floats, exponents, norms }
}

/// Whether no partial sum of two rows can reach the ceiling, with room for all rounding.
#[inline(always)]
fn cannot_overflow(left: &Block, row: usize, right: &Block, column: usize) -> bool {
    let (x, y, limit) = (left.norms[row], right.norms[column], 0.99 * CEILING as f32);
    if x.largest.is_infinite() || y.largest.is_infinite() {
        return false;
    }
    if (x.largest * y.total).min(x.total * y.largest).min(x.length * y.length) < limit {
        return true;
    }
    // The norms are loose when the two rows are large in different places.
    let (x, y) = (&left.floats[row * left.stride..][..left.stride], &right.floats[column * right.stride..]);
    let mut totals = [0f32; ALIGNMENT];
    for (x, y) in x.as_chunks::<ALIGNMENT>().0.iter().zip(y.as_chunks::<ALIGNMENT>().0) {
        for lane in 0..ALIGNMENT {
            totals[lane] += (x[lane] * y[lane]).abs();
        }
    }
    totals.iter().sum::<f32>() < limit * STEPS_PER_UNIT as f32
}

#[inline(always)]
fn multiply(left: &Block, right: &Block) -> Vec<f16> {
    let (rows, columns) = (left.halves.len(), right.halves.len());
    let mut result = vec![f16::ZERO; rows * columns];
    for column in (0..columns).step_by(2) {
        for row in (0..rows).step_by(4) {
            // A tile at an edge repeats its last row.
            let tile_rows: [usize; 4] = std::array::from_fn(|offset| (row + offset).min(rows - 1));
            let tile_columns = [column, (column + 1).min(columns - 1)];
            let mut is_safe = true;
            for row in tile_rows {
                for column in tile_columns {
                    is_safe = is_safe && cannot_overflow(left, row, right, column);
                }
            }
            let steps = match is_safe {
                // SAFETY: no product of these rows is too large for an i32.
                true => Some(unsafe { tile(left, tile_rows, right, tile_columns) }),
                false => None,
            };
            for (down, row) in tile_rows.into_iter().enumerate() {
                for (across, column) in tile_columns.into_iter().enumerate() {
                    result[row * columns + column] = match &steps {
                        Some(steps) => round_ties_away(f64::from(steps[down][across]) / STEPS_PER_UNIT),
                        None => dot(left.halves[row], right.halves[column]),
                    };
                }
            }
        }
    }
    result
}

/// # Safety
/// Every product of the rows, in steps, must be finite and fit an `i32`.
#[inline(always)]
unsafe fn tile(left: &Block, rows: [usize; 4], right: &Block, columns: [usize; 2]) -> [[i32; 2]; 4] {
    let used =
        |block: &Block, rows: &[usize]| rows.iter().fold(0, |used, &row| used.max(block.norms[row].used));
    let depth = used(left, &rows).min(used(right, &columns));
    let (left_starts, right_starts) =
        (rows.map(|row| row * left.stride), columns.map(|row| row * right.stride));
    let mut sums = [[0i32; 2]; 4];
    for at in 0..depth / ALIGNMENT * ALIGNMENT {
        for down in 0..4 {
            for across in 0..2 {
                let (x, y) = (left_starts[down] + at, right_starts[across] + at);
                // SAFETY: `depth` is within both strides, and the caller bounds the products.
                let steps = unsafe {
                    // The product has 22 bits, so it is exact, and adding a half cannot round it across an integer.
                    let product = left.floats.get_unchecked(x) * right.floats.get_unchecked(y);
                    let steps: i32 = (product + 0.5f32.copysign(product)).to_int_unchecked();
                    let counts = *left.exponents.get_unchecked(x)
                        >= LOWEST_EXPONENT_SUM - right.exponents.get_unchecked(y);
                    if counts { steps } else { 0 }
                };
                sums[down][across] = sums[down][across].wrapping_add(steps);
            }
        }
    }
    sums
}
