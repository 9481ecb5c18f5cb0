//! One module for each command.

pub mod chat;
pub mod compile;
pub mod generate;
pub mod perplexity;
pub mod run;

use std::path::PathBuf;

use anekit::LanguageModel;

use crate::failure::Outcome;
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct ModelFlag {
    /// A Hugging Face id or folder, or a compiled folder
    #[arg(long, short, default_value = LanguageModel::DEFAULT)]
    model: PathBuf,
}

impl ModelFlag {
    fn load(&self, settings: &Settings) -> Outcome<LanguageModel> {
        Ok(LanguageModel::load(&self.model, &settings.options())?)
    }
}
