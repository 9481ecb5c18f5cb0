//! How far one value is from the CPU's, over all the calls so far.

use std::collections::HashMap;

pub type Measures = HashMap<String, Measure>;

/// A score below this is masked out, and how far below does not matter.
const MASKED: f32 = -5000.0;
/// One element that is wrong by this many tolerances of the largest is a divergence, however many are right.
const OUTLIER: f64 = 5.0;

#[derive(Clone, Debug, Default)]
pub struct Measure {
    squared_difference: f64,
    squared_reference: f64,
    worst_difference: f64,
    compared: usize,
    /// Elements that are not finite on the CPU.
    pub skipped: usize,
    pub largest: f64,
    pub overflowed: bool,
}

impl Measure {
    pub fn add(&mut self, actual: &[f32], expected: &[f32], may_be_masked: bool) {
        let floor = if may_be_masked { MASKED } else { f32::NEG_INFINITY };
        for (&actual, &expected) in actual.iter().zip(expected) {
            if may_be_masked && actual.max(expected) <= floor {
                continue;
            } else if !expected.is_finite() {
                self.skipped += 1;
                continue;
            }
            self.largest = self.largest.max(expected.abs().into());
            self.overflowed |= !actual.is_finite();
            let difference = f64::from(actual - expected).abs();
            self.squared_difference += difference * difference;
            self.squared_reference += f64::from(expected).powi(2);
            self.worst_difference = self.worst_difference.max(difference);
            self.compared += 1;
        }
    }

    /// Relative to the CPU's result; where that is all zeros, the root mean square.
    pub fn error(&self) -> f64 {
        let scale =
            if self.squared_reference > 0.0 { self.squared_reference } else { self.compared.max(1) as f64 };
        if self.overflowed { f64::INFINITY } else { (self.squared_difference / scale).sqrt() }
    }

    /// What is held to the tolerance.
    pub fn badness(&self) -> f64 {
        let outlier = if self.largest > 0.0 { self.worst_difference / self.largest / OUTLIER } else { 0.0 };
        self.error().max(outlier)
    }
}

/// The largest magnitude, passing over NaNs.
pub fn largest(numbers: &[f32]) -> f32 {
    let bits = numbers.iter().map(|number| if number.is_nan() { 0 } else { number.abs().to_bits() });
    f32::from_bits(bits.fold(0, u32::max))
}
