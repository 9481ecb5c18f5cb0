//! The compiled forward and backward pass, on any device.

use anekit_compiler::{autodiff, passes};
use anekit_cpu::{Executable, States};
use anekit_mil::{Function, Result, Tensor};

use crate::job::{Job, Purpose};
use crate::runtime::{Run, Target};
use crate::{Options, PlanSummary};

const ENTRY: &str = "train";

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

pub enum Passes {
    Cpu { forward: Box<Executable>, both: Box<Executable> },
    Engine(Box<dyn Run>, Cost),
}

impl Passes {
    pub fn new(
        function: &Function,
        parameters: &[&str],
        target: &mut Target,
        options: &Options,
    ) -> Result<Self> {
        let both = Function { name: ENTRY.into(), ..autodiff::differentiate(function, parameters)? };
        passes::check_memory(&both)?;
        let job = || Ok(Job::Lowered { entries: vec![both.clone()], purpose: Purpose::Training });
        let Some((runner, plan)) = target.load(options, job)? else {
            let mut forward = both.clone();
            forward.body.outputs.truncate(1);
            return Ok(Self::Cpu {
                forward: Box::new(target.cpu.prepare(passes::prune(&forward))?),
                both: Box::new(target.cpu.prepare(both)?),
            });
        };
        let cost = Cost::of(&plan, runner.host_bytes());
        Ok(Self::Engine(runner, cost))
    }

    /// The loss alone, or `None` if the engine overflowed.
    pub fn loss(&mut self, arguments: &[Tensor]) -> Result<Option<f32>> {
        let (loss, overflowed) = match self {
            Self::Cpu { forward, .. } => (forward.run(arguments, &mut States::default())?.remove(0), false),
            Self::Engine(runner, _) => (runner.first_output(ENTRY, arguments)?, runner.overflowed()),
        };
        Ok((!overflowed).then(|| loss.to_f32()[0]))
    }

    /// The loss, each parameter's gradient, and whether the engine overflowed on the way.
    pub fn gradients(&mut self, arguments: &[Tensor]) -> Result<(f32, Vec<Tensor>, bool)> {
        let (mut outputs, overflowed) = match self {
            Self::Cpu { both, .. } => (both.run(arguments, &mut States::default())?, false),
            Self::Engine(runner, _) => (runner.run(ENTRY, arguments)?, runner.overflowed()),
        };
        Ok((outputs.remove(0).to_f32()[0], outputs, overflowed))
    }
}
