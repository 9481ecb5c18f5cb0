//! `/v1/embeddings`.

use anekit::Embedder;
use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::fields::Fields;
use crate::log::Entry;
use crate::reply::{ApiError, Reply, ok, with_warnings};
use crate::service::Shared;
use crate::turns::MAX_TEXTS;
use crate::worker::Worker;

#[derive(Clone, Copy)]
enum Encoding {
    Float,
    Base64,
}

impl Encoding {
    fn parse(value: Value) -> Option<Self> {
        match value.as_str()? {
            "float" => Some(Self::Float),
            "base64" => Some(Self::Base64),
            _ => None,
        }
    }

    fn encode(self, vector: &[f32]) -> Value {
        match self {
            Self::Float => json!(vector),
            Self::Base64 => {
                let bytes: Vec<u8> = vector.iter().flat_map(|number| number.to_le_bytes()).collect();
                json!(STANDARD.encode(bytes))
            }
        }
    }
}

pub async fn embed(State(service): Shared, Extension(entry): Extension<Entry>, body: Body) -> Reply {
    let mut fields = Fields::read(body, service.max_body).await?;
    let name = fields.text("model")?;
    let worker = Worker::named(service.embedder.as_slice(), name, "`anekit serve --embed MODEL`")?;
    entry.set("model", &worker.name);
    let first = &fields.peek("input")[0];
    if first.is_number() || first.is_array() {
        let problem = "must be text, since token ids would be of another model's vocabulary; in LangChain, pass \
                       `check_embedding_ctx_length=False` to `OpenAIEmbeddings`";
        return Err(fields.refuse("input", problem));
    }
    let texts = fields.texts("input", MAX_TEXTS)?;
    if texts.is_empty() {
        return Err(fields.refuse("input", "must hold at least one text"));
    }
    let encoding = fields.get("encoding_format", "float or base64", Encoding::parse)?;
    let encoding = encoding.unwrap_or(Encoding::Float);
    let dimensions = fields.count("dimensions", 1..=1 << 16)?;
    fields.finish()?;

    let embeddings =
        worker.for_each_text(texts, |embedder: &mut Embedder, texts| embedder.embed(texts)).await?;
    let width = embeddings[0].vector.len();
    if dimensions.is_some_and(|asked| asked != width) {
        return Err(ApiError::field("dimensions", format!("must be {width} for this model, or left out")));
    }

    let mut data = Vec::new();
    for (index, embedding) in embeddings.iter().enumerate() {
        let vector = encoding.encode(&embedding.vector);
        data.push(json!({"object": "embedding", "index": index, "embedding": vector}));
    }
    let tokens: usize = embeddings.iter().map(|embedding| embedding.tokens).sum();
    entry.set("prompt_tokens", tokens);
    let body = json!({
        "object": "list",
        "model": worker.name,
        "data": data,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    });
    ok(with_warnings(body, embeddings.iter().flat_map(|embedding| &embedding.warnings)))
}
