//! `anekit rerank`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anekit::Reranker;
use serde_json::json;

use super::{AdapterFlag, read_lines};
use crate::console::{print_line, say};
use crate::escapes;
use crate::failure::Outcome;
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Arguments {
    /// What the texts should answer
    query: String,
    /// The texts to score
    #[arg(value_name = "TEXT", required_unless_present = "file", conflicts_with = "file")]
    texts: Vec<String>,
    /// Score each line of this file instead
    #[arg(long)]
    file: Option<PathBuf>,
    /// A cross-encoder: a Hugging Face id or folder, or a folder written by compile
    #[arg(long, short, default_value = Reranker::DEFAULT)]
    model: PathBuf,
    #[command(flatten)]
    adapter: AdapterFlag,
}

pub fn run(arguments: Arguments, settings: &Settings) -> Outcome {
    let texts = arguments.file.as_deref().map_or(Ok(arguments.texts), read_lines)?;
    let mut reranker = Reranker::load(&arguments.model, &arguments.adapter.options(settings.options()))?;
    let relevances = reranker.score(&arguments.query, &texts)?;
    let cut = relevances.iter().filter(|relevance| relevance.truncated).count();
    if cut > 0 {
        say(format_args!("note: pairs cut at the model's limit of {} tokens: {cut}", reranker.max_tokens()));
    }
    let scores: Vec<_> = relevances.iter().map(|relevance| relevance.score).collect();
    if settings.json {
        let tokens: Vec<_> = relevances.iter().map(|relevance| relevance.tokens).collect();
        let warnings: BTreeSet<_> = relevances.iter().flat_map(|relevance| &relevance.warnings).collect();
        let device = reranker.device().to_string();
        return print_line(
            json!({"scores": scores, "tokens": tokens, "device": device, "warnings": warnings}),
        );
    }
    let mut ranking: Vec<_> = scores.iter().zip(&texts).collect();
    ranking.sort_by(|(one, _), (other, _)| other.total_cmp(one));
    for (score, text) in ranking {
        print_line(format_args!("{score:.4}\t{}", escapes::name(text)))?;
    }
    Ok(())
}
