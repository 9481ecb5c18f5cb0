//! OpenAI's HTTP API over the models that were named at the start. No request can load another.
//!
//! One thread serves HTTP. Each model has a thread of its own, and takes requests from a bounded queue in turn.

mod completions;
mod connections;
mod embeddings;
mod fields;
mod reply;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use anekit::{Embedder, LanguageModel};
use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::routing::{get, post};
pub use connections::Limits;
use reply::{Refusal, Reply, ok};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
pub use worker::Worker;

use crate::console::say;
use crate::failure::{Failure, Outcome};

/// Once the work is done, how long a client that has stopped reading may hold up the exit.
const LINGER: Duration = Duration::from_secs(3);

pub struct Server {
    pub language: Option<Worker<LanguageModel>>,
    pub embedder: Option<Worker<Embedder>>,
    pub api_key: Option<String>,
    pub max_body: usize,
}

type Shared = State<Arc<Server>>;

/// Serves until SIGTERM or SIGINT, and then finishes what was accepted. A second signal ends it at once.
pub fn serve(
    server: Server,
    listener: std::net::TcpListener,
    limits: Limits,
    announce: impl FnOnce() -> Outcome,
) -> Outcome {
    let failed = |error: std::io::Error| Failure::System(format!("the server failed: {error}"));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed)?;
    let server = Arc::new(server);
    runtime.block_on(async {
        listener.set_nonblocking(true).map_err(failed)?;
        let listener = tokio::net::TcpListener::from_std(listener).map_err(failed)?;
        let (mut terminate, mut interrupt) = (
            signal(SignalKind::terminate()).map_err(failed)?,
            signal(SignalKind::interrupt()).map_err(failed)?,
        );
        let mut signalled =
            async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
        let (stop, stopped) = tokio::sync::watch::channel(());
        let serving = tokio::spawn(connections::serve(listener, router(server.clone()), limits, stopped));
        announce()?;

        signalled().await;
        say(format_args!("note: finishing {} requests before stopping", server.unfinished()));
        drop(stop);
        let idle = async {
            loop {
                tokio::time::sleep(LINGER).await;
                if server.unfinished() == 0 {
                    break tokio::time::sleep(LINGER).await;
                }
            }
        };
        tokio::select! { _ = serving => {}, () = idle => {}, () = signalled() => {} }
        Ok(())
    })
}

fn router(server: Arc<Server>) -> Router {
    let refuse = |status, what: &'static str| {
        async move |request: Request| {
            Refusal::new(status, format!("{} {} {what}", request.method(), request.uri().path()))
        }
    };
    Router::new()
        .route("/v1/chat/completions", post(completions::chat))
        .route("/v1/completions", post(completions::text))
        .route("/v1/embeddings", post(embeddings::embed))
        .route(
            "/v1/models",
            get(async |State(server): Shared| ok(json!({"object": "list", "data": server.models()}))),
        )
        .route("/v1/models/{*id}", get(model))
        .route_layer(middleware::from_fn_with_state(server.clone(), authorise))
        .route(
            "/health",
            get(async |State(server): Shared| ok(json!({"status": "ok", "requests": server.unfinished()}))),
        )
        .fallback(refuse(StatusCode::NOT_FOUND, "is not a route of this server"))
        .method_not_allowed_fallback(refuse(
            StatusCode::METHOD_NOT_ALLOWED,
            "is the wrong method for this route",
        ))
        .with_state(server)
}

impl Server {
    fn models(&self) -> Vec<Value> {
        self.language.iter().map(Worker::describe).chain(self.embedder.iter().map(Worker::describe)).collect()
    }

    fn unfinished(&self) -> usize {
        self.language.iter().map(Worker::unfinished).chain(self.embedder.iter().map(Worker::unfinished)).sum()
    }
}

async fn model(State(server): Shared, Path(id): Path<String>) -> Reply {
    server
        .models()
        .into_iter()
        .find(|model| model["id"] == id)
        .map_or_else(|| Err(Refusal::no_model(&id, "GET /v1/models lists them")), ok)
}

async fn authorise(State(server): Shared, request: Request, next: Next) -> Reply {
    if let Some(key) = &server.api_key {
        let given = request
            .headers()
            .get(header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '));
        let given = given
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map_or("", |(_, token)| token.trim());
        // Every byte is compared, so that the time taken tells nothing of the key.
        let difference = key
            .bytes()
            .zip(given.bytes())
            .fold(key.len() ^ given.len(), |sum, (a, b)| std::hint::black_box(sum | usize::from(a ^ b)));
        if difference != 0 {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
            return Err(Refusal::new(StatusCode::UNAUTHORIZED, message).code("invalid_api_key"));
        }
    }
    Ok(next.run(request).await)
}
