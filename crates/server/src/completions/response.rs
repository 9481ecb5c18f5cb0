//! Puts what the model generates into the form of a completion.

use anekit::{Generation, Logprob, Piece, ToolCall};
use serde_json::{Value, json};

use crate::generating::{Format, Totals, event, finish_reason, logprobs, new_id};
use crate::reply::{ApiError, now, with_warnings};

pub struct Wishes {
    pub is_chat: bool,
    pub has_logprobs: bool,
    /// The prompt's log-probabilities come first, but only with the finished generation. So nothing is sent before.
    pub scores_prompt: bool,
}

pub struct Completion {
    /// The fields that every event repeats.
    head: Value,
    wishes: Wishes,
    is_streamed: bool,
    streams_usage: bool,
    current: Choice,
    /// The finished choices of a reply that is not streamed.
    choices: Vec<Value>,
}

#[derive(Default)]
struct Choice {
    index: usize,
    unsent: Unsent,
    has_sent_any: bool,
    sent_calls: usize,
    text_offset: usize,
}

#[derive(Default)]
struct Unsent {
    text: String,
    reasoning: String,
    calls: Vec<ToolCall>,
    logprobs: Vec<Logprob>,
}

impl Completion {
    pub fn new(model: &str, wishes: Wishes, is_streamed: bool, streams_usage: bool) -> Self {
        let id = new_id(if wishes.is_chat { "chatcmpl-" } else { "cmpl-" });
        let object = if !wishes.is_chat {
            "text_completion"
        } else if is_streamed {
            "chat.completion.chunk"
        } else {
            "chat.completion"
        };
        Self {
            head: json!({"id": id, "object": object, "created": now(), "model": model}),
            wishes,
            is_streamed,
            streams_usage,
            current: Choice::default(),
            choices: Vec::new(),
        }
    }

    /// An entry of `choices`, with all that is unsent.
    fn take_choice(&mut self, finish_reason: Option<&str>) -> Value {
        let unsent = std::mem::take(&mut self.current.unsent);
        let mut choice =
            json!({"index": self.current.index, "logprobs": null, "finish_reason": finish_reason});
        if self.wishes.has_logprobs {
            choice["logprobs"] = if self.wishes.is_chat {
                json!({"content": logprobs::objects(&unsent.logprobs), "refusal": null})
            } else {
                logprobs::columns(&unsent.logprobs, &mut self.current.text_offset)
            };
        }
        if !self.wishes.is_chat {
            choice["text"] = unsent.text.into();
        } else if self.is_streamed {
            choice["delta"] = self.delta(unsent);
        } else {
            choice["message"] = message(unsent);
        }
        choice
    }

    fn delta(&mut self, unsent: Unsent) -> Value {
        let mut delta = json!({});
        if !std::mem::replace(&mut self.current.has_sent_any, true) {
            delta["role"] = "assistant".into();
            delta["content"] = if unsent.calls.is_empty() { "".into() } else { Value::Null };
        }
        for (key, text) in [("content", unsent.text), ("reasoning_content", unsent.reasoning)] {
            if !text.is_empty() {
                delta[key] = text.into();
            }
        }
        if !unsent.calls.is_empty() {
            let numbered = |call| {
                let mut call = tool_call(call);
                call["index"] = self.current.sent_calls.into();
                self.current.sent_calls += 1;
                call
            };
            delta["tool_calls"] = unsent.calls.into_iter().map(numbered).collect();
        }
        delta
    }

    fn envelope(&self, choices: Vec<Value>) -> Value {
        let mut body = self.head.clone();
        body["choices"] = choices.into();
        body
    }

    fn with_usage(&self, choices: Vec<Value>, totals: &Totals) -> Value {
        let mut body = self.envelope(choices);
        body["usage"] = json!({
            "prompt_tokens": totals.prompt_tokens,
            "completion_tokens": totals.output_tokens,
            "total_tokens": totals.prompt_tokens + totals.output_tokens,
            "prompt_tokens_details": {"cached_tokens": totals.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": totals.reasoning_tokens},
        });
        with_warnings(body, &totals.warnings)
    }
}

impl Format for Completion {
    fn add(&mut self, piece: Piece) -> String {
        let unsent = &mut self.current.unsent;
        // A log-probability goes with the text that follows it.
        let waits = matches!(piece, Piece::Logprob(_)) || self.wishes.scores_prompt;
        match piece {
            Piece::Text(text) => unsent.text += &text,
            Piece::Reasoning(text) => unsent.reasoning += &text,
            Piece::ToolCall(call) => unsent.calls.push(call),
            Piece::Logprob(logprob) => unsent.logprobs.push(logprob),
            _ => {}
        }
        if waits || !self.is_streamed {
            return String::new();
        }
        let choice = self.take_choice(None);
        event(self.envelope(vec![choice]))
    }

    fn end_choice(&mut self, generation: &Generation) -> String {
        self.current.unsent.logprobs.splice(..0, generation.prompt_logprobs.iter().cloned());
        let choice = self.take_choice(Some(finish_reason(generation)));
        self.current = Choice { index: self.current.index + 1, ..Choice::default() };
        if self.is_streamed {
            return event(with_warnings(self.envelope(vec![choice]), &generation.warnings));
        }
        self.choices.push(choice);
        String::new()
    }

    fn end_stream(&mut self, totals: &Totals) -> String {
        let usage =
            if self.streams_usage { event(self.with_usage(Vec::new(), totals)) } else { String::new() };
        usage + &event("[DONE]")
    }

    fn fail(&mut self, error: &ApiError) -> String {
        event(error.body())
    }

    fn whole(&mut self, totals: &Totals) -> Value {
        let choices = std::mem::take(&mut self.choices);
        self.with_usage(choices, totals)
    }
}

fn message(all: Unsent) -> Value {
    let mut message = json!({"role": "assistant", "content": all.text, "refusal": null});
    if !all.reasoning.is_empty() {
        message["reasoning_content"] = all.reasoning.into();
    }
    if !all.calls.is_empty() {
        if all.text.is_empty() {
            message["content"] = Value::Null;
        }
        message["tool_calls"] = all.calls.into_iter().map(tool_call).collect();
    }
    message
}

fn tool_call(call: ToolCall) -> Value {
    json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
}
