//! The loop of a run: step, validate, save.

use std::ops::ControlFlow;
use std::time::Instant;

use anekit_formats::output::Draft;
use anekit_mil as mil;

use super::checkpoint::{self, Position};
use super::corpus::Corpus;
use super::metrics::Metrics;
use super::model::Start;
use super::output::{CHECKPOINT, CURVE, Output};
use super::{Progress, curve};
use crate::names::{LEARNING_RATE, OVERWRITE, RESUME, STEPS};
use crate::{Error, ErrorKind, Options, Result, Trainer};

pub struct Loop<'a> {
    pub start: &'a Start,
    pub corpus: &'a mut Corpus,
    pub output: &'a mut Output,
    pub options: &'a Options,
    pub trainer: &'a mut Trainer,
    pub position: &'a mut Position,
    pub metrics: &'a mut Metrics,
    /// The step of the checkpoint on disk, or 0.
    pub saved: usize,
}

impl Loop<'_> {
    pub fn run(&mut self, mut on_step: impl FnMut(&Progress) -> ControlFlow<()>) -> Result<()> {
        if self.position.step == 0 && self.start.is_pretrained {
            self.position.first_validation_loss = self.validate()?;
        }
        while self.position.step < self.position.recipe.steps {
            let progress = self.step().map_err(|error| self.explain(error))?;
            let is_stopping = on_step(&progress).is_break();
            let is_due = progress.step == progress.steps
                || progress.step.is_multiple_of(self.position.recipe.save_every);
            self.position.validation_loss = None;
            if is_due || is_stopping {
                self.check_weights(is_due).map_err(|error| self.explain(error))?;
            }
            self.metrics.append(&progress, self.position.validation_loss)?;
            if is_due || is_stopping {
                self.save()?;
            }
            if is_stopping {
                break;
            }
        }
        self.export()
    }

    fn step(&mut self) -> Result<Progress> {
        let began = Instant::now();
        let recipe = &self.position.recipe;
        let step = self.position.step + 1;
        let steps = recipe.steps;
        let batches = self.corpus.training(recipe, step)?;
        let tokens = (batches.len() * recipe.batch * recipe.sequence) as f64;
        // The step's loss is the mean over its targets, however they fall into batches.
        let targets: usize = batches.iter().map(|batch| batch.targets).sum();
        let shares: Vec<_> = batches.iter().map(|batch| batch.targets as f32 / targets as f32).collect();
        let batches: Vec<_> = batches.iter().map(|batch| &batch.inputs[..]).collect();
        let outcome = self.trainer.step_weighted(&batches, &shares)?;
        let seconds = began.elapsed().as_secs_f64();
        if !outcome.skipped || outcome.loss.is_finite() {
            self.position.first_loss.get_or_insert(outcome.loss);
            self.check_loss(outcome.loss)?;
            self.position.last_loss = Some(outcome.loss);
        }
        self.position.step = step;
        Ok(Progress { step, steps, ms: seconds * 1e3, tokens_per_s: tokens / seconds, outcome })
    }

    fn validate(&mut self) -> Result<Option<f32>> {
        let mut sum = 0.0;
        let mut count = 0;
        for batch in self.corpus.validation(&self.position.recipe) {
            let batch = batch?;
            sum += f64::from(self.trainer.loss(&batch.inputs)?) * batch.targets as f64;
            count += batch.targets;
        }
        Ok((count > 0).then(|| (sum / count as f64) as f32))
    }

    /// A step's loss predates its update, so the weights are tried before they replace a good checkpoint.
    fn check_weights(&mut self, with_validation: bool) -> Result<()> {
        if with_validation {
            self.position.validation_loss = self.validate()?;
        }
        if let Some(loss) = self.position.validation_loss {
            return self.check_loss(loss);
        }
        let batches = self.corpus.training(&self.position.recipe, self.position.step + 1)?;
        let loss = self.trainer.loss(&batches[0].inputs)?;
        self.check_loss(loss)
    }

    fn check_loss(&self, loss: f32) -> Result<()> {
        let guessing = (self.start.model.vocabulary as f32).ln();
        // Far enough above both guessing and the first loss that a passing spike does not reach it.
        let limit = 3.0 * guessing.max(self.position.first_loss.unwrap_or(0.0));
        mil::ensure!(
            loss <= limit,
            "training diverged after step {}: the loss is {loss:.1}, where guessing gives {guessing:.1}; start \
             again with a lower {LEARNING_RATE}",
            self.position.step
        );
        Ok(())
    }

    /// Adds to an error about the loss what is left of the run.
    fn explain(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::Input {
            return error;
        }
        let kept = match self.saved {
            0 if self.output.holds_earlier_run() => "The earlier run in its folder is as it was".into(),
            0 => mil::message!("Nothing was saved, so {OVERWRITE} loses nothing"),
            step => {
                mil::message!(
                    "The checkpoint of step {step} is whole; {RESUME} {} writes its model",
                    STEPS.to(step)
                )
            }
        };
        mil::invalid!("{error}. {kept}").into()
    }

    fn save(&mut self) -> Result<()> {
        self.metrics.sync()?;
        // An earlier run's model goes with this save, so its successor must come with it.
        let with_model = self.output.holds_earlier_run();
        let curve = self.curve();
        self.output.save(|draft| {
            draft.fill(CHECKPOINT, |file| checkpoint::write(file, self.position, self.trainer.state()))?;
            if with_model {
                write_model(self.start, self.trainer, draft)?;
            }
            draft.write(CURVE, curve.as_bytes())
        })?;
        self.saved = self.position.step;
        if self.saved < self.position.recipe.steps
            && let Some(loss) = self.position.validation_loss
        {
            self.options.note(format!("saved step {}, with a validation loss of {loss:.4}", self.saved));
        }
        Ok(())
    }

    fn curve(&self) -> String {
        curve::draw(&self.metrics.records, self.position.first_validation_loss)
    }

    fn export(&mut self) -> Result<()> {
        Ok(self.output.save(|draft| write_model(self.start, self.trainer, draft))?)
    }
}

fn write_model(start: &Start, trainer: &Trainer, draft: &mut Draft) -> mil::Result<()> {
    let parameters: Vec<_> =
        trainer.parameters().into_iter().map(|(name, tensor)| (name, tensor.0)).collect();
    start.export(&parameters)?.iter().try_for_each(|(name, bytes)| draft.write(name, bytes))
}
