//! The engine, on macOS or against the stand-in framework.

mod blocking;
mod budget;
mod classes;
mod client;
mod completion;
mod core_ml;
mod events;
mod failure;
mod host;
mod in_memory;
mod io_report;
mod io_surface;
mod lent;
mod library;
mod memory;
mod messaging;
#[cfg(all(feature = "metal", target_os = "macos"))]
pub mod metal;
mod model;
mod pool;
mod ports;
mod property;
mod recipe;
mod request;
mod resident;
mod staging;
mod surface;
mod survey;
mod trace;
mod watchdog;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use anekit_mil::device::{Engine, Listener, PinGuard, Ports, Source};
use anekit_mil::{Error, Fault, Result};
pub use budget::usage;
use classes::{ClientModel, Device, InMemoryModel, RequestObject, Statistics};
pub use core_ml::{CoreMlModel, Prediction};
pub use host::{mac, performance_cores};
pub use io_report::Meter;
use library::Library;
pub use memory::wired_bytes;
use model::Model;
use ports::Procedure;
use request::Request;
pub use staging::sweep;
use surface::Surface;
pub use survey::{classes, device_info, selectors};
pub use trace::Trace;

use crate::{Route, Settings};

const FRAMEWORK: &str = "/System/Library/PrivateFrameworks/AppleNeuralEngine.framework/AppleNeuralEngine";

/// What this version of macOS offers. Holding one proves that the framework's classes were verified.
#[derive(Debug)]
struct Framework {
    surfaces: io_surface::Functions,
    in_memory: Result<()>,
    client: Result<()>,
    has_handlers: bool,
    has_events: bool,
    has_statistics: bool,
    can_purge: bool,
    can_drop_descriptor: bool,
    tells_queue_depth: bool,
}

impl Framework {
    fn get() -> Result<&'static Self> {
        static FOUND: OnceLock<Result<Framework>> = OnceLock::new();
        FOUND
            .get_or_init(|| host::check().and_then(|()| pool::call("open the Neural Engine", Self::probe)))
            .as_ref()
            .map_err(Clone::clone)
    }

    fn probe() -> Result<Self> {
        Library::open(FRAMEWORK)?;
        messaging::verify(classes::BOTH_ROUTES)?;
        // SAFETY: the method was just verified, and takes no arguments.
        if !unsafe { Device::has_engine() } {
            return Err(Error::system(match device_info().is_virtual_machine {
                Some(true) => "this Mac is a virtual machine, which has no Neural Engine",
                _ => "macOS reports that this Mac has no Neural Engine",
            }));
        }
        let has_handlers = RequestObject::CLASS.has("setCompletionHandler:");
        let mut events = classes::EVENTS.iter().flat_map(messaging::Class::checks);
        Ok(Self {
            surfaces: io_surface::Functions::load()?,
            in_memory: messaging::verify(classes::IN_MEMORY_ROUTE),
            client: messaging::verify(classes::CLIENT_ROUTE),
            has_handlers,
            has_events: has_handlers
                && RequestObject::CLASS.has(classes::WITH_EVENTS)
                && events.all(|check| check.difference.is_none()),
            has_statistics: RequestObject::CLASS.has("perfStats") && Statistics::CLASS.has("hwExecutionTime"),
            can_purge: InMemoryModel::CLASS.has("purgeCompiledModel"),
            can_drop_descriptor: InMemoryModel::CLASS.has("setDescriptor:"),
            tells_queue_depth: InMemoryModel::CLASS.has("queueDepth") && ClientModel::CLASS.has("queueDepth"),
        })
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// This Mac's Neural Engine.
#[derive(Clone, Debug)]
pub struct NeuralEngine {
    framework: &'static Framework,
    settings: Settings,
    /// The route of the next load, and why it is not the usual one if nobody has been told yet.
    route: Arc<Mutex<(Route, Option<String>)>>,
}

/// One function of a program, which is unloaded once all its functions and requests are gone.
pub struct Program {
    model: Arc<Model>,
    procedure: Procedure,
}

impl NeuralEngine {
    /// Loads and verifies Apple's runtime, or gives the reason why this Mac cannot use it.
    pub fn open(settings: Settings) -> Result<Self> {
        let framework = Framework::get()?;
        let route = match (settings.route, &framework.in_memory, &framework.client) {
            (Some(Route::Client), _, client) => client.clone().and(Ok((Route::Client, None)))?,
            (None, _, Ok(())) if settings.hardware_time => (Route::Client, None),
            (None, Err(reason), Ok(())) => (Route::Client, Some(reason.to_string())),
            (_, in_memory, _) => in_memory.clone().and(Ok((Route::InMemory, None)))?,
        };
        Ok(Self { framework, settings, route: Arc::new(Mutex::new(route)) })
    }

    pub fn route(&self) -> Route {
        lock(&self.route).0
    }

    /// Why the client is used in place of the in-memory route; once only.
    pub fn take_detour(&self) -> Option<String> {
        lock(&self.route).1.take()
    }

    /// A program's `modelAttributes`, as JSON.
    pub fn attributes(&self, program: &Program) -> Result<String> {
        Ok(program.model.attributes().to_string())
    }
}

impl Program {
    fn new(model: Arc<Model>, name: Option<&str>) -> Result<(Self, Ports)> {
        let procedure = Procedure::find(model.attributes(), name)?;
        let ports = procedure.ports();
        Ok((Self { model, procedure }, ports))
    }

    /// Whether it had to be compiled, rather than being found in Apple's cache.
    pub fn was_compiled(&self) -> bool {
        self.model.recipe.was_compiled()
    }

    /// Has it taken out of Apple's cache when it is unloaded.
    pub fn purge_on_unload(&self) {
        self.model.recipe.purge_on_unload();
    }
}

impl Engine for NeuralEngine {
    type Program = Program;
    type Surface = Surface;
    type Request = Request;

    fn load(&self, source: &Source) -> Result<(Program, Ports)> {
        let load = |route| Model::load(self.framework, &self.settings, route, source);
        let route = self.route();
        let can_detour =
            route == Route::InMemory && self.settings.route.is_none() && self.framework.client.is_ok();
        let model = match load(route) {
            Err(reason) if can_detour && reason.fault() == Some(Fault::BadBundle) => {
                let model = load(Route::Client)?;
                *lock(&self.route) = (Route::Client, Some(reason.to_string()));
                model
            }
            loaded => loaded?,
        };
        Program::new(model, None)
    }

    fn function(&self, program: &Program, name: &str) -> Result<(Program, Ports)> {
        Program::new(program.model.clone(), Some(name))
    }

    fn surface(&self, bytes: usize) -> Result<Surface> {
        Surface::new(self.framework.surfaces, bytes)
    }

    fn bind(&self, program: &Program, inputs: &[Surface], outputs: &[Surface]) -> Result<Request> {
        Request::new(&program.model, &program.procedure, inputs, outputs)
    }

    fn evaluate(&self, request: &mut Request) -> Result<()> {
        request.evaluate()
    }

    fn submit(&self, request: &mut Request, listener: Arc<dyn Listener>, ticket: u64) -> Result<bool> {
        request.submit(listener, ticket)
    }

    fn pin(&self, program: &Program) -> Result<PinGuard> {
        Ok(program.model.hold()?)
    }

    fn queue_depth(&self, program: &Program) -> usize {
        program.model.queue_depth()
    }

    fn hardware_time(&self, request: &Request) -> Option<Duration> {
        request.hardware_time()
    }
}
