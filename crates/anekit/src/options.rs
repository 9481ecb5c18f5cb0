//! How a model is compiled and where it runs.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use anekit_mil::{Message, ensure, invalid};

use crate::{Error, Profile, Result, Setting};

/// Declares an enum that parses from, and displays as, the words of the command line.
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident, $what:literal { $($(#[$variant_doc:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)+
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(word: &str) -> Result<Self> {
                match word.to_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(invalid!("unknown {} {word:?}; use one of {}", $what, [$($word),+].join(", ")).into()),
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => $word,)+ })
            }
        }
    };
}

pub(crate) use choice;

choice! {
    /// Where a model runs. Only [`Device::Auto`] ever falls back to another.
    Device, "device" {
        /// The Neural Engine where it works, else the CPU. An [`Event::Note`] says which, and why.
        #[default]
        Auto = "auto",
        /// The Neural Engine of an Apple silicon Mac.
        Ane = "ane",
        /// The programs that the Neural Engine would get, simulated with its arithmetic.
        Sim = "sim",
        /// The CPU engine, in fp32.
        Cpu = "cpu",
    }
}

choice! {
    /// Which of the ops that the engine can run are given to it.
    Placement, "placement" {
        /// Work too small to repay a dispatch stays on the host.
        #[default]
        Auto = "auto",
        /// All of them.
        Engine = "engine",
    }
}

choice! {
    /// The form in which the weights of linear layers and convolutions are kept.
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

choice! {
    /// Which of Apple's two private interfaces reaches the Neural Engine.
    Runtime, "runtime" {
        /// The in-memory one, and the client where that is missing or refuses a program's files.
        #[default]
        Auto = "auto",
        /// `_ANEInMemoryModel`, which the most projects have run.
        InMemory = "in-memory",
        /// `_ANEClient`, which Core ML itself calls.
        Client = "client",
    }
}

/// An Apple chip, parsed from a name such as `m4`, `m2-max`, `M4 Pro` or `h16g`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chip(pub(crate) anekit_compiler::Chip);

impl FromStr for Chip {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(Self(name.parse()?))
    }
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Something that a user may want to see while waiting. The library itself never prints.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A choice made on the user's behalf, or a warning.
    Note(&'a str),
    /// Progress in fetching a file.
    #[non_exhaustive]
    Download {
        /// Its name in the model's repository.
        file: &'a str,
        /// Bytes so far.
        done: u64,
        /// Bytes in all.
        total: u64,
    },
    /// Progress in compiling and loading programs for the engine.
    #[non_exhaustive]
    Compile {
        /// Programs so far.
        done: usize,
        /// Programs in all.
        total: usize,
    },
}

type Listener = Arc<dyn Fn(Event) + Send + Sync>;

/// Settings for loading or compiling a model.
#[derive(Clone, Default)]
pub struct Options {
    pub(crate) device: Device,
    pub(crate) runtime: Runtime,
    pub(crate) chip: Option<Chip>,
    pub(crate) placement: Placement,
    pub(crate) weights: Weights,
    pub(crate) threads: Option<usize>,
    pub(crate) context: Option<usize>,
    pub(crate) adapter: Option<PathBuf>,
    pub(crate) layers_per_program: Option<usize>,
    pub(crate) function: Option<String>,
    pub(crate) shapes: Vec<(String, Vec<usize>)>,
    pub(crate) as_is: bool,
    pub(crate) parse_special_tokens: bool,
    pub(crate) no_cache: bool,
    pub(crate) hardware_time: bool,
    pub(crate) profile: Option<Profile>,
    listener: Option<Listener>,
    spelling: Option<fn(&Setting) -> String>,
}

impl Options {
    const MOST_THREADS: usize = 1024;

    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Where to run.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// How to reach the Neural Engine.
    pub fn runtime(self, runtime: Runtime) -> Self {
        Self { runtime, ..self }
    }

    /// The chip to compile for or to simulate. By default this Mac's, else the M4.
    pub fn chip(self, chip: Chip) -> Self {
        Self { chip: Some(chip), ..self }
    }

    /// Which ops go to the engine.
    pub fn placement(self, placement: Placement) -> Self {
        Self { placement, ..self }
    }

    /// The type in which weight matrices are kept.
    pub fn weights(self, weights: Weights) -> Self {
        Self { weights, ..self }
    }

    /// How many threads do the host's work. By default, one for each core, or on a Mac each performance core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// How many tokens a language model holds. By default 2048; never more than the model allows.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
    }

    /// Applies the LoRA adapter in a folder, written by training or by PEFT, to a language model.
    pub fn adapter(self, folder: impl Into<PathBuf>) -> Self {
        Self { adapter: Some(folder.into()), ..self }
    }

    /// How many layers share one program. Smaller programs compile sooner; larger ones need fewer dispatches.
    pub fn layers_per_program(self, layers: usize) -> Self {
        Self { layers_per_program: Some(layers), ..self }
    }

    /// Which function of a MIL program to use. By default `main`, or the only one.
    pub fn function(self, name: impl Into<String>) -> Self {
        Self { function: Some(name.into()), ..self }
    }

    /// Fixes the shape of a flexible input. Otherwise [`Model::run`](crate::Model::run) takes it from the data.
    pub fn shape(mut self, input: impl Into<String>, shape: &[usize]) -> Self {
        self.shapes.push((input.into(), shape.to_vec()));
        self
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

    /// Whether plans and first-run verdicts are kept in the [`Cache`](crate::Cache). By default they are.
    pub fn cache(self, cache: bool) -> Self {
        Self { no_cache: !cache, ..self }
    }

    /// Asks for [`Request::hardware_time`](crate::engine::Request::hardware_time), which takes the client runtime.
    pub fn hardware_time(self, hardware_time: bool) -> Self {
        Self { hardware_time, ..self }
    }

    /// Records the time of each op that runs on the CPU.
    pub fn profile(self, profile: &Profile) -> Self {
        Self { profile: Some(profile.clone()), ..self }
    }

    /// Calls `listener` with notes and progress.
    pub fn on_event(self, listener: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self { listener: Some(Arc::new(listener)), ..self }
    }

    /// How notes and reports name a [`Setting`]. By default they use Rust's name for it.
    pub fn spell_settings(self, spell: fn(&Setting) -> String) -> Self {
        Self { spelling: Some(spell), ..self }
    }

    pub(crate) fn spelt(&self, text: impl fmt::Display) -> String {
        Message::of(text).spelt(self.spelling.unwrap_or(Setting::to_string))
    }

    pub(crate) fn thread_count(&self) -> usize {
        // A job ends when its last task does, and an efficiency core takes several times as long over one.
        let chosen = self.threads.or_else(anekit_apple::performance_cores);
        chosen.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
    }

    pub(crate) fn emit(&self, event: Event) {
        self.listener.iter().for_each(|listener| listener(event));
    }

    pub(crate) fn note(&self, note: impl fmt::Display) {
        self.emit(Event::Note(&self.spelt(note)));
    }

    pub(crate) fn validate(&self) -> anekit_mil::Result<()> {
        let threads = self.threads.unwrap_or(1);
        ensure!(
            (1..=Self::MOST_THREADS).contains(&threads),
            "--threads must be from 1 to {}, not {threads}",
            Self::MOST_THREADS
        );
        ensure!(self.layers_per_program != Some(0), "--layers-per-program must be at least 1");
        ensure!(self.context != Some(0), "--context must be at least 1");
        Ok(())
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("device", &self.device)
            .field("chip", &self.chip)
            .finish_non_exhaustive()
    }
}
