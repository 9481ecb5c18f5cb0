//! Choosing a plan's scales from sample data.

use std::collections::HashMap;
use std::sync::Arc;

use anekit_compiler::calibration::{Calibration, Rescaled, rescale};
use anekit_compiler::{LANES, Plan, PlanOptions};
use anekit_cpu::{Cpu, Executable, States, Threads};
use anekit_mil::{self as mil, Context, Function, Op, Result, bail, ensure};

use crate::job::Job;
use crate::source::Source;
use crate::{Options, Tensor};

/// More text than this adds time and little else.
const MOST_TOKENS: usize = 4096;
/// Decoding repeats the arithmetic of prefill, so a few tokens suffice for whatever it has of its own.
const MOST_DECODED: usize = 8;

/// Data like that which a model will be given, for [`compile_calibrated`](crate::compile_calibrated).
#[derive(Clone, Debug)]
pub struct Samples(Content);

#[derive(Clone, Debug)]
enum Content {
    Arrays(Vec<Vec<(String, Tensor)>>),
    Text(String),
}

impl Samples {
    /// For a graph: the named inputs of one or more calls, all of the same shapes.
    pub fn arrays<'a>(calls: impl IntoIterator<Item = Vec<(&'a str, Tensor)>>) -> Self {
        let owned = |call: Vec<(&str, Tensor)>| {
            call.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect()
        };
        Self(Content::Arrays(calls.into_iter().map(owned).collect()))
    }

    /// For a language model: a text, of which the first 4096 tokens are used.
    pub fn text(text: impl Into<String>) -> Self {
        Self(Content::Text(text.into()))
    }

    /// `options`, with the shapes of the first call for the inputs that they leave open.
    pub(crate) fn with_shapes(&self, source: &Source, options: &Options) -> Result<Options> {
        let calls = match (&self.0, &source.language) {
            (Content::Text(_), Some(_)) => return Ok(options.clone()),
            (Content::Arrays(calls), None) => calls,
            (Content::Text(_), None) => {
                bail!("--calibrate takes arrays for this model, as FILE.npz or NAME=FILE.npy, not text")
            }
            (Content::Arrays(_), Some(_)) => {
                bail!("--calibrate takes a text file for a language model, not arrays")
            }
        };
        ensure!(!calls.is_empty(), "there is no sample to calibrate with");
        let data = source.admit(&borrowed(&calls[0]), options)?;
        let shapes = source.interface.inputs.iter().zip(&data);
        Ok(shapes.fold(options.clone(), |options, (port, tensor)| options.shape(port.name(), tensor.shape())))
    }

    /// Runs the job's entries on the samples, and plans them by what that shows.
    pub(crate) fn plan(
        &self,
        source: &Source,
        job: Job,
        mut planning: PlanOptions,
        options: &Options,
    ) -> Result<Plan> {
        let Job::Lowered { entries, purpose } = job else {
            bail!("--calibrate changes a program, so it cannot go with --as-is")
        };
        let (cpu, mut calibration) = (Cpu::new(Threads::new(options.thread_count())), Calibration::default());
        for function in &entries {
            let mut watcher = Watcher::new(&cpu, function, &mut calibration)?;
            match &self.0 {
                Content::Text(text) => watcher.read(source, text)?,
                Content::Arrays(calls) => {
                    for (index, call) in calls.iter().enumerate() {
                        let data =
                            source.admit(&borrowed(call), options).at(|| format!("sample {}", index + 1))?;
                        watcher.run(&source.interface.arguments(function, &data, &[]))?;
                    }
                }
            }
        }
        let (mut scaled, mut reasons) = (Vec::new(), HashMap::new());
        for function in &entries {
            let Rescaled { function, on_host } = rescale(function, &mut calibration)?;
            reasons.insert(function.name.clone(), on_host);
            scaled.push(function);
        }
        planning.calibration = Some(Arc::new(calibration));
        planning.vetoes.push(Arc::new(move |function: &Function, op: &Op| {
            reasons.get(&function.name)?.get(&function[*op.results.first()?].name).cloned()
        }));
        Job::Lowered { entries: scaled, purpose }.plan_with(&planning)
    }
}

fn borrowed(call: &[(String, Tensor)]) -> Vec<(&str, Tensor)> {
    call.iter().map(|(name, tensor)| (name.as_str(), tensor.clone())).collect()
}

/// Runs a function on `cpu`, and notes the size of every value.
struct Watcher<'a> {
    executable: Executable,
    states: States,
    calibration: &'a mut Calibration,
}

impl<'a> Watcher<'a> {
    fn new(cpu: &Cpu, function: &Function, calibration: &'a mut Calibration) -> Result<Self> {
        Ok(Self {
            executable: cpu.prepare_unfused(function.clone())?,
            states: States::default(),
            calibration,
        })
    }

    fn run(&mut self, arguments: &[mil::Tensor]) -> Result<()> {
        let function = self.executable.function();
        for (input, tensor) in function.arguments().zip(arguments) {
            let has_nan = tensor.dtype().is_float() && tensor.to_f32().iter().any(|number| number.is_nan());
            ensure!(
                !has_nan,
                "the sample of `{}` holds a NaN, so it says nothing of the model's range",
                function[input].name
            );
            self.calibration.observe(&function[input].name, tensor);
        }
        let outputs = self.executable.run_observed(arguments, &mut self.states, &mut |seen| {
            for (&value, tensor) in seen.results.iter().zip(seen.tensors) {
                self.calibration.observe(&function[value].name, tensor);
            }
        });
        outputs.map(drop)
    }

    /// Feeds a text to an entry of a language model, starting afresh whenever the context is full.
    fn read(&mut self, source: &Source, text: &str) -> Result<()> {
        let language = source.language.as_ref().expect("text is only taken for a language model");
        let tokens =
            anekit_models::Tokenizer::load(&language.folder)?.encode_start([Ok(text)], true, MOST_TOKENS)?;
        ensure!(!tokens.is_empty(), "the text to calibrate with is empty");
        let function = self.executable.function();
        let width = function.arguments().next().map_or(LANES, |tokens| function.ty(tokens).count());
        let tokens = &tokens[..tokens.len().min(if width == 1 { MOST_DECODED } else { MOST_TOKENS })];
        for window in tokens.chunks(language.context) {
            self.states = States::default();
            for (index, chunk) in window.chunks(width).enumerate() {
                // A negative position marks padding.
                let (mut ids, mut positions) = (vec![0; width], vec![-1; width]);
                for (place, &token) in chunk.iter().enumerate() {
                    (ids[place], positions[place]) = (token as i32, (index * width + place) as i32);
                }
                self.run(&[ids, positions].map(|numbers| mil::Tensor::new([1, width], numbers)))?;
            }
        }
        Ok(())
    }
}
