//! Trains a language model on a file, into a folder.

mod adapting;
mod answers;
mod checkpoint;
mod conversation;
mod corpus;
mod curve;
mod data;
mod documents;
mod epochs;
mod metrics;
mod model;
mod older_tokens;
mod output;
mod ownership;
mod rows;
mod settings;
mod step_job;
mod step_loop;
mod tokens;

use std::ops::ControlFlow;
use std::time::UNIX_EPOCH;

use adapting::Adapting;
use anekit_mil::{self as mil, ensure};
use anekit_runtime::Target;
use checkpoint::{Checkpoint, Position};
use corpus::Corpus;
use data::Reading;
use metrics::Metrics;
use model::Start;
use output::{CHECKPOINT, METRICS, Output};
use settings::Recipe;
pub use settings::{Loss, TrainingRun};
pub use step_job::{StepJob, step_job};
use step_loop::Loop;

use crate::names::{LORA, MODEL, OUT, STEPS};
use crate::{Cost, Device, Options, Result, Step, Trainer, Weights};

/// A step that has just been done.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// Its number, from 1.
    pub step: usize,
    /// The number of the run's last step.
    pub steps: usize,
    /// How long it took, in milliseconds.
    pub ms: f64,
    /// Its tokens over that time.
    pub tokens_per_s: f64,
    /// Its loss, in nats per token, and what the optimizer did.
    pub outcome: Step,
}

/// How a run went, counting any part before it was resumed. Losses are in nats per token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrainingSummary {
    /// Steps done, skipped ones too.
    pub steps: usize,
    /// Steps that overflowed and left the weights as they were.
    pub skipped_steps: usize,
    /// Whether the callback ended the run before its last step.
    pub interrupted: bool,
    /// The first step's loss.
    pub first_loss: Option<f32>,
    /// The last step's loss.
    pub last_loss: Option<f32>,
    /// A pretrained model's loss on the held-out data, before the first step.
    pub first_validation_loss: Option<f32>,
    /// The loss on the held-out data after the last step, if it was measured then.
    pub validation_loss: Option<f32>,
    /// The median time of a step, in milliseconds.
    pub step_ms: Option<f64>,
    /// Tokens in one step.
    pub tokens_per_step: usize,
    /// How many numbers are trained.
    pub parameters: usize,
    /// What one step, with all its batches, asks of the engine. `None` on the CPU.
    pub cost: Option<Cost>,
    /// Where it ran.
    pub device: Device,
}

/// Trains a language model, and writes a Hugging Face folder or a PEFT adapter.
///
/// `on_step` is called after each step. If it breaks, the run saves a checkpoint and its model, and ends.
///
/// ```no_run
/// use std::ops::ControlFlow;
///
/// use anekit::{Options, TrainingRun, train_language_model};
///
/// let run = TrainingRun::new("tiny").data("book.txt").out("run").steps(300);
/// let summary = train_language_model(&run, &Options::new(), |progress| {
///     println!("{}: {}", progress.step, progress.outcome.loss);
///     ControlFlow::Continue(())
/// })?;
/// println!("validation loss: {:?}", summary.validation_loss);
/// # Ok::<(), anekit::Error>(())
/// ```
pub fn train_language_model(
    run: &TrainingRun,
    options: &Options,
    on_step: impl FnMut(&Progress) -> ControlFlow<()>,
) -> Result<TrainingSummary> {
    run.validate(options)?;
    let run = &data::with_files(run)?;
    let out = if run.dry_run { None } else { run.out.as_ref() };
    let mut output = out.map(|folder| Output::claim(folder, run, options)).transpose()?;
    let saved = find_checkpoint(run, options)?;
    // This comes after the checkpoint, which is the one file that a run both reads and replaces.
    let inputs = run.inputs();
    let (mut start, mut position) = match &saved {
        Some(saved) => resume(run, &saved.position, options)?,
        None => begin(run, options)?,
    };

    if output.is_some() {
        refuse_too_large(start.model.parameter_count())?;
    }

    // The system's temporary folder may be in memory, which the data need not fit.
    let scratch = output.as_ref().map_or_else(std::env::temp_dir, |output| output.folder().into());
    let reading = Reading { run, start: &start, options, scratch: &scratch };
    let mut corpus = match &run.data {
        Some(data) if saved.is_some() => Some(reading.resume(data, &mut position)?),
        Some(data) => Some(reading.begin(data, &mut position)?),
        None => None,
    };
    if let Some(saved) = &saved {
        check_length(position.recipe.steps, &saved.position, options)?;
    }

    let Some((output, corpus)) = output.as_mut().zip(corpus.as_mut()) else {
        let skipped_steps =
            saved.and_then(|saved| Trainer::skipped_steps_of(|name| saved.tensors.get(name).cloned()));
        return Ok(TrainingSummary {
            skipped_steps: skipped_steps.unwrap_or(0),
            ..dry_run(&mut start, &position, options)?
        });
    };

    let function = start.loss(&position.recipe)?;
    let parameters = start.model.initial_values()?;
    let optimizer = position.recipe.optimizer();
    let mut trainer = Trainer::of_function(function, parameters, &for_trainer(options), &optimizer)?;
    let device = trainer.device().to_string();
    if let Some(Checkpoint { tensors, .. }) = saved {
        let restored = trainer.restore(|name| tensors.get(name).cloned());
        restored.map_err(|error| mil::invalid!("{CHECKPOINT}: {error}"))?;
        if position.device != device {
            options.note(format!(
                "the run was on {} so far, which rounds otherwise than {device}",
                position.device
            ));
        }
    }
    position.device = device;

    let metrics_place = output.begin(run.overwrite, start.export_names(), inputs)?;
    options.note(describe(&position, start.model.parameter_count(), corpus));
    let mut metrics = Metrics::open(&metrics_place, output.folder().join(METRICS), position.step)?;
    let mut steps = Loop {
        start: &start,
        corpus,
        output,
        options,
        trainer: &mut trainer,
        saved: position.step,
        position: &mut position,
        metrics: &mut metrics,
    };
    steps.run(on_step)?;
    Ok(TrainingSummary {
        skipped_steps: trainer.skipped_steps(),
        interrupted: position.step < position.recipe.steps,
        step_ms: metrics.median_ms(),
        ..summary(&start, &position, trainer.cost_of_step(position.recipe.accumulate), trainer.device())
    })
}

