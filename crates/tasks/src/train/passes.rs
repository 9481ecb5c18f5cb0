//! The compiled forward and backward pass, on any device.

use std::sync::Arc;

use anekit_compiler::{autodiff, passes};
use anekit_mil::module::Purpose;
use anekit_mil::{Function, Module, Result, Tensor};
use anekit_runtime::{Executable, Session, Target, Want};

use crate::PlanSummary;

/// The name of the module's one entry, and its index.
pub const ENTRY: &str = "train";
const BOTH_PASSES: usize = 0;

/// What one batch costs on the engine.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Cost {
    /// How many programs were compiled. No step compiles any.
    pub compiles: usize,
    /// How many programs run.
    pub dispatches: usize,
    /// The share of the multiply-adds that the engine does.
    pub engine_mac_fraction: f64,
    /// The bytes that the host writes into surfaces and reads out of them.
    pub host_bytes: u64,
}

impl Cost {
    pub(crate) fn of(plan: &PlanSummary, host_bytes: u64) -> Self {
        let entry = &plan.entries[0];
        Self {
            compiles: plan.programs.len(),
            dispatches: entry.dispatches,
            engine_mac_fraction: entry.engine_mac_fraction,
            host_bytes,
        }
    }
}

pub struct Passes {
    pub executable: Executable,
    /// How many outputs follow the gradients.
    buffers: usize,
}

/// What one batch gave.
pub struct Backward {
    pub loss: f32,
    /// One for each parameter.
    pub gradients: Vec<Tensor>,
    /// The next value of each buffer.
    pub buffers: Vec<Tensor>,
    pub overflowed: bool,
}

impl Passes {
    pub fn new(function: &Function, parameters: &[&str], buffers: usize, target: Target) -> Result<Self> {
        let both = autodiff::differentiate_keeping(function, parameters, buffers)?;
        passes::check_memory(&both)?;
        let shapes: Vec<_> = both.arguments().map(|input| both.ty(input).shape.clone()).collect();
        // One for steps, and one for the loss alone.
        let module = Module { shapes_kept: 2, ..Module::new(ENTRY, Arc::new(both), Purpose::Training) };
        let mut executable = Executable::new(module, None, target);
        executable.prepare_shapes(BOTH_PASSES, &shapes)?;
        Ok(Self { executable, buffers })
    }

    pub fn cost(&self) -> Option<Cost> {
        Some(Cost::of(self.executable.plan()?, self.executable.host_bytes()?))
    }

    /// The loss alone, or `None` if a value overflowed.
    pub fn loss(&mut self, arguments: &[Tensor]) -> Result<Option<f32>> {
        let outcome =
            self.executable.call(&mut Session::default(), BOTH_PASSES, arguments, Want::FirstOutput)?;
        if outcome.overflowed {
            return Ok(None);
        }
        Ok(Some(outcome.outputs[0].to_f32()[0]))
    }

    pub fn backward(&mut self, arguments: &[Tensor]) -> Result<Backward> {
        let mut outcome = self.executable.call(&mut Session::default(), BOTH_PASSES, arguments, Want::All)?;
        let loss = outcome.outputs.remove(0).to_f32()[0];
        let buffers = outcome.outputs.split_off(outcome.outputs.len() - self.buffers);
        Ok(Backward { loss, gradients: outcome.outputs, buffers, overflowed: outcome.overflowed })
    }
}
