//! Everything that decides what a simulated run gives, and who may watch it.

use std::sync::Arc;

use anekit_compiler::Chip;
use anekit_cpu::Threads;

use anekit_mil::ops::Call;

use crate::Simulator;
use crate::noise::Noise;

pub trait Observer: Send + Sync {
    /// A program is about to run.
    fn begin(&self);
    /// An op has run. The call holds its operands and its results.
    fn see(&self, call: &Call);
}

#[derive(Clone)]
pub struct Machine {
    pub chip: Chip,
    pub threads: Threads,
    pub noise: Option<Noise>,
    /// The scale of int8 weights applies after the sum.
    pub scales_late: bool,
    pub observer: Option<Arc<dyn Observer>>,
}

impl Machine {
    pub fn new(chip: Chip, threads: Threads) -> Self {
        Self { chip, threads, noise: None, scales_late: false, observer: None }
    }
}

impl Simulator {
    /// A chip as far from our model as a healthy real one may be: each table function errs by up to its
    /// published worst error, and each convolution by as much as the M5's do. A seed names one such chip,
    /// which always gives the same result for the same input.
    pub fn with_noise(mut self, seed: u64) -> Self {
        self.machine.noise = Some(Noise(seed));
        self
    }

    /// A chip that sums the codes of int8 weights and applies their scale afterwards, as one report suggests.
    pub fn with_late_scales(mut self) -> Self {
        self.machine.scales_late = true;
        self
    }

    /// Shows `observer` every op of the programs that are loaded from now on.
    pub fn with_observer(mut self, observer: Arc<dyn Observer>) -> Self {
        self.machine.observer = Some(observer);
        self
    }
}