/// Compiles a step's programs, but makes neither weights nor the surfaces for them.
fn dry_run(start: &mut Start, position: &Position, options: &Options) -> Result<TrainingSummary> {
    let job = step_job::job_of(step_job::both_passes(start, &position.recipe)?);
    let mut target = Target::choose(&options.settings)?;
    let cost = target
        .rehearse(&job)?
        .map(|(plan, host_bytes)| Cost::of(&plan, host_bytes, position.recipe.accumulate));
    Ok(summary(start, position, cost, target.device()))
}

/// What is known of a run without taking a step.
fn summary(start: &Start, position: &Position, cost: Option<Cost>, device: Device) -> TrainingSummary {
    TrainingSummary {
        steps: position.step,
        skipped_steps: 0,
        interrupted: false,
        first_loss: position.first_loss,
        last_loss: position.last_loss,
        first_validation_loss: position.first_validation_loss,
        validation_loss: position.validation_loss,
        step_ms: None,
        tokens_per_step: position.recipe.step_tokens(),
        parameters: start.model.parameter_count(),
        cost,
        device,
    }
}

/// Asked for a tensor at a time, the system would grant all of the memory and end the process later.
fn refuse_too_large(parameters: usize) -> mil::Result<()> {
    // A weight, its gradient and AdamW's two moments.
    let bytes = parameters.saturating_mul(4 * size_of::<f32>());
    ensure!(
        mil::shape::check_memory(bytes).is_ok(),
        "training {parameters} parameters takes at least {:.1} GB, which is more memory than this machine will \
         give; use a smaller model, or {LORA} on a trained one",
        bytes as f64 / 1e9
    );
    Ok(())
}

fn find_checkpoint(run: &TrainingRun, options: &Options) -> mil::Result<Option<Checkpoint>> {
    if !run.resume {
        return Ok(None);
    }
    let Some(folder) = &run.out else { return Ok(None) };
    if folder.join(CHECKPOINT).symlink_metadata().is_err() {
        options.note(format!("{} has no checkpoint yet, so the run starts at step 1", folder.display()));
        return Ok(None);
    }
    checkpoint::read(&folder.join(CHECKPOINT)).map(Some)
}

fn begin(run: &TrainingRun, options: &Options) -> mil::Result<(Start, Position)> {
    let start = Start::open(run, Adapting::new(run, options), run.seed.unwrap_or(0), options)?;
    let position = Position {
        recipe: Recipe::new(run, &start)?,
        model_fingerprint: start.fingerprint,
        exact_tokens: true,
        reads_tools: true,
        began: UNIX_EPOCH.elapsed().ok().map(|time| time.as_secs() as i64),
        ..Position::default()
    };
    Ok((start, position))
}

fn resume(run: &TrainingRun, saved: &Position, options: &Options) -> mil::Result<(Start, Position)> {
    let recipe = saved.recipe.resumed(run, options)?;
    let mut start = Start::open(run, recipe.adapting.clone(), recipe.seed, options)?;
    if !saved.exact_tokens {
        start.use_tokenizer_as_saved()?;
    }
    ensure!(
        start.fingerprint == saved.model_fingerprint,
        "the run was started with another model than {}; give the same {MODEL} to resume it, or choose \
         another {OUT}",
        run.model.display()
    );
    Ok((start, Position { recipe, ..saved.clone() }))
}

/// `steps` is where a resumed run is now to end.
fn check_length(steps: usize, saved: &Position, options: &Options) -> mil::Result<()> {
    ensure!(steps >= saved.step, "the run has already done {} steps; give {STEPS} {0} or more", saved.step);
    if steps != saved.recipe.steps && steps > saved.step {
        options.note(format!("the learning rate now decays until step {steps}, not {}", saved.recipe.steps));
    }
    Ok(())
}

/// A frozen model's weights are converted before the trainer sees them.
fn for_trainer(options: &Options) -> Options {
    options.clone().weights(Weights::Stored)
}

fn describe(position: &Position, parameters: usize, corpus: &Corpus) -> String {
    let Recipe { steps, sequence, batch, accumulate, learning_rate, .. } = position.recipe;
    let verb = if position.step == 0 {
        "training".into()
    } else {
        format!("resuming after step {}:", position.step)
    };
    format!(
        "{verb} {parameters} parameters on {}; {steps} steps of {} x {sequence} tokens, \
         at a learning rate of {learning_rate}",
        corpus.description,
        batch * accumulate
    )
}
