//! BERT and its relatives, with the pooling of sentence-transformers, as portable graphs.

mod config;
mod forward;
mod modules;
mod settings;
mod weights;

use std::path::Path;

use anekit_mil::{Context, Function, Result, ensure};

pub(crate) use config::{Config, Family, model_types};
pub use modules::transformer_folder;
pub use settings::TextSettings;

use crate::checkpoint::Checkpoint;
use crate::decoder::CONFIG_FILE;
use crate::json::Keys;
use modules::Modules;
use weights::Weights;

/// The inputs, each int32 `[batch, length]`, under transformers' names.
pub const TOKENS: &str = "input_ids";
pub const MASK: &str = "attention_mask";
pub const TOKEN_TYPES: &str = "token_type_ids";
/// The outputs: `[batch, length, hidden]` and `[batch, dimensions]`.
pub const HIDDEN_STATE: &str = "last_hidden_state";
pub const EMBEDDING: &str = "sentence_embedding";

pub struct Encoder {
    config: Config,
    weights: Weights,
    modules: Modules,
    /// What the user should be told, though it did not stop the loading.
    pub notes: Vec<String>,
}

/// Whether a model's folder has an encoder's config.
pub fn recognises(folder: &Path) -> bool {
    Keys::read(&folder.join(CONFIG_FILE)).is_ok_and(|config| Family::of(&config).is_some())
}

/// The files that an encoder may have beside those of any model, as far as `folder` tells so far.
pub(crate) fn optional_files(folder: &Path) -> Vec<String> {
    if recognises(folder) { modules::files(folder) } else { Vec::new() }
}

impl Encoder {
    pub fn load(folder: &Path) -> Result<Self> {
        let transformer = transformer_folder(folder);
        let path = transformer.join(CONFIG_FILE);
        let mut notes = Vec::new();
        let config = Config::from_keys(Keys::read(&path)?).at(|| path.display())?;
        let modules = Modules::read(folder, &transformer, &config, &mut notes).at(|| folder.display())?;
        let weights = Weights::read(Checkpoint::open(&transformer)?, &config).at(|| transformer.display())?;
        Ok(Self { config, weights, modules, notes })
    }

    pub fn text_settings(&self) -> &TextSettings {
        &self.modules.text
    }

    /// Only BERT's tokenizers tell a pair's second text by its token type.
    fn input_names(&self) -> &'static [&'static str] {
        if self.config.family == Family::Bert { &[TOKENS, MASK, TOKEN_TYPES] } else { &[TOKENS, MASK] }
    }

    pub fn function(&self, batch: usize, length: usize) -> Result<Function> {
        let longest = self.config.positions - self.config.first_position();
        ensure!(
            batch > 0 && (1..=longest).contains(&length),
            "the model takes one or more rows of 1 to {longest} tokens, not {batch} of {length}"
        );
        forward::forward(self, batch, length)
    }
}
