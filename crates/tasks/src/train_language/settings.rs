//! What a run is asked to do, and the defaults for what it is not told.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anekit_formats::output::Inputs;
use anekit_mil::{Result, Setting, bail, ensure};
use anekit_models::Trainable;
use anekit_runtime::choice;
use serde::{Deserialize, Serialize};

use super::adapting::Adapting;
use super::model::Start;
use crate::names::{
    ACCUMULATE, ADAPTER, BATCH, CLIP, CONTEXT, DATA, EPOCHS, LEARNING_RATE, LORA, LOSS, OUT, OVERWRITE,
    RESUME, SAVE_EVERY, SEED, SEQUENCE, STEPS, VALIDATION, VALIDATION_BATCHES, VALIDATION_DATA, WARMUP,
    WEIGHT_DECAY,
};
use crate::{Options, TrainOptions};

choice! {
    /// The tokens of the data that a language model learns to predict.
    #[derive(Serialize, Deserialize)]
    #[serde(rename_all = "lowercase")]
    Loss, "loss" {
        /// All of them. The data is one stream, and a sequence may run across the ends of its rows.
        #[default]
        All = "all",
        /// The assistant's, with the token that ends each turn. A sequence holds whole conversations, which do not see
        /// one another.
        Answers = "answers",
    }
}

/// What [`train_language_model`](crate::train_language_model) is to do.
///
/// A resumed run takes every setting that is not given from its checkpoint.
#[derive(Clone, Debug, Default)]
pub struct TrainingRun {
    pub(super) model: PathBuf,
    pub(super) data: Option<PathBuf>,
    pub(super) out: Option<PathBuf>,
    pub(super) tokenizer: Option<PathBuf>,
    pub(super) validation_data: Option<PathBuf>,
    pub(super) loss: Option<Loss>,
    pub(super) lora: Option<usize>,
    pub(super) lora_alpha: Option<f32>,
    pub(super) lora_modules: Option<BTreeSet<String>>,
    pub(super) lora_layers: Option<BTreeSet<usize>>,
    pub(super) rslora: bool,
    pub(super) seed: Option<u64>,
    pub(super) resume: bool,
    pub(super) overwrite: bool,
    pub(super) dry_run: bool,
    pub(super) steps: Option<usize>,
    pub(super) epochs: Option<usize>,
    pub(super) sequence: Option<usize>,
    batch: Option<usize>,
    accumulate: Option<usize>,
    learning_rate: Option<f32>,
    warmup: Option<usize>,
    clip: Option<f32>,
    weight_decay: Option<f32>,
    pub(super) validation: Option<f32>,
    validation_batches: Option<usize>,
    save_every: Option<usize>,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($value:ident: $type:ty) = $stored:expr;)+) => {
        $($(#[$doc])*
        pub fn $name(self, $value: $type) -> Self {
            Self { $name: $stored, ..self }
        })+
    };
}

impl TrainingRun {
    /// Starts from a Hugging Face id or folder, or from random weights for a `config.json` or a preset:
    /// `tiny` or `stories110m`.
    pub fn new(model: impl Into<PathBuf>) -> Self {
        Self { model: model.into(), ..Self::default() }
    }

    setters! {
        /// Text; or JSON rows with `text`, `messages`, or `prompt` and `completion`; or a folder with `train.jsonl` and
        /// perhaps `valid.jsonl`. Only a dry run can do without.
        data(file: impl Into<PathBuf>) = Some(file.into());
        /// A file to validate on, in place of a share of the data.
        validation_data(file: impl Into<PathBuf>) = Some(file.into());
        /// The tokens that are learnt. By default the answers if the first row has a `prompt`, else all.
        loss(loss: Loss) = Some(loss);
        /// The folder for the model, its checkpoint and its metrics. Only a dry run can do without.
        out(folder: impl Into<PathBuf>) = Some(folder.into());
        /// A Hugging Face id or folder. By default the model's own, or one token a byte for random weights.
        tokenizer(model: impl Into<PathBuf>) = Some(model.into());
        /// Freezes the model and trains a LoRA adapter of this rank.
        lora(rank: usize) = Some(rank);
        /// The adapter's product is scaled by this over the rank. By default twice the rank.
        lora_alpha(alpha: f32) = Some(alpha);
        /// The linear layers to adapt, by the ends of their names, such as `q_proj`. By default all those in the blocks.
        lora_modules(names: impl IntoIterator<Item = impl Into<String>>) = Some(names.into_iter().map(Into::into).collect());
        /// The blocks to adapt, numbered from 0. By default all.
        lora_layers(layers: impl IntoIterator<Item = usize>) = Some(layers.into_iter().take(MOST_LAYERS).collect());
        /// Divides alpha by the square root of the rank, and not by the rank.
        rslora(rslora: bool) = rslora;
        /// Decides the random weights and the order of the data. By default 0.
        seed(seed: u64) = Some(seed);
        /// Continues the run in the output folder, or begins it if it has no checkpoint yet.
        resume(resume: bool) = resume;
        /// Replaces the run in the output folder, when this one first saves.
        overwrite(overwrite: bool) = overwrite;
        /// Compiles and reports, without making weights, training or writing.
        dry_run(dry_run: bool) = dry_run;
        /// The step at which the run ends. By default 1000, unless there are [`epochs`](Self::epochs).
        steps(steps: usize) = Some(steps);
        /// How often the run goes through all the data, each time in a new order. With [`steps`](Self::steps) too, it ends
        /// at whichever comes first.
        epochs(epochs: usize) = Some(epochs);
        /// Tokens in a sequence. By default 256, or up to 1024 to hold whole conversations, within the model's limit.
        sequence(tokens: usize) = Some(tokens);
        /// Sequences in a batch. By default enough for 256 tokens, or 512 for a small model with random weights.
        batch(sequences: usize) = Some(sequences);
        /// Batches whose gradients make one step. By default 1.
        accumulate(batches: usize) = Some(batches);
        /// The peak rate. By default 0.2 over the width for random weights, 3e-4 for LoRA, else 3e-5.
        learning_rate(rate: f32) = Some(rate);
        /// Steps over which the rate rises to its peak. By default a fifth of the steps, at most 200.
        warmup(steps: usize) = Some(steps);
        /// The largest norm of the gradient, or 0 for no limit. By default 1.
        clip(norm: f32) = Some(norm);
        /// AdamW's weight decay. By default 0.1 for random weights, else 0.
        weight_decay(decay: f32) = Some(decay);
        /// The share at the end of the data that is held out. By default 0.05.
        validation(fraction: f32) = Some(fraction);
        /// The most batches that one validation scores. By default 16.
        validation_batches(batches: usize) = Some(batches);
        /// Steps between checkpoints. By default 500.
        save_every(steps: usize) = Some(steps);
    }

