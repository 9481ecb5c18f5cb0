//! Running a graph.

use std::path::Path;

use anekit_compiler::passes;
use anekit_cpu::{Executable, States};
use anekit_mil::{self as mil, Context, Function, bail, ensure, invalid};

use crate::runtime::{Run, Target};
use crate::source::{Source, check_input_shape};
use crate::tensor::convert_faithfully;
use crate::{Device, Graph, Options, PlanSummary, Result, Tensor};

/// A graph, ready to run on a device.
pub struct Model {
    source: Source,
    options: Options,
    target: Target,
    /// Made at load if the shapes are known then, and again whenever a flexible input changes shape.
    prepared: Option<Prepared>,
}

struct Prepared {
    function: Function,
    backend: Backend,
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
    /// Loads a `.mil` file, a folder that holds a `model.mil`, or a folder written by [`compile`](crate::compile()).
    pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let path = path.as_ref();
        std::fs::metadata(path).map_err(|error| mil::Error::file("open", path, error))?;
        let target = Target::choose(options)?;
        let source = Source::open(path, options)?;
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

    fn new(source: Source, target: Target, options: &Options) -> Result<Self> {
        let function = source.graph();
        let is_fixed = |input| {
            function[input].ty.tensor().is_some()
                || options.shapes.iter().any(|(name, _)| *name == function[input].name)
        };
        let shapes_are_known = function.arguments().all(is_fixed);
        let mut model = Self { source, options: options.clone(), target, prepared: None };
        if shapes_are_known {
            let shapes: Vec<_> =
                options.shapes.iter().map(|(name, shape)| (name.as_str(), shape.as_slice())).collect();
            model.prepare(&shapes)?;
        }
        Ok(model)
    }

    fn prepare(&mut self, shapes: &[(&str, &[usize])]) -> mil::Result<()> {
        // The engine limits how many programs are loaded at once, so the old ones go first.
        self.prepared = None;
        let function = passes::fix_shapes(self.source.graph(), shapes)?;
        let loaded =
            self.target.load(&self.options, || Ok(self.source.graph_job(&function, &self.options)))?;
        let backend = match loaded {
            Some((runner, summary)) => {
                for op in summary.entries.iter().flat_map(|entry| &entry.host_ops).take(1) {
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
        self.prepared = Some(Prepared { function, backend });
        Ok(())
    }

    /// Where the model runs; never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.target.device()
    }

    /// The names of the inputs, in order.
    pub fn input_names(&self) -> Vec<&str> {
        let function = self.source.graph();
        function.arguments().map(|input| function[input].name.as_str()).collect()
    }

    /// How the model is laid out on the engine. `None` on the CPU, and until flexible inputs have a shape.
    pub fn plan(&self) -> Option<&PlanSummary> {
        match &self.prepared.as_ref()?.backend {
            Backend::Engine(_, summary) => Some(summary),
            Backend::Cpu(..) => None,
        }
    }

    /// Runs the model on one tensor for each input. A tensor of another type is converted if its values fit.
    pub fn run(&mut self, inputs: &[(&str, Tensor)]) -> Result<Outputs> {
        let arguments = arguments(self.source.graph(), inputs)?;
        for (name, fixed) in &self.options.shapes {
            if let Some((_, tensor)) =
                inputs.iter().find(|(input, tensor)| input == name && fixed != tensor.shape())
            {
                bail!("--shape fixes input `{name}` at {fixed:?}, but its data is {:?}", tensor.shape());
            }
        }
        let fits =
            |prepared: &Prepared| mil::reference::check_arguments(&prepared.function, &arguments).is_ok();
        if !self.prepared.as_ref().is_some_and(fits) {
            self.prepare(&inputs.iter().map(|(name, tensor)| (*name, tensor.shape())).collect::<Vec<_>>())?;
        }
        let Prepared { function, backend } = self.prepared.as_mut().expect("it was just prepared");
        let results = match backend {
            Backend::Cpu(executable, states) => executable.run(&arguments, states)?,
            Backend::Engine(runner, _) => runner.run("main", &arguments)?,
        };
        let names = function.body.outputs.iter().map(|&output| function[output].name.clone());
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

/// Named tensors in the order and the types of a function's inputs.
pub(crate) fn arguments(function: &Function, inputs: &[(&str, Tensor)]) -> mil::Result<Vec<mil::Tensor>> {
    for (index, (name, tensor)) in inputs.iter().enumerate() {
        check_input_shape(function, name, tensor.shape())?;
        ensure!(inputs[..index].iter().all(|(other, _)| other != name), "input `{name}` is given twice");
    }
    let argument = |input: mil::ValueId| {
        let mil::Value { name, ty, .. } = &function[input];
        let given = inputs.iter().find(|(given, _)| given == name).zip(ty.dims());
        let ((_, tensor), (dtype, _)) = given.ok_or_else(|| invalid!("input `{name}` ({ty}) is missing"))?;
        convert_faithfully(&tensor.0, dtype).at(|| format!("input `{name}`"))
    };
    function.arguments().map(argument).collect()
}
