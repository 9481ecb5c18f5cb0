//! Answers, and errors in OpenAI's format.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::spelling::as_field_or_command;

pub type Reply<T = Response> = Result<T, ApiError>;

pub fn ok(body: Value) -> Reply {
    Ok(([(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response())
}

pub fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

pub struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, code: None }
    }

    /// A field of the request is at fault.
    pub fn field(name: &str, problem: impl std::fmt::Display) -> Self {
        Self { param: Some(name.into()), ..Self::new(StatusCode::BAD_REQUEST, format!("`{name}` {problem}")) }
    }

    pub fn no_model(name: &str, way_out: &str) -> Self {
        let error = Self::field("model", format_args!("{name:?} is not served here; {way_out}"));
        Self { status: StatusCode::NOT_FOUND, ..error }.code("model_not_found")
    }

    /// The model's thread dropped a request without an answer.
    pub fn lost() -> Self {
        Self::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "the model failed on this request; the server's log says why",
        )
    }

    pub fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl From<anekit::Error> for ApiError {
    fn from(error: anekit::Error) -> Self {
        let status = match error.kind() {
            anekit::ErrorKind::Input => StatusCode::BAD_REQUEST,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error.spelt(as_field_or_command))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let retry = (self.status == StatusCode::TOO_MANY_REQUESTS).then_some([(header::RETRY_AFTER, "1")]);
        (self.status, retry, [(header::CONTENT_TYPE, "application/json")], self.body().to_string())
            .into_response()
    }
}

/// OpenAI's format has no such field, so it is only there if the engine's answer is not to be trusted.
pub fn with_warnings<'a>(mut body: Value, warnings: impl IntoIterator<Item = &'a String>) -> Value {
    let distinct: std::collections::BTreeSet<_> = warnings.into_iter().collect();
    if !distinct.is_empty() {
        body["warnings"] = json!(distinct);
    }
    body
}
