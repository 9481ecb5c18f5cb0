//! Running a graph.

use std::path::Path;

use anekit_mil::{self as mil, bail, invalid};
use anekit_models::Wanted;
use anekit_runtime::{Executable, Outcome, Session, Target, Want, Wrapper};

use crate::names::DEVICE_CPU;
use crate::source::{GraphSource, Source};
use crate::{Device, Graph, Options, PlanSummary, Port, Result, Tensor};

/// A graph's module has one entry.
const MAIN: usize = 0;
/// They share their weights on the CPU, and the executable keeps plans within a share of the memory.
const SHAPES_KEPT: usize = 32;

/// A graph, ready to run on a device.
pub struct Model {
    source: GraphSource,
    executable: Executable,
    pub(crate) session: Session,
    /// How many have been made since the last reset, which decides what random ops draw.
    pub(crate) calls: u64,
}

/// A model's outputs, in order. Index it by name.
#[derive(Clone, Debug)]
pub struct Outputs {
    tensors: Vec<(String, Tensor)>,
    warnings: Vec<String>,
    engine_mac_fraction: f64,
    was_checked: bool,
}

impl Outputs {
    /// The output of this name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.iter().find(|(output, _)| *output == name).map(|(_, tensor)| tensor)
    }

    /// Each output with its name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// Why these are not the CPU's answer, with the layer at fault. As a rule there are none.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The share of this call's multiply-adds that the engine did.
    pub fn engine_mac_fraction(&self) -> f64 {
        self.engine_mac_fraction
    }

    /// Whether the call had magnitudes that were new, and so also ran on the CPU to be compared.
    pub fn was_checked(&self) -> bool {
        self.was_checked
    }
}

impl std::ops::Index<&str> for Outputs {
    type Output = Tensor;

    /// # Panics
    /// If there is no such output. [`Outputs::get`] does not.
    fn index(&self, name: &str) -> &Tensor {
        self.get(name).unwrap_or_else(|| panic!("the model has no output `{name}`"))
    }
}

