//! The engine's multiply-accumulate path (N-MAC), bit for bit.
//!
//! [`dot`] is the model, which reproduces the matmul and convolution errors that sbryngelson/ANEForge
//! measured on M1 to M5. [`multiply`] gives the same bits quickly.

mod block;

use anekit_cpu::Threads;
use anekit_mil::f16;
use half::slice::HalfFloatSliceExt;

use block::{Block, Kernel};

/// Sums count in steps of 2^-16.
const STEPS_PER_UNIT: f64 = 65536.0;
/// A sum that reaches 32768 becomes infinite and stays so (N-CEILING).
const CEILING: f64 = 32768.0;
/// A product vanishes if its operands' exponents add up to less than this.
const LOWEST_EXPONENT_SUM: i32 = -16;

/// The unbiased exponent; -14 for a subnormal.
fn exponent(half: f16) -> i32 {
    i32::from(half.to_bits() >> 10 & 0x1F).max(1) - 15
}

/// Rounds to fp16 with ties away from zero, as the engine does with sums. A NaN or a zero gives +0.
pub fn round_ties_away(value: f64) -> f16 {
    let magnitude = value.abs();
    let bits = if magnitude >= 65520.0 {
        0x7C00
    } else if magnitude >= f16::MIN_POSITIVE.into() {
        // Keep ten bits of the fraction, after adding half of the last, and rebias the exponent.
        (((magnitude.to_bits() + (1 << 41)) >> 42) - ((1023 - 15) << 10)) as u16
    } else {
        (magnitude * f64::from(1 << 24) + 0.5) as u16
    };
    f16::from_bits(if value < 0.0 && bits != 0 { bits | 0x8000 } else { bits })
}

/// One sum of products. In which order partial sums overflow is unmeasured; this goes from first to last.
pub fn dot(left: &[f16], right: &[f16]) -> f16 {
    let mut steps = 0.0;
    for (&x, &y) in
        left.iter().zip(right).filter(|(x, y)| exponent(**x) + exponent(**y) >= LOWEST_EXPONENT_SUM)
    {
        let product = (x.to_f64() * y.to_f64() * STEPS_PER_UNIT).round();
        // Infinity times zero is zero (N-INVALID).
        steps += if product.is_nan() { 0.0 } else { product };
        if steps.abs() >= CEILING * STEPS_PER_UNIT {
            return if steps > 0.0 { f16::INFINITY } else { f16::NEG_INFINITY };
        }
    }
    round_ties_away(steps / STEPS_PER_UNIT)
}

/// The [`dot`] of every row of `left` with every row of `right`, as `[left rows, right rows]`.
pub fn multiply(threads: &Threads, left: &[f16], right: &[f16], depth: usize) -> Vec<f16> {
    multiply_with(Kernel::available()[0], threads, left, right, depth)
}

fn multiply_with(kernel: Kernel, threads: &Threads, left: &[f16], right: &[f16], depth: usize) -> Vec<f16> {
    const LEFT_ROWS: usize = 16;
    const RIGHT_ELEMENTS: usize = 1 << 16;
    // Padding lanes and empty cache slots are runs of equal rows, so only the first of a run is computed.
    let (mut distinct, mut runs): (Vec<&[f16]>, Vec<usize>) = Default::default();
    for row in right.chunks_exact(depth) {
        if distinct.last().is_none_or(|last| last.reinterpret_cast() != row.reinterpret_cast()) {
            distinct.push(row);
            runs.push(0);
        }
        *runs.last_mut().expect("a run has begun") += 1;
    }
    let block_rows = (RIGHT_ELEMENTS / depth).next_multiple_of(4).max(4);
    let blocks: Vec<_> = distinct.chunks(block_rows).map(|rows| kernel.prepare(rows, depth)).collect();
    let columns = right.len() / depth;
    let mut result = vec![f16::ZERO; left.len() / depth * columns];
    threads.for_chunks(&mut result, LEFT_ROWS * columns, |start, result| {
        let rows: Vec<_> =
            left.chunks_exact(depth).skip(start / columns).take(result.len() / columns).collect();
        let (left, mut column): (Block, _) = (kernel.prepare(&rows, depth), 0);
        for (right, runs) in blocks.iter().zip(runs.chunks(block_rows)) {
            let (sums, width) = (kernel.multiply(&left, right), runs.iter().sum::<usize>());
            for (sums, row) in sums.chunks_exact(runs.len()).zip(result.chunks_exact_mut(columns)) {
                let mut row = &mut row[column..][..width];
                sums.iter().zip(runs).for_each(|(&sum, &run)| {
                    row.split_off_mut(..run).expect("the runs fill the row").fill(sum)
                });
            }
            column += width;
        }
    });
    result
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn every_kernel_gives_the_bits_of_the_model() {
        let (threads, mut random) = (Threads::new(2), rand_chacha::ChaCha8Rng::seed_from_u64(0));
        for case in 0..300 {
            let depth = random.random_range(1..200);
            let mut matrix = || {
                // Magnitudes from subnormal to overflowing; few mantissa bits make ties common.
                let (top, mask) = (random.random_range(1..26u16), [0x83FF, 0x8300][case % 2]);
                let mut rows: Vec<Vec<f16>> = Vec::new();
                for _ in 0..random.random_range(1..22) {
                    let mut row: Vec<_> = (0..depth)
                        .map(|_| {
                            random.random::<u16>() & mask
                                | random.random_range(top.saturating_sub(8)..=top) << 10
                        })
                        .collect();
                    match random.random_range(0..12) {
                        0 => row[depth / 2..].fill(0),
                        1 => row[depth / 3] = 0x7C00,
                        2 => rows.extend(rows.last().cloned()),
                        _ => {}
                    }
                    rows.push(row.into_iter().map(f16::from_bits).collect());
                }
                rows
            };
            let (left, right) = (matrix(), matrix());
            let expected: Vec<_> = left.iter().flat_map(|x| right.iter().map(|y| dot(x, y))).collect();
            for kernel in Kernel::available() {
                let actual = multiply_with(kernel, &threads, &left.concat(), &right.concat(), depth);
                assert_eq!(actual.reinterpret_cast(), expected.reinterpret_cast(), "{kernel:?}, case {case}");
            }
        }
    }

    #[test]
    fn rounding_picks_the_nearest_half_and_breaks_ties_outward() {
        for bits in 0..0x7BFF {
            let (low, high) = (f16::from_bits(bits), f16::from_bits(bits + 1));
            let middle = (low.to_f64() + high.to_f64()) / 2.0;
            assert_eq!(
                [low.to_f64(), middle * 0.999_999, middle, -middle].map(round_ties_away),
                [low, low, high, -high]
            );
        }
    }
}
