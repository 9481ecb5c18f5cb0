//! `anekit embed`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anekit::{Embedder, Tensor};
use serde_json::json;

use super::{AdapterFlag, read_lines};
use crate::console::{print_line, say};
use crate::failure::Outcome;
use crate::settings::Settings;
use crate::{arrays, output};

#[derive(clap::Args)]
pub struct Arguments {
    /// The texts to embed
    #[arg(value_name = "TEXT", required_unless_present = "file", conflicts_with = "file")]
    texts: Vec<String>,
    /// Embed each line of this file instead
    #[arg(long)]
    file: Option<PathBuf>,
    /// A Hugging Face id or folder, or a folder written by compile
    #[arg(long, short, default_value = Embedder::DEFAULT)]
    model: PathBuf,
    #[command(flatten)]
    adapter: AdapterFlag,
    /// Write the arrays `embeddings` and `tokens` to this file, and print no vectors
    #[arg(long, short, value_name = "FILE.npz")]
    output: Option<PathBuf>,
}

pub fn run(arguments: Arguments, settings: &Settings) -> Outcome {
    let inputs: Vec<_> = arguments.file.iter().chain([&arguments.model]).map(PathBuf::as_path).collect();
    let output = output::claim(arguments.output.as_deref(), "--output", &inputs)?;
    let mut texts = arguments.texts;
    if let Some(file) = &arguments.file {
        texts = read_lines(file)?;
        let blank = texts.iter().filter(|line| line.trim().is_empty()).count();
        if blank > 0 {
            say(format_args!("note: blank lines, which get a vector each so that rows match lines: {blank}"));
        }
    }
    let mut embedder = Embedder::load(&arguments.model, &arguments.adapter.options(settings.options()))?;
    let embeddings = embedder.embed(&texts)?;
    let cut = embeddings.iter().filter(|embedding| embedding.truncated).count();
    if cut > 0 {
        say(format_args!("note: texts cut at the model's limit of {} tokens: {cut}", embedder.max_tokens()));
    }
    let tokens: Vec<_> = embeddings.iter().map(|embedding| embedding.tokens as i32).collect();
    let warnings: BTreeSet<_> = embeddings.iter().flat_map(|embedding| embedding.warnings.clone()).collect();
    let vectors: Vec<_> = embeddings.into_iter().map(|embedding| embedding.vector).collect();
    let mut summary = json!({
        "tokens": tokens,
        "dimensions": embedder.dimensions(),
        "device": embedder.device().to_string(),
        "warnings": warnings,
    });
    match &output {
        Some(file) => {
            let matrix = Tensor::from_f32(&[texts.len(), embedder.dimensions()], vectors.concat())?;
            arrays::write_npz(
                file,
                [("embeddings", &matrix), ("tokens", &Tensor::from_i32(&[texts.len()], tokens)?)].into_iter(),
            )?;
            if !settings.json {
                return print_line(format_args!("wrote {:?} to {}", matrix.shape(), file.path().display()));
            }
        }
        None if settings.json => summary["embeddings"] = json!(vectors),
        None => {
            let line = |vector: &Vec<f32>| {
                print_line(vector.iter().map(f32::to_string).collect::<Vec<_>>().join(" "))
            };
            return vectors.iter().try_for_each(line);
        }
    }
    print_line(summary)
}
