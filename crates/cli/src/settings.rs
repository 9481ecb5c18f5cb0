//! The flags that every command takes.

use anekit::{Chip, Device, Guard, Options, Placement, Runtime, Weights};
use anekit_tasks::internal::parse_shape;

use crate::console::Reporter;
use crate::flags::as_flag;

#[derive(clap::Args)]
#[command(next_help_heading = "Settings")]
pub struct Settings {
    /// auto, ane, sim or cpu. auto is ane where it works, else cpu; a named device never falls back
    #[arg(long, global = true, default_value_t)]
    pub device: Device,
    /// Which of Apple's interfaces reaches the engine: auto, in-memory or client
    #[arg(long, global = true, default_value_t)]
    runtime: Runtime,
    /// The chip to compile for: m1 to m6 or a18, alone or with -pro, -max or -ultra [default: this Mac's, else m4]
    #[arg(long, global = true, value_delimiter = ',')]
    pub chip: Vec<Chip>,
    /// auto keeps work too small for a dispatch on the host; engine does not
    #[arg(long, global = true, default_value_t)]
    placement: Placement,
    /// on checks the engine against the CPU whenever the inputs' range is new, and repairs the plan; off does not
    #[arg(long, global = true, default_value_t)]
    guard: Guard,
    /// How many tokens a language model holds [default: 2048; for generate, chat and serve up to 8192, as the model and
    /// the memory allow]
    #[arg(long, global = true, value_name = "N")]
    context: Option<usize>,
    /// How many layers share one program on the engine [default: a fifth of them, at least 3, or 6 for speech]
    #[arg(long, global = true, value_name = "N")]
    layers_per_program: Option<usize>,
    /// Fix the shape of a flexible input; repeat it to compile for several
    #[arg(long, global = true, value_name = "NAME=1x128", value_parser = parse_shape)]
    shape: Vec<(String, Vec<usize>)>,
    /// The function of a MIL program to use [default: main, or the only one]
    #[arg(long, global = true, value_name = "NAME")]
    function: Option<String>,
    /// Keep weight matrices as they are stored, or convert them while loading
    #[arg(long, global = true, default_value_t, value_name = "stored|fp16|int8|int4")]
    weights: Weights,
    /// Threads for the host's work [default: all cores; on a Mac, the performance cores]
    #[arg(long, global = true, value_name = "N")]
    threads: Option<usize>,
    /// Neither read nor write the cache of plans and first-run verdicts
    #[arg(long, global = true)]
    no_cache: bool,
    /// Print one JSON object on stdout, and nothing else there
    #[arg(long, global = true)]
    pub json: bool,
}

/// Calls a builder's method if the flag was given.
pub fn given<B, T>(builder: B, value: Option<T>, set: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => set(builder, value),
        None => builder,
    }
}

impl Settings {
    pub fn options(&self) -> Options {
        given(self.options_without_context(), self.context, Options::context)
    }

    pub fn options_without_context(&self) -> Options {
        let reporter = Reporter::default();
        let mut options = Options::new().device(self.device).placement(self.placement).weights(self.weights);
        options = options.guard(self.guard).runtime(self.runtime).cache(!self.no_cache);
        options = given(options, self.chip.first().copied(), Options::chip);
        options = given(options, self.layers_per_program, Options::layers_per_program);
        options = given(options, self.function.as_ref(), Options::function);
        options = given(options, self.threads, Options::threads);
        options = self.shape.iter().fold(options, |options, (name, shape)| options.shape(name, shape));
        options.spell_settings(as_flag).on_event(move |event| reporter.show(event))
    }
}
