//! How likely a model found each token, before any setting of the sampler changed that.

use anekit_mil::Result;
use anekit_models::Tokenizer;

/// A token and its probability.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprob {
    /// The token's id.
    pub token: u32,
    /// What it stands for, which may be part of a character. A special token has its spelling.
    pub bytes: Vec<u8>,
    /// The natural logarithm of its probability. It is NaN for a prompt's first token, which nothing predicts.
    pub logprob: f32,
    /// The likeliest tokens at its place, the likeliest first. Their own lists are empty.
    pub top: Vec<Logprob>,
}

impl Logprob {
    pub(super) fn unpredicted(token: u32, tokenizer: &Tokenizer) -> Result<Self> {
        let bytes = tokenizer.token_bytes()?.get(token as usize).cloned().unwrap_or_default();
        Ok(Self { token, bytes, logprob: f32::NAN, top: Vec::new() })
    }

    pub(super) fn new(token: u32, logits: &[f32], top: usize, tokenizer: &Tokenizer) -> Result<Self> {
        let softmax = LogSoftmax::of(logits);
        let entry = |token: u32| -> Result<Self> {
            Ok(Self { logprob: softmax.at(logits[token as usize]), ..Self::unpredicted(token, tokenizer)? })
        };
        let top = highest(logits, top).into_iter().map(entry).collect::<Result<_>>()?;
        Ok(Self { top, ..entry(token)? })
    }
}

fn highest(logits: &[f32], count: usize) -> Vec<u32> {
    let highest_first = |a: &u32, b: &u32| logits[*b as usize].total_cmp(&logits[*a as usize]).then(a.cmp(b));
    let mut tokens: Vec<_> = (0..logits.len() as u32).collect();
    if count < tokens.len() {
        tokens.select_nth_unstable_by(count, highest_first);
        tokens.truncate(count);
    }
    tokens.sort_unstable_by(highest_first);
    tokens
}

struct LogSoftmax {
    largest: f32,
    /// Of the exponentials of the logits less the largest.
    log_sum: f32,
}

impl LogSoftmax {
    fn of(logits: &[f32]) -> Self {
        let largest = largest(logits);
        let sum: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
        Self { largest, log_sum: sum.ln() as f32 }
    }

    fn at(&self, logit: f32) -> f32 {
        logit - self.largest - self.log_sum
    }
}

pub fn largest(logits: &[f32]) -> f32 {
    logits.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

pub fn log_probability(logits: &[f32], token: u32) -> f32 {
    LogSoftmax::of(logits).at(logits[token as usize])
}
