//! `/v1/rerank`, which OpenAI's API lacks. It has the form that Cohere, Jina, llama.cpp and vLLM share.

use anekit::Reranker;
use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use serde_json::{Value, json};

use crate::fields::Fields;
use crate::log::Entry;
use crate::reply::{Reply, ok, with_warnings};
use crate::service::Shared;
use crate::turns::MAX_TEXTS;
use crate::worker::Worker;

pub async fn rerank(State(service): Shared, Extension(entry): Extension<Entry>, body: Body) -> Reply {
    let mut fields = Fields::read(body, service.max_body).await?;
    let name = fields.text("model")?;
    let worker = Worker::named(service.reranker.as_slice(), name, "`anekit serve --rerank MODEL`")?;
    entry.set("model", &worker.name);
    let query = fields.required_text("query")?;
    let documents = documents(&mut fields)?;
    // vLLM's clients send 0 for all.
    let top_n = fields.count("top_n", 0..=u32::MAX as usize)?.filter(|&count| count > 0);
    let returns_documents = fields.flag("return_documents")?;
    fields.finish()?;

    let score = move |reranker: &mut Reranker, texts: &[String]| reranker.score(&query, texts);
    let relevances = worker.for_each_text(documents.clone(), score).await?;
    let mut ranking: Vec<_> = relevances.iter().map(|relevance| relevance.score).enumerate().collect();
    ranking.sort_by(|(_, one), (_, other)| other.total_cmp(one));
    ranking.truncate(top_n.unwrap_or(documents.len()));

    let mut results = Vec::new();
    for (index, logit) in ranking {
        // Clients expect a score from 0 to 1, and set thresholds on it.
        let probability = 1.0 / (1.0 + f64::from(-logit).exp());
        let mut result = json!({"index": index, "relevance_score": probability, "logit": logit});
        if returns_documents {
            result["document"] = json!({"text": documents[index]});
        }
        results.push(result);
    }
    let tokens: usize = relevances.iter().map(|relevance| relevance.tokens).sum();
    entry.set("prompt_tokens", tokens);
    let body = json!({
        "object": "list",
        "model": worker.name,
        "results": results,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    });
    ok(with_warnings(body, relevances.iter().flat_map(|relevance| &relevance.warnings)))
}

fn documents(fields: &mut Fields) -> Reply<Vec<String>> {
    let Some(Value::Array(documents)) = fields.take("documents") else {
        return Err(fields.refuse("documents", "must be a list of texts"));
    };
    if !(1..=MAX_TEXTS).contains(&documents.len()) {
        return Err(fields.refuse("documents", format_args!("must hold from 1 to {MAX_TEXTS} texts")));
    }
    let text = |(index, document)| {
        let path = format!("documents[{index}]");
        match document {
            Value::String(text) => Ok(text),
            Value::Object(_) => text_of_object(Fields::of(&path, document)?),
            _ => Err(fields.refuse(&path, "must be a string, or an object with a `text`")),
        }
    };
    documents.into_iter().enumerate().map(text).collect()
}

fn text_of_object(mut document: Fields) -> Reply<String> {
    let text = document.required_text("text")?;
    document.finish()?;
    Ok(text)
}
