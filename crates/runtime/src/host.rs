//! A function prepared for the CPU, whether it is a whole model or a host step of a plan.

use anekit_cpu::Cpu;
use anekit_mil::{Function, Result, Tensor};

use crate::Session;

pub struct HostFunction {
    executable: anekit_cpu::Executable,
    /// The names of the key/value caches that it reads or writes.
    caches: Vec<String>,
}

impl HostFunction {
    pub fn new(cpu: &Cpu, function: Function) -> Result<Self> {
        let caches = function.states().map(|state| function[state].name.clone()).collect();
        Ok(Self { executable: cpu.prepare(function)?, caches })
    }

    pub fn run<S>(&self, arguments: &[Tensor], session: &mut Session<S>) -> Result<Vec<Tensor>> {
        self.executable.run(arguments, session.host_caches(&self.caches)?)
    }
}
