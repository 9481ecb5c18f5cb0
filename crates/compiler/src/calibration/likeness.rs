//! Keeps the scales that another shape of the same model got, wherever they will do.
//!
//! Scales are folded into weights. If each shape took its own, a few weights would differ by a power of two, and be
//! stored again.

use super::{Calibration, Observed};

/// A plan allows for values that are this many times larger than those it was made for, without counting them as grown.
const MOST_GROWTH: f64 = 2.0;
const MOST_SHRINKAGE: f64 = 4.0;

impl Observed {
    fn stands_for(&self, other: &Self) -> bool {
        let is_near = |own: f64, other: f64| other <= MOST_GROWTH * own && own <= MOST_SHRINKAGE * other;
        is_near(self.peak, other.peak)
            && is_near(self.typical, other.typical)
            && other.highest <= MOST_GROWTH * self.highest
            && other.longest_row <= MOST_GROWTH * self.longest_row
            && self.has_nan == other.has_nan
    }
}

impl Calibration {
    /// This one, with an `earlier` one's sizes for each value that they are near to.
    pub fn leaning_on(&self, earlier: &Self) -> Self {
        let sizes = |(name, own): (&str, Observed)| {
            (name.into(), earlier.get(name).filter(|earlier| earlier.stands_for(&own)).unwrap_or(own))
        };
        Self(self.iter().map(sizes).collect())
    }
}
