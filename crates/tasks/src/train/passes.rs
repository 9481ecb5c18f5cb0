//! The compiled forward and backward pass, on any device.

use std::sync::Arc;

use anekit_compiler::passes;
use anekit_compiler::training::{Arrangement, BothPasses, MOST_SUMMED_BATCHES, Term, Tile};
use anekit_mil::module::Purpose;
use anekit_mil::{Function, Module, Result, Tensor};
use anekit_runtime::{Executable, HostBytes, Session, Target, Want};

use super::gradient::Gradient;
use crate::PlanSummary;

/// The name of the module's one entry, and its index.
pub const ENTRY: &str = "train";
const BOTH_PASSES: usize = 0;

/// What one batch, or a step of several, costs on the engine.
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
    pub(crate) fn of(plan: &PlanSummary, host_bytes: HostBytes, batches: usize) -> Self {
        let entry = &plan.entries[0];
        Self {
            compiles: plan.programs.len(),
            dispatches: entry.dispatches * batches,
            engine_mac_fraction: entry.engine_mac_fraction,
            host_bytes: host_bytes.of_step(batches),
        }
    }
}

pub struct Passes {
    pub executable: Executable,
    pub session: Session,
    pub tiles: Vec<Tile>,
    terms: Vec<Term>,
}

/// What one batch gave, beside its gradients.
pub struct Backward {
    pub loss: f32,
    /// The next value of each buffer.
    pub buffers: Vec<Tensor>,
    pub overflowed: bool,
}

/// How the passes are best arranged for a device, and for steps of so many batches.
pub fn arrangement(is_engine: bool, batches: usize) -> Arrangement {
    Arrangement { tiles_head: is_engine, sums_batches: is_engine && batches > 1 }
}

impl Passes {
    pub fn new(
        function: &Function,
        parameters: &[&str],
        buffers: usize,
        batches: usize,
        target: Target,
    ) -> Result<Self> {
        let arrangement = arrangement(target.capabilities().computes_in_fp16, batches);
        let BothPasses { function: both, tiles, terms } =
            BothPasses::new(function, parameters, buffers, arrangement)?;
        passes::check_memory(&both)?;
        let shapes: Vec<_> = both.arguments().map(|input| both.ty(input).shape.clone()).collect();
        // One for steps, and one for the loss alone.
        let module = Module { shapes_kept: 2, ..Module::new(ENTRY, Arc::new(both), Purpose::Training) };
        let mut executable = Executable::new(module, None, target);
        executable.prepare_shapes(BOTH_PASSES, &shapes)?;
        Ok(Self { executable, session: Session::default(), tiles, terms })
    }

    pub fn cost(&self, batches: usize) -> Option<Cost> {
        Some(Cost::of(self.executable.plan()?, self.executable.host_bytes()?, batches))
    }

    /// The loss alone, or `None` if a value overflowed.
    pub fn loss(&mut self, arguments: &[Tensor]) -> Result<Option<f32>> {
        let outcome = self.executable.call(&mut self.session, BOTH_PASSES, arguments, Want::FirstOutput)?;
        if outcome.overflowed {
            return Ok(None);
        }
        Ok(Some(outcome.outputs[0].to_f32()[0]))
    }

    /// Runs one of a step's batches. Only after the last have all their terms been added to `gradients`.
    pub fn backward(
        &mut self,
        arguments: &[Tensor],
        [index, batches]: [usize; 2],
        gradients: &mut [Gradient],
    ) -> Result<Backward> {
        let place = index % MOST_SUMMED_BATCHES;
        let want = Want::Batch { place, is_last: index + 1 == batches || place + 1 == MOST_SUMMED_BATCHES };
        let outcome = self.executable.call(&mut self.session, BOTH_PASSES, arguments, want)?;
        let threads = &self.executable.target().threads;
        let mut outputs = outcome.outputs.into_iter();
        let mut next = || outputs.next().expect("the loss and each term have their outputs");
        let loss = next().to_f32()[0];
        for &term in &self.terms {
            match term {
                Term::Dense { parameter, first } => gradients[parameter].add(threads, first, next()),
                Term::Rows { parameter } => gradients[parameter].add_rows(threads, &next(), &next()),
            }
        }
        Ok(Backward { loss, buffers: outputs.collect(), overflowed: outcome.overflowed })
    }
}
