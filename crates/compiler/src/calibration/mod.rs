//! What sample data showed of a function's values, from which lowering chooses fixed scales.

mod rescale;

use std::collections::HashMap;

use anekit_mil::Tensor;
pub use rescale::{Rescaled, rescale};

/// A fixed scale holds for inputs up to this many times the largest that was seen.
pub const HEADROOM: f64 = 4.0;
/// A median is taken from about this many elements. Being prime, it does not fall in step with an axis.
const SAMPLED: usize = 4093;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Observed {
    /// The largest finite magnitude.
    pub peak: f64,
    /// The median of the magnitudes that are not zero; the least such median of several samples.
    pub typical: f64,
    /// The largest Euclidean length of a row, which bounds its products with other rows.
    pub longest_row: f64,
}

/// By the values' names. A value that was always zero has no entry.
#[derive(Clone, Debug, Default)]
pub struct Calibration(HashMap<String, Observed>);

impl Calibration {
    pub fn get(&self, name: &str) -> Option<Observed> {
        self.0.get(name).copied()
    }

    /// Takes in one sample of a value.
    pub fn observe(&mut self, name: &str, tensor: &Tensor) {
        let numbers = tensor.to_f32();
        let counts = |size: &f32| size.is_finite() && *size > 0.0;
        let peak = numbers.iter().map(|number| number.abs()).filter(counts).fold(0.0, f32::max);
        if peak == 0.0 || !tensor.dtype().is_float() {
            return;
        }
        let taken = numbers.len().min(SAMPLED);
        let sampled = (0..taken).map(|index| numbers[index * numbers.len() / taken].abs());
        let mut sizes: Vec<_> = sampled.filter(counts).chain([peak]).collect();
        let middle = (sizes.len() - 1) / 2;
        let typical = *sizes.select_nth_unstable_by(middle, f32::total_cmp).1;
        let length = |row: &[f32]| row.iter().map(|&number| f64::from(number).powi(2)).sum::<f64>().sqrt();
        let longest_row = numbers.chunks(tensor.ty().width()).map(length).fold(0.0, f64::max);
        self.merge(name, Observed { peak: peak.into(), typical: typical.into(), longest_row });
    }

    fn merge(&mut self, name: &str, new: Observed) {
        let known = self.0.entry(name.into()).or_insert(new);
        *known = Observed {
            peak: known.peak.max(new.peak),
            typical: known.typical.min(new.typical),
            longest_row: known.longest_row.max(new.longest_row),
        };
    }
}
