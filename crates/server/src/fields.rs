//! A request's JSON object, taken field by field, so that none is ignored.

use std::ops::RangeInclusive;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use serde_json::{Map, Value};

use crate::body::{self, Limit};
use crate::reply::{ApiError, Reply};

const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// These label a request or advise another server's caches. None could change a result.
#[rustfmt::skip]
const INERT: &[&str] = &[
    "cache_control", "cache_prompt", "include_obfuscation", "keep_alive", "metadata", "prediction",
    "prompt_cache_breakpoint", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
    "safety_identifier", "service_tier", "store", "user",
];

pub struct Fields {
    /// Where the object is in the request, such as `messages[2].`.
    prefix: String,
    /// A null counts as absent.
    rest: Map<String, Value>,
}

impl Fields {
    pub async fn read(body: Body, limit: usize) -> Reply<Self> {
        let bad = |message: String| ApiError::new(StatusCode::BAD_REQUEST, message);
        let bytes = body::receive(body, Limit { bytes: limit, flag: "max-body", time: BODY_TIMEOUT }).await?;
        match serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)) {
            Ok(Value::Object(object)) => Ok(Self::of_request(object)),
            Ok(_) => Err(bad("the body must be a JSON object".into())),
            Err(error) if error.to_string().starts_with("recursion limit") => Err(bad(
                "the body is not JSON that can be read, since it is nested too deeply; flatten it".into(),
            )),
            Err(error) => Err(bad(format!("the body is not JSON: {error}"))),
        }
    }

    pub fn of_request(mut rest: Map<String, Value>) -> Self {
        rest.retain(|_, value| !value.is_null());
        Self { prefix: String::new(), rest }
    }

    pub fn of(path: &str, object: Value) -> Reply<Self> {
        let Value::Object(object) = object else { return Err(ApiError::field(path, "must be an object")) };
        Ok(Self { prefix: format!("{path}."), ..Self::of_request(object) })
    }

    pub fn refuse(&self, name: &str, problem: impl std::fmt::Display) -> ApiError {
        ApiError::field(&format!("{}{name}", self.prefix), problem)
    }

    /// For a field whose value the library will not have.
    pub fn refuse_for(&self, name: &str, error: &anekit::Error) -> ApiError {
        self.refuse(name, format_args!("is refused: {error}"))
    }

    /// A field that is left in place. It is null if it is absent.
    pub fn peek(&self, name: &str) -> &Value {
        self.rest.get(name).unwrap_or(&Value::Null)
    }

    pub fn take(&mut self, name: &str) -> Option<Value> {
        self.rest.remove(name)
    }

    /// An optional field, which `convert` must accept.
    pub fn get<T>(
        &mut self,
        name: &str,
        expected: &str,
        convert: impl FnOnce(Value) -> Option<T>,
    ) -> Reply<Option<T>> {
        self.take(name)
            .map(|value| convert(value).ok_or_else(|| self.refuse(name, format_args!("must be {expected}"))))
            .transpose()
    }

    pub fn text(&mut self, name: &str) -> Reply<Option<String>> {
        self.get(name, "a string", |value| serde_json::from_value(value).ok())
    }

    pub fn required_text(&mut self, name: &str) -> Reply<String> {
        self.text(name)?.ok_or_else(|| self.refuse(name, "is required"))
    }

    pub fn object(&mut self, name: &str) -> Reply<Option<Self>> {
        self.take(name).map(|object| Self::of(&format!("{}{name}", self.prefix), object)).transpose()
    }

    pub fn required_object(&mut self, name: &str) -> Reply<Self> {
        self.object(name)?.ok_or_else(|| self.refuse(name, "is required"))
    }

    pub fn list(&mut self, name: &str) -> Reply<Option<Vec<Value>>> {
        self.get(name, "a list", |value| if let Value::Array(items) = value { Some(items) } else { None })
    }

    /// A list of objects, which is empty if it is absent.
    pub fn objects(&mut self, name: &str) -> Reply<Vec<Self>> {
        let items = self.list(name)?.unwrap_or_default().into_iter().enumerate();
        items.map(|(index, item)| Self::of(&format!("{}{name}[{index}]", self.prefix), item)).collect()
    }

    pub fn flag(&mut self, name: &str) -> Reply<bool> {
        Ok(self.get(name, "true or false", |value| value.as_bool())?.unwrap_or(false))
    }

    pub fn number(&mut self, name: &str, range: RangeInclusive<f64>) -> Reply<Option<f32>> {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        self.get(
            name,
            &expected,
            |value| Some(value.as_f64().filter(|number| range.contains(number))? as f32),
        )
    }

    pub fn count(&mut self, name: &str, range: RangeInclusive<usize>) -> Reply<Option<usize>> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.get(name, &expected, |value| {
            value.as_u64()?.try_into().ok().filter(|count| range.contains(count))
        })
    }

    /// One string, or a list of up to `most`.
    pub fn texts(&mut self, name: &str, most: usize) -> Reply<Vec<String>> {
        let texts =
            self.get(name, &format!("a string, or a list of at most {most} strings"), |value| match value {
                Value::String(text) => Some(vec![text]),
                list => serde_json::from_value(list).ok().filter(|texts: &Vec<String>| texts.len() <= most),
            });
        Ok(texts?.unwrap_or_default())
    }

    /// Accepts a feature that we lack as long as it is not used: `idle` holds the values that leave it off.
    pub fn unused(&mut self, name: &str, idle: &[Value]) -> Reply<()> {
        match self.take(name) {
            Some(value) if !idle.contains(&value) => {
                Err(self.refuse(name, "is not supported; leave it out").code("unsupported_parameter"))
            }
            _ => Ok(()),
        }
    }

    /// Accepts fields that could not change the result, whatever they hold.
    pub fn ignore(&mut self, names: &[&str]) {
        self.rest.retain(|name, _| !names.contains(&name.as_str()));
    }

    pub fn finish(mut self) -> Reply<()> {
        self.ignore(INERT);
        self.rest.keys().next().map_or(Ok(()), |name| {
            Err(self.refuse(name, "is not supported; leave it out").code("unsupported_parameter"))
        })
    }
}
