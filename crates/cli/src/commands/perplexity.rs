//! `anekit perplexity`.

use std::path::PathBuf;

use serde_json::json;

use super::ModelFlag;
use crate::console::print_line;
use crate::failure::Outcome;
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Arguments {
    /// The text to score
    file: PathBuf,
    #[command(flatten)]
    model: ModelFlag,
    /// Score only this many tokens from the start
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
}

pub fn run(arguments: Arguments, settings: &Settings) -> Outcome {
    // A mistyped name should show before the model has loaded.
    anekit_formats::files::metadata(&arguments.file)?;
    let mut model = arguments.model.load(settings)?;
    let score = model.score_file(&arguments.file, arguments.max_tokens)?;
    if !settings.json {
        return print_line(format_args!(
            "perplexity {:.4} over {} tokens on {}",
            score.perplexity,
            score.tokens.len(),
            model.device()
        ));
    }
    print_line(json!({
        "tokens": score.tokens,
        "logprobs": score.logprobs,
        "perplexity": score.perplexity,
        "warnings": score.warnings,
        "device": model.device().to_string(),
    }))
}
