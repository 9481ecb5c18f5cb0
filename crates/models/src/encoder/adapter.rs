//! Adds an adapter into an encoder's weights. No encoder swaps adapters, so none keeps one apart.

use std::path::Path;

use anekit_mil::{Context, Result, bail};
use serde_json::{Map, Value, json};

use super::Config;
use crate::checkpoint::Checkpoint;
use crate::json::Keys;
use crate::layers::lora::PREFIX;
use crate::peft::{MODEL, Merged, Peft, Tasks};

/// Qwen3 embeds with the layers of its language model. A classifier's head is saved whole, beside the LoRA matrices.
const TASKS: Tasks = Tasks { types: &["FEATURE_EXTRACTION", "SEQ_CLS", "CAUSAL_LM"], saves_modules: true };
const CLASSIFIER: &str = "ForSequenceClassification";
/// The layers that give the logits, and all those that a model without a head may gain.
const LAST_LAYERS: [&str; 3] = ["classifier", "classifier.out_proj", "score"];
const HEADS: [&str; 3] = ["classifier.", "pre_classifier.", "score."];

/// Also changes the `config`, if the adapter brings a scoring head.
pub fn merge(mut base: Checkpoint, config: &mut Keys, adapter: &Path) -> Result<Merged> {
    let mut peft = Peft::open(adapter, TASKS)?;
    let prefix = Config::from_keys(Keys(config.0.clone()))?.names.prefix;
    let add = || {
        if let Some(labels) = take_modules(&mut peft, &mut base, prefix)? {
            make_classifier(config, labels);
        }
        let mut merged = Merged::new(base);
        for layer in peft.layers() {
            let Some(name) = stored_name(&merged.base, prefix, &format!("{layer}.weight")) else {
                bail!("the model has no layer `{layer}`; check that {MODEL} is the adapter's base");
            };
            merged.add(&mut peft, &layer, &name, false)?;
        }
        peft.refuse_unused()?;
        Ok(merged)
    };
    add().at(|| adapter.display())
}

/// The adapter and the checkpoint may each be of the model with a head, whose other names have a prefix, or without.
fn stored_name(base: &Checkpoint, prefix: &str, name: &str) -> Option<String> {
    let bare = name.strip_prefix(prefix).unwrap_or(name);
    [bare.to_string(), format!("{prefix}{bare}")].into_iter().find(|name| base.contains(name))
}

/// Puts in the tensors that the adapter holds whole. Gives the number of labels, if a classifier is among them.
fn take_modules(peft: &mut Peft, base: &mut Checkpoint, prefix: &str) -> Result<Option<usize>> {
    let saved: Vec<_> =
        peft.tensors.unused().filter(|name| !name.contains(".lora_")).map(String::from).collect();
    let mut labels = None;
    for saved in saved {
        let Some(name) = saved.strip_prefix(PREFIX) else { continue };
        let name = name.replace(".base_layer.", ".");
        let shape = peft.tensors.shape(&saved).unwrap_or_default().to_vec();
        if HEADS.iter().any(|head| name.starts_with(head)) {
            if name.strip_suffix(".weight").is_some_and(|layer| LAST_LAYERS.contains(&layer)) {
                labels = shape.first().copied();
            }
            base.replace(&name, &peft.matrix(&saved, &shape)?);
        } else if let Some(stored) = stored_name(base, prefix, &name) {
            let value = peft.matrix(&saved, base.shape(&stored).unwrap_or_default())?;
            base.replace(&stored, &value);
        }
    }
    Ok(labels)
}

/// Gives the config of the model that transformers makes of this one to classify sequences.
fn make_classifier(Keys(config): &mut Keys, labels: usize) {
    if let Some(class) = config.get("architectures").and_then(|names| names[0].as_str()) {
        let family = class.split_once("For").map_or(class.trim_end_matches("Model"), |(family, _)| family);
        config.insert("architectures".into(), json!([format!("{family}{CLASSIFIER}")]));
    }
    if config.get("id2label").and_then(Value::as_object).map(Map::len) != Some(labels) {
        let names = (0..labels).map(|label| (label.to_string(), json!(format!("LABEL_{label}"))));
        config.insert("id2label".into(), names.collect::<Map<_, _>>().into());
        config.shift_remove("label2id");
        config.shift_remove("num_labels");
    }
}
