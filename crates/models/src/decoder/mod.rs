//! Decoder-only language models, as portable graphs.

mod adapter;
mod config;
pub(crate) mod export;
mod families;
mod forward;
mod merge;
mod numbering;
pub(crate) mod random;
pub(crate) mod rope;
mod sizes;
mod tables;
mod targets;
mod trainable;

use std::path::{Path, PathBuf};

pub use adapter::Adapter;
use adapter::Saved;
use anekit_mil::{Context, Program, Result, ensure};
pub(crate) use config::Config;
pub(crate) use families::model_types;
use forward::{Rows, forward};
pub(crate) use merge::merge;
pub use numbering::number_layers;
pub use sizes::Sizes;
use tables::Tables;
pub use trainable::Trainable;

use crate::checkpoint::{self, CONFIG_FILE, Checkpoint};
use crate::layers::{ParameterInput, Parameters};
use crate::{files, gguf, peft};

const DEFAULT_CONTEXT: usize = 2048;

#[derive(Clone, Debug)]
pub struct Decoder {
    /// The functions `score`, with logits for every row, and `next`, with the last row's.
    ///
    /// Both take `tokens` and `positions`, then each layer's caches as states, and they share their
    /// tensors. They are typed for one row, but no operand depends on the number of rows.
    pub program: Program,
    /// The values of both functions' last inputs.
    pub adapter: Option<Adapter>,
    /// How many positions the caches hold.
    pub context: usize,
    /// The longest context that the model allows.
    pub max_context: usize,
    /// A text longer than this has other rotary angles for all its tokens. Those of its first tokens are had by adding
    /// the context to their `positions`.
    pub short_context: Option<usize>,
    pub vocabulary: usize,
    /// What the user should be told, though it did not stop the loading.
    pub notes: Vec<String>,
}

impl Decoder {
    pub fn load(folder: &Path, context: Option<usize>) -> Result<Self> {
        Self::load_adapted(folder, context, None)
    }

    /// Loads a model's folder or GGUF file, with the LoRA adapter in the folder `adapter` if there is one.
    pub fn load_adapted(folder: &Path, context: Option<usize>, adapter: Option<&Path>) -> Result<Self> {
        Self::build(folder, |notes| read_config(folder, notes), || Checkpoint::open(folder), context, adapter)
    }

    /// As [`load_adapted`](Self::load_adapted), but the adapter is added into the weights, and so is no input.
    pub fn load_merged(folder: &Path, context: Option<usize>, adapter: &Path) -> Result<Self> {
        let (merged, config) = merge::merged(folder, adapter)?;
        let read_config =
            |notes: &mut _| Ok(Config { tied_head: config.tied_head, ..read_config(folder, notes)? });
        Self::build(folder, read_config, || merged.into_checkpoint(), context, None)
    }

    /// The model that a config describes, with blanks for weights, to be costed and never run.
    pub fn outline(config: &Path, context: Option<usize>) -> Result<Self> {
        Self::build(config, |notes| Config::read(config, notes), || Ok(Checkpoint::blank()), context, None)
    }

    /// The config that `model` is, or that it holds without any weights.
    pub fn lone_config(model: &Path) -> Option<PathBuf> {
        let is_json = model.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
        // One that is missing from a folder that exists is a mistyped path. Elsewhere it may be a hub id.
        let is_local = model.parent().is_some_and(|folder| Path::new(".").join(folder).is_dir());
        if is_json && is_local && !model.is_dir() {
            return Some(model.into());
        }
        Some(model.join(CONFIG_FILE)).filter(|config| config.is_file() && !checkpoint::has_weights(model))
    }

    pub fn sizes(folder: &Path) -> Result<Sizes> {
        Ok(Sizes::of(&read_config(folder, &mut Vec::new())?))
    }

    /// `folder` is what errors name.
    fn build(
        folder: &Path,
        read_config: impl FnOnce(&mut Vec<String>) -> Result<Config>,
        open: impl FnOnce() -> Result<Checkpoint>,
        context: Option<usize>,
        adapter: Option<&Path>,
    ) -> Result<Self> {
        ensure!(context != Some(0), "the context must be at least 1 token");
        let mut notes = Vec::new();
        let config = read_config(&mut notes)?;
        let max_context = config.max_context;
        if let Some(asked) = context.filter(|&asked| asked > max_context) {
            notes
                .push(format!("the context is {max_context} tokens, the model's limit, rather than {asked}"));
        }
        let context = context.unwrap_or(DEFAULT_CONTEXT).min(max_context);

        let checkpoint = open()?;
        let mut parameters = config.parameters(checkpoint, &mut notes).at(|| folder.display())?;
        let mut saved = None;
        if let Some(path) = adapter {
            let mut opened = Saved::open(path)?;
            let tables = Tables::of(&mut parameters, &config).at(|| folder.display())?;
            opened.apply(&mut parameters, &tables).at(|| path.display())?;
            saved = Some((path, opened, tables));
        }
        let (decoder, inputs) = Self::of(&config, &mut parameters, context).at(|| folder.display())?;
        let adapter = saved
            .map(|(path, saved, tables)| saved.fill(inputs, tables).at(|| path.display()))
            .transpose()?;
        Ok(Self { adapter, notes, ..decoder })
    }

    /// Also gives the parameters that became inputs.
    fn of(
        config: &Config,
        parameters: &mut Parameters,
        context: usize,
    ) -> Result<(Self, Vec<ParameterInput>)> {
        let (score, inputs) = forward("score", config, parameters, context, Rows::All)?;
        let (next, _) = forward("next", config, parameters, context, Rows::Last)?;
        config.refuse_unused(parameters)?;
        let decoder = Self {
            program: Program::new(vec![score, next]),
            adapter: None,
            context,
            max_context: config.max_context,
            short_context: config.short_context(context),
            vocabulary: config.vocabulary,
            notes: Vec::new(),
        };
        Ok((decoder, inputs))
    }
}

fn read_config(model: &Path, notes: &mut Vec<String>) -> Result<Config> {
    if gguf::recognises(model) {
        return Config::from_keys(gguf::Model::open(model)?.config(notes)?, notes).at(|| model.display());
    }
    Config::read(&config_path(model)?, notes)
}

/// Finds a model's config, or says what the folder is instead.
fn config_path(folder: &Path) -> Result<PathBuf> {
    ensure!(folder.is_dir(), "there is no folder {}; name a model's folder", folder.display());
    let path = folder.join(CONFIG_FILE);
    let has_weights = checkpoint::has_weights(folder);
    if !has_weights {
        peft::refuse_as_model(folder)?;
    }
    if !files::is_listed(&path) {
        ensure!(
            !has_weights,
            "{} has no {CONFIG_FILE}; copy it there from the model that the weights belong to",
            folder.display()
        );
        return Err(checkpoint::no_weights(folder));
    }
    Ok(path)
}
