//! Puts what the model generates into the form of a response: a list of items, and the events that build it.

use anekit::{Generation, Logprob, Piece, ToolCall};
use serde_json::{Value, json};

use crate::fields::Fields;
use crate::generating::{Format, Totals, event, is_cut_short, logprobs, new_id};
use crate::reply::{ApiError, now, with_warnings};

pub struct Response {
    /// The response so far, but for its items.
    body: Value,
    finished: Vec<Value>,
    open: Option<Writing>,
    /// Those whose text has yet to come.
    logprobs: Vec<Logprob>,
    unsent: String,
    events: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Message,
    Reasoning,
}

/// An item whose one part of text is being written.
struct Writing {
    kind: Kind,
    id: String,
    text: String,
    logprobs: Vec<Logprob>,
}

impl Writing {
    fn new(kind: Kind) -> Self {
        let id = new_id(if kind == Kind::Message { "msg_" } else { "rs_" });
        Self { kind, id, text: String::new(), logprobs: Vec::new() }
    }

    fn part_type(&self) -> &'static str {
        if self.kind == Kind::Message { "output_text" } else { "reasoning_text" }
    }

    fn part(&self) -> Value {
        let mut part = json!({"type": self.part_type(), "text": self.text});
        if self.kind == Kind::Message {
            part["annotations"] = json!([]);
            part["logprobs"] = logprobs::objects(&self.logprobs);
        }
        part
    }

    fn item(&self, status: &str, parts: &[Value]) -> Value {
        match self.kind {
            Kind::Message => {
                json!({"type": "message", "id": self.id, "status": status, "role": "assistant", "content": parts})
            }
            Kind::Reasoning => {
                json!({"type": "reasoning", "id": self.id, "status": status, "summary": [], "content": parts})
            }
        }
    }

    /// The fields of an event about its text.
    fn news(&self, key: &str, text: &str, logprobs: &[Logprob]) -> Value {
        let mut news = json!({"item_id": self.id, "content_index": 0, key: text});
        if self.kind == Kind::Message {
            news["logprobs"] = logprobs::objects(logprobs);
        }
        news
    }
}

