//! Puts what the model generates into OpenAI's format.

use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};

use anekit::{Finish, Generation};
use serde_json::{Value, json};

use super::request::CompletionRequest;
use crate::reply::{ApiError, Reply, now, with_warnings};

/// What the model's thread tells the client's task.
pub enum Update {
    Text(String),
    /// The end of one choice.
    Ended(Box<Generation>),
    Failed(ApiError),
}

/// Counts of tokens.
#[derive(Default)]
struct Usage {
    prompt: usize,
    cached: usize,
    completion: usize,
}

pub struct ResponseBuilder {
    /// The fields that every event repeats.
    head: Value,
    is_chat: bool,
    is_streamed: bool,
    streams_usage: bool,
    answers_each: usize,
    choices: usize,
    /// The choice being made.
    index: usize,
    /// Its text so far, or `None` before its first piece.
    text: Option<String>,
    usage: Usage,
    warnings: Vec<String>,
}

impl ResponseBuilder {
    pub fn new(request: &CompletionRequest, model: &str) -> Self {
        let &CompletionRequest { is_chat, is_streamed, streams_usage, answers_each, .. } = request;
        let prefix = if is_chat { "chatcmpl" } else { "cmpl" };
        let object = if !is_chat {
            "text_completion"
        } else if is_streamed {
            "chat.completion.chunk"
        } else {
            "chat.completion"
        };
        let id = format!("{prefix}-{:016x}", RandomState::new().hash_one(0));
        Self {
            head: json!({"id": id, "object": object, "created": now(), "model": model}),
            is_chat,
            is_streamed,
            streams_usage,
            answers_each,
            choices: request.prompts.len() * answers_each,
            index: 0,
            text: None,
            usage: Usage::default(),
            warnings: Vec::new(),
        }
    }

    pub fn is_complete(&self) -> bool {
        self.index == self.choices
    }

    /// Takes in an update, and gives the entry of `choices` that reports it, if there is one.
    pub fn advance(&mut self, update: Option<Update>) -> Reply<Option<Value>> {
        match update.ok_or_else(ApiError::lost)? {
            Update::Text(piece) => Ok(self.add_text(&piece)),
            Update::Ended(generation) => Ok(Some(self.end_choice(&generation))),
            Update::Failed(error) => Err(error),
        }
    }

    fn add_text(&mut self, piece: &str) -> Option<Value> {
        let choice = if self.is_streamed { Some(self.choice(piece, None)) } else { None };
        self.text.get_or_insert_default().push_str(piece);
        choice
    }

    fn end_choice(&mut self, generation: &Generation) -> Value {
        // A prompt is counted once, however many answers it has.
        if self.index.is_multiple_of(self.answers_each) {
            self.usage.prompt += generation.prompt_tokens.len();
            self.usage.cached += generation.cached_tokens;
        }
        self.usage.completion += generation.tokens.len();
        self.warnings.extend_from_slice(&generation.warnings);

        let reason = match generation.finish {
            Finish::MaxTokens | Finish::Context => "length",
            _ => "stop",
        };
        let unsent = if self.is_streamed { "" } else { self.text.as_deref().unwrap_or_default() };
        let choice = self.choice(unsent, Some(reason));
        self.index += 1;
        self.text = None;
        choice
    }

    fn choice(&self, text: &str, finish_reason: Option<&str>) -> Value {
        let mut choice = json!({"index": self.index, "logprobs": null, "finish_reason": finish_reason});
        let is_first_piece = self.text.is_none();
        if !self.is_chat {
            choice["text"] = text.into();
        } else if !self.is_streamed {
            choice["message"] = json!({"role": "assistant", "content": text});
        } else if is_first_piece {
            choice["delta"] = json!({"role": "assistant", "content": text});
        } else if text.is_empty() {
            choice["delta"] = json!({});
        } else {
            choice["delta"] = json!({"content": text});
        }
        choice
    }

    pub fn envelope(&self, choices: Vec<Value>, with_usage: bool) -> Value {
        let mut body = self.head.clone();
        body["choices"] = choices.into();
        if with_usage {
            let Usage { prompt, cached, completion } = self.usage;
            body["usage"] = json!({
                "prompt_tokens": prompt,
                "completion_tokens": completion,
                "total_tokens": prompt + completion,
                "prompt_tokens_details": {"cached_tokens": cached},
            });
        }
        with_warnings(body, &self.warnings)
    }

    /// A choice as an event, followed by the closing events if it is the last.
    pub fn events(&self, choice: Option<Value>) -> String {
        let mut events = event(self.envelope(choice.into_iter().collect(), false));
        if self.is_complete() {
            if self.streams_usage {
                events += &event(self.envelope(Vec::new(), true));
            }
            events += &event("[DONE]");
        }
        events
    }
}

/// One server-sent event.
pub fn event(data: impl Display) -> String {
    format!("data: {data}\n\n")
}