    /// Starts to watch what the run reads.
    pub(super) fn inputs(&self) -> Inputs {
        // A preset wins over a folder of its name, which may well be the run's own.
        let is_preset = self.model.to_str().and_then(Trainable::preset).is_some();
        let model = if is_preset { None } else { Some(&self.model) };
        let paths = [model, self.data.as_ref(), self.validation_data.as_ref(), self.tokenizer.as_ref()];
        Inputs::watch(paths.into_iter().flatten())
    }

    /// Refuses what is wrong whatever the model, before anything is fetched or written.
    pub(super) fn validate(&self, options: &Options) -> Result<()> {
        options.validate()?;
        ensure!(options.context.is_none(), "{CONTEXT} does not apply to training; use {SEQUENCE}");
        ensure!(options.adapter.is_none(), "{ADAPTER} does not apply to training; use {LORA}, or {RESUME}");
        crate::train::check_options(&super::for_trainer(options))?;
        ensure!(
            self.validation.is_none() || self.validation_data.is_none(),
            "give {VALIDATION} or {VALIDATION_DATA}, not both"
        );
        ensure!(!(self.resume && self.overwrite), "give {RESUME} or {OVERWRITE}, not both");
        ensure!(self.dry_run || self.data.is_some(), "name the text to learn with {DATA}");
        ensure!(self.out.is_some() || (self.dry_run && !self.resume), "name the run's folder with {OUT}");
        let counts = [
            (STEPS, self.steps, i32::MAX as usize),
            (EPOCHS, self.epochs, 10_000),
            (SAVE_EVERY, self.save_every, i32::MAX as usize),
            (SEQUENCE, self.sequence, MOST_STEP_TOKENS),
            (BATCH, self.batch, 1 << 16),
            (ACCUMULATE, self.accumulate, 1 << 16),
            (VALIDATION_BATCHES, self.validation_batches, 1 << 16),
            (LORA, self.lora, 1 << 12),
        ];
        for (setting, count, most) in counts {
            let count = count.unwrap_or(1);
            ensure!((1..=most).contains(&count), "{setting} must be from 1 to {most}, not {count}");
        }
        let rate = self.learning_rate.unwrap_or(1.0);
        let held = self.validation.unwrap_or(0.0);
        ensure!(rate > 0.0 && rate.is_finite(), "{LEARNING_RATE} must be a positive number, not {rate}");
        for (setting, number) in [(WEIGHT_DECAY, self.weight_decay), (CLIP, self.clip)] {
            let number = number.unwrap_or(0.0);
            ensure!(number >= 0.0 && number.is_finite(), "{setting} must be 0 or more, not {number}");
        }
        ensure!((0.0..1.0).contains(&held), "{VALIDATION} must be at least 0 and below 1, not {held}");
        Ok(())
    }
}

/// More than any model has, so that a range without an end is refused like any other that is too long.
const MOST_LAYERS: usize = 1 << 16;
const MOST_STEP_TOKENS: usize = 1 << 24;
/// Of one batch: 4 GiB in fp32, and as much again for their gradient.
const MOST_LOGITS: usize = 1 << 30;

