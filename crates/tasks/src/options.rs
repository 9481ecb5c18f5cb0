//! How a model is compiled and where it runs.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use anekit_mil::ensure;
use anekit_runtime::{
    Chip, Device, Event, Guard, Placement, Profile, Runtime, Setting, Settings, Wrapper, choice,
};
use serde::{Deserialize, Serialize};

use crate::names::{
    ADAPTER, AS_IS, CONTEXT, DRAFT, FUNCTION, LAYERS_PER_PROGRAM, SAMPLES, SEED, SHAPE, WEIGHTS,
};
use crate::{Draft, Samples};

choice! {
    /// The form in which the weights of linear layers and convolutions are kept.
    #[derive(Serialize, Deserialize)]
    #[serde(rename_all = "lowercase")]
    Weights, "weight type" {
        /// As the model stores them.
        #[default]
        Stored = "stored",
        /// Converted to fp16.
        Fp16 = "fp16",
        /// 8-bit integers with a scale for each output channel.
        Int8 = "int8",
        /// 4-bit indices into a table of 16 numbers, with a scale for each output channel.
        Int4 = "int4",
    }
}

/// Settings for loading or compiling a model.
#[derive(Clone, Default)]
pub struct Options {
    /// Where the model runs. The other fields decide what it is.
    pub(crate) settings: Settings,
    pub(crate) weights: Weights,
    pub(crate) context: Option<usize>,
    pub(crate) most_context: Option<usize>,
    pub(crate) draft: Draft,
    pub(crate) adapter: Option<PathBuf>,
    pub(crate) function: Option<String>,
    pub(crate) shapes: Vec<(String, Vec<usize>)>,
    pub(crate) samples: Option<Samples>,
    pub(crate) seed: Option<u64>,
    pub(crate) as_is: bool,
    pub(crate) parse_special_tokens: bool,
    /// A language model is only to be costed, so its weights are neither read nor converted.
    pub(crate) outline: bool,
    /// A language model's adapter is added into its weights, and so cannot be swapped.
    pub(crate) merges_adapter: bool,
    /// The device multiplies by weights that have scales by block, so they need no conversion.
    pub(crate) reads_blocks: bool,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Where to run.
    pub fn device(mut self, device: Device) -> Self {
        self.settings.device = device;
        self
    }

    /// How to reach the Neural Engine.
    pub fn runtime(mut self, runtime: Runtime) -> Self {
        self.settings.runtime = runtime;
        self
    }

    /// The chip to compile for or to simulate. By default this Mac's, else the M4.
    pub fn chip(mut self, chip: Chip) -> Self {
        self.settings.chip = Some(*chip.inner());
        self
    }

    /// Which ops go to the engine.
    pub fn placement(mut self, placement: Placement) -> Self {
        self.settings.placement = placement;
        self
    }

    /// Whether the engine's answers are compared with the CPU's. By default they are.
    pub fn guard(mut self, guard: Guard) -> Self {
        self.settings.guard = guard;
        self
    }

    /// Data like that which the model will be given.
    ///
    /// [`compile`](crate::compile()), `check` and `estimate` take shapes, branches and ranges from it, and so describe
    /// the plan that such data would get. [`Model::load`](crate::Model::load) [prepares](crate::Model::prepare) for it.
    pub fn samples(self, samples: Samples) -> Self {
        Self { samples: Some(samples), ..self }
    }

    /// The type in which weight matrices are kept.
    pub fn weights(self, weights: Weights) -> Self {
        Self { weights, ..self }
    }

    /// How many threads do the host's work. By default, one for each core, or on a Mac each performance core.
    pub fn threads(mut self, threads: usize) -> Self {
        self.settings.threads = Some(threads);
        self
    }

