//! Training a graph, or the files that are exported for a PyTorch module.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anekit::TrainOptions;
use anekit_tasks::internal::{self, ModuleState};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arrays::{arrays, borrowed, tensors};
use crate::graph::{Graph, Value};
use crate::settings::{configure, options};
use crate::task::{lock, raise, wait};

#[pyclass(frozen, module = "anekit._native")]
pub struct Trainer(Arc<Mutex<anekit::Trainer>>);

fn settings(own: &Bound<PyDict>) -> PyResult<TrainOptions> {
    Ok(configure! { own, settings = TrainOptions::new();
        lr: f32 => settings.learning_rate(lr),
        weight_decay: f32 => settings.weight_decay(weight_decay),
        clip: f32 => settings.clip(clip),
        warmup: usize => settings.warmup(warmup),
        decay_steps: usize => settings.decay_steps(decay_steps),
        seed: u64 => settings.seed(seed),
    })
}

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
        let settings = settings(own)?;
        let options = options(keywords)?;
        let trainer = wait(py, move || anekit::Trainer::new(&lock(&graph.0), loss.0, &options, &settings))?;
        Ok(Self(Arc::new(trainer.into())))
    }

    #[staticmethod]
    fn of_export(
        py: Python,
        path: PathBuf,
        parameters: &Bound<PyDict>,
        buffers: &Bound<PyDict>,
        fingerprint: u32,
        own: &Bound<PyDict>,
        keywords: &Bound<PyDict>,
    ) -> PyResult<Self> {
        let module =
            ModuleState { parameters: tensors(parameters)?, buffers: tensors(buffers)?, fingerprint };
        let settings = settings(own)?;
        let options = options(keywords)?;
        let trainer = wait(py, move || internal::trainer_of_export(&path, module, &options, &settings))?;
        Ok(Self(Arc::new(trainer.into())))
    }

    /// `other` must be another trainer.
    fn hand_over(&self, py: Python, other: &Self) -> PyResult<()> {
        py.detach(|| internal::hand_over(&lock(&self.0), &mut lock(&other.0))).map_err(raise)
    }

    fn data_inputs(&self, py: Python) -> Vec<String> {
        py.detach(|| internal::data_inputs_of(&lock(&self.0)))
    }

    fn steps(&self, py: Python) -> usize {
        py.detach(|| lock(&self.0).steps())
    }

    fn device(&self, py: Python) -> String {
        py.detach(|| lock(&self.0).device().to_string())
    }

    /// The dispatches of one batch, the engine's share of its multiply-adds, and the bytes that the host copies.
    fn cost(&self, py: Python) -> Option<(usize, f64, u64)> {
        let cost = py.detach(|| lock(&self.0).cost())?;
        Some((cost.dispatches, cost.engine_mac_fraction, cost.host_bytes))
    }

    fn save_checkpoint(&self, py: Python, path: PathBuf) -> PyResult<()> {
        py.detach(|| lock(&self.0).save_checkpoint(path)).map_err(raise)
    }

    fn load_checkpoint(&self, py: Python, path: PathBuf) -> PyResult<()> {
        py.detach(|| lock(&self.0).load_checkpoint(path)).map_err(raise)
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

    fn buffers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let buffers = py.detach(|| internal::buffers_of(&lock(&self.0)));
        arrays(py, buffers.iter().map(|(name, tensor)| (name.as_str(), tensor)))
    }
}

#[pyclass(frozen, module = "anekit._native")]
pub struct Evaluation(Arc<Mutex<internal::Evaluation>>);

#[pymethods]
impl Evaluation {
    #[new]
    fn new(py: Python, path: PathBuf, keywords: &Bound<PyDict>) -> PyResult<Self> {
        let options = options(keywords)?;
        let evaluation = wait(py, move || internal::Evaluation::new(&path, &options))?;
        Ok(Self(Arc::new(evaluation.into())))
    }

    fn data_inputs(&self, py: Python) -> Vec<String> {
        py.detach(|| lock(&self.0).data_inputs())
    }

    fn loss(&self, py: Python, trainer: &Trainer, batch: &Bound<PyDict>) -> PyResult<f32> {
        let evaluation = self.0.clone();
        let trainer = trainer.0.clone();
        let batch = tensors(batch)?;
        wait(py, move || lock(&evaluation).loss(&lock(&trainer), &borrowed(&batch)))
    }
}
