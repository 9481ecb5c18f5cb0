//! Training a graph, and a whole run on a language model.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use anekit::{TrainOptions, TrainingRun, TrainingSummary};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arrays::{arrays, borrowed, tensors};
use crate::graph::{Graph, Value};
use crate::settings::{configure, options};
use crate::task::{Task, lock, record, wait};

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

#[pyfunction]
pub fn train(model: PathBuf, own: &Bound<PyDict>, keywords: &Bound<PyDict>) -> PyResult<Task> {
    let run = configure! { own, run = TrainingRun::new(model);
        data: PathBuf => run.data(data),
        out: PathBuf => run.out(out),
        steps: usize => run.steps(steps),
        seq: usize => run.sequence(seq),
        batch: usize => run.batch(batch),
        accumulate: usize => run.accumulate(accumulate),
        lr: f32 => run.learning_rate(lr),
        warmup: usize => run.warmup(warmup),
        clip: f32 => run.clip(clip),
        weight_decay: f32 => run.weight_decay(weight_decay),
        lora: usize => run.lora(lora),
        tokenizer: PathBuf => run.tokenizer(tokenizer),
        seed: u64 => run.seed(seed),
        validation: f32 => run.validation(validation),
        save_every: usize => run.save_every(save_every),
        resume: bool => run.resume(resume),
        overwrite: bool => run.overwrite(overwrite),
    };
    let options = options(keywords)?;
    Task::start(move |update, stop| {
        let summary = anekit::train_language_model(&run, &options, |progress| {
            let anekit::Step { loss, gradient_norm, skipped, .. } = progress.outcome;
            update(record!(step = progress.step, loss, gradient_norm, skipped));
            if stop.load(Ordering::Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        let TrainingSummary { steps, skipped_steps, first_loss, last_loss, validation_loss, step_ms, .. } =
            summary;
        Ok(record!(
            steps,
            skipped_steps,
            first_loss,
            last_loss,
            validation_loss,
            step_ms,
            device = summary.device.to_string()
        ))
    })
}
