//! Checks the settings of a new adapter against its model.

use std::collections::BTreeSet;

use anekit_mil::{Result, Setting, ensure};

use super::config::Config;
use super::forward;
use crate::json::name_list;
use crate::layers::Parameters;
use crate::layers::lora::{LoraConfig, LowRank, is_module, layer_of};

const ALPHA: Setting = Setting::new("lora_alpha");
const LAYERS: Setting = Setting::new("lora_layers");
const MODULES: Setting = Setting::new("lora_modules");

/// Has a graph that is built from `parameters` take the adapter.
pub fn apply(lora: &LoraConfig, config: &Config, parameters: &mut Parameters) -> Result<()> {
    let LoraConfig { rank, alpha, .. } = *lora;
    let width = config.hidden;
    ensure!(
        (1..=width).contains(&rank),
        "the LoRA rank must be from 1 to the model's width, {width}, not {rank}"
    );
    ensure!(alpha > 0.0 && alpha.is_normal(), "{ALPHA} must be above 0, not {alpha}");
    if let Some(layers) = &lora.layers {
        let last = config.blocks.len() - 1;
        ensure!(
            layers.last().is_some_and(|&layer| layer <= last),
            "{LAYERS} must name some of this model's layers, which are 0 to {last}"
        );
    }
    if let Some(modules) = &lora.modules {
        parameters.low_rank = Some(LowRank::New(LoraConfig { modules: None, ..lora.clone() }));
        check_modules(modules, config, parameters)?;
    }
    parameters.low_rank = Some(LowRank::New(lora.clone()));
    Ok(())
}

/// `parameters` has an adapter on all the layers that may be named.
fn check_modules(modules: &BTreeSet<String>, config: &Config, parameters: &mut Parameters) -> Result<()> {
    let (_, inputs) = forward::objective(config, parameters, 1, 1, false)?;
    let paths: Vec<_> = inputs.iter().filter_map(|input| layer_of(&input.tensor)).collect();
    let names = name_list(BTreeSet::from_iter(paths.iter().filter_map(|path| path.rsplit('.').next())));
    ensure!(!modules.is_empty(), "{MODULES} is empty; choose among {names}");
    for module in modules {
        ensure!(
            paths.iter().any(|path| is_module(path, module)),
            "{MODULES} has {module:?}, but no linear layer in the blocks has that name; choose among {names}"
        );
    }
    Ok(())
}
