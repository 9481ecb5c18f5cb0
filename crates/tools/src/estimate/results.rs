//! What an estimate holds.

use std::fmt;
use std::ops::AddAssign;

use serde::{Serialize, Serializer};

use super::Route;
use crate::Chip;

/// The predicted cost of one call. No figure in it is a measurement.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The model, as it was named.
    pub model: String,
    /// The chip that it is for.
    #[serde(serialize_with = "as_text")]
    pub chip: Chip,
    /// The interface that it assumes.
    #[serde(serialize_with = "as_text")]
    pub route: Route,
    /// What is called: `main`, `decode`, `prefill`, `encode` or `train`.
    pub entry: String,
    /// The likeliest time, in milliseconds.
    pub ms: f64,
    /// The lower end of the time's interval.
    pub ms_low: f64,
    /// The upper end of the time's interval.
    pub ms_high: f64,
    /// The energy on the engine's own rail, without the CPU and the memory.
    pub millijoules: f64,
    /// What takes most of the time.
    #[serde(serialize_with = "as_text")]
    pub bound: Bound,
    /// The time, by what bounds each part of it.
    pub breakdown: Breakdown,
    /// How many programs run.
    pub dispatches: usize,
    /// The bytes of the constants that the programs stream from memory, each counted once.
    pub weight_bytes: u64,
    /// The time to stream those bytes once, which no plan can beat.
    pub weight_stream_ms: f64,
    /// The chip's fitted rate of fp16 arithmetic.
    pub chip_tflops: f64,
    /// The chip's fitted rate of streaming from memory.
    pub chip_gb_per_s: f64,
    /// How many tokens the call takes, for a language model. For decoding it is 1, however many `rows` there are.
    pub tokens: Option<usize>,
    /// How many tokens a language model's call has room for. Drafts and other conversations fill those of decoding.
    pub rows: Option<usize>,
    /// How many tokens come before the call's.
    pub position: Option<usize>,
    /// The size of the caches that the call reads.
    pub slots: Option<usize>,
    /// The programs and the host's steps, in order.
    pub steps: Vec<StepEstimate>,
    /// The layers, in order. Their times leave out dispatches and copies, which belong to steps.
    pub layers: Vec<LayerEstimate>,
    /// For a language or speech model, one chunk of a prompt.
    pub prefill: Option<Box<Estimate>>,
    /// For a speech model, whose own figures are those of encoding a window, one new token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decode: Option<Box<Estimate>>,
    #[serde(skip)]
    pub(super) caveat: Option<String>,
}

/// One program on the engine, or one run of ops on the host.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepEstimate {
    /// The program's number in the plan; `None` on the host.
    pub program: Option<usize>,
    /// The time in milliseconds, with the dispatch and the host's copies.
    pub ms: f64,
    /// The energy on the engine's rail.
    pub millijoules: f64,
    /// What takes most of the time.
    #[serde(serialize_with = "as_text")]
    pub bound: Bound,
    /// The time, by what bounds each part of it.
    pub breakdown: Breakdown,
}

/// The ops of one of the user's layers that run in one step.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayerEstimate {
    /// Its path in the model, or its result's name.
    pub name: String,
    /// The kind of its largest product, or else of its slowest op.
    pub op: String,
    /// Its index in [`Estimate::steps`].
    pub step: usize,
    /// Why it runs on the host, if it does.
    pub host_reason: Option<String>,
    /// The time in milliseconds: 0 for a view, or for what is fused into the product before it.
    pub ms: f64,
    /// The energy on the engine's rail.
    pub millijoules: f64,
    /// What takes most of the time.
    #[serde(serialize_with = "as_text")]
    pub bound: Bound,
    /// Multiply-adds, with any padding that the engine computes.
    pub macs: u64,
    /// The bytes that cross between the engine and memory.
    pub bytes: u64,
}

/// What limits a speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bound {
    /// The engine's multipliers and its elementwise unit.
    Arithmetic,
    /// Reading weights from memory.
    WeightStream,
    /// Reading and writing ports, and values too large to stay on the chip.
    ActivationStream,
    /// The fixed cost of calling a program.
    Dispatch,
    /// The host's ops and its copies.
    Host,
}

impl Bound {
    pub(crate) const ALL: [Self; 5] =
        [Self::Arithmetic, Self::WeightStream, Self::ActivationStream, Self::Dispatch, Self::Host];
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["arithmetic", "weight stream", "activation stream", "dispatch", "host"][*self as usize])
    }
}

/// Milliseconds for each [`Bound`]. All of an op's time goes to the one that limits it most.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Breakdown([f64; Bound::ALL.len()]);

impl Breakdown {
    pub(super) fn of(bound: Bound, ms: f64) -> Self {
        Self(Bound::ALL.map(|each| if each == bound { ms } else { 0.0 }))
    }

    /// The milliseconds that one bound accounts for.
    pub fn ms(&self, bound: Bound) -> f64 {
        self.0[bound as usize]
    }

    /// Each bound with its milliseconds.
    pub fn iter(&self) -> impl Iterator<Item = (Bound, f64)> {
        Bound::ALL.into_iter().zip(self.0)
    }

    pub(super) fn total(&self) -> f64 {
        self.0.iter().sum()
    }

    pub(super) fn largest(&self) -> Bound {
        let larger = |best: (Bound, f64), next: (Bound, f64)| if next.1 > best.1 { next } else { best };
        self.iter().fold((Bound::Arithmetic, 0.0), larger).0
    }

    pub(super) fn scaled(self, factor: f64) -> Self {
        Self(self.0.map(|ms| ms * factor))
    }
}

#[doc(hidden)]
impl AddAssign for Breakdown {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, ms)| *sum += ms);
    }
}

impl Serialize for Breakdown {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter().map(|(bound, ms)| (bound.to_string(), ms)))
    }
}

pub(crate) fn as_text<S: Serializer>(value: &impl fmt::Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}
