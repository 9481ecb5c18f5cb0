//! The calls that a model is verified on.

use anekit_mil::module::{Invocation, Trial};
use anekit_mil::{Result, Tensor, TensorType, ensure};
use anekit_models::Tokenizer;
use anekit_runtime::{Job, Wrapper};
use anekit_tasks::internal::{GraphSource, LanguageSource, ReadOptions, Source, babble};
use rand::{Rng, SeedableRng};

use super::VerifyOptions;
use crate::Options;
use crate::names::{CONTEXT, INPUTS};

const PARAGRAPH: &str = "The lighthouse stood on the last rock of the cape. Each evening its keeper climbed 112 \
    steps, trimmed the wick, and wrote the weather in a book: \"Wind north-west, rain by morning.\" Why did she stay? \
    Nobody knew, and she";

pub struct Workload {
    /// If the model is guarded, this has the samples from which a run would get its plan.
    pub job: Job,
    pub trial: Trial,
}

impl Workload {
    pub fn new(source: &Source, options: &Options, settings: &VerifyOptions) -> Result<Self> {
        let is_speech = matches!(source, Source::Speech(_));
        ensure!(is_speech || settings.sound.is_none(), "only a speech model is verified on sound");
        let (mut job, calls) = match source {
            Source::Speech(speech) => {
                let has_other = !settings.inputs.is_empty() || settings.text.is_some();
                ensure!(!has_other, "a speech model is verified on a sound file, not on arrays or text");
                (speech.job()?, speech.trial(&settings.sound.clone().unwrap_or_else(babble))?.calls)
            }
            Source::Graph(graph) => of_graph(graph, settings)?,
            Source::Language(language) => {
                ensure!(settings.inputs.is_empty(), "a language model is verified on text, not on arrays");
                (language.job()?, reading(language, options, settings.text.as_deref())?)
            }
        };
        let trial = Trial::new(calls);
        if job.is_guarded(options.settings()) && job.stored.is_none() {
            job = source.with_built_in_samples(job, options)?;
            // A run would only watch these calls if the model has been tried on built-in text.
            let is_for_ranges_only = !job.samples.is_empty();
            job.samples.push(Trial { is_for_ranges_only, ..trial.clone() });
        }
        Ok(Self { job, trial })
    }
}

fn of_graph(graph: &GraphSource, settings: &VerifyOptions) -> Result<(Job, Vec<Invocation>)> {
    ensure!(settings.text.is_none(), "only a language model takes text; give this one arrays, with {INPUTS}");
    let mut inputs: Vec<_> =
        settings.inputs.iter().map(|(name, tensor)| (&name[..], tensor.clone())).collect();
    if inputs.is_empty() {
        let (ports, function) = graph.fix_by_default()?;
        if let Some(function) = function {
            // Its states are given numbers too.
            let arguments =
                function.arguments().map(|input| (function[input].name.as_str(), function.ty(input).clone()));
            return Ok((graph.job(&function), vec![Invocation::new(seeded(arguments, settings.seed))]));
        }
        let data = seeded(ports.iter().cloned(), settings.seed).into_iter().map(Wrapper::wrap);
        inputs = ports.iter().map(|(name, _)| *name).zip(data).collect();
    }
    let mut job = graph.clone().job_for(&[graph.admit(&inputs, 0)?])?;
    let calls = job.samples.remove(0).calls;
    ensure!(
        !calls.is_empty(),
        "no stage of this graph has work for the engine, so all of it runs on the CPU"
    );
    Ok((job, calls))
}

/// Reads a text as generation would: all but the last token in chunks, and the last as a step of decoding.
fn reading(language: &LanguageSource, options: &Options, text: Option<&str>) -> Result<Vec<Invocation>> {
    let context = language.limits.context;
    let tokenizer = Tokenizer::load(&language.folder)?;
    let mut tokens = tokenizer.encode_start([Ok(text.unwrap_or(PARAGRAPH))], true, context + 1)?;
    ensure!(
        !tokens.is_empty() && text != Some(""),
        "the text is empty; give a few sentences, or none for ours"
    );
    if text.is_some() && tokens.len() > context {
        options.settings().note(format_args!("only the first {context} tokens of the text fit {CONTEXT}"));
    }
    tokens.truncate(context);
    Ok(language.reader()?.calls(&tokens, 1))
}

/// Floats are about standard normal. Integers are 0 or 1, which any table has rows for. A mask hides nothing.
fn seeded<'a>(inputs: impl Iterator<Item = (&'a str, TensorType)>, seed: u64) -> Vec<Tensor> {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    let mut tensor = |name: &str, ty: &TensorType| {
        let is_one =
            !ty.dtype.is_float() && ["mask", "len"].iter().any(|word| name.to_lowercase().contains(word));
        let number = |_| {
            if ty.dtype.is_float() {
                (0..3).map(|_| random.random_range(-1.0..1.0)).sum()
            } else {
                f64::from(is_one || random.random())
            }
        };
        Tensor::from_numbers(ty.clone(), (0..ty.count()).map(number))
    };
    inputs.map(|(name, ty)| tensor(name, &ty)).collect()
}
