//! `anekit models`.

use anekit_models::hub::inventory::{Inventory, StoredModel};
use indicatif::HumanBytes;
use serde_json::{Value, json};

use crate::console::print_line;
use crate::escapes;
use crate::failure::Outcome;
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show the models in the Hugging Face cache, with their sizes. This is the default
    List,
    /// Remove models from that cache, which other tools share
    Remove {
        /// A model's id, or owner/name:Q4_K_M for just its GGUF files with that tag
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
    },
}

pub fn run(Arguments { action }: Arguments, settings: &Settings) -> Outcome {
    let inventory = Inventory::open()?;
    match action.unwrap_or(Action::List) {
        Action::List => list(&inventory, settings),
        Action::Remove { ids } => remove(&inventory, &ids, settings),
    }
}

fn list(inventory: &Inventory, settings: &Settings) -> Outcome {
    let models = inventory.models()?;
    let bytes: u64 = models.iter().map(|model| model.bytes).sum();
    let folder = inventory.folder().to_string_lossy();
    if settings.json {
        let models: Vec<_> = models.iter().map(describe).collect();
        return print_line(json!({"folder": folder, "models": models, "bytes": bytes}));
    }
    for model in &models {
        print_row(model.bytes, &model.id)?;
        for (name, bytes) in &model.gguf_files {
            print_row(*bytes, &format!("  {name}"))?;
        }
    }
    let noun = if models.len() == 1 { "model" } else { "models" };
    print_line(format_args!("{} {noun}, {}, in {folder}", models.len(), HumanBytes(bytes)))
}

fn describe(model: &StoredModel) -> Value {
    let gguf_files: Vec<_> =
        model.gguf_files.iter().map(|(name, bytes)| json!({"name": name, "bytes": bytes})).collect();
    json!({"id": model.id, "bytes": model.bytes, "path": model.folder.to_string_lossy(), "gguf_files": gguf_files})
}

fn print_row(bytes: u64, name: &str) -> Outcome {
    print_line(format_args!("{:>11}  {}", HumanBytes(bytes).to_string(), escapes::name(name)))
}

fn remove(inventory: &Inventory, ids: &[String], settings: &Settings) -> Outcome {
    let removed = inventory.remove(ids)?;
    if settings.json {
        let freed: u64 = removed.iter().map(|(_, bytes)| bytes).sum();
        let removed: Vec<_> = removed.iter().map(|(id, bytes)| json!({"id": id, "bytes": bytes})).collect();
        let folder = inventory.folder().to_string_lossy();
        return print_line(json!({"folder": folder, "removed": removed, "freed_bytes": freed}));
    }
    for (id, bytes) in removed {
        print_line(format_args!("removed {}, which freed {}", escapes::name(id), HumanBytes(bytes)))?;
    }
    Ok(())
}
