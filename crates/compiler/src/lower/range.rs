//! Bounds that hold for every input, and the power-of-two scales that follow from them.
//!
//! The engine sums products in steps of 2^-16 and overflows at 32768. So each product is scaled up until
//! its worst possible sum is half that ceiling: it can never overflow, and loses as little as it can.

/// The worst sum that a scale allows. The other half of the range absorbs rounding.
const SUM_BUDGET: f64 = 16384.0;
/// A scale and its inverse are both normal fp16 numbers.
pub const LARGEST_SCALE: f64 = 16384.0;

#[derive(Clone, PartialEq)]
pub enum Range {
    /// Each row is `unit * gain + offset` for some `unit` of length 1 at most: the result of a norm.
    Normalised { gain: Vec<f32>, offset: Vec<f32> },
    /// No magnitude is larger, though all may be far smaller.
    AtMost(f64),
    /// No magnitude is larger, and those that count are not far smaller.
    Near(f64),
    /// The magnitudes in a row add up to no more.
    TotalAtMost(f64),
}

impl Range {
    pub fn largest(&self) -> f64 {
        match self {
            Self::Normalised { gain, offset } => gain
                .iter()
                .zip(offset)
                .map(|(gain, offset)| f64::from(gain.abs() + offset.abs()))
                .fold(0.0, f64::max),
            Self::AtMost(bound) | Self::Near(bound) | Self::TotalAtMost(bound) => *bound,
        }
    }

    /// Whether it says something of whole rows, and so holds only for values of the same width.
    pub fn is_by_row(&self) -> bool {
        matches!(self, Self::Normalised { .. } | Self::TotalAtMost(_))
    }
}

/// The largest power of two that keeps sums of up to `worst_sum` within the budget.
pub fn scale_for(worst_sum: f64) -> f64 {
    (SUM_BUDGET / worst_sum).log2().floor().exp2().min(LARGEST_SCALE)
}

/// The least scale under which the accumulator's step disturbs a sum of `depth` products no more than rounding it to
/// fp16 does, if such sums are of the size `typical`.
pub fn least_precise_scale(depth: usize, typical: f64) -> f64 {
    const STEP: f64 = 1.0 / 65536.0;
    const ROUNDING: f64 = 1.0 / 2048.0;
    (depth as f64 / 12.0).sqrt() * STEP / (ROUNDING * typical)
}
