//! The calls on which a model that reads text is tried before a user gives it any.

use std::path::PathBuf;
use std::sync::Arc;

use anekit_mil::module::{BuiltIn, Invocation, Trial};
use anekit_mil::{Function, Result, Tensor};
use anekit_models::Tokenizer;
use anekit_models::encoder::{MASK, TOKENS, TextSettings};

use super::Ladder;

/// A little of many kinds of text, which shows where in each layer a model's signal is strong.
pub const SAMPLE: &str = include_str!("sample.txt");
/// When a plan is compared with the CPU, it reads so many tokens of a prompt and decodes these many more, ...
const PROMPT: usize = 64;
const DECODED: usize = 4;
/// ... unless that would take the simulator more multiply-adds than this. Then it only decodes, in two passes.
const MOST_SIMULATED: usize = 20 << 30;
/// The CPU reads as many chunks of the built-in text as take it this many, and at least one.
const MOST_READ: usize = 200 << 30;

/// Turns a language model's tokens into calls of its buckets.
pub struct Reader {
    pub ladder: Ladder,
    pub context: usize,
    pub token_macs: usize,
    pub adapter_values: Vec<Tensor>,
}

impl Reader {
    /// As generation reads: all but the last `decoded` tokens in chunks, and those in passes of decoding. They must fit
    /// the context.
    pub fn calls(&self, tokens: &[u32], decoded: usize) -> Vec<Invocation> {
        let ladder = &self.ladder;
        let rung = ladder.rung_at(0, tokens.len());
        let [prefill, decode] = Ladder::entries(rung);
        let prompt = tokens.len() - decoded;
        let stages = [
            (prefill, 0..prompt, ladder.rungs[rung].prefill_rows),
            (decode, prompt..tokens.len(), ladder.decode_rows),
        ];
        let mut calls = Vec::new();
        for (entry, positions, width) in stages {
            for start in positions.clone().step_by(width) {
                let end = positions.end.min(start + width);
                let text = ladder.inputs_alone(rung, &tokens[..end], start, width);
                let arguments = [&text[..], &self.adapter_values].concat();
                calls.push(Invocation { entry, arguments, rows: Some(end - start) });
            }
        }
        calls
    }

    /// The start of a text is compared with the CPU, and all of it gives ranges.
    pub fn trials(&self, tokens: &[u32]) -> Vec<Trial> {
        let start = |count: usize| &tokens[..tokens.len().min(self.context).min(count)];
        let (compared, decoded) = if self.token_macs * self.ladder.rungs[0].prefill_rows <= MOST_SIMULATED {
            let compared = start(PROMPT + DECODED);
            (compared, DECODED.min(compared.len() / 2))
        } else {
            let compared = start(2 * self.ladder.decode_rows);
            (compared, compared.len())
        };
        let mut trials = vec![Trial::new(self.calls(compared, decoded))];
        if compared.len() < tokens.len() {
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
        let mut tokens = sample_tokens(&folder, vocabulary)?;
        let chunk = reader.ladder.rungs[0].prefill_rows;
        tokens.truncate(chunk * (MOST_READ / (chunk * reader.token_macs).max(1)).max(1));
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
