//! The vectorised sums, for one block of a product.
//!
//! Each sum is an `f64` that starts at [`ORIGIN`], where the last bit is worth one step, so that adding a
//! product to it rounds just as the engine does. The right operands are made a hair too large, which turns
//! every tie outward and is too little to move any other product across one.

use std::ops::Range;

use anekit_mil::f16;
use anekit_mil::halves::narrow;
use half::slice::HalfFloatSliceExt;

#[cfg(target_arch = "x86_64")]
use super::lanes::{Avx2, Avx512};
use super::lanes::{Lanes, Portable};
use super::{LOWEST_EXPONENT_SUM, SUM_CEILING, column, exponent, factor, in_steps};

/// The most rows and columns in a block, and the depth taken at once: its operands stay in cache.
pub const SIDE: usize = 128;
/// The depth for which one test says whether any product is small enough to be dropped.
const RUN: usize = 8;
pub const ORIGIN: f64 = 1.5 * (1u64 << 36) as f64;
pub const NUDGE: f64 = 1.0 + 1.0 / (1u64 << 36) as f64;

/// The sums that are kept in registers.
type Sums<const ROWS: usize, const COLUMNS: usize> = [[f64; COLUMNS]; ROWS];

/// By a left operand's exponent field, the least magnitude whose product with it counts.
const THRESHOLDS: [f64; 32] = {
    let mut thresholds = [0.0; 32];
    let mut field = 0;
    while field < 32 {
        let needed = LOWEST_EXPONENT_SUM - exponent(f16::from_bits(field << 10));
        if needed > exponent(f16::ZERO) {
            thresholds[field as usize] = f64::from_bits(((1023 + needed) as u64) << 52);
        }
        field += 1;
    }
    thresholds
};

/// What [`Kernel::sums`] multiplies.
pub struct Block<'a> {
    /// Whole rows of the left operand.
    pub left: &'a [f16],
    /// What each row's sums start from. Empty for none.
    pub biases: &'a [f16],
    pub depth: usize,
    pub columns: usize,
    /// Fills in the block's part of one row of the right operand.
    pub right: &'a dyn Fn(usize, &mut [f16]),
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub enum Kernel {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    Portable,
}

