//! A whole training run on a language model, and merging its adapter.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use anekit::{TrainingRun, TrainingSummary};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::settings::{configure, options, word};
use crate::task::{Task, record, wait};

#[pyfunction]
pub fn train(model: PathBuf, own: &Bound<PyDict>, keywords: &Bound<PyDict>) -> PyResult<Task> {
    let run = configure! { own, run = TrainingRun::new(model);
        data: PathBuf => run.data(data),
        out: PathBuf => run.out(out),
        steps: usize => run.steps(steps),
        epochs: usize => run.epochs(epochs),
        loss: String => run.loss(word(loss)?),
        seq: usize => run.sequence(seq),
        batch: usize => run.batch(batch),
        accumulate: usize => run.accumulate(accumulate),
        lr: f32 => run.learning_rate(lr),
        warmup: usize => run.warmup(warmup),
        clip: f32 => run.clip(clip),
        weight_decay: f32 => run.weight_decay(weight_decay),
        lora: usize => run.lora(lora),
        lora_alpha: f32 => run.lora_alpha(lora_alpha),
        lora_modules: Vec<String> => run.lora_modules(lora_modules),
        lora_layers: Vec<usize> => run.lora_layers(lora_layers),
        rslora: bool => run.rslora(rslora),
        tokenizer: PathBuf => run.tokenizer(tokenizer),
        seed: u64 => run.seed(seed),
        validation: f32 => run.validation(validation),
        validation_data: PathBuf => run.validation_data(validation_data),
        validation_batches: usize => run.validation_batches(validation_batches),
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

#[pyfunction]
pub fn merge(
    py: Python,
    model: PathBuf,
    adapter: PathBuf,
    out: PathBuf,
    keywords: &Bound<PyDict>,
) -> PyResult<usize> {
    let options = options(keywords)?;
    wait(py, move || anekit::merge(model, adapter, out, &options))
}
