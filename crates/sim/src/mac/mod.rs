//! The engine's multiply-accumulate path (N-MAC), bit for bit.
//!
//! [`dot`] is the model. It reproduces the matmul and convolution errors that sbryngelson/ANEForge measured on M1 to
//! M5, and the sums that 751K probed on an M4 and an M6. [`Batch::multiply`] gives the same bits quickly.

mod block;
mod column;
mod lanes;

use anekit_compiler::rules::SUM_CEILING;
use anekit_cpu::Threads;
use anekit_mil::f16;
use block::{Block, Kernel, SIDE};

/// A product vanishes if its operands' exponents add up to less than this.
const LOWEST_EXPONENT_SUM: i32 = -16;

/// Sums count in steps of 2^-16.
const STEPS_PER_UNIT: f64 = 65536.0;

/// An operand as the multipliers read it. They know no infinity: its bits mean 65536, and those of a NaN more.
fn factor(half: f16) -> f64 {
    if half.is_finite() {
        return half.to_f64();
    }
    let magnitude = f64::from(1024 + (half.to_bits() & 0x3FF)) * 64.0;
    if half.is_sign_negative() { -magnitude } else { magnitude }
}

/// A term as the accumulator takes it.
fn in_steps(term: f64) -> f64 {
    (term * STEPS_PER_UNIT).round() / STEPS_PER_UNIT
}

/// One sum of products, which starts from a bias. Once it reaches `ceiling` it stays infinite.
pub fn dot(bias: f16, left: &[f16], right: &[f16], ceiling: f64) -> f16 {
    let counted =
        left.iter().zip(right).filter(|(x, y)| exponent(**x) + exponent(**y) >= LOWEST_EXPONENT_SUM);
    let mut sum = 0.0;
    for term in std::iter::once(factor(bias)).chain(counted.map(|(&x, &y)| factor(x) * factor(y))) {
        sum += in_steps(term);
        if sum.abs() >= ceiling {
            return round_ties_away(sum * f64::INFINITY);
        }
    }
    round_ties_away(sum)
}

