//! Puts a workload on the device, checks its output and times it. On the engine no copy is timed.

use anekit_compiler::{passes, rules};
use anekit_cpu::{Executable, States};
use anekit_mil::blob::{self, WEIGHT_FILE};
use anekit_mil::device::Source;
use anekit_mil::{self as mil, text};
use anekit_runtime::Wrapper;
use anekit_tasks::engine::{Program, Request};
use anekit_tasks::internal::load_unchecked;

use super::timing::{self, Spread};
use super::workload::{Case, Workload};
use super::{Device, Run};
use crate::{Estimate, EstimateOptions, Result, Tensor};

/// A workload that is ready to be called again and again.
pub enum Loaded {
    Cpu(Box<Executable>, Vec<mil::Tensor>),
    Engine(Request),
}

impl Loaded {
    pub fn call(&mut self) -> Result<()> {
        match self {
            Self::Cpu(executable, inputs) => Ok(executable.run(inputs, &mut States::default()).map(drop)?),
            Self::Engine(request) => request.run(),
        }
    }

    pub fn check(&mut self, case: &Case) -> Result<()> {
        let output = match self {
            Self::Cpu(executable, inputs) => executable.run(inputs, &mut States::default())?.remove(0),
            Self::Engine(request) => request.run().and_then(|()| request.get("y"))?.inner().clone(),
        };
        Ok(case.check(&output)?)
    }
}

impl Case {
    pub fn program(&self) -> mil::Program {
        mil::Program::new(vec![self.function.clone()])
    }

    pub fn request(&self, program: &Program) -> Result<Request> {
        let mut request = program.request()?;
        self.inputs.iter().try_for_each(|(name, tensor)| request.set(name, &Tensor::wrap(tensor.clone())))?;
        Ok(request)
    }
}

impl Run {
    /// Why the chip would not take this form of program, if it would not.
    pub(super) fn refusal(&self, workload: Workload) -> Option<String> {
        if self.device() == Device::Cpu {
            return None;
        }
        let case = workload.reduced().case().ok()?;
        rules::first_error(&case.function, self.chip)
    }

    pub(super) fn load_program(&self, case: &Case) -> Result<Program> {
        let engine = self.engine.as_ref().expect("only the cpu has no engine");
        let parsed = case.program();
        let mut stored = case.program();
        let weights = blob::store(&mut stored, WEIGHT_FILE, |tensor| tensor.count() > 16);
        Ok(load_unchecked(engine, &Source { text: text::print(&stored), weights }, &parsed)?)
    }

    pub(super) fn load(&self, case: &Case) -> Result<Loaded> {
        if self.device() != Device::Cpu {
            return Ok(Loaded::Engine(case.request(&self.load_program(case)?)?));
        }
        let executable = self.cpu.prepare(passes::fix_shapes(&case.function, &[])?)?;
        Ok(Loaded::Cpu(Box::new(executable), case.inputs.iter().map(|(_, tensor)| tensor.clone()).collect()))
    }

    /// Loads a workload, and checks its first output.
    pub(super) fn load_checked(&self, workload: Workload) -> Result<(Loaded, Case)> {
        let case = workload.case()?;
        let mut loaded = self.load(&case)?;
        loaded.check(&case)?;
        Ok((loaded, case))
    }

    /// Estimates a workload, once the simulator has got a smaller one of the same form right.
    pub(super) fn estimate(&self, workload: Workload) -> Result<Estimate> {
        self.load_checked(workload.reduced())?;
        Ok(Estimate::as_is("", &workload.case()?.function, self.chip, EstimateOptions::new()))
    }

    /// The milliseconds of one call.
    pub(super) fn time(&self, workload: Workload) -> Result<Spread> {
        if self.device() == Device::Sim {
            return Ok(Spread::estimated(&self.estimate(workload)?));
        }
        let (mut loaded, _) = self.load_checked(workload)?;
        timing::time(self.budget(), || loaded.call())
    }
}
