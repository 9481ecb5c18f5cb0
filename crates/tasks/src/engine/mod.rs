//! Programs, surfaces and queued requests, for callers who drive the engine themselves.
//!
//! A [`Program`] is MIL that goes to the device as written. A [`Request`] owns the surfaces of one call, which
//! are filled and read in place. [`Request::submit`] takes the request away until the engine is done with it,
//! so nothing in flight can be touched or freed. The simulator offers all the same.
//!
//! ```
//! use anekit::engine::{Engine, Request};
//! use anekit::{Device, Options, Tensor};
//!
//! let engine = Engine::open(&Options::new().device(Device::Sim))?;
//! let double = engine.load(
//!     "program(1.3) { func main<ios18>(tensor<fp16, [1, 1, 1, 2]> x) {
//!         tensor<fp16, [1, 1, 1, 2]> y = add(x = x, y = x);
//!     } -> (y); }",
//!     &[],
//! )?;
//! // The second step reads the first one's result where it lies.
//! let mut request = Request::sequence(&[(&double, &[]), (&double, &[("x", "y"), ("y", "z")])])?;
//! request.set("x", &Tensor::from_f32(&[1, 1, 1, 2], vec![1.0, 2.0])?)?;
//! let request = request.submit().wait()?;
//! assert_eq!(request.get("z")?.to_f32(), [4.0, 8.0]);
//! # Ok::<(), anekit::Error>(())
//! ```

mod limits;
#[cfg(all(feature = "metal", target_os = "macos"))]
mod metal;
mod queue;
mod request;
mod telemetry;

use std::path::Path;
use std::sync::Arc;

use anekit_compiler::rules;
use anekit_mil::blob::{self, WEIGHT_FILE};
use anekit_mil::device::{self, Engine as _, Layout, Source};
use anekit_mil::{self as mil, Bytes, Context, Fault, ValueId, ensure, invalid, text};
use anekit_runtime::Target;
use anekit_runtime::any::{AnyEngine, AnyProgram, abandon};
pub use limits::{Limits, Usage};
pub use queue::Pending;
use queue::Queue;
pub use request::Request;
pub use telemetry::{Machine, PowerMeter, PowerReading, Residency};

use crate::{DType, Device, Options, Result};

/// The Neural Engine, or its simulator.
#[derive(Clone)]
pub struct Engine {
    target: Target,
}

impl Engine {
    /// Opens the device that the options name. [`Device::Auto`] is the simulator where there is no engine.
    pub fn open(options: &Options) -> Result<Self> {
        ensure!(
            options.settings.device != Device::Cpu,
            "the cpu runs no engine programs; use ane or sim, or load a Model"
        );
        Ok(Self { target: Target::choose_engine(&options.settings)? })
    }

    /// [`Device::Ane`] or [`Device::Sim`].
    pub fn device(&self) -> Device {
        self.target.device()
    }

    /// Checks, compiles and loads MIL text, and gives its function `main`, or else its first.
    ///
    /// `weights` is the content of `@model_path/weights/weight.bin`, which all the functions share. It may be empty.
    pub fn load(&self, text: &str, weights: &[u8]) -> Result<Program> {
        let source = Source { text: text.into(), weights: Bytes::new(weights.to_vec()) };
        let mut program = text::parse(text)?;
        blob::load(&mut program, |path| {
            ensure!(
                path == WEIGHT_FILE,
                "the program reads {path}; name its one weight file {WEIGHT_FILE}, or load it by path"
            );
            Ok(source.weights.clone())
        })?;
        Ok(self.load_source(&source, &program, true)?)
    }

    /// As [`Engine::load`], for a `.mil` file with any number of weight files beside it.
    pub fn load_file(&self, path: impl AsRef<Path>) -> Result<Program> {
        let program = anekit_formats::files::load_mil(path.as_ref())?;
        let mut stored = program.clone();
        let weights = blob::store(&mut stored, WEIGHT_FILE, |tensor| tensor.count() > 16);
        Ok(self.load_source(&Source { text: text::print(&stored), weights }, &program, true)?)
    }

