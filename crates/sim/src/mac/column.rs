//! The sums for a block of one column, which is what a call of one row leaves when its padding repeats that row.
//!
//! A tile would be all padding, so these vectors run along the depth. That changes the order of a sum, which is
//! exact in any order as long as it stays clear of the ceiling.

use anekit_mil::f16;
use half::slice::HalfFloatSliceExt;

use super::block::{Block, NUDGE, ORIGIN};
use super::lanes::Lanes;
use super::{LOWEST_EXPONENT_SUM, SUM_CEILING, exponent, factor, in_steps, round_ties_away};

/// The terms that are taken at once.
const STEP: usize = 16;

/// Some elements of the column.
#[derive(Clone, Default)]
struct Stretch {
    values: [f64; STEP],
    magnitudes: [f32; STEP],
    /// The least magnitude, as bits, whose product with each element counts.
    thresholds: [i16; STEP],
}

fn stretches(block: &Block) -> Vec<Stretch> {
    let mut stretches = vec![Stretch::default(); block.depth.div_ceil(STEP)];
    for at in 0..block.depth {
        let mut element = [f16::ZERO];
        (block.right)(at, &mut element);
        let [element] = element;
        let needed = LOWEST_EXPONENT_SUM - exponent(element);
        let stretch = &mut stretches[at / STEP];
        stretch.values[at % STEP] = factor(element) * NUDGE;
        stretch.magnitudes[at % STEP] = factor(element).abs() as f32;
        stretch.thresholds[at % STEP] =
            if needed > exponent(f16::ZERO) { (needed as i16 + 15) << 10 } else { 0 };
    }
    stretches
}

/// `None` if a sum might reach the ceiling.
#[inline(always)]
pub fn sums(lanes: impl Lanes<8>, block: &Block) -> Option<Vec<f16>> {
    let stretches = stretches(block);
    let mut result = Vec::new();
    for (row, weights) in block.left.chunks_exact(block.depth).enumerate() {
        let (whole, rest) = weights.reinterpret_cast().as_chunks::<STEP>();
        let mut last = [0; STEP];
        last[..rest.len()].copy_from_slice(rest);
        let mut sums = [ORIGIN; STEP];
        let mut totals = [0f32; STEP];
        for (weights, stretch) in whole.iter().zip(&stretches) {
            add(lanes, &mut sums, &mut totals, weights, stretch);
        }
        if let Some(stretch) = stretches.get(whole.len()) {
            add(lanes, &mut sums, &mut totals, &last, stretch);
        }
        let bias = block.biases.get(row).map_or(0.0, |&bias| in_steps(factor(bias)));
        // A weight that is not finite makes this infinite or NaN.
        let bound = bias.abs() + f64::from(totals.iter().sum::<f32>());
        if bound.is_nan() || bound >= 0.99 * SUM_CEILING {
            return None;
        }
        result.push(round_ties_away(sums.iter().fold(bias, |sum, lane| sum + (lane - ORIGIN))));
    }
    Some(result)
}

/// Adds products to `sums`, and their magnitudes to `totals`.
#[inline(always)]
fn add(
    lanes: impl Lanes<8>,
    sums: &mut [f64; STEP],
    totals: &mut [f32; STEP],
    weights: &[u16; STEP],
    stretch: &Stretch,
) {
    let mut counted = [[0; 8]; STEP / 8];
    for (lane, counted) in counted.as_flattened_mut().iter_mut().enumerate() {
        *counted =
            if (weights[lane] & 0x7FFF) as i16 >= stretch.thresholds[lane] { weights[lane] } else { 0 };
    }
    let floats = [lanes.widen(&counted[0]), lanes.widen(&counted[1])];
    for (lane, &weight) in floats.as_flattened().iter().enumerate() {
        sums[lane] += f64::from(weight) * stretch.values[lane];
        totals[lane] += weight.abs() * stretch.magnitudes[lane];
    }
}
