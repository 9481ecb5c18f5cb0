//! A `multipart/form-data` body, as one file and the fields beside it.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, header};
use multer::Multipart;
use serde_json::{Map, Value};

use crate::body::{self, Limit};
use crate::fields::Fields;
use crate::reply::{ApiError, Reply};

/// Time for the largest upload on a slow line.
const TIMEOUT: Duration = Duration::from_secs(300);
const MAX_PARTS: usize = 64;
/// A form has only text. These are read as the JSON that they spell.
const NOT_TEXT: &[&str] = &["stream", "temperature"];

pub async fn read(headers: &HeaderMap, body: Body, max_bytes: usize) -> Reply<(Vec<u8>, Fields)> {
    let bad = |message: String| ApiError::new(StatusCode::BAD_REQUEST, message);
    let bytes = body::receive(body, Limit { bytes: max_bytes, flag: "max-upload", time: TIMEOUT }).await?;
    let kind = headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
    let boundary = multer::parse_boundary(kind)
        .map_err(|_| bad("the body must be multipart/form-data, as `curl -F file=@talk.mp3` sends".into()))?;
    let unreadable = |error| bad(format!("the body is not a whole form: {error}"));
    let mut form = Multipart::new(futures_util::stream::iter([Ok::<_, Infallible>(bytes)]), boundary);

    let mut file = None;
    let mut fields = Map::new();
    while let Some(part) = form.next_field().await.map_err(unreadable)? {
        if part.index() >= MAX_PARTS {
            return Err(bad(format!("the form has over {MAX_PARTS} fields")));
        }
        let name = part.name().unwrap_or_default().to_string();
        let content = part.bytes().await.map_err(unreadable)?;
        let is_repeated = if name == "file" {
            file.replace(content.into()).is_some()
        } else {
            let text =
                str::from_utf8(&content).map_err(|_| ApiError::field(&name, "must be text in UTF-8"))?;
            add(&mut fields, &name, text)
        };
        if is_repeated {
            return Err(ApiError::field(&name, "is given twice; give it once"));
        }
    }
    let file = file.ok_or_else(|| ApiError::field("file", "is required"))?;
    Ok((file, Fields::of_request(fields)))
}

/// Says whether the field had a value already. One whose name ends in `[]` is a list, and may have several.
fn add(fields: &mut Map<String, Value>, name: &str, text: &str) -> bool {
    if let Some(list) = name.strip_suffix("[]") {
        let items = fields.entry(list).or_insert(Value::Array(Vec::new()));
        return items.as_array_mut().map(|items| items.push(text.into())).is_none();
    }
    let spelt = NOT_TEXT.contains(&name).then(|| text.to_lowercase().parse().ok()).flatten();
    // A page's form sends the fields that were left blank too.
    let value = if text.is_empty() { Value::Null } else { spelt.unwrap_or_else(|| text.into()) };
    fields.insert(name.into(), value).is_some()
}
