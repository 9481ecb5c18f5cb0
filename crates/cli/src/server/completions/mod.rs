//! `/v1/chat/completions` and `/v1/completions`, whole or as server-sent events.

mod request;

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::ops::ControlFlow;

use anekit::{Finish, GenerateOptions, Generation, LanguageModel};
use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use request::Asked;
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::fields::Fields;
use super::reply::{Refusal, Reply, now, ok};
use super::worker::{Interest, Worker};
use super::{Server, Shared};
use crate::settings::given;

pub async fn chat(State(server): Shared, body: Body) -> Reply {
    answer(&server, body, Asked::chat).await
}

pub async fn text(State(server): Shared, body: Body) -> Reply {
    answer(&server, body, Asked::text).await
}

/// What the model's thread tells the client's task.
enum Update {
    Text(String),
    /// The end of one choice.
    Ended(Box<Generation>),
    Failed(Refusal),
}

/// The channel is unbounded, so a slow reader never holds up the model. The context bounds what goes into it.
fn generate(
    model: &mut LanguageModel,
    asked: &Asked,
    options: &GenerateOptions,
    updates: &UnboundedSender<Update>,
) -> Reply<()> {
    // Whatever can be refused is refused before a stream has begun.
    for (prompt, _) in &asked.prompts {
        let context = model.context();
        let tokens = model.count_tokens(prompt)?;
        if tokens.is_none_or(|tokens| tokens > context) {
            let count = tokens.map_or("far too many".into(), |tokens| tokens.to_string());
            let problem = format!(
                "has {count} tokens, but the context holds {context}; shorten it, or raise --context"
            );
            return Err(Refusal::field(if asked.is_chat { "messages" } else { "prompt" }, problem)
                .code("context_length_exceeded"));
        }
    }
    let send = |update| {
        if updates.send(update).is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    for (prompt, echo) in &asked.prompts {
        for answer in 0..asked.answers_each as u64 {
            let options = given(
                options.clone(),
                asked.seed.map(|seed| seed.wrapping_add(answer)),
                GenerateOptions::seed,
            );
            if !echo.is_empty() {
                let _ = send(Update::Text(echo.clone()));
            }
            let generation = model.stream(prompt, &options, |text| send(Update::Text(text.into())))?;
            if send(Update::Ended(generation.into())).is_break() {
                return Ok(());
            }
        }
    }
    Ok(())
}

async fn answer(server: &Server, body: Body, parse: fn(Fields) -> Reply<Asked>) -> Reply {
    let mut fields = Fields::read(body, server.max_body).await?;
    let worker = Worker::named(&server.language, fields.text("model")?, "--model MODEL")?;
    let asked = parse(fields)?;
    let mut progress = Progress::new(&asked, &worker.name);
    let (interest, (sender, mut updates)) = (Interest::default(), unbounded_channel());
    let options = asked.options.clone().cancel_on(interest.0.clone());
    worker.submit(&interest, move |model| {
        if let Err(refusal) = generate(model, &asked, &options, &sender) {
            let _ = sender.send(Update::Failed(refusal));
        }
    })?;

    let mut choices = Vec::new();
    while !progress.is_complete() {
        let choice = progress.advance(updates.recv().await)?;
        if !progress.is_streamed {
            choices.extend(choice);
            continue;
        }
        // The status is sent with the first event, so an error before it is an ordinary response.
        let first = progress.events(choice);
        let rest = futures_util::stream::unfold(Some((progress, updates, interest)), async |state| {
            let (mut progress, mut updates, interest) =
                state.filter(|(progress, ..)| !progress.is_complete())?;
            Some(match progress.advance(updates.recv().await) {
                Ok(choice) => (progress.events(choice), Some((progress, updates, interest))),
                Err(refusal) => (format!("data: {}\n\n", refusal.body()), None),
            })
        });
        let events = futures_util::StreamExt::chain(futures_util::stream::iter([first]), rest);
        let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
        return Ok((headers, Body::from_stream(futures_util::StreamExt::map(events, Ok::<_, Infallible>)))
            .into_response());
    }
    ok(progress.envelope(choices, true))
}

/// How far a request has come, and how to say so in OpenAI's format.
struct Progress {
    head: Value,
    is_chat: bool,
    is_streamed: bool,
    streams_usage: bool,
    answers_each: usize,
    choices: usize,
    /// The choice being made, and its text so far.
    index: usize,
    text: Option<String>,
    /// Prompt tokens, cached tokens and new tokens.
    usage: [usize; 3],
}

impl Progress {
    fn new(asked: &Asked, model: &str) -> Self {
        let &Asked { is_chat, is_streamed, streams_usage, answers_each, .. } = asked;
        let (prefix, object) = match (is_chat, is_streamed) {
            (true, true) => ("chatcmpl", "chat.completion.chunk"),
            (true, false) => ("chatcmpl", "chat.completion"),
            (false, _) => ("cmpl", "text_completion"),
        };
        let id = format!("{prefix}-{:016x}", RandomState::new().hash_one(0));
        let head = json!({"id": id, "object": object, "created": now(), "model": model});
        Self {
            head,
            is_chat,
            is_streamed,
            streams_usage,
            answers_each,
            choices: asked.prompts.len() * answers_each,
            index: 0,
            text: None,
            usage: [0; 3],
        }
    }

    fn is_complete(&self) -> bool {
        self.index == self.choices
    }

    /// Takes in an update, and gives the entry of `choices` that reports it, if there is one.
    fn advance(&mut self, update: Option<Update>) -> Reply<Option<Value>> {
        let (index, is_first) = (self.index, self.text.is_none());
        let (text, reason) = match update.ok_or_else(Refusal::lost)? {
            Update::Failed(refusal) => return Err(refusal),
            Update::Text(piece) => {
                self.text.get_or_insert_default().push_str(&piece);
                if !self.is_streamed {
                    return Ok(None);
                }
                (piece, None)
            }
            Update::Ended(generation) => {
                if index.is_multiple_of(self.answers_each) {
                    self.usage[0] += generation.prompt_tokens.len();
                    self.usage[1] += generation.cached_tokens;
                }
                self.usage[2] += generation.tokens.len();
                self.index += 1;
                let is_cut = matches!(generation.finish, Finish::MaxTokens | Finish::Context);
                (
                    self.text.take().filter(|_| !self.is_streamed).unwrap_or_default(),
                    Some(if is_cut { "length" } else { "stop" }),
                )
            }
        };
        let mut choice = json!({"index": index, "logprobs": null, "finish_reason": reason});
        match (self.is_chat, self.is_streamed) {
            (false, _) => choice["text"] = text.into(),
            (true, false) => choice["message"] = json!({"role": "assistant", "content": text}),
            (true, true) if is_first => choice["delta"] = json!({"role": "assistant", "content": text}),
            (true, true) => {
                choice["delta"] = if text.is_empty() { json!({}) } else { json!({"content": text}) }
            }
        }
        Ok(Some(choice))
    }

    fn envelope(&self, choices: Vec<Value>, with_usage: bool) -> Value {
        let (mut body, [prompt, cached, new]) = (self.head.clone(), self.usage);
        body["choices"] = choices.into();
        if with_usage {
            body["usage"] = json!({
                "prompt_tokens": prompt,
                "completion_tokens": new,
                "total_tokens": prompt + new,
                "prompt_tokens_details": {"cached_tokens": cached},
            });
        }
        body
    }

    /// A choice as an event, followed by the closing events if it is the last.
    fn events(&self, choice: Option<Value>) -> String {
        let mut events = format!("data: {}\n\n", self.envelope(choice.into_iter().collect(), false));
        if self.is_complete() && self.streams_usage {
            events += &format!("data: {}\n\n", self.envelope(Vec::new(), true));
        }
        if self.is_complete() { events + "data: [DONE]\n\n" } else { events }
    }
}
