//! Receives a request's body, within limits.

use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use futures_util::StreamExt;

use crate::reply::{ApiError, Reply};

/// How much of a body that is too large is read and dropped, so that its sender gets to see the answer.
const MAX_DRAINED: usize = 64 << 20;

pub struct Limit {
    pub bytes: usize,
    /// The flag of `serve` that sets those.
    pub flag: &'static str,
    pub time: Duration,
}

pub async fn receive(body: Body, Limit { bytes: limit, flag, time }: Limit) -> Reply<Vec<u8>> {
    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    let mut length = 0;
    let receive = async {
        while length <= limit.saturating_add(MAX_DRAINED)
            && let Some(chunk) = chunks.next().await
        {
            let chunk = chunk.map_err(|error| {
                ApiError::new(StatusCode::BAD_REQUEST, format!("the body was cut off: {error}"))
            })?;
            length += chunk.len();
            if length <= limit {
                bytes.extend_from_slice(&chunk);
            }
        }
        Ok(())
    };
    let received = tokio::time::timeout(time, receive).await;
    if length > limit {
        let message = format!(
            "the body is over {limit} bytes; send less, or raise the limit with `anekit serve --{flag} BYTES`"
        );
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message).code("request_too_large"));
    }
    received.unwrap_or_else(|_| {
        Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body did not arrive within {time:?}")))
    })?;
    Ok(bytes)
}