impl Model {
    /// Loads a `.mil`, `.onnx`, `.mlmodel`, `.mlpackage` or `.mlmodelc`, a text encoder by Hugging Face id
    /// or folder, or a folder written by [`compile`](crate::compile()).
    pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let path = path.as_ref();
        if !is_hub_id(path) {
            std::fs::metadata(path).map_err(|error| mil::Error::file("open", path, error))?;
        }
        let target = Target::choose(&options.settings)?;
        match Source::open(path, Wanted::Graph, options)? {
            Source::Graph(source) => Self::new(source, target),
            Source::Language(_) => {
                bail!("{} is a language model; use it with generate, chat or perplexity", path.display())
            }
            Source::Speech(_) => bail!("{} is a speech model; use it with transcribe", path.display()),
        }
    }

    /// Loads MIL text whose constants are all written in it.
    pub fn from_mil(text: &str, options: &Options) -> Result<Self> {
        let mut program = mil::text::parse(text)?;
        mil::blob::load(&mut program, |file| {
            Err(invalid!("this text reads {file}; save it beside its weights and load it by path"))
        })?;
        program.functions.iter().try_for_each(mil::verify)?;
        Self::of_program(program, options)
    }

    /// Loads a graph built in Rust.
    pub fn from_graph(graph: &Graph, options: &Options) -> Result<Self> {
        Self::of_program(graph.program(), options)
    }

    fn of_program(program: mil::Program, options: &Options) -> Result<Self> {
        Self::new(GraphSource::of_program(program, options)?, Target::choose(&options.settings)?)
    }

    pub(crate) fn new(source: GraphSource, target: Target) -> Result<Self> {
        let module = mil::Module {
            shapes_kept: SHAPES_KEPT,
            shapes_vary: source.has_varying_shapes(),
            ..source.module()
        };
        Self::of_module(source, module, target)
    }

    /// For a caller that pads its calls to so many sets of shapes itself.
    pub(crate) fn for_shapes(source: GraphSource, target: Target, shapes_kept: usize) -> Result<Self> {
        let module = mil::Module { shapes_kept, ..source.module() };
        Self::of_module(source, module, target)
    }

    fn of_module(mut source: GraphSource, module: mil::Module, target: Target) -> Result<Self> {
        let mut executable = Executable::new(module, source.stored.take(), target);
        let session = Session::default();
        if let Some(samples) = &source.options.samples {
            for data in samples.admitted(&source)? {
                executable.prepare(&session, MAIN, &data, Want::All)?;
            }
        } else {
            for shapes in source.settled_shapes()? {
                executable.prepare_shapes(MAIN, &shapes)?;
            }
        }
        Ok(Self { source, executable, session, calls: 0 })
    }

    /// Where the model runs; never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.executable.target().device()
    }

    /// The names of the inputs, in order.
    pub fn input_names(&self) -> Vec<&str> {
        self.inputs().iter().map(Port::name).collect()
    }

    /// The inputs, in order. States are not among them.
    pub fn inputs(&self) -> &[Port] {
        &self.source.interface.inputs
    }

    /// The outputs, in order, with the shapes that the model declares.
    pub fn outputs(&self) -> &[Port] {
        &self.source.interface.outputs
    }

    /// A Core ML classifier's labels, in the order of its probabilities. Empty for any other model.
    pub fn class_labels(&self) -> &[String] {
        &self.source.interface.class_labels
    }

    /// Sets the model's states to zeros, and its random ops to their seed, as they were before the first run.
    pub fn reset(&mut self) {
        self.session.reset();
        self.calls = 0;
    }

    /// Compiles the model for these inputs, and on an engine checks it on them, which [`run`](Self::run) otherwise does
    /// whenever a range is new, or a shape is new and not rare. The states do not change.
    pub fn prepare(&mut self, inputs: &[(&str, Tensor)]) -> Result<()> {
        Ok(self.executable.prepare(
            &self.session,
            MAIN,
            &self.source.admit(inputs, self.calls)?,
            Want::All,
        )?)
    }

    /// How the model was last laid out on the engine. `None` on the CPU, and until flexible inputs have a shape.
    pub fn plan(&self) -> Option<&PlanSummary> {
        self.executable.plan()
    }

    /// Runs the model on one tensor for each input. A tensor of another type is converted if its values fit.
    ///
    /// States keep their contents from one run to the next, until [`reset`](Self::reset).
    pub fn run(&mut self, inputs: &[(&str, Tensor)]) -> Result<Outputs> {
        let data = self.source.admit(inputs, self.calls)?;
        let Outcome { outputs, warnings, engine_mac_fraction, was_checked, .. } =
            self.executable.call(&mut self.session, MAIN, &data, Want::All)?;
        self.calls += 1;
        let names = self.outputs().iter().map(|port| port.name().to_string());
        let tensors = names.zip(outputs.into_iter().map(Tensor::wrap)).collect();
        let outputs = Outputs { tensors, warnings, engine_mac_fraction, was_checked };
        if !self.executable.is_guarded() && self.executable.plan().is_some() {
            self.note_infinity(&outputs);
        }
        Ok(outputs)
    }

    fn note_infinity(&self, outputs: &Outputs) {
        let has_infinity = |tensor: &Tensor| tensor.0.to_f32().iter().any(|number| number.is_infinite());
        if let Some((name, _)) = outputs.iter().find(|(_, tensor)| has_infinity(tensor)) {
            self.executable.target().settings().note(format_args!(
                "output `{name}` holds infinity: the engine's fp16 may have overflowed; compare with {DEVICE_CPU}"
            ));
        }
    }
}

/// Whether a name has the form `owner/name`, and is no path into a folder that exists.
fn is_hub_id(path: &Path) -> bool {
    path.is_relative() && path.components().count() == 2 && path.parent().is_some_and(|owner| !owner.exists())
}
