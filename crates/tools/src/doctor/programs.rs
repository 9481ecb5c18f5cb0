//! An engine for the experiments to run their programs on.

use anekit_apple::{NeuralEngine, Settings};
use anekit_cpu::Threads;
use anekit_mil::Result;
use anekit_runtime::any::AnyEngine;
pub use anekit_runtime::sample::Sample;
use anekit_sim::Simulator;
use anekit_tasks::internal::ReadOptions;

use crate::{Device, Options};

pub fn simulator(options: &Options) -> Simulator {
    Simulator::new(options.settings().chosen_chip(), Threads::new(1))
}

/// The simulator if the options name it. Experiments leave nothing in Apple's cache.
pub fn open(options: &Options, settings: Settings) -> Result<AnyEngine> {
    Ok(match options.settings().device {
        Device::Sim => AnyEngine::Sim(simulator(options)),
        _ => AnyEngine::Ane(NeuralEngine::open(Settings { purge: true, ..settings })?),
    })
}
