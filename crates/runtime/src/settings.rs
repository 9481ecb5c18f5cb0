//! The part of a caller's options that decides where a module runs, and who hears of it.

use std::fmt::Display;
use std::sync::Arc;

use anekit_apple::Route;
use anekit_compiler::{Chip, Progress};
use anekit_mil::{Message, Result, Setting, ensure};

use crate::names::{LAYERS_PER_PROGRAM, THREADS};
use crate::{Device, Guard, Placement, Profile, Runtime};

const MOST_THREADS: usize = 1024;

/// Something that a user may want to see while waiting. The library itself never prints.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A choice made on the user's behalf, or something else worth knowing.
    Note(&'a str),
    /// The engine's answer is not the CPU's. The result of the call has the same text.
    Warning(&'a str),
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
    /// Progress in converting a model's weights to another type.
    #[non_exhaustive]
    Convert {
        /// Weights so far, counting each number.
        done: u64,
        /// Weights in all.
        total: u64,
    },
    /// Progress in lowering a model to programs for the engine.
    #[non_exhaustive]
    Lower {
        /// Steps so far. Each lowers one of the plan's entries, or writes one of its programs.
        done: usize,
        /// Steps in all, which grows once the programs are known.
        total: usize,
    },
}

type Listener = Arc<dyn Fn(Event) + Send + Sync>;

#[derive(Clone, Default)]
pub struct Settings {
    pub device: Device,
    pub runtime: Runtime,
    pub chip: Option<Chip>,
    pub placement: Placement,
    pub guard: Guard,
    pub threads: Option<usize>,
    pub layers_per_program: Option<usize>,
    pub no_cache: bool,
    pub hardware_time: bool,
    pub profile: Option<Profile>,
    pub listener: Option<Listener>,
    pub spelling: Option<fn(&Setting) -> String>,
}

/// This Mac's chip. One whose name we cannot even read is taken for the newest that we know.
pub fn own_chip() -> Option<Chip> {
    let name = anekit_apple::mac().chip.filter(|name| name.starts_with("Apple"))?;
    Some(Chip::named(&name).unwrap_or(Chip::LATEST))
}

impl Settings {
    pub fn validate(&self) -> Result<()> {
        let threads = self.threads.unwrap_or(1);
        ensure!(
            (1..=MOST_THREADS).contains(&threads),
            "{THREADS} must be from 1 to {MOST_THREADS}, not {threads}"
        );
        ensure!(self.layers_per_program != Some(0), "{LAYERS_PER_PROGRAM} must be at least 1");
        Ok(())
    }

    pub fn thread_count(&self) -> usize {
        // A job ends when its last task does, and an efficiency core takes several times as long over one.
        let chosen = self.threads.or_else(anekit_apple::performance_cores);
        chosen.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
    }

    pub fn chosen_chip(&self) -> Chip {
        self.chip.or_else(own_chip).unwrap_or(Chip::DEFAULT)
    }

    pub fn for_apple(&self) -> anekit_apple::Settings {
        let route = match self.runtime {
            Runtime::Auto => None,
            Runtime::InMemory => Some(Route::InMemory),
            Runtime::Client => Some(Route::Client),
        };
        anekit_apple::Settings { route, hardware_time: self.hardware_time, ..Default::default() }
    }

    /// The text, with the settings that it names in the caller's words.
    pub fn spelt(&self, text: impl Display) -> String {
        Message::of(text).spelt(self.spelling.unwrap_or(Setting::to_string))
    }

    pub fn note(&self, note: impl Display) {
        self.emit(Event::Note(&self.spelt(note)));
    }

    pub fn warn(&self, warning: &str) {
        self.emit(Event::Warning(warning));
    }

    /// Says so if a plan is to be made by rules that were not written for its chip.
    pub fn note_unknown_chip(&self, chip: Chip) {
        if !chip.is_known() {
            let latest = Chip::LATEST;
            self.note(format_args!(
                "{chip} is later than any chip that anekit knows, so it gets the rules of the {latest}"
            ));
        }
    }

    pub(crate) fn note_detour(&self, engine: &anekit_apple::NeuralEngine) {
        if let Some(reason) = engine.take_detour() {
            self.note(format_args!("using the client runtime in place of the in-memory one: {reason}"));
        }
    }

    pub fn report_download(&self, file: &str, done: u64, total: u64) {
        self.emit(Event::Download { file, done, total });
    }

    pub fn report_conversion(&self, done: u64, total: u64) {
        self.emit(Event::Convert { done, total });
    }

    pub(crate) fn lowering_progress(&self) -> Option<Progress> {
        let listener = self.listener.clone()?;
        Some(Arc::new(move |done, total| listener(Event::Lower { done, total })))
    }

    pub(crate) fn emit(&self, event: Event) {
        if let Some(listener) = &self.listener {
            listener(event);
        }
    }
}
