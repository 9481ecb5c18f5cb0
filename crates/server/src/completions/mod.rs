//! `/v1/chat/completions` and `/v1/completions`.

mod request;
mod response;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;

use crate::generating::answer;
use crate::log::Entry;
use crate::reply::Reply;
use crate::service::Shared;

pub async fn chat(State(service): Shared, Extension(entry): Extension<Entry>, body: Body) -> Reply {
    answer(&service, entry, body, request::chat).await
}

pub async fn text(State(service): Shared, Extension(entry): Extension<Entry>, body: Body) -> Reply {
    answer(&service, entry, body, request::text).await
}
