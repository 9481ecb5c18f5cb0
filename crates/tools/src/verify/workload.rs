//! The calls that a model is verified on.

use anekit_compiler::Plan;
use anekit_mil::{Function, Result, Tensor, TensorType, ensure};
use anekit_models::Tokenizer;
use anekit_runtime::Job;
use anekit_tasks::internal::{BUCKETS, GraphSource, LanguageSource, ReadOptions, Source, text_inputs};
use rand::{Rng, SeedableRng};

use super::VerifyOptions;
use crate::Options;
use crate::names::{CONTEXT, INPUTS};

const PARAGRAPH: &str = "The lighthouse stood on the last rock of the cape. Each evening its keeper climbed 112 \
    steps, trimmed the wick, and wrote the weather in a book: \"Wind north-west, rain by morning.\" Why did she stay? \
    Nobody knew, and she";

pub struct Workload {
    pub job: Job,
    pub calls: Vec<Invocation>,
}

pub struct Invocation {
    pub entry: usize,
    pub arguments: Vec<Tensor>,
    /// For a language model, how many rows hold tokens and not padding.
    pub tokens: Option<usize>,
}

impl Workload {
    /// Also takes the plan out of a compiled source, so that the job is to make a new one.
    pub fn new(
        source: &mut Source,
        options: &Options,
        settings: &VerifyOptions,
    ) -> Result<(Self, Option<Plan>)> {
        let stored = source.take_stored();
        let workload = match source {
            Source::Graph(graph) => Self::of_graph(graph, settings)?,
            Source::Language(language) => {
                ensure!(settings.inputs.is_empty(), "a language model is verified on text, not on arrays");
                let calls = reading(language, options, settings.text.as_deref())?;
                Self { job: language.job()?, calls }
            }
        };
        Ok((workload, stored))
    }

    fn of_graph(graph: &GraphSource, settings: &VerifyOptions) -> Result<Self> {
        ensure!(
            settings.text.is_none(),
            "only a language model takes text; give this one arrays, with {INPUTS}"
        );
        let (function, arguments) = if settings.inputs.is_empty() {
            let function = graph.fix_by_default()?;
            let arguments = seeded(&function, settings.seed);
            (function, arguments)
        } else {
            let inputs: Vec<_> =
                settings.inputs.iter().map(|(name, tensor)| (&name[..], tensor.clone())).collect();
            graph.bind(&inputs)?
        };
        Ok(Self { job: graph.job(&function), calls: vec![Invocation { entry: 0, arguments, tokens: None }] })
    }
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
    let (prompt, last) = tokens.split_at(tokens.len() - 1);
    let chunks = prompt.chunks(BUCKETS[0].rows).map(|chunk| (0, chunk)).chain([(1, last)]);
    let mut start = 0;
    let call = |(entry, chunk): (usize, &[u32])| {
        let text = text_inputs(chunk, start, BUCKETS[entry].rows);
        start += chunk.len();
        Invocation {
            entry,
            arguments: [&text, language.adapter_values()].concat(),
            tokens: Some(chunk.len()),
        }
    };
    Ok(chunks.map(call).collect())
}

/// Floats are about standard normal. Integers are 0 or 1, which any table has rows for. A mask hides nothing.
fn seeded(function: &Function, seed: u64) -> Vec<Tensor> {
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
    function.arguments().map(|input| tensor(&function[input].name, function.ty(input))).collect()
}
