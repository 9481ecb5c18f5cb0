//! Training a graph.

use std::sync::{Arc, Mutex};

use anekit::TrainOptions;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arrays::{arrays, borrowed, tensors};
use crate::graph::{Graph, Value};
use crate::settings::{configure, options};
use crate::task::{lock, wait};

#[pyclass(frozen, module = "anekit._native")]
pub struct Trainer(Arc<Mutex<anekit::Trainer>>);

#[pymethods]
impl Trainer {
    #[new]
    fn new(
        py: Python,
        graph: Graph,
        loss: Value,
        own: &Bound<PyDict>,
        keywords: &Bound<PyDict>,
    ) -> PyResult<Self> {
        let settings = configure! { own, settings = TrainOptions::new();
            lr: f32 => settings.learning_rate(lr),
            weight_decay: f32 => settings.weight_decay(weight_decay),
            clip: f32 => settings.clip(clip),
            warmup: usize => settings.warmup(warmup),
            decay_steps: usize => settings.decay_steps(decay_steps),
        };
        let options = options(keywords)?;
        let trainer = wait(py, move || anekit::Trainer::new(&lock(&graph.0), loss.0, &options, &settings))?;
        Ok(Self(Arc::new(trainer.into())))
    }

    /// The loss, the gradient's norm, and whether the step was skipped.
    fn step(&self, py: Python, batch: &Bound<PyDict>) -> PyResult<(f32, f32, bool)> {
        let trainer = self.0.clone();
        let batch = tensors(batch)?;
        wait(py, move || {
            lock(&trainer).step(&borrowed(&batch)).map(|step| (step.loss, step.gradient_norm, step.skipped))
        })
    }

    fn loss(&self, py: Python, batch: &Bound<PyDict>) -> PyResult<f32> {
        let trainer = self.0.clone();
        let batch = tensors(batch)?;
        wait(py, move || lock(&trainer).loss(&borrowed(&batch)))
    }

    fn parameters<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let parameters = py.detach(|| lock(&self.0).parameters());
        arrays(py, parameters.iter().map(|(name, tensor)| (name.as_str(), tensor)))
    }
}
