//! `/v1/embeddings`.

use std::sync::atomic::Ordering;

use axum::body::Body;
use axum::extract::State;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;

use super::Shared;
use super::fields::Fields;
use super::reply::{Refusal, Reply, ok};
use super::worker::{Interest, Worker};

const MOST_INPUTS: usize = 2048;
/// Between so many texts, the model looks whether the client is still there.
const CHUNK: usize = 64;

pub async fn embed(State(server): Shared, body: Body) -> Reply {
    let mut fields = Fields::read(body, server.max_body).await?;
    let worker = Worker::named(&server.embedder, fields.text("model")?, "--embed MODEL")?;
    let texts = fields.texts("input", MOST_INPUTS)?;
    if texts.is_empty() {
        return Err(fields.refuse("input", "must hold at least one text"));
    }
    let is_base64 = fields.get("encoding_format", "float or base64", |value| {
        ["float", "base64"].iter().position(|format| value == *format)
    })? == Some(1);
    let dimensions = fields.count("dimensions", 1..=1 << 16)?;
    fields.finish()?;

    let (interest, (sender, answer)) = (Interest::default(), tokio::sync::oneshot::channel());
    let has_left = interest.0.clone();
    worker.submit(&interest, move |embedder| {
        let wanted = texts.chunks(CHUNK).take_while(|_| !has_left.load(Ordering::Relaxed));
        let _ = sender.send(wanted.map(|texts| embedder.embed(texts)).collect::<anekit::Result<Vec<_>>>());
    })?;
    let embeddings: Vec<_> = answer.await.map_err(|_| Refusal::lost())??.into_iter().flatten().collect();
    let width = embeddings[0].vector.len();
    if dimensions.is_some_and(|asked| asked != width) {
        return Err(Refusal::field(
            "dimensions",
            format_args!("must be {width} for this model, or left out"),
        ));
    }

    let describe = |(index, embedding): (usize, &anekit::Embedding)| {
        let vector =
            match is_base64 {
                true => json!(STANDARD.encode(
                    embedding.vector.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<_>>()
                )),
                false => json!(embedding.vector),
            };
        json!({"object": "embedding", "index": index, "embedding": vector})
    };
    let tokens: usize = embeddings.iter().map(|embedding| embedding.tokens).sum();
    ok(json!({
        "object": "list",
        "model": worker.name,
        "data": embeddings.iter().enumerate().map(describe).collect::<Vec<_>>(),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }))
}
