//! `check`, `verify`, `estimate` and `compile`.

use std::path::PathBuf;

use anekit::{Audio, EntrySummary, EstimateOptions, Options, PlanSummary, Samples, VerifyOptions};
use anekit_mil::Message;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arrays::{borrowed, tensors};
use crate::graph::Source;
use crate::settings::{configure, options, word};
use crate::spelling::as_keyword;
use crate::task::{raise, wait};

/// As JSON, as text and as a page.
type Report = (String, String, String);

macro_rules! report {
    ($result:expr) => {
        $result.map(|result| (result.to_json(), Message::of(&result).spelt(as_keyword), result.to_html()))
    };
}

/// An entry's name, dispatches, share of the multiply-adds and host ops, and its plan's resident weights.
pub type Entry = (String, usize, f64, Vec<(String, String, String)>, u64);

pub fn entries(plan: &PlanSummary) -> Vec<Entry> {
    let describe = |entry: &EntrySummary| {
        let host_ops = entry.host_ops.iter().map(|op| (op.name.clone(), op.op.clone(), op.reason.clone()));
        let resident = plan.resident_weight_bytes;
        (entry.name.clone(), entry.dispatches, entry.engine_mac_fraction, host_ops.collect(), resident)
    };
    plan.entries.iter().map(describe).collect()
}

/// Sample data.
#[derive(FromPyObject)]
pub enum Inputs<'py> {
    Text(String),
    Sound(PathBuf),
    Calls(Vec<Bound<'py, PyDict>>),
}

fn with_samples(options: Options, inputs: Option<Inputs>) -> PyResult<Options> {
    Ok(match inputs {
        None => options,
        Some(Inputs::Text(text)) => options.samples(Samples::text(text)),
        Some(Inputs::Sound(path)) => {
            options.samples(Audio::open(path).and_then(Samples::audio).map_err(raise)?)
        }
        Some(Inputs::Calls(calls)) => {
            let calls = calls.iter().map(tensors).collect::<PyResult<Vec<_>>>()?;
            options.samples(Samples::arrays(calls.iter().map(borrowed)))
        }
    })
}

#[pyfunction]
pub fn check(
    py: Python,
    source: Source,
    chips: Vec<String>,
    inputs: Option<Inputs>,
    keywords: &Bound<PyDict>,
) -> PyResult<Report> {
    let options = with_samples(options(keywords)?, inputs)?;
    let chips = chips.into_iter().map(word).collect::<PyResult<Vec<_>>>()?;
    wait(py, move || {
        report!(source.with(
            |path| anekit::check(path, &chips, &options),
            |graph| anekit::check_graph(graph, &chips, &options)
        ))
    })
}

#[pyfunction]
pub fn verify(
    py: Python,
    source: Source,
    inputs: &Bound<PyDict>,
    own: &Bound<PyDict>,
    keywords: &Bound<PyDict>,
) -> PyResult<Report> {
    let given = tensors(inputs)?
        .into_iter()
        .fold(VerifyOptions::new(), |settings, (name, tensor)| settings.input(name, tensor));
    let settings = configure! { own, settings = given;
        text: String => settings.text(text),
        audio: PathBuf => Audio::open(audio).and_then(|audio| settings.audio(audio)).map_err(raise)?,
        seed: u64 => settings.seed(seed),
        tolerance: f64 => settings.tolerance(tolerance),
    };
    let options = options(keywords)?;
    wait(py, move || {
        report!(source.with(
            |path| anekit::verify(path, &options, &settings),
            |graph| anekit::verify_graph(graph, &options, &settings)
        ))
    })
}

#[pyfunction]
pub fn estimate(
    py: Python,
    source: Source,
    inputs: Option<Inputs>,
    own: &Bound<PyDict>,
    keywords: &Bound<PyDict>,
) -> PyResult<Report> {
    let settings = configure! { own, settings = EstimateOptions::new();
        route: String => settings.route(word(route)?),
        host_copy: bool => settings.host_copy(host_copy),
        position: usize => settings.position(position),
    };
    let options = with_samples(options(keywords)?, inputs)?;
    wait(py, move || {
        report!(source.with(
            |path| anekit::estimate(path, &options, &settings),
            |graph| anekit::estimate_graph(graph, &options, &settings)
        ))
    })
}

#[pyfunction]
pub fn compile(
    py: Python,
    model: PathBuf,
    out: PathBuf,
    inputs: Option<Inputs>,
    keywords: &Bound<PyDict>,
) -> PyResult<Vec<Entry>> {
    let options = with_samples(options(keywords)?, inputs)?;
    wait(py, move || Ok(entries(&anekit::compile(model, out, &options)?)))
}