impl Kernel {
    /// Fastest first.
    pub fn available() -> Vec<Self> {
        let candidates = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Self::Avx2),
            Some(Self::Portable),
        ];
        candidates.into_iter().flatten().collect()
    }

    /// The block's sums, row by row.
    pub fn sums(self, block: &Block) -> Vec<f16> {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_avx2(lanes: Avx2, block: &Block) -> Vec<f16> {
            narrow_sums(lanes, block)
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
        fn with_avx512(lanes: Avx512, block: &Block) -> Vec<f16> {
            sums::<8, 16>(lanes, block)
        }
        match self {
            // Most of the large tile would be padding.
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(Avx512(lanes)) if block.left.len() <= 4 * block.depth || block.columns <= 8 => {
                Self::Avx2(lanes).sums(block)
            }
            #[cfg(target_arch = "x86_64")]
            // SAFETY: an `Avx512` is only made where these instructions are present.
            Self::Avx512(lanes) => unsafe { with_avx512(lanes, block) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: likewise.
            Self::Avx2(lanes) => unsafe { with_avx2(lanes, block) },
            Self::Portable => narrow_sums(Portable, block),
        }
    }
}

/// The sums in vectors of eight.
#[inline(always)]
fn narrow_sums(lanes: impl Lanes<8>, block: &Block) -> Vec<f16> {
    if block.columns == 1
        && let Some(sums) = column::sums(lanes, block)
    {
        return sums;
    }
    sums::<4, 8>(lanes, block)
}

/// A stretch of `ROWS` rows of the left operand.
#[repr(align(64))]
struct Left<const ROWS: usize> {
    values: [[f64; SIDE]; ROWS],
    bits: [[u16; SIDE]; ROWS],
    /// At each depth, the least exponent of a number that is not zero.
    lowest: [i16; SIDE],
    /// The greatest sum of a row's magnitudes.
    total: f32,
}

/// A stretch of `COLUMNS` columns of the right operand.
#[derive(Clone)]
#[repr(align(64))]
struct Right<const COLUMNS: usize> {
    values: [[f64; COLUMNS]; SIDE],
    lowest: [i16; SIDE],
    largest: f32,
}

#[inline(always)]
fn sums<const ROWS: usize, const COLUMNS: usize>(lanes: impl Lanes<COLUMNS>, block: &Block) -> Vec<f16> {
    let rows = block.left.len() / block.depth;
    let panels = block.columns.div_ceil(COLUMNS);
    let mut sums = vec![[[ORIGIN; COLUMNS]; ROWS]; rows.div_ceil(ROWS) * panels];
    for (row, &bias) in block.biases.iter().enumerate() {
        let start = with_ceiling(ORIGIN + in_steps(factor(bias)));
        sums[row / ROWS * panels..][..panels].iter_mut().for_each(|sums| sums[row % ROWS].fill(start));
    }
    let mut left =
        Left { values: [[0.0; SIDE]; ROWS], bits: [[0; SIDE]; ROWS], lowest: [0; SIDE], total: 0.0 };
    let mut rights = vec![Right { values: [[0.0; COLUMNS]; SIDE], lowest: [0; SIDE], largest: 0.0 }; panels];
    for start in (0..block.depth).step_by(SIDE) {
        let stretch = start..block.depth.min(start + SIDE);
        load_right(lanes, &mut rights, block, stretch.clone());
        // The empty slots of a cache add nothing.
        if rights.iter().all(|right| right.largest == 0.0) {
            continue;
        }
        for (rows, sums) in block.left.chunks(ROWS * block.depth).zip(sums.chunks_exact_mut(panels)) {
            left.load(lanes, rows, block.depth, stretch.clone());
            for (right, sums) in rights.iter().zip(sums) {
                // An operand that is not finite gives an infinite or NaN bound, and so the careful loop.
                let room = 0.99 * SUM_CEILING - f64::from(left.total * right.largest);
                if sums.as_flattened().iter().fold(true, |safe, sum| safe & ((sum - ORIGIN).abs() < room)) {
                    add(lanes, sums, &left, right, stretch.len())
                } else {
                    add_with_ceiling(sums, &left, right, stretch.len())
                }
            }
        }
    }
    let mut result = vec![f16::ZERO; rows * block.columns];
    let mut floats = [0f32; SIDE];
    for (row, result) in result.chunks_exact_mut(block.columns).enumerate() {
        for (floats, sums) in
            floats.as_chunks_mut::<COLUMNS>().0.iter_mut().zip(&sums[row / ROWS * panels..][..panels])
        {
            for (float, sum) in floats.iter_mut().zip(&sums[row % ROWS]) {
                // Keep ten bits of the fraction, after adding half of the last, so that narrowing is exact.
                *float = f64::from_bits(((sum - ORIGIN).to_bits() + (1 << 41)) >> 42 << 42) as f32;
            }
        }
        narrow(&floats[..block.columns], result);
    }
    result
}

/// The exponent that decides whether a product counts. Zero's never matters.
#[inline(always)]
fn telling_exponent(bits: u16) -> i16 {
    if bits & 0x7FFF == 0 { 16 } else { exponent(f16::from_bits(bits)) as i16 }
}

impl<const ROWS: usize> Left<ROWS> {
    /// Takes up to `ROWS` rows. The sums of any that are missing are never read.
    #[inline(always)]
    fn load<const LANES: usize>(
        &mut self,
        lanes: impl Lanes<LANES>,
        rows: &[f16],
        depth: usize,
        stretch: Range<usize>,
    ) {
        let mut totals = [[0f32; LANES]; ROWS];
        let used = stretch.len().next_multiple_of(LANES);
        self.lowest = [telling_exponent(0); SIDE];
        for (index, row) in rows.chunks_exact(depth).enumerate().take(ROWS) {
            let bits = &mut self.bits[index][..used];
            bits[used - LANES..].fill(0);
            bits[..stretch.len()].copy_from_slice(row[stretch.clone()].reinterpret_cast());
            for (lowest, &bits) in self.lowest.iter_mut().zip(&*bits) {
                *lowest = telling_exponent(bits).min(*lowest);
            }
            let mut total = [0f32; LANES];
            for (values, bits) in
                self.values[index].as_chunks_mut::<LANES>().0.iter_mut().zip(bits.as_chunks().0)
            {
                let floats = lanes.widen(bits);
                for lane in 0..LANES {
                    values[lane] = floats[lane].into();
                    total[lane] += floats[lane].abs();
                }
            }
            totals[index] = total;
        }
        let sum = |total: &[f32; LANES]| total.iter().sum::<f32>().min(f32::INFINITY);
        self.total = totals.iter().map(sum).fold(0.0, f32::max);
        if self.total.is_infinite() {
            for (values, bits) in self.values.iter_mut().zip(&self.bits) {
                values.iter_mut().zip(bits).for_each(|(value, &bits)| *value = factor(f16::from_bits(bits)));
            }
        }
    }
}

#[inline(always)]
fn load_right<const COLUMNS: usize>(
    lanes: impl Lanes<COLUMNS>,
    rights: &mut [Right<COLUMNS>],
    block: &Block,
    stretch: Range<usize>,
) {
    let mut halves = [f16::ZERO; SIDE];
    let mut exponents = [0; SIDE];
    let mut largest = [0u16; SIDE];
    let width = rights.len() * COLUMNS;
    for (at, row) in (0..SIDE).zip(stretch) {
        (block.right)(row, &mut halves[..block.columns]);
        let bits = halves[..width].reinterpret_cast();
        for ((&bits, exponent), largest) in bits.iter().zip(&mut exponents).zip(&mut largest) {
            (*exponent, *largest) = (telling_exponent(bits), (bits & 0x7FFF).max(*largest));
        }
        let parts = bits.as_chunks().0.iter().zip(exponents.as_chunks::<COLUMNS>().0);
        for (right, (bits, exponents)) in rights.iter_mut().zip(parts) {
            for (value, float) in right.values[at].iter_mut().zip(lanes.widen(bits)) {
                *value = f64::from(float) * NUDGE;
            }
            if bits.iter().fold(false, |any, bits| any | (bits & 0x7C00 == 0x7C00)) {
                right.values[at] = bits.map(|bits| factor(f16::from_bits(bits)) * NUDGE);
            }
            right.lowest[at] = exponents.iter().fold(i16::MAX, |lowest, &exponent| lowest.min(exponent));
        }
    }
    for (right, largest) in rights.iter_mut().zip(largest.as_chunks::<COLUMNS>().0) {
        right.largest = f16::from_bits(largest.iter().fold(0, |top, &bits| top.max(bits))).to_f32();
    }
}

#[inline(always)]
fn threshold<const ROWS: usize>(left: &Left<ROWS>, row: usize, at: usize) -> f64 {
    THRESHOLDS[usize::from(left.bits[row][at] >> 10 & 0x1F)]
}

/// Adds products that cannot bring a sum to the ceiling.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn add<const ROWS: usize, const COLUMNS: usize>(
    lanes: impl Lanes<COLUMNS>,
    target: &mut Sums<ROWS, COLUMNS>,
    left: &Left<ROWS>,
    right: &Right<COLUMNS>,
    depth: usize,
) {
    let mut sums = [lanes.load(&[0.0; COLUMNS]); ROWS];
    for row in 0..ROWS {
        sums[row] = lanes.load(&target[row]);
    }
    for (run, ys) in right.values[..depth].chunks(RUN).enumerate().take(SIDE / RUN) {
        let lefts = &left.lowest.as_chunks::<RUN>().0[run];
        let rights = &right.lowest.as_chunks::<RUN>().0[run];
        let mut drops_any = false;
        for at in 0..RUN {
            drops_any |= lefts[at].wrapping_add(rights[at]) < LOWEST_EXPONENT_SUM as i16;
        }
        if !drops_any && let Some(ys) = ys.first_chunk::<RUN>() {
            for at in 0..RUN {
                let ys = lanes.load(&ys[at]);
                for row in 0..ROWS {
                    sums[row] = lanes.add_products(sums[row], left.values[row][run * RUN + at], ys);
                }
            }
            continue;
        }
        for (at, ys) in (run * RUN..SIDE).zip(ys) {
            let ys = lanes.load(ys);
            for row in 0..ROWS {
                sums[row] = lanes.add_counted(sums[row], left.values[row][at], ys, threshold(left, row, at));
            }
        }
    }
    for row in 0..ROWS {
        target[row] = lanes.store(sums[row]);
    }
}

/// A sum that reaches the ceiling becomes infinite.
#[inline(always)]
fn with_ceiling(sum: f64) -> f64 {
    if (sum - ORIGIN).abs() < SUM_CEILING { sum } else { (sum - ORIGIN) * f64::INFINITY }
}

/// Adds any products. An infinite sum stays so, as every product is finite.
#[inline(always)]
fn add_with_ceiling<const ROWS: usize, const COLUMNS: usize>(
    sums: &mut Sums<ROWS, COLUMNS>,
    left: &Left<ROWS>,
    right: &Right<COLUMNS>,
    depth: usize,
) {
    for (row, target) in sums.iter_mut().enumerate() {
        let mut sums = *target;
        for at in 0..depth.min(SIDE) {
            let x = left.values[row][at];
            let least = threshold(left, row, at);
            for (sum, &y) in sums.iter_mut().zip(&right.values[at]) {
                *sum = with_ceiling(*sum + if y.abs() >= least { x * y } else { 0.0 });
            }
        }
        *target = sums;
    }
}