    /// How many tokens a language model holds. By default 2048; never more than the model allows.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
    }

    /// Asks for as much of this context as the model allows, and as fits in half of the machine's memory with it.
    ///
    /// Memory does not lower it below 2048. A compiled folder keeps its own, and [`context`](Self::context) overrides it.
    pub fn context_up_to(self, tokens: usize) -> Self {
        Self { most_context: Some(tokens), ..self }
    }

    /// Where a language model gets its guesses at the next tokens. By default it looks them up in the text so far.
    pub fn draft(self, draft: Draft) -> Self {
        Self { draft, ..self }
    }

    /// Applies the LoRA adapter in a folder, written by training or by PEFT, to a language model or a text encoder.
    ///
    /// [`compile`](crate::compile()) adds it into the weights.
    pub fn adapter(self, folder: impl Into<PathBuf>) -> Self {
        Self { adapter: Some(folder.into()), ..self }
    }

    /// How many layers share one program. Smaller programs compile sooner; larger ones need fewer dispatches.
    pub fn layers_per_program(mut self, layers: usize) -> Self {
        self.settings.layers_per_program = Some(layers);
        self
    }

    /// Which function of a MIL program to use. By default `main`, or the only one.
    pub fn function(self, name: impl Into<String>) -> Self {
        Self { function: Some(name.into()), ..self }
    }

    /// Fixes the shape of a flexible input. Otherwise [`Model::run`](crate::Model::run) takes it from the data.
    ///
    /// An input may be given several, for each of which the model is compiled. The first shapes of all the inputs go
    /// together, as do the second, and an input that is given one keeps it.
    pub fn shape(mut self, input: impl Into<String>, shape: &[usize]) -> Self {
        self.shapes.push((input.into(), shape.to_vec()));
        self
    }

    /// Where the numbers of a graph's random ops begin. By default 0. Each call draws new ones.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Gives a MIL program to the device as it is written, without lowering.
    pub fn as_is(self, as_is: bool) -> Self {
        Self { as_is, ..self }
    }

    /// Makes the special tokens that a user's or a tool's message spells, such as `<|im_end|>`, control tokens.
    ///
    /// By default they are text, so that no such message can end its turn and speak in another role.
    pub fn parse_special_tokens(self, parse_special_tokens: bool) -> Self {
        Self { parse_special_tokens, ..self }
    }

    /// Whether plans and first-run verdicts are kept in the [`Cache`](anekit_runtime::Cache). By default they are.
    pub fn cache(mut self, cache: bool) -> Self {
        self.settings.no_cache = !cache;
        self
    }

    /// Asks for [`Request::hardware_time`](crate::engine::Request::hardware_time), which takes the client runtime.
    pub fn hardware_time(mut self, hardware_time: bool) -> Self {
        self.settings.hardware_time = hardware_time;
        self
    }

    /// Records the time of each op that runs on the CPU.
    pub fn profile(mut self, profile: &Profile) -> Self {
        self.settings.profile = Some(profile.clone());
        self
    }

    /// Calls `listener` with notes, warnings and progress.
    pub fn on_event(mut self, listener: impl Fn(Event) + Send + Sync + 'static) -> Self {
        self.settings.listener = Some(Arc::new(listener));
        self
    }

    /// How notes and reports name a [`Setting`]. By default they use Rust's name for it.
    pub fn spell_settings(mut self, spell: fn(&Setting) -> String) -> Self {
        self.settings.spelling = Some(spell);
        self
    }

    pub(crate) fn note(&self, note: impl fmt::Display) {
        self.settings.note(note);
    }

    pub(crate) fn validate(&self) -> anekit_mil::Result<()> {
        self.settings.validate()?;
        ensure!(self.context.or(self.most_context) != Some(0), "{CONTEXT} must be at least 1");
        Ok(())
    }

    /// The first of `among` that was given, so that a task can refuse what it would ignore.
    pub(crate) fn given(&self, among: &[Setting]) -> Option<Setting> {
        let refusable = [
            (ADAPTER, self.adapter.is_some()),
            (AS_IS, self.as_is),
            (CONTEXT, self.context.is_some()),
            (DRAFT, self.draft != Draft::default()),
            (FUNCTION, self.function.is_some()),
            (LAYERS_PER_PROGRAM, self.settings.layers_per_program.is_some()),
            (SAMPLES, self.samples.is_some()),
            (SEED, self.seed.is_some()),
            (SHAPE, !self.shapes.is_empty()),
            (WEIGHTS, self.weights != Weights::Stored),
        ];
        among.iter().find(|&setting| refusable.contains(&(setting.clone(), true))).cloned()
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("device", &self.settings.device)
            .field("chip", &self.settings.chip.map(Chip::wrap))
            .finish_non_exhaustive()
    }
}
