//! Choosing a plan's scales from sample data.

use std::collections::HashMap;
use std::sync::Arc;

use anekit_compiler::calibration::{Calibration, Rescaled, rescale};
use anekit_compiler::{LANES, Plan, PlanOptions};
use anekit_cpu::{Cpu, Executable, States, Threads};
use anekit_mil::{self as mil, Context, Function, Op, Result, bail, ensure};
use anekit_runtime::Job;

use crate::names::{AS_IS, SAMPLES};
use crate::source::{LanguageSource, Source, text_inputs};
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

    /// Refuses samples of the wrong kind, and gives a graph the shapes of the first call.
    pub(crate) fn fit(&self, source: &mut Source) -> Result<()> {
        match (&self.0, source) {
            (Content::Text(_), Source::Language(_)) => Ok(()),
            (Content::Arrays(calls), Source::Graph(graph)) => {
                ensure!(!calls.is_empty(), "there is no sample to calibrate with");
                graph.fix_as(&borrowed(&calls[0]))
            }
            (Content::Text(_), Source::Graph(_)) => bail!("{SAMPLES} takes arrays for this model, not text"),
            (Content::Arrays(_), Source::Language(_)) => {
                bail!("{SAMPLES} takes a text for a language model, not arrays")
            }
        }
    }

    /// Runs the job's functions on the samples, and plans them by what that shows.
    pub(crate) fn plan(
        &self,
        source: &Source,
        job: &Job,
        mut planning: PlanOptions,
        options: &Options,
    ) -> Result<Plan> {
        ensure!(job.as_written.is_none(), "{SAMPLES} changes a program, so it cannot go with {AS_IS}");
        let cpu = Cpu::new(Threads::new(options.settings.thread_count()));
        let mut calibration = Calibration::default();
        for function in &job.functions {
            let mut watcher = Watcher::new(&cpu, function, &mut calibration)?;
            match (&self.0, source) {
                (Content::Text(text), Source::Language(language)) => watcher.read(language, text)?,
                (Content::Arrays(calls), Source::Graph(graph)) => {
                    for (index, call) in calls.iter().enumerate() {
                        let data = graph.admit(&borrowed(call)).at(|| format!("sample {}", index + 1))?;
                        watcher.run(&graph.interface.first_arguments(function, &data))?;
                    }
                }
                _ => unreachable!("samples of the wrong kind do not fit"),
            }
        }
        let mut scaled = Vec::new();
        let mut reasons = HashMap::new();
        for function in &job.functions {
            let Rescaled { function, on_host } = rescale(function, &mut calibration)?;
            reasons.insert(function.name.clone(), on_host);
            scaled.push(function);
        }
        planning.calibration = Some(Arc::new(calibration));
        planning.vetoes.push(Arc::new(move |function: &Function, op: &Op| {
            reasons.get(&function.name)?.get(&function[*op.results.first()?].name).cloned()
        }));
        Job::new(scaled, job.purpose).plan_with(&planning)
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
    fn read(&mut self, language: &LanguageSource, text: &str) -> Result<()> {
        let tokens =
            anekit_models::Tokenizer::load(&language.folder)?.encode_start([Ok(text)], true, MOST_TOKENS)?;
        ensure!(!tokens.is_empty(), "the text to calibrate with is empty");
        let function = self.executable.function();
        let width = function.arguments().next().map_or(LANES, |tokens| function.ty(tokens).count());
        let tokens = &tokens[..tokens.len().min(if width == 1 { MOST_DECODED } else { MOST_TOKENS })];
        for window in tokens.chunks(language.limits.context) {
            self.states = States::default();
            for (index, chunk) in window.chunks(width).enumerate() {
                self.run(&text_inputs(chunk, index * width, width))?;
            }
        }
        Ok(())
    }
}
