//! What a benchmark run found.

use serde::Serialize;

use super::Suite;
use super::timing::Spread;
use crate::estimate::as_text;
use crate::{Chip, Device};

/// The results of [`bench`](crate::bench()).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Benchmark {
    /// Where it ran; never [`Device::Auto`].
    #[serde(serialize_with = "as_text")]
    pub device: Device,
    /// The chip that ran or was estimated. On the CPU, the one whose published figures the report shows.
    #[serde(serialize_with = "as_text")]
    pub chip: Chip,
    /// False on `sim`, whose figures are the estimator's.
    pub measured: bool,
    /// Whether the workloads were the small ones.
    pub quick: bool,
    /// Every result, by suite.
    pub results: Vec<BenchResult>,
}

/// One figure, or the reason why there is none.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BenchResult {
    /// The suite that it belongs to.
    #[serde(serialize_with = "as_text")]
    pub suite: Suite,
    /// Where it ran.
    #[serde(serialize_with = "as_text")]
    pub device: Device,
    /// False for an estimate.
    pub measured: bool,
    /// What it is. The points of one curve share a name.
    pub name: String,
    /// Its place on its curve.
    pub size: Option<f64>,
    /// What [`size`](Self::size) counts, such as `layers`.
    pub size_unit: Option<&'static str>,
    /// The unit of the next three fields, such as `ms`.
    pub unit: Option<&'static str>,
    /// The median of the samples, or the estimate.
    pub median: Option<f64>,
    /// Their 10th percentile, or the lower end of the estimate's interval.
    pub low: Option<f64>,
    /// Their 90th percentile, or the upper end of the estimate's interval.
    pub high: Option<f64>,
    /// How many samples were taken; 0 for an estimate.
    pub samples: usize,
    /// The median as a rate.
    pub rate: Option<f64>,
    /// The rate's unit, such as `TFLOPS`.
    pub rate_unit: Option<&'static str>,
    /// Operations for each byte of weights, input and output.
    pub intensity: Option<f64>,
    /// A remark on the figure.
    pub note: Option<String>,
    /// Why this does not apply here.
    pub skipped: Option<String>,
    /// What failed. A failure has no figure.
    pub error: Option<String>,
}

impl Benchmark {
    /// The results whose program failed or gave a wrong output.
    pub fn failures(&self) -> impl Iterator<Item = &BenchResult> {
        self.results.iter().filter(|result| result.error.is_some())
    }
}

impl BenchResult {
    pub(super) fn new(suite: Suite, device: Device, name: &str) -> Self {
        Self {
            suite,
            device,
            measured: device != Device::Sim,
            name: name.into(),
            size: None,
            size_unit: None,
            unit: None,
            median: None,
            low: None,
            high: None,
            samples: 0,
            rate: None,
            rate_unit: None,
            intensity: None,
            note: None,
            skipped: None,
            error: None,
        }
    }

    pub(super) fn at(&mut self, size: f64, unit: &'static str) -> &mut Self {
        self.size = Some(size);
        self.size_unit = Some(unit);
        self
    }

    pub(super) fn figure(&mut self, unit: &'static str, figure: crate::Result<Spread>) -> &mut Self {
        match figure {
            Ok(Spread { median, low, high, samples }) => {
                [self.median, self.low, self.high] = [median, low, high].map(Some);
                self.unit = Some(unit);
                self.samples = samples;
            }
            Err(error) => self.error = Some(error.to_string()),
        }
        self
    }

    /// Gives a time in milliseconds also as `amount` a second.
    pub(super) fn per_second(&mut self, amount: f64, unit: &'static str) -> &mut Self {
        if let Some(ms) = self.median {
            self.rate = Some(amount * 1e3 / ms);
            self.rate_unit = Some(unit);
        }
        self
    }

    pub(super) fn remark(&mut self, note: impl Into<String>) -> &mut Self {
        self.note = Some(note.into());
        self
    }

    pub(super) fn skip(&mut self, reason: impl Into<String>) {
        self.skipped = Some(reason.into());
    }
}
