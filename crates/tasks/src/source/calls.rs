//! The job of a graph that is planned without being run: a function for each of its sets of shapes, and for each stage.

use std::sync::Arc;

use anekit_compiler::passes;
use anekit_compiler::plan::stage_name;
use anekit_mil::module::{Compiled, Definition, Fixed, Fixing, Invocation, Purpose, Trial};
use anekit_mil::stages::{Stage, Stages};
use anekit_mil::{Builder, Context, Module, Result, Tensor, ensure};
use anekit_runtime::{Device, Executable, Job, Session, Settings, Target, Want, is_for_engine};

use super::graph::GraphSource;
use super::interface::CompiledStages;
use super::shaping::MOST_SHAPES;
use crate::names::{AS_IS, SAMPLES};

impl GraphSource {
    /// The job for some samples, and for the shapes that the options give. The interface learns what it holds for.
    pub fn job_for(&mut self, samples: &[Vec<Tensor>]) -> Result<Job> {
        let stored = if self.stored.is_some() { self.compiled.clone() } else { Vec::new() };
        let known = stored.len();
        let mut calls = Calls::of(self, samples, stored)?;
        // A folder's stages may not be those that the samples need, which a run would then lower too.
        let is_stored = known == 0 || calls.functions.len() == known;
        if !is_stored {
            calls = Calls::of(self, samples, Vec::new())?;
        }
        let Calls { functions, trials, is_staged, named, .. } = calls;
        ensure!(functions.len() == 1 || self.as_written().is_none(), "{AS_IS} takes one set of shapes");
        if is_staged {
            let decided = functions.iter().map(|compiled| compiled.decided.clone()).collect();
            self.interface.stages =
                Some(CompiledStages { weights: self.options.weights.to_string(), decided });
        } else {
            self.note_decided(&functions[0], samples)?;
        }
        let module = Module { compiled: functions, ..self.module() };
        let job = Job::of_compiled(&module, self.stored.clone().filter(|_| is_stored));
        // The stages of one call have few weights in common, and a program of one function is the surer form.
        let separate_programs = is_staged && named == 1;
        Ok(Job { samples: trials, as_written: module.as_written, separate_programs, ..job })
    }

    /// A folder has no means to translate again, so all its calls must have the deciding values of the first.
    fn note_decided(&mut self, first: &Compiled, samples: &[Vec<Tensor>]) -> Result<()> {
        for (input, values) in &first.decided {
            self.interface.inputs[*input].decided = Some(values.clone());
        }
        for (index, data) in samples.iter().enumerate() {
            let mut given = self.interface.inputs.iter().zip(data);
            given
                .try_for_each(|(port, tensor)| port.check_decided(tensor))
                .at(|| format!("sample {}", index + 1))?;
        }
        Ok(())
    }
}

struct Calls<'a> {
    graph: &'a GraphSource,
    functions: Vec<Compiled>,
    trials: Vec<Trial>,
    is_staged: bool,
    /// How many calls have needed a function of their own, and how many the present one has.
    named: usize,
    added: usize,
    /// Those of the present call.
    invocations: Vec<Invocation>,
    lacks_stages: bool,
}

impl<'a> Calls<'a> {
    fn of(graph: &'a GraphSource, samples: &[Vec<Tensor>], functions: Vec<Compiled>) -> Result<Self> {
        let mut calls = Self {
            graph,
            functions,
            trials: Vec::new(),
            is_staged: false,
            named: 0,
            added: 0,
            invocations: Vec::new(),
            lacks_stages: false,
        };
        let mut sampled = Vec::new();
        for data in samples {
            sampled.push(shapes_of(data));
            calls.add_call(&shapes_of(data), data)?;
        }
        if samples.is_empty() || graph.shape_sets()?.len() > 1 {
            for shapes in graph.default_shapes()? {
                if sampled.iter().all(|sampled| !sampled.starts_with(&shapes)) {
                    calls.add_call(&shapes, &[])?;
                }
            }
        }
        if calls.lacks_stages && samples.is_empty() {
            graph.options.note(format_args!(
                "the graph runs in stages, and those that take computed values are left out; {SAMPLES} brings them in"
            ));
        }
        if calls.functions.is_empty() {
            calls.functions.push(nothing()?);
        }
        for trial in calls.trials.iter_mut().filter(|trial| trial.calls.is_empty()) {
            trial.is_for_ranges_only = true;
        }
        Ok(calls)
    }

