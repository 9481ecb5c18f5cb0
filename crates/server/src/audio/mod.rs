//! `/v1/audio/transcriptions` and `/v1/audio/translations`.

mod form;
mod response;

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};

use anekit::{Audio, TranscribeOptions, Transcriber, Transcript};
use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use response::Format;
use serde_json::json;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use crate::fields::Fields;
use crate::log::Entry;
use crate::reply::{ApiError, Reply};
use crate::service::{Service, Shared};
use crate::worker::{CancelOnDrop, Worker};

/// OpenAI's own name for the model, which many programs send whatever is served.
const USUAL_NAME: &str = "whisper-1";

#[derive(Clone, Copy, PartialEq)]
enum Task {
    Transcribe,
    Translate,
}

enum Update {
    /// What a window has added to the text.
    Text(String),
    Done(Transcript),
}

/// A request that the model's thread has been given.
struct Accepted {
    updates: UnboundedReceiver<anekit::Result<Update>>,
    entry: Entry,
    _cancel: CancelOnDrop,
}

pub async fn transcribe(
    State(service): Shared,
    Extension(entry): Extension<Entry>,
    headers: HeaderMap,
    body: Body,
) -> Reply {
    answer(Task::Transcribe, &service, entry, &headers, body).await
}

pub async fn translate(
    State(service): Shared,
    Extension(entry): Extension<Entry>,
    headers: HeaderMap,
    body: Body,
) -> Reply {
    answer(Task::Translate, &service, entry, &headers, body).await
}

async fn answer(task: Task, service: &Service, entry: Entry, headers: &HeaderMap, body: Body) -> Reply {
    let (file, mut fields) = form::read(headers, body, service.max_upload).await?;
    let name = fields.text("model")?.filter(|name| name != USUAL_NAME);
    let worker = Worker::named(service.transcriber.as_slice(), name, "`anekit serve --transcribe MODEL`")?;
    entry.set("model", &worker.name);
    let format = fields.get("response_format", "json, text, srt, vtt or verbose_json", Format::parse)?;
    let format = format.unwrap_or(Format::Json);
    let is_streamed = fields.flag("stream")?;
    if is_streamed && !matches!(format, Format::Json | Format::Text) {
        return Err(fields.refuse("stream", "only gives text; drop it, or `response_format`"));
    }
    let options = options(task, fields)?;

    let cancel = CancelOnDrop::default();
    let is_cancelled = cancel.flag();
    let (sender, updates) = mpsc::unbounded_channel();
    let turn = move |model: &mut Transcriber| {
        let done = work(model, file, &options, &sender, &is_cancelled);
        let _ = sender.send(done.map(Update::Done));
    };
    worker.submit(&cancel, Box::new(turn))?;
    let mut accepted = Accepted { updates, entry, _cancel: cancel };
    if is_streamed {
        return accepted.stream().await;
    }
    loop {
        if let Update::Done(transcript) = accepted.next().await? {
            return format.respond(task, &transcript);
        }
    }
}

fn options(task: Task, mut fields: Fields) -> Reply<TranscribeOptions> {
    let mut options = TranscribeOptions::new()
        .prompt(fields.text("prompt")?.unwrap_or_default())
        .temperature(fields.number("temperature", 0.0..=1.0)?.unwrap_or(0.0));
    if task == Task::Translate {
        options = options.translate(true);
    }
    if let Some(language) = fields.text("language")? {
        options = options.language(language);
    }
    let granularities = fields.texts("timestamp_granularities", 2)?;
    if granularities.iter().any(|granularity| granularity != "segment") {
        let error =
            fields.refuse("timestamp_granularities", "can only be `segment`, since words are not timed");
        return Err(error.code("unsupported_parameter"));
    }
    fields.unused("chunking_strategy", &[json!("auto")])?;
    fields.finish()?;
    Ok(options)
}

/// Runs on the model's thread, which also decodes the file.
fn work(
    model: &mut Transcriber,
    file: Vec<u8>,
    options: &TranscribeOptions,
    updates: &UnboundedSender<anekit::Result<Update>>,
    is_cancelled: &AtomicBool,
) -> anekit::Result<Transcript> {
    let mut transcription = model.start(Audio::from_bytes("`file`", file)?, options)?;
    let mut sent = 0;
    while !is_cancelled.load(Ordering::Relaxed) && transcription.advance()?.is_some() {
        let text = &transcription.transcript().text;
        if text.len() > sent {
            let _ = updates.send(Ok(Update::Text(text[sent..].into())));
            sent = text.len();
        }
    }
    Ok(transcription.into_transcript())
}

impl Accepted {
    async fn next(&mut self) -> Reply<Update> {
        let update = self.updates.recv().await.ok_or_else(ApiError::lost)??;
        if let Update::Done(transcript) = &update {
            self.entry.set("audio_seconds", transcript.duration);
        }
        Ok(update)
    }

    /// The status waits for the first update, so that a file which cannot be read gets an error's.
    async fn stream(mut self) -> Reply {
        let first = self.next().await?;
        let open = matches!(first, Update::Text(_)).then_some(self);
        let rest = stream::unfold(open, async |accepted| {
            let mut accepted = accepted?;
            let update = accepted.next().await;
            let is_open = matches!(update, Ok(Update::Text(_)));
            Some((update, is_open.then_some(accepted)))
        });
        let events =
            stream::iter([Ok(first)]).chain(rest).map(|update| Ok::<_, Infallible>(response::event(update)));
        let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
        Ok((headers, Body::from_stream(events)).into_response())
    }
}