impl Response {
    /// A response repeats much of its `request`.
    pub fn new(model: &str, request: &Fields) -> Self {
        let mut body = json!({
            "id": new_id("resp_"),
            "object": "response",
            "created_at": now(),
            "model": model,
            "status": "in_progress",
            "error": null,
            "incomplete_details": null,
            "previous_response_id": null,
            "store": false,
            "truncation": "disabled",
        });
        let defaults = json!({
            "instructions": null,
            "max_output_tokens": null,
            "metadata": {},
            "parallel_tool_calls": true,
            "reasoning": null,
            "temperature": null,
            "text": {"format": {"type": "text"}},
            "tool_choice": "auto",
            "tools": [],
            "top_p": null,
        });
        for (name, default) in defaults.as_object().into_iter().flatten() {
            let given = request.peek(name);
            body[name] = if given.is_null() { default } else { given }.clone();
        }
        for tool in body["tools"].as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
            for always_present in ["parameters", "strict"] {
                tool.entry(always_present).or_insert(Value::Null);
            }
        }
        let finished = Vec::new();
        let mut response =
            Self { body, finished, open: None, logprobs: Vec::new(), unsent: String::new(), events: 0 };
        response.emit_state("created");
        response.emit_state("in_progress");
        response
    }

    fn emit(&mut self, name: &str, mut fields: Value) {
        let name = format!("response.{name}");
        fields["type"] = name.as_str().into();
        fields["sequence_number"] = self.events.into();
        self.events += 1;
        self.unsent += &format!("event: {name}\n{}", event(fields));
    }

    fn emit_state(&mut self, name: &str) {
        self.emit(name, json!({"response": self.state()}));
    }

    /// An event about the item that is being made.
    fn emit_about_item(&mut self, name: &str, mut fields: Value) {
        fields["output_index"] = self.finished.len().into();
        self.emit(name, fields);
    }

    fn state(&self) -> Value {
        let mut state = self.body.clone();
        state["output"] = self.finished.clone().into();
        state
    }

    fn write(&mut self, kind: Kind, text: &str) {
        let mut writing = match self.open.take_if(|open| open.kind == kind) {
            Some(writing) => writing,
            None => self.begin(kind),
        };
        let logprobs = std::mem::take(&mut self.logprobs);
        self.emit_about_item(
            &format!("{}.delta", writing.part_type()),
            writing.news("delta", text, &logprobs),
        );
        writing.text += text;
        writing.logprobs.extend(logprobs);
        self.open = Some(writing);
    }

    fn begin(&mut self, kind: Kind) -> Writing {
        self.close("completed");
        let writing = Writing::new(kind);
        self.emit_about_item("output_item.added", json!({"item": writing.item("in_progress", &[])}));
        self.emit_part("content_part.added", &writing);
        writing
    }

    fn emit_part(&mut self, name: &str, writing: &Writing) {
        self.emit_about_item(
            name,
            json!({"item_id": writing.id, "content_index": 0, "part": writing.part()}),
        );
    }

    fn close(&mut self, status: &str) {
        let Some(writing) = self.open.take() else { return };
        let whole = writing.news("text", &writing.text, &writing.logprobs);
        self.emit_about_item(&format!("{}.done", writing.part_type()), whole);
        self.emit_part("content_part.done", &writing);
        self.finish_item(writing.item(status, &[writing.part()]));
    }

    fn finish_item(&mut self, item: Value) {
        self.emit_about_item("output_item.done", json!({"item": item}));
        self.finished.push(item);
    }

    fn call(&mut self, call: &ToolCall) {
        self.close("completed");
        self.logprobs.clear();
        let id = new_id("fc_");
        let item = |status: &str, arguments: &str| {
            json!({
                "type": "function_call",
                "id": id,
                "status": status,
                "call_id": call.id,
                "name": call.name,
                "arguments": arguments,
            })
        };
        self.emit_about_item("output_item.added", json!({"item": item("in_progress", "")}));
        self.emit_about_item(
            "function_call_arguments.delta",
            json!({"item_id": id, "delta": call.arguments}),
        );
        let whole = json!({"item_id": id, "name": call.name, "arguments": call.arguments});
        self.emit_about_item("function_call_arguments.done", whole);
        self.finish_item(item("completed", &call.arguments));
    }

    fn add_totals(&mut self, totals: &Totals) {
        self.body["usage"] = json!({
            "input_tokens": totals.prompt_tokens,
            // No token is written to a cache at a price.
            "input_tokens_details": {"cached_tokens": totals.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": totals.output_tokens,
            "output_tokens_details": {"reasoning_tokens": totals.reasoning_tokens},
            "total_tokens": totals.prompt_tokens + totals.output_tokens,
        });
        self.body = with_warnings(self.body.take(), &totals.warnings);
    }
}

impl Format for Response {
    fn add(&mut self, piece: Piece) -> String {
        match piece {
            Piece::Text(text) => self.write(Kind::Message, &text),
            Piece::Reasoning(text) => self.write(Kind::Reasoning, &text),
            Piece::ToolCall(call) => self.call(&call),
            Piece::Logprob(logprob) => self.logprobs.push(logprob),
            _ => {}
        }
        std::mem::take(&mut self.unsent)
    }

    fn end_choice(&mut self, generation: &Generation) -> String {
        let status = if is_cut_short(generation) { "incomplete" } else { "completed" };
        if self.finished.is_empty() && self.open.is_none() {
            self.open = Some(self.begin(Kind::Message));
        }
        if let Some(writing) = &mut self.open {
            writing.logprobs.append(&mut self.logprobs);
        }
        self.close(status);
        self.body["status"] = status.into();
        if is_cut_short(generation) {
            self.body["incomplete_details"] = json!({"reason": "max_output_tokens"});
        } else {
            self.body["completed_at"] = now().into();
        }
        std::mem::take(&mut self.unsent)
    }

    fn end_stream(&mut self, totals: &Totals) -> String {
        self.add_totals(totals);
        self.emit_state(if self.body["status"] == "completed" { "completed" } else { "incomplete" });
        std::mem::take(&mut self.unsent)
    }

    fn fail(&mut self, error: &ApiError) -> String {
        self.close("incomplete");
        self.body["status"] = "failed".into();
        self.body["error"] = json!({"code": "server_error", "message": error.body()["error"]["message"]});
        self.emit_state("failed");
        std::mem::take(&mut self.unsent)
    }

    fn whole(&mut self, totals: &Totals) -> Value {
        self.add_totals(totals);
        self.state()
    }
}
