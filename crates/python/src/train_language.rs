//! A whole training run on a language model.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use anekit::{TrainingRun, TrainingSummary};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::settings::{configure, options};
use crate::task::{Task, record};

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
