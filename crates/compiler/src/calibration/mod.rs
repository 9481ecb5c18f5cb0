//! What sample data showed of a function's values, and the fixed scales that follow from it.

mod groups;
mod likeness;
mod obstacles;
mod rescale;
mod versions;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anekit_mil::{Function, Result, Tensor};
use serde::{Deserialize, Serialize};

/// A fixed scale puts the largest magnitude that was seen at this or under. A sum overflows at 64 times as much.
pub const USUAL_PEAK: f64 = 512.0;
/// A median is taken from about this many elements. Being prime, it does not fall in step with an axis.
const SAMPLED: usize = 4093;
/// Why the ops of [`Tuning::on_host`] are there.
pub const REPAIRED: &str = "in fp16 it parts from the CPU's result on the sample data";

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Observed {
    /// The largest finite magnitude.
    pub peak: f64,
    /// The largest finite number, or 0 if none is positive.
    pub highest: f64,
    /// The median of the magnitudes that are not zero; the least such median of several samples.
    pub typical: f64,
    /// The largest Euclidean length of a row, which bounds its products with other rows.
    pub longest_row: f64,
    pub has_nan: bool,
}

impl Observed {
    fn of(tensor: &Tensor) -> Option<Self> {
        if !tensor.dtype().is_float() {
            return None;
        }
        let numbers = tensor.to_f32();
        let mut seen = Self::default();
        for row in numbers.chunks(tensor.ty().width().max(1)) {
            seen.add_row(row);
        }
        let taken = numbers.len().min(SAMPLED);
        let sampled = (0..taken).map(|index| numbers[index * numbers.len() / taken].abs());
        let mut sizes: Vec<_> = sampled.filter(|size| size.is_finite() && *size > 0.0).collect();
        sizes.push(seen.peak as f32);
        let middle = (sizes.len() - 1) / 2;
        seen.typical = (*sizes.select_nth_unstable_by(middle, f32::total_cmp).1).into();
        (seen.peak > 0.0 || seen.has_nan).then_some(seen)
    }

    /// Keeps its running figures in lanes, so that the loop is vectorised.
    fn add_row(&mut self, row: &[f32]) {
        const LANES: usize = 8;
        let mut lowest = [0f32; LANES];
        let mut highest = [0f32; LANES];
        let mut squares = [0f64; LANES];
        let (whole, rest) = row.as_chunks::<LANES>();
        let mut last = [0.0; LANES];
        last[..rest.len()].copy_from_slice(rest);
        let mut add = |numbers: &[f32; LANES]| {
            for lane in 0..LANES {
                let finite = if numbers[lane].abs() < f32::INFINITY { numbers[lane] } else { 0.0 };
                lowest[lane] = if finite < lowest[lane] { finite } else { lowest[lane] };
                highest[lane] = if finite > highest[lane] { finite } else { highest[lane] };
                squares[lane] += f64::from(finite) * f64::from(finite);
            }
        };
        whole.iter().for_each(&mut add);
        add(&last);
        self.has_nan |= row.iter().fold(false, |any, number| any | number.is_nan());
        self.highest = highest.into_iter().map(f64::from).fold(self.highest, f64::max);
        self.peak =
            lowest.into_iter().map(|low| f64::from(low.abs())).fold(self.peak.max(self.highest), f64::max);
        self.longest_row = self.longest_row.max(squares.iter().sum::<f64>().sqrt());
    }

    fn times(self, scale: f64) -> Self {
        Self {
            peak: self.peak * scale,
            highest: self.highest * scale,
            typical: self.typical * scale,
            longest_row: self.longest_row * scale,
            has_nan: self.has_nan,
        }
    }
}

/// By the values' names. A value that was always zero has no entry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Calibration(BTreeMap<String, Observed>);

impl Calibration {
    /// For a model that cannot be run: every value is of a size that needs no scale.
    pub fn assumed(function: &Function) -> Self {
        let ordinary =
            Observed { peak: 64.0, highest: 64.0, typical: 4.0, longest_row: 128.0, has_nan: false };
        let results = function.computations().flat_map(|op| op.results.iter().copied());
        let values = results.chain(function.states());
        Self(values.map(|value| (function[value].name.clone(), ordinary)).collect())
    }

    pub fn get(&self, name: &str) -> Option<Observed> {
        self.0.get(name).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, Observed)> {
        self.0.iter().map(|(name, &observed)| (name.as_str(), observed))
    }

    /// Takes in one sample of a value.
    pub fn observe(&mut self, name: &str, tensor: &Tensor) {
        if let Some(observed) = Observed::of(tensor) {
            self.merge(name, observed);
        }
    }

    /// Takes in all that another calibration saw.
    pub fn widen(&mut self, other: &Self) {
        for (name, observed) in other.iter() {
            self.merge(name, observed);
        }
    }

    fn merge(&mut self, name: &str, new: Observed) {
        let known = self.0.entry(name.into()).or_insert(new);
        *known = Observed {
            peak: known.peak.max(new.peak),
            highest: known.highest.max(new.highest),
            typical: known.typical.min(new.typical),
            longest_row: known.longest_row.max(new.longest_row),
            has_nan: known.has_nan || new.has_nan,
        };
    }
}

/// All that data has taught about how to plan a model. An op goes by the name of its result.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    pub calibration: Calibration,
    /// Ops that went wrong with a fixed scale, and so take theirs at run time.
    pub careful: BTreeSet<String>,
    /// Ops that no scale put right.
    pub on_host: BTreeSet<String>,
}

/// What lowering needs to know of functions that a [`Tuning`] has rewritten, by the names of their own values.
#[derive(Default)]
pub struct Scales {
    calibration: Calibration,
    /// For each new value, the model's value that it holds, and what that has been multiplied by.
    originals: HashMap<String, (String, f64)>,
    careful: HashSet<String>,
    /// The reason for each op that must stay on the host.
    on_host: HashMap<String, String>,
}

impl Tuning {
    /// Functions that give the same results, with their values in the range of fp16 wherever a scale can do that.
    pub fn apply(&self, functions: &[Function]) -> Result<(Vec<Function>, Scales)> {
        let mut scales = Scales {
            calibration: self.calibration.clone(),
            careful: self.careful.iter().cloned().collect(),
            ..Scales::default()
        };
        let mut weights = versions::ScaledWeights::new();
        let mut rewritten = Vec::new();
        for function in functions {
            rewritten.push(rescale::rescale(function, &self.on_host, &mut scales, &mut weights)?);
        }
        Ok((rewritten, scales))
    }
}

impl Scales {
    /// The name of the model's value that a value holds, and the factor on it.
    pub(crate) fn original<'a>(&'a self, name: &'a str) -> (&'a str, f64) {
        self.originals.get(name).map_or((name, 1.0), |(original, scale)| (original, *scale))
    }

    /// The sizes of a value, after scaling.
    pub(crate) fn observed(&self, name: &str) -> Option<Observed> {
        self.calibration.get(name).filter(|observed| observed.peak > 0.0)
    }

    pub(crate) fn is_careful(&self, name: &str) -> bool {
        self.careful.contains(self.original(name).0)
    }

    pub(crate) fn host_reason(&self, name: &str) -> Option<&String> {
        self.on_host.get(name)
    }
}
