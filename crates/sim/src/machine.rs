//! Everything that decides what a simulated run gives, and who may watch it.

use std::sync::Arc;

use anekit_compiler::Chip;
use anekit_cpu::Threads;
use anekit_mil::ops::Call;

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
