//! Running a graph.

use std::path::Path;

use anekit_cpu::{Executable, States};
use anekit_mil::{self as mil, Function, ensure, invalid};

use crate::runtime::{Run, Target};
use crate::source::{Fixed, Source};
use crate::{Device, Graph, Options, PlanSummary, Port, Result, Tensor};

/// A graph, ready to run on a device.
pub struct Model {
    source: Source,
    options: Options,
    target: Target,
    /// The graph for each of the latest sets of shapes, the most recently used first.
    prepared: Vec<Prepared>,
    /// How many of those are kept.
    capacity: usize,
    /// What the last run left in the states. Empty before the first.
    states: Vec<mil::Tensor>,
}

struct Prepared {
    function: Function,
    shapes: Vec<Vec<usize>>,
    /// The inputs whose values went into the function, with those values.
    deciding: Vec<(usize, mil::Tensor)>,
    backend: Backend,
}

impl Prepared {
    fn fits(&self, data: &[mil::Tensor]) -> bool {
        self.shapes.iter().zip(data).all(|(shape, tensor)| shape == tensor.shape())
            && self.deciding.iter().all(|(input, value)| *value == data[*input])
    }
}

enum Backend {
    Cpu(Box<Executable>, States),
    Engine(Box<dyn Run>, PlanSummary),
}

/// A model's outputs, in order. Index it by name.
#[derive(Clone, Debug)]
pub struct Outputs(Vec<(String, Tensor)>);

impl Outputs {
    /// The output of this name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.iter().find(|(output, _)| *output == name).map(|(_, tensor)| tensor)
    }

    /// Each output with its name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), tensor))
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
        let target = Target::choose(options)?;
        let source = Source::open(path, anekit_models::Wanted::Graph, options)?;
        ensure!(
            source.language.is_none(),
            "{} is a language model; use it with generate, chat or perplexity",
            path.display()
        );
        Self::new(source, target, options)
    }

    /// Loads MIL text whose constants are all written in it.
    pub fn from_mil(text: &str, options: &Options) -> Result<Self> {
        let mut program = mil::text::parse(text)?;
        mil::blob::load(&mut program, |file| {
            Err(invalid!("this text reads {file}; save it beside its weights and load it by path"))
        })?;
        program.functions.iter().try_for_each(mil::verify)?;
        Self::new(Source::of_graph(program).with_options(options)?, Target::choose(options)?, options)
    }

    /// Loads a graph built in Rust.
    pub fn from_graph(graph: &Graph, options: &Options) -> Result<Self> {
        Self::new(Source::of_graph(graph.program()).with_options(options)?, Target::choose(options)?, options)
    }

    pub(crate) fn new(source: Source, target: Target, options: &Options) -> Result<Self> {
        let mut model = Self {
            source,
            options: options.clone(),
            target,
            prepared: Vec::new(),
            capacity: 1,
            states: Vec::new(),
        };
        if let Some(shapes) = model.source.settled_shapes(options)?
            && let Ok(fixed) = model.source.fix(&shapes, &[], options)?
        {
            model.load_fixed(fixed, shapes, &[])?;
        }
        Ok(model)
    }

    /// Keeps the graphs for this many sets of shapes, rather than for the last alone.
    pub(crate) fn keeping(self, capacity: usize) -> Self {
        Self { capacity, ..self }
    }

    /// Puts the graph that fits the data first, and makes it if there is none.
    fn select(&mut self, data: &[mil::Tensor]) -> mil::Result<()> {
        if let Some(index) = self.prepared.iter().position(|prepared| prepared.fits(data)) {
            self.prepared[..=index].rotate_right(1);
            return Ok(());
        }
        let fixed = self.source.fix_for(data, &self.options)?;
        self.load_fixed(fixed, data.iter().map(|tensor| tensor.shape().to_vec()).collect(), data)
    }

    fn load_fixed(&mut self, fixed: Fixed, shapes: Vec<Vec<usize>>, data: &[mil::Tensor]) -> mil::Result<()> {
        let Fixed { function, deciding } = fixed;
        // The engine limits how many programs are loaded at once, so the old ones go first.
        self.prepared.truncate(self.capacity - 1);
        let is_first = self.prepared.is_empty();
        let job = || Ok(self.source.graph_job(&function, &self.options));
        let mut drop_oldest = || self.prepared.pop().is_some();
        let backend = match self.target.load_making_room(&self.options, job, &mut drop_oldest)? {
            Some((runner, summary)) => {
                if is_first && let Some(op) = summary.entries.iter().flat_map(|entry| &entry.host_ops).next()
                {
                    let count = summary.entries[0].host_ops.len();
                    self.options.note(format!(
                        "ops on the host: {count}, first {} `{}`, because {}; compile lists them all",
                        op.op, op.name, op.reason
                    ));
                }
                Backend::Engine(runner, summary)
            }
            None => Backend::Cpu(Box::new(self.target.cpu.prepare(function.clone())?), States::default()),
        };
        let deciding = deciding.into_iter().map(|input| (input, data[input].clone())).collect();
        self.prepared.insert(0, Prepared { function, shapes, deciding, backend });
        Ok(())
    }

    /// Where the model runs; never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.target.device()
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

    /// Sets the model's states to zeros, as they were before the first run.
    pub fn reset(&mut self) {
        self.states.clear();
        for prepared in &mut self.prepared {
            if let Backend::Cpu(_, states) = &mut prepared.backend {
                *states = States::default();
            }
        }
    }

    /// Compiles the model for these inputs without running it, which [`run`](Self::run) otherwise does whenever
    /// a shape changes.
    pub fn prepare(&mut self, inputs: &[(&str, Tensor)]) -> Result<()> {
        Ok(self.select(&self.source.admit(inputs, &self.options)?)?)
    }

    /// How the model is laid out on the engine. `None` on the CPU, and until flexible inputs have a shape.
    pub fn plan(&self) -> Option<&PlanSummary> {
        match &self.prepared.first()?.backend {
            Backend::Engine(_, summary) => Some(summary),
            Backend::Cpu(..) => None,
        }
    }

    /// Runs the model on one tensor for each input. A tensor of another type is converted if its values fit.
    ///
    /// States keep their contents from one run to the next, until [`reset`](Self::reset).
    pub fn run(&mut self, inputs: &[(&str, Tensor)]) -> Result<Outputs> {
        let data = self.source.admit(inputs, &self.options)?;
        self.select(&data)?;
        let (interface, Prepared { function, backend, .. }) = (&self.source.interface, &mut self.prepared[0]);
        let arguments = interface.arguments(function, &data, &self.states);
        let mut results = match backend {
            Backend::Cpu(executable, states) => executable.run(&arguments, states)?,
            Backend::Engine(runner, _) => runner.run("main", &arguments)?,
        };
        self.states = results.split_off(interface.outputs.len());
        let names = interface.outputs.iter().map(|port| port.name().to_string());
        let outputs = Outputs(names.zip(results.into_iter().map(Tensor::wrap)).collect());
        if let Backend::Engine(..) = backend
            && let Some((name, _)) =
                outputs.iter().find(|(_, tensor)| tensor.0.to_f32().iter().any(|x| x.is_infinite()))
        {
            let advice = "the engine's fp16 may have overflowed; compare with --device cpu";
            self.options.note(format!("output `{name}` holds infinity: {advice}"));
        }
        Ok(outputs)
    }
}

/// Whether a name has the form `owner/name`, and is no path into a folder that exists.
fn is_hub_id(path: &Path) -> bool {
    path.is_relative() && path.components().count() == 2 && path.parent().is_some_and(|owner| !owner.exists())
}
