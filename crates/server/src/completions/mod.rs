//! `/v1/chat/completions` and `/v1/completions`, whole or as server-sent events.

mod request;
mod response;
mod serving;

use std::convert::Infallible;

use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use request::CompletionRequest;
use response::{ResponseBuilder, Update, event};
pub use serving::CompletionTask;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::fields::Fields;
use crate::reply::{Reply, ok};
use crate::service::{Service, Shared};
use crate::worker::{CancelOnDrop, Worker};

pub async fn chat(State(service): Shared, body: Body) -> Reply {
    answer(&service, body, CompletionRequest::chat).await
}

pub async fn text(State(service): Shared, body: Body) -> Reply {
    answer(&service, body, CompletionRequest::text).await
}

async fn answer(service: &Service, body: Body, parse: fn(Fields) -> Reply<CompletionRequest>) -> Reply {
    let mut fields = Fields::read(body, service.max_body).await?;
    let name = fields.text("model")?;
    let worker = Worker::named(service.language.as_ref(), name, "`anekit serve --model MODEL`")?;
    let mut request = parse(fields)?;
    let is_streamed = request.is_streamed;
    let response = ResponseBuilder::new(&request, &worker.name);

    let cancel = CancelOnDrop::default();
    request.options = request.options.cancel_on(cancel.flag());
    // Unbounded, so that a slow reader never holds up the model. The context bounds what goes into it.
    let (sender, updates) = unbounded_channel();
    worker.submit(&cancel, CompletionTask { request, updates: sender, started: 0 })?;

    let completion = Completion { response, updates, _cancel: cancel };
    if is_streamed { completion.stream().await } else { completion.collect().await }
}

/// A request that the model has accepted. It is dropped, and so cancelled, when the client leaves.
struct Completion {
    response: ResponseBuilder,
    updates: UnboundedReceiver<Update>,
    _cancel: CancelOnDrop,
}

impl Completion {
    async fn collect(mut self) -> Reply {
        let mut choices = Vec::new();
        while !self.response.is_complete() {
            choices.extend(self.response.advance(self.updates.recv().await)?);
        }
        ok(self.response.envelope(choices, true))
    }

    async fn stream(mut self) -> Reply {
        // The status is sent with the first event, so an error before it is an ordinary response.
        let first = self.next_events().await?;
        let rest = stream::unfold(Some(self), async |completion| {
            let mut completion = completion?;
            if completion.response.is_complete() {
                return None;
            }
            match completion.next_events().await {
                Ok(events) => Some((events, Some(completion))),
                Err(error) => Some((event(error.body()), None)),
            }
        });
        let events = stream::iter([first]).chain(rest).map(Ok::<_, Infallible>);
        let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
        Ok((headers, Body::from_stream(events)).into_response())
    }

    async fn next_events(&mut self) -> Reply<String> {
        let choice = self.response.advance(self.updates.recv().await)?;
        Ok(self.response.events(choice))
    }
}
