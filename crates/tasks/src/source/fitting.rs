//! Has a language model read built-in text, to learn what its weights multiply. int4 is fitted to that.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::io::Write;

use anekit_compiler::compress::{Inputs, Samples};
use anekit_cpu::{Cpu, States, Threads};
use anekit_mil::{Bytes, Function, OpKind, Program, Result, Tensor, ValueId, spool};
use anekit_models::Tokenizer;
use anekit_runtime::TensorCache;

use super::SAMPLE;
use super::language::{LanguageSource, NEXT, text_inputs};
use crate::Options;

/// More kinds of text than [`SAMPLE`], since the fit needs to see which inputs vary together.
const TEXT: &str = include_str!("fitting.txt");
/// The text is read in short pieces, since a model treats each first token unlike any other, ...
const PIECE: usize = 128;
/// ... and as far as this much work goes, within these bounds. Large models lose less to rounding.
const MOST_MACS: usize = 4 << 40;
const FEWEST_TOKENS: usize = 2560;
const MOST_TOKENS: usize = 8192;

pub struct Reading {
    function: Function,
    calls: Vec<Vec<Tensor>>,
    threads: usize,
    observed: OnceCell<Observed>,
}

pub struct Observed {
    pub samples: Samples,
    /// All of their content.
    bytes: Bytes,
}

impl Reading {
    /// `None`, with a note, if the model cannot read text.
    pub fn of(model: &LanguageSource, options: &Options) -> Result<Option<Self>> {
        let encode = |tokenizer: Tokenizer| {
            Ok((tokenizer.encode("", true)?, tokenizer.encode(&[TEXT, SAMPLE].join("\n"), false)?))
        };
        let (mut start, mut tokens) = match Tokenizer::load(&model.folder).and_then(encode) {
            Ok(encoded) => encoded,
            Err(reason) => {
                options.note(format_args!(
                    "int4 weights are fitted without sample text, so less well: {reason}"
                ));
                return Ok(None);
            }
        };
        let vocabulary = model.vocabulary()?;
        for tokens in [&mut start, &mut tokens] {
            tokens.retain(|&token| (token as usize) < vocabulary);
        }
        let token_macs: usize =
            linear_weights(&model.function(NEXT, 1)?).map(|(_, weight)| weight.count()).sum();
        tokens.truncate((MOST_MACS / token_macs.max(1)).clamp(FEWEST_TOKENS, MOST_TOKENS));
        // Each piece begins as the model's texts do, since some models go astray without their first token.
        let count = tokens.len().min(PIECE).min(model.limits.context).max(1);
        start.truncate(usize::from(count > 1));
        let function = model.function(NEXT, count)?;
        // An adapter is left at zero, so that it runs on the same weights that it was trained on.
        let adapter = function.arguments().skip(2).map(|input| Tensor::zeros(function.ty(input).clone()));
        let adapter: Vec<_> = adapter.collect();
        let arguments = |piece: &[u32]| [text_inputs(&[&start, piece].concat(), 0), adapter.clone()].concat();
        let calls = tokens.chunks_exact(count - start.len()).map(arguments).collect();
        let threads = options.settings.thread_count();
        Ok(Some(Self { function, calls, threads, observed: OnceCell::new() }))
    }

    /// A text that only equal samples share. Models that differ in their context alone give the same.
    pub fn name(&self, cache: &TensorCache) -> Result<String> {
        let sources = [
            cache.name_program(Program::new(vec![self.function.clone()])),
            cache.name_tensors(&self.calls.concat()),
        ];
        let description = format!("of the inputs of {} matrices", linear_weights(&self.function).count());
        let digest = || {
            let digest = self.observed()?.bytes.digest().into_bytes();
            Ok(vec![Tensor::new([digest.len()], digest)])
        };
        Ok(cache.name_tensors(&cache.get_or_make(
            "statistics",
            &description,
            &[&sources[0], &sources[1]],
            digest,
        )?))
    }

    /// The text is read when this is first asked.
    pub fn observed(&self) -> Result<&Observed> {
        if let Some(observed) = self.observed.get() {
            return Ok(observed);
        }
        let observed = self.observe()?;
        Ok(self.observed.get_or_init(|| observed))
    }

    fn observe(&self) -> Result<Observed> {
        let function = &self.function;
        let executable = Cpu::new(Threads::new(self.threads)).prepare_unfused(function.clone())?;
        let mut readers = HashMap::<_, Vec<_>>::new();
        for (x, weight) in linear_weights(function) {
            readers.entry(x).or_default().push(weight.identity());
        }
        // The inputs take about as much as the model, so they go to a file as they come.
        let length = readers.keys().map(|&x| 2 * function.ty(x).count() * self.calls.len()).sum();
        let mut pieces = Vec::new();
        let mut outcome = Ok(());
        let bytes = spool(length, |file: &mut dyn Write| {
            let mut written = Ok(());
            outcome = self.calls.iter().try_for_each(|arguments| {
                let outputs = executable.run_observed(arguments, &mut States::default(), &mut |step| {
                    step.op
                        .arg("weight")
                        .and_then(|weight| function.constant(weight))
                        .inspect(|weight| weight.bytes().release());
                    for (result, tensor) in step.results.iter().zip(step.tensors) {
                        if readers.contains_key(result) && written.is_ok() {
                            let (piece, peak) = Inputs::prepared(tensor);
                            written = file.write_all(piece.bytes());
                            pieces.push((*result, piece.ty().clone(), peak));
                        }
                    }
                });
                outputs.map(drop)
            });
            written
        })?;
        outcome?;
        let mut samples = Samples::new();
        let mut start = 0;
        for (x, ty, peak) in pieces {
            let window = bytes.window(start, ty.dtype.bytes(ty.count())).expect("the piece was written");
            start += window.len();
            let piece = Tensor::from_bytes(ty, window)?;
            for weight in &readers[&x] {
                let inputs = samples.entry(weight.clone()).or_default();
                inputs.pieces.push(piece.clone());
                inputs.file = Some(bytes.clone());
                inputs.peak = inputs.peak.max(peak);
            }
        }
        Ok(Observed { samples, bytes })
    }
}

/// For a model that is only costed, so that it gets the ops of one that is fitted.
pub fn blank_samples(function: &Function) -> Samples {
    linear_weights(function).map(|(_, weight)| (weight.identity(), Inputs::default())).collect()
}

/// The input and the constant weight of each `linear`.
fn linear_weights(function: &Function) -> impl Iterator<Item = (ValueId, &Tensor)> {
    let linears = function.computations().filter(|op| op.kind == OpKind::Linear);
    linears.filter_map(|op| Some((op.arg("x")?, function.constant(op.arg("weight")?)?)))
}
