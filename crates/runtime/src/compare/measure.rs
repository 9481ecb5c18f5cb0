//! How far one value is from the CPU's, over all the calls so far.

use std::collections::HashMap;

use anekit_mil::{Tensor, f16};

use super::channels::{self, QuietChannels};

pub type Measures = HashMap<String, Measure>;

/// A score below this is masked out, and how far below does not matter.
const MASKED: f32 = -5000.0;
/// One element that is wrong by this many tolerances of the largest is a divergence, however many are right.
const OUTLIER: f64 = 5.0;
/// Along an edge in a detector's map, a logit that is right to 1% can still move a probability by a third.
const PROBABILITY_OUTLIER: f64 = 15.0;
/// Probabilities that are all below this are judged on this scale, and not on their own.
const PROBABILITY_FLOOR: f64 = 1e-3;
/// A lone logit may be near 0 by chance, and is then no less right.
const SCORE_FLOOR: f64 = 1.0;

/// The differences between some elements and the CPU's.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sums {
    squared_difference: f64,
    squared_reference: f64,
    worst_difference: f64,
    pub largest: f64,
    pub count: usize,
}

impl Sums {
    pub fn add(&mut self, actual: f32, expected: f32) {
        let difference = (f64::from(actual) - f64::from(expected)).abs();
        self.squared_difference += difference * difference;
        self.squared_reference += f64::from(expected).powi(2);
        self.worst_difference = self.worst_difference.max(difference);
        self.largest = self.largest.max(expected.abs().into());
        self.count += 1;
    }

    /// Relative to the CPU's elements, or to `floor` if they are smaller. If both are 0, the root mean square.
    fn error(&self, floor: f64) -> f64 {
        let count = self.count.max(1) as f64;
        let reference = self.squared_reference.max(floor * floor * count);
        (self.squared_difference / if reference > 0.0 { reference } else { count }).sqrt()
    }

    /// The worst difference as a share of the largest element.
    fn outlier(&self, floor: f64) -> f64 {
        let largest = self.largest.max(floor);
        if largest > 0.0 { self.worst_difference / largest } else { 0.0 }
    }

    pub fn badness(&self, floor: f64) -> f64 {
        self.error(floor).max(self.outlier(floor) / OUTLIER)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Measure {
    sums: Sums,
    /// It is a sigmoid's result.
    is_probability: bool,
    /// Smaller elements are judged on this scale, and not on their own.
    floor: f64,
    /// Elements that are not finite on the CPU.
    pub skipped: usize,
    /// An element is not finite, though it is on the CPU.
    pub overflowed: bool,
    /// An element is finite, though it is not on the CPU.
    pub is_too_finite: bool,
    /// The worst of the channels that are far smaller than the others, if there are any.
    pub quiet: Option<QuietChannels>,
}

impl Measure {
    pub fn of_probabilities() -> Self {
        Self { is_probability: true, floor: PROBABILITY_FLOOR, ..Self::default() }
    }

    pub fn of_scores() -> Self {
        Self { floor: SCORE_FLOOR, ..Self::default() }
    }

    fn outlier_badness(&self) -> f64 {
        self.sums.outlier(self.floor) / if self.is_probability { PROBABILITY_OUTLIER } else { OUTLIER }
    }

    pub fn add(&mut self, actual: &Tensor, expected: &Tensor, may_be_masked: bool) {
        let shape = expected.shape();
        let (actual, expected) = (actual.to_f32(), expected.to_f32());
        for (&actual, &expected) in actual.iter().zip(&*expected) {
            if may_be_masked && actual.max(expected) <= MASKED {
                continue;
            }
            if !expected.is_finite() {
                self.skipped += 1;
                self.is_too_finite |= actual.is_finite();
                continue;
            }
            self.overflowed |= !actual.is_finite();
            self.sums.add(actual, expected);
        }
        if !may_be_masked && actual.len() == expected.len() {
            let found = channels::worst(shape, &actual, &expected).into_iter().chain(self.quiet.take());
            self.quiet = found.max_by(|one, other| one.badness.total_cmp(&other.badness));
        }
    }

    /// The largest finite magnitude on the CPU.
    pub fn largest(&self) -> f64 {
        self.sums.largest
    }

    /// It has elements, and none of them is finite on the CPU.
    pub fn is_unjudged(&self) -> bool {
        self.sums.count == 0 && self.skipped > 0
    }

    /// The length of the difference over the length of the CPU's result.
    pub fn error(&self) -> f64 {
        if self.overflowed || self.is_too_finite { f64::INFINITY } else { self.sums.error(self.floor) }
    }

    /// What is held to the tolerance.
    pub fn badness(&self) -> f64 {
        let quiet = self.quiet.as_ref().map_or(0.0, |quiet| quiet.badness);
        self.error().max(self.outlier_badness()).max(quiet)
    }

    /// How wrong the value is, in words that follow "it".
    pub fn describe(&self) -> String {
        let whole = self.error().max(self.outlier_badness());
        match &self.quiet {
            _ if self.overflowed => "is not finite".into(),
            _ if self.is_too_finite => "is finite where the CPU's is not".into(),
            Some(QuietChannels { axis, count, badness }) if *badness > whole => {
                format!("is {} off in its {count} small channels along axis {axis}", percent(*badness))
            }
            _ if whole > self.error() => {
                format!("has an element off by {} of the largest", percent(self.sums.outlier(self.floor)))
            }
            _ => format!("is {} off", percent(whole)),
        }
    }
}

/// The largest magnitude, which is infinite if there is a NaN. Magnitudes are in the order of their bits.
pub fn largest(tensor: &Tensor) -> f32 {
    let largest = match tensor.as_slice::<f16>() {
        Some(halves) => {
            f16::from_bits(halves.iter().fold(0, |most, half| most.max(half.to_bits() & 0x7FFF))).into()
        }
        None => {
            f32::from_bits(tensor.to_f32().iter().fold(0, |most, number| most.max(number.abs().to_bits())))
        }
    };
    if largest.is_nan() { f32::INFINITY } else { largest }
}

/// A share, to three digits.
pub fn percent(share: f64) -> String {
    let hundredths = 100.0 * share;
    let decimals = if hundredths > 0.0 { (2.0 - hundredths.log10().floor()).clamp(0.0, 9.0) } else { 0.0 };
    if share.is_finite() { format!("{hundredths:.*}%", decimals as usize) } else { "overflow".into() }
}
