//! A function prepared for the CPU, whether it is a whole model or a host step of a plan.

use anekit_compiler::plan::Named;
use anekit_cpu::{Cpu, Executable};
use anekit_mil::device::Surface;
use anekit_mil::{Function, Result, Tensor};

use crate::Session;

pub struct HostFunction {
    executable: Executable,
    /// The key/value caches that it reads or writes.
    caches: Vec<Named>,
}

impl HostFunction {
    pub fn new(cpu: &Cpu, function: Function) -> Result<Self> {
        cpu.prepare(function).map(Self::of)
    }

    /// With a step for each op, so that every value can be observed.
    pub fn unfused(cpu: &Cpu, function: Function) -> Result<Self> {
        cpu.prepare_unfused(function).map(Self::of)
    }

    fn of(executable: Executable) -> Self {
        let function = executable.function();
        let caches = function.states().map(|state| Named::of(function, state)).collect();
        Self { executable, caches }
    }

    pub fn run<S: Surface>(&self, arguments: &[Tensor], session: &mut Session<S>) -> Result<Vec<Tensor>> {
        self.executable.run(arguments, session.host_caches(&self.caches)?)
    }

    /// As [`run`](Self::run), showing each argument, each result and each filled state with its name.
    pub fn run_observed<S: Surface>(
        &self,
        arguments: &[Tensor],
        session: &mut Session<S>,
        observe: &mut dyn FnMut(&str, &Tensor),
    ) -> Result<Vec<Tensor>> {
        let function = self.executable.function();
        for (input, tensor) in function.arguments().zip(arguments) {
            observe(&function[input].name, tensor);
        }
        self.executable.run_observed(arguments, session.host_caches(&self.caches)?, &mut |step| {
            for (&value, tensor) in step.results.iter().zip(step.tensors) {
                observe(&function[value].name, tensor);
            }
            // The function that reads a state which this one fills knows it only by the state's name.
            if let Some(state) = step.op.arg("cache").filter(|_| step.op.arg("slots").is_none()) {
                observe(&function[state].name, &step.tensors[0]);
            }
        })
    }
}
