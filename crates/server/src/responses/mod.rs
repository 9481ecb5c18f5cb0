//! `/v1/responses`. Nothing is stored, so each request brings its whole conversation.

mod request;
mod response;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;

use crate::generating::answer;
use crate::log::Entry;
use crate::reply::Reply;
use crate::service::Shared;

pub async fn create(State(service): Shared, Extension(entry): Extension<Entry>, body: Body) -> Reply {
    answer(&service, entry, body, request::parse).await
}
