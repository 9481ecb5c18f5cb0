//! What the routes of a language model share: a request goes to its model, and comes back whole or as events.

pub mod conversation;
pub mod logprobs;
pub mod sampling;
mod serving;

use std::convert::Infallible;
use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};

use anekit::{Finish, GenerateOptions, Generation, Piece, Prompt};
use axum::body::Body;
use axum::http::header;
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use serde_json::Value;
pub use serving::GenerationTask;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::fields::Fields;
use crate::log::Entry;
use crate::reply::{ApiError, Reply, ok};
use crate::service::Service;
use crate::worker::{CancelOnDrop, Worker};

/// What the model is to do.
pub struct Request {
    /// The field that the prompts came from.
    pub field: &'static str,
    pub prompts: Vec<Prompt>,
    pub answers_each: usize,
    /// Empty, or for each prompt what is to come before its answers.
    pub echoes: Vec<Echo>,
    pub options: GenerateOptions,
    pub seed: Option<u64>,
    pub is_streamed: bool,
}

pub enum Echo {
    Text(String),
    Ids(Vec<u32>),
}

/// What the model's thread tells the client's task. Choices are made one after another.
enum Update {
    Piece(Piece),
    Ended(Box<Generation>),
    Failed(ApiError),
}

/// The sums over a request's choices so far.
#[derive(Default)]
pub struct Totals {
    pub choices: usize,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub output_tokens: usize,
    pub reasoning_tokens: usize,
    pub warnings: Vec<String>,
}

/// One route's form of a reply. The methods that take something in give the events that report it.
pub trait Format: Send + 'static {
    fn add(&mut self, piece: Piece) -> String;
    fn end_choice(&mut self, generation: &Generation) -> String;
    fn end_stream(&mut self, totals: &Totals) -> String;
    fn fail(&mut self, error: &ApiError) -> String;
    /// The reply to a request that is not streamed.
    fn whole(&mut self, totals: &Totals) -> Value;
}

/// What a route's parser is told of the server.
pub struct Served {
    pub model: String,
    pub thinking: Option<bool>,
}

pub async fn answer<F: Format>(
    service: &Service,
    entry: Entry,
    body: Body,
    parse: fn(Fields, &Served) -> Reply<(Request, F)>,
) -> Reply {
    let mut fields = Fields::read(body, service.max_body).await?;
    let worker = Worker::named(&service.language, fields.text("model")?, "`anekit serve --model MODEL`")?;
    entry.set("model", &worker.name);
    let served = Served { model: worker.name.clone(), thinking: service.thinking };
    // Checking a large schema takes long enough to hold up the other streams.
    let parsed = tokio::task::spawn_blocking(move || parse(fields, &served)).await;
    let (mut request, format) = parsed.map_err(|_| ApiError::lost())??;

    let cancel = CancelOnDrop::default();
    request.options = request.options.cancel_on(cancel.flag());
    let Request { is_streamed, answers_each, .. } = request;
    let choices = request.prompts.len() * answers_each;
    // Unbounded, so that a slow reader never holds up the model. The context bounds what goes into it.
    let (sender, updates) = unbounded_channel();
    worker.submit(&cancel, GenerationTask::new(request, sender))?;

    let totals = Totals::default();
    let accepted = Accepted { format, updates, choices, answers_each, totals, entry, _cancel: cancel };
    if is_streamed { accepted.stream().await } else { accepted.collect().await }
}

/// A request that the model has taken on. It is dropped, and so cancelled, when the client leaves.
struct Accepted<F> {
    format: F,
    updates: UnboundedReceiver<Update>,
    choices: usize,
    answers_each: usize,
    totals: Totals,
    entry: Entry,
    _cancel: CancelOnDrop,
}

impl<F: Format> Accepted<F> {
    fn is_complete(&self) -> bool {
        self.totals.choices == self.choices
    }

    async fn collect(mut self) -> Reply {
        while !self.is_complete() {
            self.advance().await?;
        }
        ok(self.format.whole(&self.totals))
    }

    async fn stream(mut self) -> Reply {
        // The status is sent with the first event, so an error before it is an ordinary response.
        let first = self.next_events().await?;
        let rest = stream::unfold(Some(self), async |accepted| {
            let mut accepted = accepted.filter(|accepted| !accepted.is_complete())?;
            match accepted.next_events().await {
                Ok(events) => Some((events, Some(accepted))),
                Err(error) => Some((accepted.format.fail(&error), None)),
            }
        });
        let events = stream::iter([first]).chain(rest).map(Ok::<_, Infallible>);
        let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
        Ok((headers, Body::from_stream(events)).into_response())
    }

    async fn next_events(&mut self) -> Reply<String> {
        let mut events = String::new();
        while events.is_empty() && !self.is_complete() {
            events = self.advance().await?;
        }
        if self.is_complete() {
            events += &self.format.end_stream(&self.totals);
        }
        Ok(events)
    }

    async fn advance(&mut self) -> Reply<String> {
        self.entry.set("finish", "client_left");
        match self.updates.recv().await.unwrap_or_else(|| Update::Failed(ApiError::lost())) {
            Update::Piece(piece) => Ok(self.format.add(piece)),
            Update::Ended(generation) => {
                self.count(&generation);
                Ok(self.format.end_choice(&generation))
            }
            Update::Failed(error) => {
                self.entry.set("finish", "error");
                Err(error)
            }
        }
    }

    fn count(&mut self, generation: &Generation) {
        let totals = &mut self.totals;
        // A prompt is counted once, however many answers it has.
        if totals.choices.is_multiple_of(self.answers_each) {
            totals.prompt_tokens += generation.prompt_tokens.len();
            totals.cached_tokens += generation.cached_tokens;
        }
        totals.choices += 1;
        totals.output_tokens += generation.tokens.len();
        totals.reasoning_tokens += generation.reasoning_tokens;
        totals.warnings.extend_from_slice(&generation.warnings);

        self.entry.set("finish", finish_reason(generation));
        self.entry.set("prompt_tokens", totals.prompt_tokens);
        self.entry.set("cached_tokens", totals.cached_tokens);
        self.entry.set("output_tokens", totals.output_tokens);
    }
}

pub fn is_cut_short(generation: &Generation) -> bool {
    matches!(generation.finish, Finish::MaxTokens | Finish::Context)
}

pub fn finish_reason(generation: &Generation) -> &'static str {
    if is_cut_short(generation) {
        "length"
    } else if generation.tool_calls.is_empty() {
        "stop"
    } else {
        "tool_calls"
    }
}

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", RandomState::new().hash_one(0))
}

/// One server-sent event.
pub fn event(data: impl Display) -> String {
    format!("data: {data}\n\n")
}