    fn add_call(&mut self, shapes: &[Vec<usize>], data: &[Tensor]) -> Result<()> {
        match self.graph.fix(shapes, data)? {
            Fixing::InStages(stages) => {
                self.is_staged = true;
                self.add_stages(&stages, shapes, data)?;
            }
            fixing => {
                let fixed = fixing.required()?;
                let arguments = self.graph.interface.first_arguments(&fixed.function, data);
                self.add_function(fixed, data, arguments);
            }
        }
        self.named += usize::from(std::mem::take(&mut self.added) > 0);
        ensure!(
            self.named <= MOST_SHAPES,
            "the samples have more than {MOST_SHAPES} sets of shapes, which is the limit"
        );
        let invocations = std::mem::take(&mut self.invocations);
        self.trials.extend((!data.is_empty()).then(|| Trial::new(invocations)));
        Ok(())
    }

    /// With data, runs the stages on the CPU and gives their outputs. Without, only those that read inputs are known.
    fn add_stages(&mut self, stages: &Stages, shapes: &[Vec<usize>], data: &[Tensor]) -> Result<Vec<Tensor>> {
        if !data.is_empty() {
            return stages.walk(data, |step, data| {
                self.add_stage(&stages.stages[step.stage], &shapes_of(&data), &data)
            });
        }
        for step in &stages.steps {
            match step.inputs.iter().map(|&input| shapes.get(input).cloned()).collect::<Option<Vec<_>>>() {
                Some(shapes) => drop(self.add_stage(&stages.stages[step.stage], &shapes, &[])?),
                None => self.lacks_stages = true,
            }
        }
        Ok(Vec::new())
    }

    fn add_stage(&mut self, stage: &Stage, shapes: &[Vec<usize>], data: &[Tensor]) -> Result<Vec<Tensor>> {
        let fixed = match stage.definition.fix(shapes, data)? {
            Fixing::Done(fixed) => fixed,
            Fixing::InStages(inner) => return self.add_stages(&inner, shapes, data),
            Fixing::NeedsData(_) => {
                self.lacks_stages = true;
                return Ok(Vec::new());
            }
        };
        let settings = &self.graph.options.settings;
        let can_run = data.len() == shapes.len();
        let outputs = if can_run { on_cpu(&fixed, data, settings)? } else { Vec::new() };
        if !stage.is_for_host && is_for_engine(&fixed.function, settings) {
            self.add_function(fixed, data, data.into());
        }
        Ok(outputs)
    }

    fn add_function(&mut self, mut fixed: Fixed, data: &[Tensor], arguments: Vec<Tensor>) {
        let known = self.functions.iter().position(|known| known.is(&fixed, data));
        self.invocations
            .push(Invocation { entry: known.unwrap_or(self.functions.len()), ..Invocation::new(arguments) });
        if known.is_none() {
            self.added += 1;
            let call = if self.named == 0 { "main".into() } else { format!("main_{}", self.named + 1) };
            fixed.function.name = if self.is_staged { stage_name(&call, self.added) } else { call };
            self.functions.push(Compiled::new(fixed, data));
        }
    }
}

fn shapes_of(data: &[Tensor]) -> Vec<Vec<usize>> {
    data.iter().map(|tensor| tensor.shape().to_vec()).collect()
}

fn on_cpu(fixed: &Fixed, data: &[Tensor], settings: &Settings) -> Result<Vec<Tensor>> {
    let target = Target::choose(&Settings { device: Device::Cpu, ..settings.clone() })?;
    let module = Module::new("main", Arc::new(fixed.function.clone()), Purpose::Graph);
    Ok(Executable::new(module, None, target).call(&mut Session::default(), 0, data, Want::All)?.outputs)
}

/// A plan needs a function, even if no stage has work for the engine.
fn nothing() -> Result<Compiled> {
    let mut builder = Builder::new("main");
    let zero = builder.tensor(Tensor::scalar(0f32));
    builder.output("nothing", zero)?;
    Ok(Compiled { function: passes::fix_shapes(builder.function(), &[])?, decided: Vec::new() })
}
