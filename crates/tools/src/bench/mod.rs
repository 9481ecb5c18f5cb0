//! Characterises a device: each suite times some programs, and checks what they return.

mod calls;
mod charts;
mod coreml;
mod knee;
mod models;
mod networks;
mod power;
mod products;
mod results;
mod rig;
mod speech;
mod text;
mod timing;
mod workload;

use std::path::PathBuf;
use std::time::Duration;

use anekit_compiler::Chip;
use anekit_cpu::Cpu;
use anekit_mil::ensure;
use anekit_runtime::{Target, Wrapper, choice};
use anekit_tasks::engine::Engine;
use anekit_tasks::internal::ReadOptions;
pub use results::{BenchResult, Benchmark};

use crate::names::{
    ADAPTER, AS_IS, CHIP, CONTEXT, DEVICE_SIM, FUNCTION, LAYERS_PER_PROGRAM, PACKAGE, SAMPLES, SHAPE, TRACE,
    WEIGHTS,
};
use crate::{Device, Options, Result};

choice! {
    /// A group of benchmarks.
    Suite, "suite" {
        /// The fixed cost of a call, and throughput at queue depths from 1 to 127.
        #[default]
        Dispatch = "dispatch",
        /// Square products, as `matmul` and as 1x1 convolution, with constant and with runtime weights.
        Matmul = "matmul",
        /// Chains of 1 to 256 layers, in fp16 and in int8.
        Peak = "peak",
        /// Sweeps of the working set, and the size from which it costs more.
        Sram = "sram",
        /// The time to compile and load a program, cold and cached.
        Compile = "compile",
        /// Idle and loaded watts, and TFLOPS a watt.
        Power = "power",
        /// One program through the public Core ML interface, and directly.
        CoreMl = "coreml",
        /// Generation, embedding, image classification and a training step.
        Models = "models",
    }
}

const SUITES: [Suite; 8] = [
    Suite::Dispatch,
    Suite::Matmul,
    Suite::Peak,
    Suite::Sram,
    Suite::Compile,
    Suite::Power,
    Suite::CoreMl,
    Suite::Models,
];

/// What [`bench`](bench()) is to run.
#[derive(Clone, Debug, Default)]
pub struct BenchOptions {
    suites: Vec<Suite>,
    quick: bool,
    trace: bool,
    package: Option<PathBuf>,
}

impl BenchOptions {
    /// Every suite, which takes about two minutes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs this suite, and only those others that are named too.
    pub fn suite(mut self, suite: Suite) -> Self {
        self.suites.push(suite);
        self
    }

    /// Uses small workloads and few samples: enough to see that everything works, in seconds.
    pub fn quick(self, quick: bool) -> Self {
        Self { quick, ..self }
    }

    /// Has the `coreml` suite time the calls that Core ML makes to `_ANEClient` in this process.
    pub fn trace(self, trace: bool) -> Self {
        Self { trace, ..self }
    }

    /// Has the `coreml` suite keep its `.mlpackage` at this new path, on any device.
    pub fn package(self, path: impl Into<PathBuf>) -> Self {
        Self { package: Some(path.into()), ..self }
    }

    fn includes(&self, suite: Suite) -> bool {
        self.suites.is_empty() || self.suites.contains(&suite)
    }

    fn validate(&self, options: &Options) -> anekit_mil::Result<()> {
        for (is_given, setting) in [(self.trace, TRACE), (self.package.is_some(), PACKAGE)] {
            ensure!(
                !is_given || self.includes(Suite::CoreMl),
                "{setting} belongs to the coreml suite; name that too"
            );
        }
        if let Some(setting) = options.first_given(&[CONTEXT, LAYERS_PER_PROGRAM, WEIGHTS]) {
            ensure!(self.includes(Suite::Models), "{setting} belongs to the models suite; name that too");
        }
        ensure!(
            options.first_given(&[SHAPE, FUNCTION, ADAPTER, AS_IS, SAMPLES]).is_none(),
            "bench makes its own programs, so {SHAPE}, {FUNCTION}, {ADAPTER} and {AS_IS} do not apply"
        );
        Ok(())
    }
}

/// Runs benchmarks on the device that `options` names. On `sim` the figures are the estimator's.
///
/// A program that fails, or whose output is wrong, gets no figure and is listed by [`Benchmark::failures`].
///
/// ```
/// use anekit::{BenchOptions, Device, Options, Suite, bench};
///
/// let settings = BenchOptions::new().suite(Suite::Dispatch).quick(true);
/// let benchmark = bench(&Options::new().device(Device::Cpu), &settings)?;
/// assert_eq!(benchmark.failures().count(), 0);
/// println!("{benchmark}");
/// # Ok::<(), anekit::Error>(())
/// ```
pub fn bench(options: &Options, settings: &BenchOptions) -> Result<Benchmark> {
    settings.validate(options)?;
    let target = Target::choose(options.settings())?;
    // A benchmark must never fall back to another device.
    let options = options.clone().device(target.device());
    let chip = options.settings().chosen_chip();
    let own = Options::new().settings().chosen_chip();
    ensure!(
        options.settings().device != Device::Ane || chip == own,
        "this Mac has an {own}, so it cannot measure an {chip}; drop {CHIP}, or use {DEVICE_SIM} for estimates"
    );
    let engine = (options.settings().device != Device::Cpu).then(|| Engine::open(&options)).transpose()?;
    let mut run = Run {
        cpu: target.cpu,
        engine,
        options,
        chip,
        settings: settings.clone(),
        suite: SUITES[0],
        results: Vec::new(),
    };
    if let Some(path) = &settings.package {
        run.keep_package(path)?;
    }
    for suite in SUITES.into_iter().filter(|&suite| settings.includes(suite)) {
        run.options.settings().note(format!("running {suite}"));
        run.suite = suite;
        match suite {
            Suite::Dispatch => run.dispatch(),
            Suite::Matmul => run.matmul(),
            Suite::Peak => run.peak(),
            Suite::Sram => run.sram(),
            Suite::Compile => run.compile(),
            Suite::Power => run.power(),
            Suite::CoreMl => run.coreml(),
            Suite::Models => run.models(),
        }
    }
    let device = run.device();
    let quick = settings.quick;
    Ok(Benchmark {
        device,
        chip: crate::Chip::wrap(chip),
        measured: device != Device::Sim,
        quick,
        results: run.results,
    })
}

/// A run in progress. Each suite is one of its methods.
struct Run {
    cpu: Cpu,
    /// Absent on the CPU.
    engine: Option<Engine>,
    options: Options,
    chip: Chip,
    settings: BenchOptions,
    suite: Suite,
    results: Vec<BenchResult>,
}

impl Run {
    fn device(&self) -> Device {
        self.options.settings().device
    }

    /// How long to sample one figure.
    fn budget(&self) -> Duration {
        Duration::from_millis(if self.settings.quick { 5 } else { 700 })
    }

    fn add(&mut self, name: &str) -> &mut BenchResult {
        self.results.push(BenchResult::new(self.suite, self.device(), name));
        self.results.last_mut().expect("one was just added")
    }
}
