//! Decoder-only language models, as portable graphs.

mod config;
mod families;
mod forward;
mod layers;
mod parameters;
mod rope;
mod transpose;

use std::path::Path;

use anekit_mil::{Context, Program, Result, ensure};

use crate::checkpoint::{self, Checkpoint};
use crate::files;
pub(crate) use config::{CONFIG_FILE, Config};
use forward::{Rows, forward};
use parameters::Parameters;

const DEFAULT_CONTEXT: usize = 2048;

#[derive(Clone, Debug)]
pub struct Decoder {
    /// The functions `score`, with logits for every row, and `next`, with the last row's.
    ///
    /// Both take `tokens` and `positions`, then each layer's caches as states, and they share their
    /// tensors. They are typed for one row, but no operand depends on the number of rows.
    pub program: Program,
    /// How many positions the caches hold.
    pub context: usize,
    /// The longest context that the model allows.
    pub max_context: usize,
    pub vocabulary: usize,
    /// What the user should be told, though it did not stop the loading.
    pub notes: Vec<String>,
}

impl Decoder {
    pub fn load(folder: &Path, context: Option<usize>) -> Result<Self> {
        ensure!(context != Some(0), "the context must be at least 1 token");
        ensure!(folder.is_dir(), "there is no folder {}; name a model's folder", folder.display());
        let config_path = folder.join(CONFIG_FILE);
        if !files::is_listed(&config_path) {
            ensure!(
                !checkpoint::has_weights(folder),
                "{} has no {CONFIG_FILE}; copy it there from the model that the weights belong to",
                folder.display()
            );
            return Err(checkpoint::no_weights(folder));
        }
        let mut notes = Vec::new();
        let config = Config::read(&config_path, &mut notes)?;
        let max_context = config.max_context;
        if let Some(asked) = context.filter(|&asked| asked > max_context) {
            notes
                .push(format!("the context is {max_context} tokens, the model's limit, rather than {asked}"));
        }
        let context = context.unwrap_or(DEFAULT_CONTEXT).min(max_context);

        let checkpoint = Checkpoint::open(folder)?;
        let build = || {
            let mut parameters = Parameters::new(checkpoint, &config, &mut notes)?;
            let score = forward("score", &config, &mut parameters, context, Rows::All)?;
            let next = forward("next", &config, &mut parameters, context, Rows::Last)?;
            parameters.refuse_unused()?;
            Ok(Program::new(vec![score, next]))
        };
        let program = build().at(|| folder.display())?;
        Ok(Self { program, context, max_context, vocabulary: config.vocabulary, notes })
    }
}
