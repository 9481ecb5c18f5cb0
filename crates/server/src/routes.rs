//! The table of routes, and those that run no model.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Router, middleware};
use serde_json::json;

use crate::browser::{self, Browsers};
use crate::log::{self, Log};
use crate::reply::{ApiError, Reply, ok};
use crate::service::{Service, Shared};
use crate::{audio, auth, completions, embeddings, rerank, responses};

pub fn router(service: Arc<Service>, browsers: Arc<Browsers>, log: Log) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(completions::chat))
        .route("/v1/completions", post(completions::text))
        .route("/v1/responses", post(responses::create))
        .route("/v1/embeddings", post(embeddings::embed))
        .route("/v1/rerank", post(rerank::rerank))
        .route("/v1/audio/transcriptions", post(audio::transcribe))
        .route("/v1/audio/translations", post(audio::translate))
        .route("/v1/models", get(models))
        .route("/v1/models/{*id}", get(model))
        // The key guards only the routes above.
        .route_layer(middleware::from_fn_with_state(service.clone(), auth::require_key))
        .route("/health", get(health))
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
        // A request meets these from the last to the first. A preflight has no key, and is answered before that is asked.
        .layer(browsers.clone().cors())
        .layer(middleware::from_fn_with_state(browsers, browser::refuse_others))
        .layer(middleware::from_fn_with_state(log, log::record))
        .with_state(service)
}

async fn models(State(service): Shared) -> Reply {
    ok(json!({"object": "list", "data": service.models()}))
}

async fn model(State(service): Shared, Path(id): Path<String>) -> Reply {
    match service.models().into_iter().find(|model| model["id"] == id) {
        Some(model) => ok(model),
        None => Err(ApiError::no_model(&id, "GET /v1/models lists them")),
    }
}

async fn health(State(service): Shared) -> Reply {
    ok(json!({"status": "ok", "requests": service.unfinished()}))
}

async fn unknown_route(request: Request) -> ApiError {
    let message = format!("{} {} is not a route of this server", request.method(), request.uri().path());
    ApiError::new(StatusCode::NOT_FOUND, message)
}

async fn wrong_method(request: Request) -> ApiError {
    let message = format!("{} {} is the wrong method for this route", request.method(), request.uri().path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
}
