//! One module for each command.

pub mod bench;
pub mod cache;
pub mod chat;
pub mod check;
pub mod compile;
pub mod completions;
pub mod doctor;
pub mod embed;
pub mod estimate;
pub mod generate;
pub mod inspect;
pub mod merge;
pub mod models;
pub mod perplexity;
pub mod rerank;
pub mod run;
pub mod serve;
pub mod train;
pub mod transcribe;
pub mod verify;

use std::path::{Path, PathBuf};

use anekit::{Draft, LanguageModel, Options};

use crate::failure::{Failure, Outcome};
use crate::settings::{Settings, given};

#[derive(clap::Args)]
pub struct ModelFlag {
    /// A Hugging Face id or folder, a .gguf file or owner/name:Q4_K_M, an MLX folder, or a compiled folder
    #[arg(long, short, default_value = LanguageModel::DEFAULT)]
    model: PathBuf,
    #[command(flatten)]
    adapter: AdapterFlag,
}

impl ModelFlag {
    fn load(&self, settings: &Settings) -> Outcome<LanguageModel> {
        self.load_with(settings.options())
    }

    fn load_with(&self, options: Options) -> Outcome<LanguageModel> {
        Ok(LanguageModel::load(&self.model, &self.adapter.options(options))?)
    }
}

#[derive(clap::Args)]
pub struct AdapterFlag {
    /// A LoRA adapter for the model, written by `anekit train --lora` or by PEFT
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
}

impl AdapterFlag {
    fn options(&self, options: Options) -> Options {
        given(options, self.adapter.as_ref(), Options::adapter)
    }
}

/// The context of the commands that generate, unless --context sets it.
const LONG_CONTEXT: usize = 8192;

#[derive(clap::Args)]
pub struct DecodingFlags {
    /// Where guesses at the next tokens come from: the text so far, a small model with the same tokenizer, or nowhere.
    /// They change the speed and not the text
    #[arg(long, value_name = "lookup|MODEL|off", default_value = "lookup")]
    draft: Draft,
}

impl DecodingFlags {
    fn options(&self, options: Options) -> Options {
        options.draft(self.draft.clone()).context_up_to(LONG_CONTEXT)
    }
}

#[derive(clap::Args)]
pub struct SpecialTokensFlag {
    /// Take special tokens in a user's or a tool's message, such as <|im_end|>, as control tokens and not as text
    #[arg(long)]
    parse_special_tokens: bool,
}

impl SpecialTokensFlag {
    fn options(&self, options: Options) -> Options {
        options.parse_special_tokens(self.parse_special_tokens)
    }
}

#[derive(clap::Args)]
pub struct ThinkingFlag {
    /// Whether a model that can think before it answers does so [default: the model's]
    #[arg(long, value_name = "on|off", value_parser = ["on", "off"], hide_possible_values = true)]
    thinking: Option<String>,
}

impl ThinkingFlag {
    fn is_on(&self) -> Option<bool> {
        self.thinking.as_ref().map(|word| word == "on")
    }
}

/// The texts of a file that has one on each line.
fn read_lines(file: &Path) -> Outcome<Vec<String>> {
    let lines: Vec<_> = anekit::read_text(file)?.lines().map(String::from).collect();
    if lines.is_empty() {
        return Err(Failure::Input(format!("{} is empty; put one text on each line", file.display())));
    }
    Ok(lines)
}