    /// `parsed` is `source` with its weights. Without `check_first_run`, the caller checks the results itself.
    pub(crate) fn load_source(
        &self,
        source: &Source,
        parsed: &mil::Program,
        check_first_run: bool,
    ) -> mil::Result<Program> {
        let loader = self.target.loader()?;
        for function in &parsed.functions {
            mil::verify(function)?;
            let is_fixed = function.values.iter().all(|value| value.ty.tensor().is_some());
            if !is_fixed {
                return Err(rules::broken(
                    "R-STATIC",
                    format!("the engine needs every shape of `{}` fixed", function.name),
                ));
            }
            rules::enforce(function, loader.chip)?;
            if check_first_run {
                loader.refuse_known_failure(source, &function.name)?;
            }
        }
        let (whole, _) = loader.load_unchecked(source)?;
        let reference = loader.reference(source);
        let function = |declared: &mil::Function| {
            let loaded = loader.engine.function(&whole, &declared.name)?;
            if check_first_run {
                loader.check(&loaded, &reference, &declared.name, &[]).inspect_err(|error| {
                    if error.fault() == Some(Fault::WrongResult) {
                        abandon(&whole);
                    }
                })?;
            }
            let (program, ports) = loaded;
            let describe = |ports: &[device::Port], values: &[ValueId]| -> mil::Result<Vec<Port>> {
                let port = |device::Port { name, layout }: &device::Port| {
                    let value = values.iter().find(|&&value| declared[value].name == *name);
                    let ty = declared.ty(*value.ok_or_else(|| {
                        mil::Error::system(format!("the device reports an unknown port `{name}`"))
                    })?);
                    layout.check(ty).at(|| format!("port `{name}`"))?;
                    Ok(Port { name: name.clone(), shape: ty.shape.clone(), layout: *layout })
                };
                ports.iter().map(port).collect()
            };
            let inputs = describe(&ports.inputs, &declared.body.inputs)?;
            let outputs = describe(&ports.outputs, &declared.body.outputs)?;
            Ok(Function { name: declared.name.clone(), program, inputs, outputs })
        };
        let functions: Vec<_> = parsed.functions.iter().map(function).collect::<mil::Result<_>>()?;
        let index = functions.iter().position(|function| function.name == "main").unwrap_or(0);
        let queue = Queue::new(loader.engine.queue_depth(&whole), anekit_apple::Limits::current()?.timeout);
        Ok(Program { shared: Arc::new(Shared { engine: loader.engine, functions, queue }), index })
    }
}

/// One function of a loaded program. Clones share it, between threads too; it is unloaded when its last clone
/// and request are gone.
#[derive(Clone)]
pub struct Program {
    shared: Arc<Shared>,
    index: usize,
}

struct Shared {
    engine: AnyEngine,
    functions: Vec<Function>,
    queue: Queue,
}

struct Function {
    name: String,
    program: AnyProgram,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
}

impl Program {
    fn own(&self) -> &Function {
        &self.shared.functions[self.index]
    }

    /// The names of all the program's functions.
    pub fn functions(&self) -> Vec<&str> {
        self.shared.functions.iter().map(|function| function.name.as_str()).collect()
    }

    /// Another function of the same program. Nothing is compiled or loaded for it.
    pub fn function(&self, name: &str) -> Result<Self> {
        let names = self.functions();
        let index = names.iter().position(|known| *known == name);
        let index = index.ok_or_else(|| {
            invalid!("there is no function `{name}`; the functions are {}", names.join(", "))
        })?;
        Ok(Self { shared: self.shared.clone(), index })
    }

    /// The input ports, in the device's order.
    pub fn inputs(&self) -> &[Port] {
        &self.own().inputs
    }

    /// The output ports, in the device's order.
    pub fn outputs(&self) -> &[Port] {
        &self.own().outputs
    }

    /// How many requests of the program can be in flight. Apple's runtime reports 127.
    pub fn queue_depth(&self) -> usize {
        self.shared.queue.depth()
    }

    /// A request for this function, with a surface for each port, named after it.
    pub fn request(&self) -> Result<Request> {
        Request::sequence(&[(self, &[])])
    }
}

/// How a tensor lies in a surface: as rows along its last axis, each of them padded.
#[derive(Clone, Debug)]
pub struct Port {
    name: String,
    shape: Vec<usize>,
    layout: Layout,
}

impl Port {
    /// Its name in the MIL text.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        DType::of(self.layout.dtype).expect("a port's elements are whole bytes")
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The bytes that each row takes in the surface, in row-major order. What lies between them means nothing.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = std::ops::Range<usize>> + '_ {
        let length = self.layout.dtype.bytes(self.layout.width());
        (0..self.layout.rows())
            .map(move |row| self.layout.row_start(row)..self.layout.row_start(row) + length)
    }
}
