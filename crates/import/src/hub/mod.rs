//! Finds a model's folder: on disk, in the Hugging Face cache, or by downloading it into that cache.

mod cache;
mod client;
mod download;
mod id;
#[cfg(test)]
mod mock;
mod settings;
mod snapshot;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use anekit_mil::{Result, ensure};

use id::ModelId;
use settings::Settings;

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

/// The folder of a model named by a path, or by a hub id such as `owner/name` or `owner/name@revision`.
pub fn resolve(model: &str, on_event: &dyn Fn(Event)) -> Result<PathBuf> {
    let path = Path::new(model);
    if path.is_dir() {
        return Ok(path.into());
    }
    ensure!(!path.exists(), "{model} is a file; name the model's folder, which holds config.json");
    let id = ModelId::parse(model)?;
    snapshot::obtain(&id, &Settings::from_variables(|name| std::env::var_os(name))?, on_event)
}
