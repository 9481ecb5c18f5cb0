//! The settings of a run that freezes its model and trains an adapter.

use std::collections::BTreeSet;

use anekit_mil::{Result, Setting, bail, ensure};
use anekit_models::LoraConfig;
use serde::{Deserialize, Serialize};

use super::settings::{TrainingRun, keep};
use crate::names::{LORA, LORA_ALPHA, LORA_LAYERS, LORA_MODULES, OUT, RSLORA, WEIGHTS};
use crate::{Options, Weights};

/// Checkpoints store it, so its fields are a format.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Adapting {
    /// The rank. Without one, all the model's weights are trained.
    lora: Option<usize>,
    lora_alpha: Option<f32>,
    lora_modules: Option<BTreeSet<String>>,
    lora_layers: Option<BTreeSet<usize>>,
    rslora: bool,
    /// The form of the frozen weights.
    pub weights: Weights,
}

impl Adapting {
    pub fn new(run: &TrainingRun, options: &Options) -> Self {
        Self {
            lora: run.lora,
            lora_alpha: run.lora_alpha,
            lora_modules: run.lora_modules.clone(),
            lora_layers: run.lora_layers.clone(),
            rslora: run.rslora,
            weights: options.weights,
        }
    }

    /// The adapter to train, if there is one.
    pub fn lora(&self) -> Result<Option<LoraConfig>> {
        let Some(rank) = self.lora else {
            if let Some(setting) = self.given().first() {
                bail!(
                    "{setting} only applies to training an adapter on a frozen model; add {LORA}, or drop it"
                );
            }
            return Ok(None);
        };
        Ok(Some(LoraConfig {
            rank,
            alpha: self.alpha(rank),
            modules: self.lora_modules.clone(),
            layers: self.lora_layers.clone(),
            is_rank_stabilised: self.rslora,
        }))
    }

    fn alpha(&self, rank: usize) -> f32 {
        self.lora_alpha.unwrap_or(2.0 * rank as f32)
    }

    /// The settings that are not at their defaults.
    fn given(&self) -> Vec<Setting> {
        let settings = [
            (LORA, self.lora.is_some()),
            (LORA_ALPHA, self.lora_alpha.is_some()),
            (LORA_MODULES, self.lora_modules.is_some()),
            (LORA_LAYERS, self.lora_layers.is_some()),
            (RSLORA, self.rslora),
            (WEIGHTS, self.weights != Weights::Stored),
        ];
        settings.into_iter().filter(|(_, is_given)| *is_given).map(|(setting, _)| setting).collect()
    }

    /// Refuses any setting of `run` that differs from these.
    pub fn check_resumed(&self, run: &TrainingRun, options: &Options) -> Result<()> {
        let asked = Self::new(run, options);
        for setting in asked.given() {
            let has_default = setting == LORA_ALPHA && self.lora.is_some();
            ensure!(
                has_default || self.given().contains(&setting),
                "the run was started without {setting}; drop {setting} to resume it, or choose another {OUT}"
            );
        }
        let Some(rank) = self.lora else { return Ok(()) };
        keep(LORA, asked.lora, rank)?;
        keep(LORA_ALPHA, asked.lora_alpha, self.alpha(rank))?;
        keep(LORA_MODULES, listed(&asked.lora_modules), listed(&self.lora_modules).unwrap_or_default())?;
        keep(LORA_LAYERS, listed(&asked.lora_layers), listed(&self.lora_layers).unwrap_or_default())?;
        if asked.weights != Weights::Stored {
            keep(WEIGHTS, Some(asked.weights), self.weights)?;
        }
        Ok(())
    }
}

fn listed(items: &Option<BTreeSet<impl ToString>>) -> Option<String> {
    Some(items.as_ref()?.iter().map(ToString::to_string).collect::<Vec<_>>().join(","))
}
