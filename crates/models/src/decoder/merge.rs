//! Adds an adapter into a decoder's weights.

use std::path::Path;

use anekit_mil::{Context, Result, invalid};

use super::adapter::TASKS;
use super::families::HEAD;
use super::tables::Tables;
use super::{Config, Decoder, config_path, read_config};
use crate::checkpoint::Checkpoint;
use crate::json::Keys;
use crate::peft::{Merged, Peft};

/// The merged weights of a Hugging Face folder, and the config that goes with them.
pub fn merge(folder: &Path, adapter: &Path) -> Result<(Merged, Keys)> {
    let (merged, config) = merged(folder, adapter)?;
    let mut keys = Keys::read(&config_path(folder)?)?;
    if !config.tied_head {
        keys.0.insert("tie_word_embeddings".into(), false.into());
        if let Some(text_config) = keys.0.get_mut("text_config").and_then(|inner| inner.as_object_mut()) {
            text_config.insert("tie_word_embeddings".into(), false.into());
        }
    }
    Ok((merged, keys))
}

pub fn merged(folder: &Path, adapter: &Path) -> Result<(Merged, Config)> {
    // What cannot be applied is not merged either, and is refused in the same words.
    Decoder::load_adapted(folder, Some(1), Some(adapter))?;
    let mut config = read_config(folder, &mut Vec::new())?;
    let mut parameters = config.parameters(Checkpoint::open(folder)?, &mut Vec::new())?;
    let mut peft = Peft::open(adapter, TASKS)?;
    let replacements = Tables::of(&mut parameters, &config)?.replacements(&mut peft.tensors)?;
    for (layer, matrix) in &replacements {
        parameters.replace(&format!("{layer}.weight"), matrix);
    }
    let layers = peft.layers();
    let is_head = |layer: &str| layer.rsplit('.').next() == Some(HEAD);
    // The embedding must not change with the head.
    if layers.iter().any(|layer| is_head(layer)) {
        parameters.untie()?;
    }
    config.tied_head = parameters.is_tied();

    let mut names = Vec::new();
    for layer in &layers {
        names.push(parameters.weight_of(layer).ok_or_else(|| invalid!("the model has no layer `{layer}`"))?);
    }
    let mut merged = Merged::new(parameters.into_checkpoint());
    for (layer, name) in layers.iter().zip(names) {
        let transposed = config.names.transposed && !is_head(layer);
        merged.add(&mut peft, layer, &name, transposed).at(|| adapter.display())?;
    }
    Ok((merged, config))
}
