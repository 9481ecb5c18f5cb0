//! The engine, on macOS or against the stand-in framework.

mod classes;
mod failure;
mod host;
mod io_surface;
mod library;
mod messaging;
mod model;
mod pool;
mod ports;
mod property;
mod request;
mod staging;
mod surface;

use std::sync::{Arc, OnceLock};

use anekit_mil::device::{Engine, Ports, Source};
use anekit_mil::{Error, Result};

use classes::DeviceInfo;
pub use host::chip_name;
use library::Library;
use model::Model;
use ports::Procedure;
use request::Request;
use surface::Surface;

const FRAMEWORK: &str = "/System/Library/PrivateFrameworks/AppleNeuralEngine.framework/AppleNeuralEngine";

/// This Mac's Neural Engine. Holding one proves that the framework's classes were verified.
#[derive(Clone, Debug)]
pub struct NeuralEngine {
    surfaces: io_surface::Functions,
}

/// A loaded program. It is unloaded once it and all of its requests are gone.
pub struct Program {
    model: Arc<Model>,
    procedure: Procedure,
}

impl NeuralEngine {
    /// Loads and verifies Apple's runtime, or gives the reason why this Mac cannot use it.
    pub fn open() -> Result<Self> {
        static ENGINE: OnceLock<Result<NeuralEngine>> = OnceLock::new();
        ENGINE.get_or_init(Self::probe).clone()
    }

    fn probe() -> Result<Self> {
        host::check()?;
        let (surfaces, present, is_virtual) = pool::call("open the Neural Engine", || {
            Library::open(FRAMEWORK)?;
            let surfaces = io_surface::Functions::load()?;
            messaging::verify(classes::IN_MEMORY_ROUTE)?;
            // SAFETY: both methods were just verified, and take no arguments.
            unsafe { Ok((surfaces, DeviceInfo::has_engine(), DeviceInfo::is_virtual_machine())) }
        })?;
        match (present, is_virtual) {
            (true, _) => Ok(Self { surfaces }),
            (false, true) => Err(Error::system("this Mac is a virtual machine, which has no Neural Engine")),
            (false, false) => Err(Error::system("macOS reports that this Mac has no Neural Engine")),
        }
    }
}

impl Engine for NeuralEngine {
    type Program = Program;
    type Surface = Surface;
    type Request = Request;

    fn load(&self, source: &Source) -> Result<(Program, Ports)> {
        let model = Model::load(source)?;
        let procedure = Procedure::main(&model.attributes()?)?;
        let ports = procedure.ports();
        Ok((Program { model: Arc::new(model), procedure }, ports))
    }

    fn surface(&self, bytes: usize) -> Result<Surface> {
        Surface::new(self.surfaces, bytes)
    }

    fn bind(&self, program: &Program, inputs: &[Surface], outputs: &[Surface]) -> Result<Request> {
        Request::new(&program.model, &program.procedure, inputs, outputs)
    }

    fn evaluate(&self, request: &mut Request) -> Result<()> {
        request.evaluate()
    }
}