/// The unbiased exponent; -14 for a subnormal.
#[inline(always)]
const fn exponent(half: f16) -> i32 {
    let field = (half.to_bits() >> 10 & 0x1F) as i32;
    (if field == 0 { 1 } else { field }).wrapping_sub(15)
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

/// Products of `[rows, depth]` matrices with `[depth, columns]` ones.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    /// What each row's sums start from, repeating as the left matrices do. Empty for none.
    pub biases: &'a [f16],
    pub count: usize,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

/// Given a product's index, a row of its right matrix and a first column, fills in that row from there on.
pub type Rows<'a> = &'a (dyn Fn(usize, usize, usize, &mut [f16]) + Sync);

impl Batch<'_> {
    /// All the products, one after another. If `left` holds fewer matrices than `right`, they repeat.
    pub fn multiply(self, threads: &Threads, left: &[f16], right: &[f16]) -> Vec<f16> {
        // Padding lanes and empty cache slots are equal columns at the end, so only the first is computed.
        let distinct = right.chunks_exact(self.columns).fold(1, |distinct, row| {
            let last = row[self.columns - 1].to_bits();
            let rest = &row[distinct - 1..];
            rest.iter().rposition(|half| half.to_bits() != last).map_or(distinct, |at| distinct + at + 1)
        });
        let rows = |index: usize, row: usize, first: usize, target: &mut [f16]| {
            target
                .copy_from_slice(&right[(index * self.depth + row) * self.columns + first..][..target.len()]);
        };
        self.run(Kernel::available()[0], threads, left, &rows, distinct)
    }

    /// The same, for right matrices that are never laid out whole.
    pub fn multiply_gathered(self, threads: &Threads, left: &[f16], right: Rows) -> Vec<f16> {
        self.run(Kernel::available()[0], threads, left, right, self.columns)
    }

    /// Computes the first `distinct` columns, and repeats the last of them.
    fn run(self, kernel: Kernel, threads: &Threads, left: &[f16], right: Rows, distinct: usize) -> Vec<f16> {
        let Self { biases, count, rows, depth, columns } = self;
        let down = rows.div_ceil(SIDE);
        let across = distinct.div_ceil(SIDE);
        let mut blocks = vec![Vec::new(); count * down * across];
        let width = |block: usize| SIDE.min(distinct - block % across * SIDE);
        threads.for_chunks(&mut blocks, 1, |block, sums| {
            let index = block / across / down;
            let first_row = block / across % down * SIDE;
            let matrix = &left[index * rows * depth % left.len()..][..rows * depth];
            let height = SIDE.min(rows - first_row);
            sums[0] = kernel.sums(&Block {
                left: &matrix[first_row * depth..][..height * depth],
                biases: match biases.len() {
                    0 => &[],
                    all => &biases[index * rows % all + first_row..][..height],
                },
                depth,
                columns: width(block),
                right: &|row, target| right(index, row, block % across * SIDE, target),
            });
        });
        let mut result = Vec::with_capacity(count * rows * columns);
        for band in blocks.chunks_exact(across) {
            for row in 0..band[0].len() / width(0) {
                for (block, sums) in band.iter().enumerate() {
                    result.extend_from_slice(&sums[row * width(block)..][..width(block)]);
                }
                result.resize(result.len() + columns - distinct, result[result.len() - 1]);
            }
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use anekit_mil::Tensor;
    use half::slice::HalfFloatSliceExt;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn every_kernel_gives_the_bits_of_the_model() {
        let threads = Threads::new(2);
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        for case in 0..400 {
            let depth = random.random_range(1..300);
            let mut matrix = || {
                // Magnitudes from subnormal to overflowing; few mantissa bits make ties common.
                let top = random.random_range(1..26u16);
                let mask = [0x83FF, 0x8300][case % 2];
                let mut rows: Vec<Vec<f16>> = Vec::new();
                for _ in 0..random.random_range(1..if case % 50 == 0 { 270 } else { 22 }) {
                    let mut row: Vec<_> = (0..depth)
                        .map(|_| {
                            random.random::<u16>() & mask
                                | random.random_range(top.saturating_sub(8)..=top) << 10
                        })
                        .collect();
                    match random.random_range(0..12) {
                        0 => row[depth / 2..].fill(0),
                        1 => row[depth / 3] = [0x7C00, 0xFE01][case % 2],
                        2 => rows.extend(rows.last().cloned()),
                        _ => {}
                    }
                    rows.push(row.into_iter().map(f16::from_bits).collect());
                }
                let last = rows[rows.len() - 1].clone();
                rows.extend(vec![last; case % 3]);
                rows
            };
            let left = matrix();
            let mut right = matrix();
            if case >= 300 {
                right.truncate(1);
            }
            let biases: Vec<_> = left.iter().map(|_| f16::from_bits(random.random())).collect();
            let biases = if case % 4 < 2 { &biases[..] } else { &[] };
            let sums = |(row, x): (usize, &Vec<f16>)| {
                let bias = biases.get(row).copied().unwrap_or_default();
                right.iter().map(|y| dot(bias, x, y, SUM_CEILING)).collect::<Vec<_>>()
            };
            let expected: Vec<_> = left.iter().enumerate().flat_map(sums).collect();
            let batch = Batch { biases, count: 1, rows: left.len(), depth, columns: right.len() };
            let turned = Tensor::new([right.len(), depth], right.concat()).transpose();
            let actual = batch.multiply(&threads, &left.concat(), turned.as_slice().unwrap());
            assert_eq!(actual.reinterpret_cast(), expected.reinterpret_cast(), "case {case}");
            let gather = |_, at: usize, first: usize, target: &mut [f16]| {
                target.iter_mut().zip(&right[first..]).for_each(|(target, column)| *target = column[at]);
            };
            for kernel in Kernel::available() {
                let actual = batch.run(kernel, &threads, &left.concat(), &gather, batch.columns);
                assert_eq!(actual.reinterpret_cast(), expected.reinterpret_cast(), "{kernel:?}, case {case}");
            }
        }
    }

    #[test]
    fn rounding_picks_the_nearest_half_and_breaks_ties_outward() {
        for bits in 0..0x7BFF {
            let low = f16::from_bits(bits);
            let high = f16::from_bits(bits + 1);
            let middle = (low.to_f64() + high.to_f64()) / 2.0;
            assert_eq!(
                [low.to_f64(), middle * 0.999_999, middle, -middle].map(round_ties_away),
                [low, low, high, -high]
            );
        }
    }
}
