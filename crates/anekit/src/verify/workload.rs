//! The calls that a model is verified on.

use anekit_compiler::Plan;
use anekit_mil::{Function, Result, Tensor, TensorType, ensure};
use anekit_models::{Adapter, Tokenizer};
use rand::{Rng, SeedableRng};

use super::VerifyOptions;
use crate::Options;
use crate::job::Job;
use crate::source::{LANGUAGE_ENTRIES, Source};

const PARAGRAPH: &str = "The lighthouse stood on the last rock of the cape. Each evening its keeper climbed 112 \
    steps, trimmed the wick, and wrote the weather in a book: \"Wind north-west, rain by morning.\" Why did she stay? \
    Nobody knew, and she";

pub struct Workload {
    pub job: Job,
    /// The portable function of each of the job's entries.
    pub functions: Vec<Function>,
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
        if source.language.is_some() {
            ensure!(settings.inputs.is_empty(), "a language model is verified on text, not on arrays");
            let (calls, stored) = (reading(source, options, settings.text.as_deref())?, source.plan.take());
            let job = source.language_job()?;
            let Job::Lowered { entries, .. } = &job else { unreachable!("the stored plan was taken") };
            return Ok((Self { functions: entries.clone(), job, calls }, stored));
        }
        ensure!(
            settings.text.is_none(),
            "only a language model takes text; give this one arrays, as --input FILE.npz or NAME=FILE.npy"
        );
        let (function, arguments) = if settings.inputs.is_empty() {
            let function = source.fixed_graph(options)?;
            let arguments = seeded(&function, settings.seed);
            (function, arguments)
        } else {
            let inputs: Vec<_> =
                settings.inputs.iter().map(|(name, tensor)| (&name[..], tensor.clone())).collect();
            let bound = source.bind(&inputs, options)?;
            (bound.function, bound.arguments)
        };
        let (calls, stored) = (vec![Invocation { entry: 0, arguments, tokens: None }], source.plan.take());
        Ok((Self { job: source.graph_job(&function, options), functions: vec![function], calls }, stored))
    }
}

/// Reads a text as generation would: all but the last token in chunks, and the last as a step of decoding.
fn reading(source: &Source, options: &Options, text: Option<&str>) -> Result<Vec<Invocation>> {
    let language = source.language.as_ref().expect("it is a language model");
    let tokenizer = Tokenizer::load(&language.folder)?;
    let mut tokens = tokenizer.encode_start([Ok(text.unwrap_or(PARAGRAPH))], true, language.context + 1)?;
    ensure!(
        !tokens.is_empty() && text != Some(""),
        "the text is empty; give a few sentences, or none for ours"
    );
    if text.is_some() && tokens.len() > language.context {
        options.note(format!("only the first {} tokens of the text fit --context", language.context));
    }
    tokens.truncate(language.context);
    let (prompt, last) = tokens.split_at(tokens.len() - 1);
    let chunks = prompt.chunks(LANGUAGE_ENTRIES[0].1).map(|chunk| (0, chunk)).chain([(1, last)]);
    let (adapter, mut start) = (source.adapter.as_ref().map_or(&[][..], Adapter::values), 0);
    let call = |(entry, chunk): (usize, &[u32])| {
        let text = crate::language::text_inputs(chunk, start, LANGUAGE_ENTRIES[entry].1);
        start += chunk.len();
        Invocation { entry, arguments: [&text, adapter].concat(), tokens: Some(chunk.len()) }
    };
    Ok(chunks.map(call).collect())
}

/// Floats are about standard normal. Integers are 0 or 1, which any table has rows for. A mask hides nothing.
fn seeded(function: &Function, seed: u64) -> Vec<Tensor> {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    let mut tensor = |name: &str, ty: &TensorType| {
        let is_one =
            !ty.dtype.is_float() && ["mask", "len"].iter().any(|word| name.to_lowercase().contains(word));
        let number = |_| match ty.dtype.is_float() {
            true => (0..3).map(|_| random.random_range(-1.0..1.0)).sum(),
            false => f64::from(is_one || random.random()),
        };
        Tensor::from_numbers(ty.clone(), (0..ty.count()).map(number))
    };
    function.arguments().map(|input| tensor(&function[input].name, function.ty(input))).collect()
}
