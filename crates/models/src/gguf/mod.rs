//! A GGUF file as the Hugging Face model that it was converted from: a config, named tensors and a tokenizer's files.

mod architectures;
mod config;
mod tensors;
mod tokenizer;

use std::path::{Path, PathBuf};

use anekit_formats::gguf::Gguf;
pub use anekit_formats::gguf::recognises;
use anekit_mil::{Context, Result, Tensor, ensure, invalid};
use architectures::Architecture;
use serde::de::DeserializeOwned;

use crate::checkpoint::Checkpoint;
use crate::json::Keys;

pub struct Model {
    path: PathBuf,
    /// With the tensors of all its parts, if it is split.
    pub file: Gguf,
}

impl Model {
    pub fn open(path: &Path) -> Result<Self> {
        let mut model = Self { path: path.into(), file: Gguf::open(path)? };
        for part in model.later_parts().at(|| path.display())? {
            model.file.tensors.extend(Gguf::open(&part)?.tensors);
        }
        Ok(model)
    }

    /// As `config.json` would have it.
    pub(crate) fn config(&self, notes: &mut Vec<String>) -> Result<Keys> {
        config::translate(self, notes).at(|| self.path.display())
    }

    pub(crate) fn checkpoint(&self) -> Result<Checkpoint> {
        tensors::translate(self).at(|| self.path.display())
    }

    /// As `generation_config.json` would have them.
    pub(crate) fn generation_settings(&self) -> Result<Keys> {
        tokenizer::generation_settings(self).at(|| self.path.display())
    }

    /// The files that a folder would have for its tokenizer and its sampling defaults.
    pub(crate) fn text_files(&self) -> Result<Vec<(&'static str, Vec<u8>)>> {
        tokenizer::files(self).at(|| self.path.display())
    }

    fn architecture(&self) -> Result<&'static Architecture> {
        let kind = self.get::<String>("general.type")?;
        if let Some(kind) = kind.filter(|kind| kind != "model") {
            return Err(invalid!(
                "it is a GGUF file of type {kind:?}; name the file of the language model itself"
            ));
        }
        architectures::named(&self.require::<String>("general.architecture")?)
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let read = |value| serde_json::from_value(value).map_err(|error| invalid!("`{key}`: {error}"));
        self.file.value(key).map(read).transpose()
    }

    fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| invalid!("it lacks `{key}`; convert the model again with llama.cpp"))
    }

    fn tensor(&self, name: &str) -> Result<Option<Tensor>> {
        self.file.tensors.iter().find(|entry| entry.name == name).map(|entry| entry.tensor()).transpose()
    }

    fn later_parts(&self) -> Result<Vec<PathBuf>> {
        let count: u16 = self.get("split.count")?.unwrap_or(1);
        if count <= 1 {
            return Ok(Vec::new());
        }
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        let ending = |part: u16| format!("-{part:05}-of-{count:05}.gguf");
        let stem = name.strip_suffix(&ending(1));
        let stem = stem.ok_or_else(|| {
            invalid!("it is one of {count} parts; name the first, which ends in {}", ending(1))
        })?;
        let locate = |part| {
            let path = self.path.with_file_name(format!("{stem}{}", ending(part)));
            ensure!(path.exists(), "its part {} is missing; download that too", path.display());
            Ok(path)
        };
        (2..=count).map(locate).collect()
    }
}
