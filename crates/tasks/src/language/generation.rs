//! What a language model answers, whole and piece by piece.

use super::{Logprob, Message, ToolCall};

/// Why generation stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended its text, or its schema allowed no more.
    End,
    /// The limit on new tokens was reached.
    MaxTokens,
    /// The context is full.
    Context,
    /// The caller asked to stop.
    Stopped,
    /// The text reached a [stop sequence](super::GenerateOptions::stop).
    StopSequence,
}

/// Generated text.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Generation {
    /// The new text, without special tokens.
    pub text: String,
    /// What the model thought first, if that was [set apart](super::GenerateOptions::separate_reasoning).
    pub reasoning: String,
    /// The [tools](super::Prompt::tools) that it wants run.
    pub tool_calls: Vec<ToolCall>,
    /// The prompt's ids, after any chat template.
    pub prompt_tokens: Vec<u32>,
    /// How many of those were found in the cache.
    pub cached_tokens: usize,
    /// The new ids, including the end token if there was one.
    pub tokens: Vec<u32>,
    /// How many of those were [`reasoning`](Self::reasoning).
    pub reasoning_tokens: usize,
    /// One for each new token but the end token, if [they were wanted](super::GenerateOptions::logprobs).
    pub logprobs: Vec<Logprob>,
    /// One for each token of the prompt, if [they were wanted](super::GenerateOptions::prompt_logprobs).
    pub prompt_logprobs: Vec<Logprob>,
    /// Why there are no more.
    pub finish: Finish,
    /// Prompt tokens computed each second, not counting those found in the cache.
    pub prefill_tokens_per_s: Option<f64>,
    /// New tokens each second, after the first. `None` if there was only one.
    pub decode_tokens_per_s: Option<f64>,
    /// How many passes of the model those took. With [drafts](crate::Options::draft), a pass can yield several.
    pub decode_passes: usize,
    /// Why the engine's answer is not the CPU's, with the layer at fault. As a rule there are none.
    pub warnings: Vec<String>,
}

/// The next part of an answer that is [being made](super::LanguageModel::stream_pieces).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Piece {
    /// More of the text.
    Text(String),
    /// More of the thoughts.
    Reasoning(String),
    /// A whole call.
    ToolCall(ToolCall),
    /// A new token's, if [they are wanted](super::GenerateOptions::logprobs). It comes before that token's text.
    Logprob(Logprob),
}

impl Generation {
    /// The answer as the conversation's next message, with its thoughts and its calls.
    pub fn message(&self) -> Message {
        Message {
            reasoning: Some(self.reasoning.clone()).filter(|reasoning| !reasoning.is_empty()),
            tool_calls: self.tool_calls.clone(),
            ..Message::new("assistant", &self.text)
        }
    }

    pub(super) fn empty() -> Self {
        Self {
            text: String::new(),
            reasoning: String::new(),
            tool_calls: Vec::new(),
            prompt_tokens: Vec::new(),
            cached_tokens: 0,
            tokens: Vec::new(),
            reasoning_tokens: 0,
            logprobs: Vec::new(),
            prompt_logprobs: Vec::new(),
            finish: Finish::End,
            prefill_tokens_per_s: None,
            decode_tokens_per_s: None,
            decode_passes: 0,
            warnings: Vec::new(),
        }
    }

    pub(super) fn extend(&mut self, pieces: &[Piece]) {
        for piece in pieces {
            match piece {
                Piece::Text(text) => self.text += text,
                Piece::Reasoning(text) => self.reasoning += text,
                Piece::ToolCall(call) => self.tool_calls.push(call.clone()),
                Piece::Logprob(logprob) => self.logprobs.push(logprob.clone()),
            }
        }
    }
}