/// A run's settings with nothing left open. Checkpoints store it, so its fields are a format.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Recipe {
    pub steps: usize,
    pub sequence: usize,
    pub batch: usize,
    pub accumulate: usize,
    pub learning_rate: f32,
    pub warmup: usize,
    pub clip: f32,
    pub weight_decay: f32,
    pub validation: f32,
    pub validation_batches: usize,
    pub save_every: usize,
    #[serde(flatten)]
    pub adapting: Adapting,
    pub seed: u64,
    #[serde(default)]
    pub loss: Loss,
    /// Whether all the data is met once before any is met again. Otherwise sequences are drawn at random.
    #[serde(default)]
    pub in_epochs: bool,
}

impl Recipe {
    pub fn new(run: &TrainingRun, start: &Start) -> Result<Self> {
        let sequence = run.sequence.unwrap_or(start.model.max_context.clamp(1, 256));
        // A narrow model's steps are cheap, and from random weights it needs the steadier gradient.
        let tokens = if !start.is_pretrained && start.width() <= 256 { 512 } else { 256 };
        let steps = run.steps.unwrap_or(1000);
        let (learning_rate, weight_decay) = match (start.is_pretrained, run.lora) {
            (false, _) => (0.2 / start.width().max(64) as f32, 0.1),
            (true, None) => (3e-5, 0.0),
            (true, Some(_)) => (3e-4, 0.0),
        };
        let recipe = Self {
            steps,
            sequence,
            batch: run.batch.unwrap_or((tokens / sequence).max(1)),
            accumulate: run.accumulate.unwrap_or(1),
            learning_rate: run.learning_rate.unwrap_or(learning_rate),
            warmup: run.warmup.unwrap_or((steps / 5).min(200)),
            clip: run.clip.unwrap_or(1.0),
            weight_decay: run.weight_decay.unwrap_or(weight_decay),
            validation: run.validation.unwrap_or(if run.validation_data.is_some() { 0.0 } else { 0.05 }),
            validation_batches: run.validation_batches.unwrap_or(16),
            save_every: run.save_every.unwrap_or(500),
            adapting: start.adapting.clone(),
            seed: run.seed.unwrap_or(0),
            loss: run.loss.unwrap_or_default(),
            in_epochs: run.epochs.is_some() || run.loss == Some(Loss::Answers),
        };
        recipe.check_size(start)?;
        Ok(recipe)
    }

    fn check_size(&self, start: &Start) -> Result<()> {
        let limit = start.model.max_context;
        let tokens = self.batch * self.sequence;
        ensure!(
            self.sequence <= limit,
            "{SEQUENCE} is {}, but the model holds at most {limit} tokens",
            self.sequence
        );
        ensure!(
            tokens.saturating_mul(start.model.vocabulary) <= MOST_LOGITS,
            "a batch of {tokens} tokens is too large for this vocabulary; lower {BATCH} and raise {ACCUMULATE}"
        );
        ensure!(
            self.step_tokens() <= MOST_STEP_TOKENS,
            "a step has {} tokens, and the limit is {MOST_STEP_TOKENS}; lower {ACCUMULATE}",
            self.step_tokens()
        );
        Ok(())
    }

    /// The recipe with which `run` continues a checkpoint. Only its length and its reporting may change.
    pub fn resumed(&self, run: &TrainingRun, options: &Options) -> Result<Self> {
        self.adapting.check_resumed(run, options)?;
        keep(LOSS, run.loss, self.loss)?;
        keep(SEQUENCE, run.sequence, self.sequence)?;
        keep(BATCH, run.batch, self.batch)?;
        keep(ACCUMULATE, run.accumulate, self.accumulate)?;
        keep(LEARNING_RATE, run.learning_rate, self.learning_rate)?;
        keep(WARMUP, run.warmup, self.warmup)?;
        keep(CLIP, run.clip, self.clip)?;
        keep(WEIGHT_DECAY, run.weight_decay, self.weight_decay)?;
        keep(VALIDATION, run.validation, self.validation)?;
        keep(SEED, run.seed, self.seed)?;
        Ok(Self {
            steps: run.steps.unwrap_or(self.steps),
            save_every: run.save_every.unwrap_or(self.save_every),
            validation_batches: run.validation_batches.unwrap_or(self.validation_batches),
            ..self.clone()
        })
    }

    /// Whether a sequence holds several texts that must not see one another.
    pub fn is_packed(&self) -> bool {
        self.loss == Loss::Answers
    }

    pub fn step_sequences(&self) -> usize {
        self.batch * self.accumulate
    }

    pub fn step_tokens(&self) -> usize {
        self.sequence * self.step_sequences()
    }

    pub fn optimizer(&self) -> TrainOptions {
        TrainOptions::new()
            .accumulate(self.accumulate)
            .learning_rate(self.learning_rate)
            .weight_decay(self.weight_decay)
            .clip(self.clip)
            .warmup(self.warmup)
            .decay_steps(self.steps)
    }
}

/// Refuses to resume a run with another value of a setting than it was started with.
pub fn keep<T: PartialEq + std::fmt::Display>(setting: Setting, given: Option<T>, saved: T) -> Result<()> {
    match given.filter(|given| *given != saved) {
        None => Ok(()),
        Some(given) => bail!(
            "the run was started with {}, not {given}; drop {setting} to resume it, or choose another {OUT}",
            setting.to(saved)
        ),
    }
}
