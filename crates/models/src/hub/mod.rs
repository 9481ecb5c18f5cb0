//! Finds a model's folder: on disk, in the Hugging Face cache, or by downloading it into that cache.

mod cache;
mod client;
mod download;
mod gguf;
mod id;
pub mod inventory;
#[cfg(test)]
mod mock;
mod refusal;
mod retry;
mod settings;
mod snapshot;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use anekit_formats::output::note_input;
use anekit_mil::{Result, ensure};
use id::ModelId;
use settings::Settings;

use crate::Wanted;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// Progress in bytes. A file's last event has `done == total`.
    Download {
        file: &'a str,
        done: u64,
        total: u64,
    },
    Note(&'a str),
}

/// The folder or GGUF file of a model named by a path, or by a hub id such as `owner/name@revision` or `owner/name:Q4_K_M`.
pub fn resolve(model: &Path, wanted: Wanted, on_event: &dyn Fn(Event)) -> Result<PathBuf> {
    let folder = if model.is_dir() || crate::gguf::recognises(model) {
        model.into()
    } else {
        ensure!(
            !model.exists(),
            "{} is a file; name the model's folder, which holds config.json, or a GGUF file",
            model.display()
        );
        let id = ModelId::parse(&model.to_string_lossy())?;
        snapshot::obtain(&id, wanted, &Settings::from_variables(|name| std::env::var_os(name))?, on_event)?
    };
    note_input(&folder);
    Ok(folder)
}
