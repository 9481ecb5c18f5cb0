//! The API key.

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use subtle::ConstantTimeEq;

use crate::reply::{ApiError, Reply};
use crate::service::Shared;

pub async fn require_key(State(service): Shared, request: Request, next: Next) -> Reply {
    if let Some(key) = &service.api_key {
        let given = bearer_token(&request).unwrap_or_default();
        // The time that `==` takes would tell how much of a guess is right.
        let is_right = bool::from(key.as_bytes().ct_eq(given.as_bytes()));
        if !is_right {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, message).code("invalid_api_key"));
        }
    }
    Ok(next.run(request).await)
}

fn bearer_token(request: &Request) -> Option<&str> {
    let authorization = request.headers().get(header::AUTHORIZATION)?.to_str().ok()?;
    let (scheme, token) = authorization.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") { Some(token.trim()) } else { None }
}
