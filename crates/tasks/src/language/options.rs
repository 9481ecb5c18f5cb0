//! What a caller can choose for one generation.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Schema;

/// Settings for one generation. Those left alone come from the model's `generation_config.json`.
#[derive(Clone, Debug)]
pub struct GenerateOptions {
    pub(super) max_tokens: usize,
    pub(super) ignore_eos: bool,
    pub(super) temperature: Option<f32>,
    pub(super) top_p: Option<f32>,
    pub(super) top_k: Option<usize>,
    pub(super) min_p: Option<f32>,
    pub(super) repetition_penalty: Option<f32>,
    pub(super) logit_bias: BTreeMap<u32, f32>,
    pub(super) seed: Option<u64>,
    pub(super) stop: Vec<String>,
    /// For presence, then for frequency.
    pub(super) penalties: [f32; 2],
    pub(super) schema: Option<Schema>,
    pub(super) separates_reasoning: bool,
    /// How many of the likeliest tokens to list, if log-probabilities are wanted at all.
    pub(super) logprobs: Option<usize>,
    pub(super) prompt_logprobs: Option<usize>,
    cancel: Option<Arc<AtomicBool>>,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self {
            max_tokens: 512,
            ignore_eos: false,
            temperature: None,
            top_p: None,
            top_k: None,
            min_p: None,
            repetition_penalty: None,
            logit_bias: BTreeMap::new(),
            seed: None,
            stop: Vec::new(),
            penalties: [0.0; 2],
            schema: None,
            separates_reasoning: false,
            logprobs: None,
            prompt_logprobs: None,
            cancel: None,
        }
    }
}

impl GenerateOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most new tokens; 512 by default.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Goes on past the model's end token.
    pub fn ignore_eos(self, ignore_eos: bool) -> Self {
        Self { ignore_eos, ..self }
    }

    /// Divides the logits before sampling; 0 always takes the likeliest token.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature: Some(temperature), ..self }
    }

    /// Samples from the fewest likeliest tokens whose probabilities add up to this.
    pub fn top_p(self, top_p: f32) -> Self {
        Self { top_p: Some(top_p), ..self }
    }

    /// Samples from this many of the likeliest tokens; 0 for all.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k: Some(top_k), ..self }
    }

    /// Samples from the tokens that are at least this share as likely as the likeliest.
    pub fn min_p(self, min_p: f32) -> Self {
        Self { min_p: Some(min_p), ..self }
    }

    /// Above 1, makes each token of the prompt and the answer less likely to come again, as in transformers.
    pub fn repetition_penalty(self, penalty: f32) -> Self {
        Self { repetition_penalty: Some(penalty), ..self }
    }

    /// Adds `bias` to a token's logit. Each call sets one token's.
    pub fn logit_bias(mut self, token: u32, bias: f32) -> Self {
        self.logit_bias.insert(token, bias);
        self
    }

    /// Makes sampling repeatable.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Ends the text just before `sequence`, which may spell a special token. Each call adds one.
    pub fn stop(mut self, sequence: impl Into<String>) -> Self {
        self.stop.push(sequence.into());
        self
    }

    /// Lowers a token's logit by `presence` once it has been generated, and by `frequency` for each time.
    pub fn penalties(self, presence: f32, frequency: f32) -> Self {
        Self { penalties: [presence, frequency], ..self }
    }

    /// Makes the text JSON that obeys `schema`, unless a limit or a stop sequence cuts it short.
    ///
    /// The model is not shown the schema, so say in the prompt what is wanted.
    pub fn schema(self, schema: Schema) -> Self {
        Self { schema: Some(schema), ..self }
    }

    /// Gives the model's thoughts as [`reasoning`](super::Generation::reasoning), and not as the start of its text.
    /// With a schema or tools, that is always done.
    pub fn separate_reasoning(self, separates_reasoning: bool) -> Self {
        Self { separates_reasoning, ..self }
    }

    /// Gives the [log-probability](super::Generation::logprobs) of each new token, and of the `top` likeliest there.
    pub fn logprobs(self, top: usize) -> Self {
        Self { logprobs: Some(top), ..self }
    }

    /// As [`logprobs`](Self::logprobs), for the prompt. None of it can then come from the cache.
    pub fn prompt_logprobs(self, top: usize) -> Self {
        Self { prompt_logprobs: Some(top), ..self }
    }

    /// Lets another thread end the generation, even within a long prompt, by setting `flag`.
    pub fn cancel_on(self, flag: Arc<AtomicBool>) -> Self {
        Self { cancel: Some(flag), ..self }
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.cancel.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed))
    }
}
