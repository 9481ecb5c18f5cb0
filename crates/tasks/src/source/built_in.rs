//! The calls on which a model that reads text is tried before a user gives it any.

use std::path::PathBuf;
use std::sync::Arc;

use anekit_mil::module::{BuiltIn, Invocation, Trial};
use anekit_mil::{Function, Result, Tensor};
use anekit_models::Tokenizer;
use anekit_models::encoder::{MASK, TOKENS, TextSettings};

use super::language::{BUCKETS, text_inputs};

/// A little of many kinds of text, which shows where in each layer a model's signal is strong.
pub const SAMPLE: &str = include_str!("sample.txt");
/// The tokens that are decoded one by one, after a chunk of prefill, when a plan is compared with the CPU.
const DECODED: usize = 4;

/// Turns a language model's tokens into calls of its buckets.
pub struct Reader {
    pub context: usize,
    pub adapter_values: Vec<Tensor>,
}

impl Reader {
    /// As generation reads: all but the last `decoded` tokens in chunks, and those one by one. They must fit the context.
    pub fn calls(&self, tokens: &[u32], decoded: usize) -> Vec<Invocation> {
        let (prompt, rest) = tokens.split_at(tokens.len() - decoded);
        let chunks = prompt.chunks(BUCKETS[0].rows).map(|chunk| (0, chunk));
        let mut start = 0;
        let call = |(entry, chunk): (usize, &[u32])| {
            let text = text_inputs(chunk, start, BUCKETS[entry].rows);
            start += chunk.len();
            Invocation {
                entry,
                arguments: [&text[..], &self.adapter_values].concat(),
                rows: Some(chunk.len()),
            }
        };
        chunks.chain(rest.chunks(1).map(|token| (1, token))).map(call).collect()
    }

    /// The start of a text is compared with the CPU, and all of it gives ranges.
    pub fn trials(&self, tokens: &[u32]) -> Vec<Trial> {
        let start = &tokens[..tokens.len().min(self.context).min(BUCKETS[0].rows + DECODED)];
        let mut trials = vec![Trial::new(self.calls(start, DECODED.min(start.len() / 2)))];
        if start.len() < tokens.len() {
            let window = |window| Trial { is_for_ranges_only: true, ..Trial::new(self.calls(window, 0)) };
            trials.extend(tokens.chunks(self.context).map(window));
        }
        trials
    }
}

/// The sample's tokens, without any that the model has no row for.
pub fn sample_tokens(folder: &std::path::Path, vocabulary: usize) -> Result<Vec<u32>> {
    let mut tokens = Tokenizer::load(folder)?.encode(SAMPLE, true)?;
    tokens.retain(|&token| (token as usize) < vocabulary);
    Ok(tokens)
}

pub fn of_language_model(folder: PathBuf, vocabulary: usize, reader: Reader) -> BuiltIn {
    Arc::new(move |_| {
        let tokens = sample_tokens(&folder, vocabulary)?;
        Ok(if tokens.is_empty() { Vec::new() } else { reader.trials(&tokens) })
    })
}

/// One batch of the function's shape. Its rows are different parts of the sample, and end in padding.
pub fn of_encoder(folder: PathBuf, settings: TextSettings) -> BuiltIn {
    Arc::new(move |functions: &[Function]| {
        let function = &functions[0];
        let Some(&[rows, length]) = function.arguments().next().map(|input| &function.ty(input).shape[..])
        else {
            return Ok(Vec::new());
        };
        let tokenizer = Tokenizer::load(&folder)?;
        let paragraphs = SAMPLE.split("\n\n").cycle();
        let mut texts = Vec::new();
        for row in 0..rows {
            let text: Vec<_> = paragraphs.clone().skip(row).take(length / 16 + 1).collect();
            let mut truncation = settings.truncation();
            truncation.max_tokens = length - length / 4;
            texts.push(tokenizer.encode_within(&text.join("\n"), truncation)?.0);
        }
        let token = |at: usize| texts[at / length].get(at % length).copied();
        let argument = |input| {
            let element = |at| match function[input].name.as_str() {
                TOKENS => f64::from(token(at).unwrap_or(settings.padding_token)),
                MASK => f64::from(token(at).is_some()),
                _ => 0.0,
            };
            Tensor::from_numbers(function.ty(input).clone(), (0..rows * length).map(element))
        };
        Ok(vec![Trial::new(vec![Invocation::new(function.arguments().map(argument).collect())])])
    })
}
