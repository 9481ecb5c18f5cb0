//! What a model's files hold, in their own terms, whether or not it can be run.

use std::path::Path;

use anekit_mil::{Context, Error, Result};
use serde_json::{Map, Value};

use crate::checkpoint::{CONFIG_FILE, Checkpoint};
use crate::json::Keys;
use crate::{Decoder, Wanted, encoder, gguf, mlx, speech};

pub struct Listing {
    pub format: &'static str,
    pub architecture: Option<String>,
    pub settings: Map<String, Value>,
    pub tensors: Vec<Listed>,
    /// The first reason that is found, without reading any weight, why the model would not load.
    pub problem: Option<Error>,
}

pub struct Listed {
    pub name: String,
    pub shape: Vec<usize>,
    /// Its type, as its file names it.
    pub form: String,
    pub bytes: Option<usize>,
}

impl Listing {
    pub fn of(model: &Path) -> Result<Self> {
        if gguf::recognises(model) { Self::of_gguf(model) } else { Self::of_folder(model) }
    }

    fn of_gguf(path: &Path) -> Result<Self> {
        let model = gguf::Model::open(path)?;
        let file = &model.file;
        let settings: Map<_, _> =
            file.keys().filter_map(|key| Some((key.into(), file.value(key)?))).collect();
        let listed = |entry: &anekit_formats::gguf::Entry| Listed {
            name: entry.name.clone(),
            shape: entry.shape.clone(),
            form: entry.form.clone(),
            bytes: entry.bytes(),
        };
        let check = || {
            Decoder::sizes(path)?;
            file.tensors.iter().try_for_each(|entry| entry.data().map(drop))?;
            model.text_files()
        };
        Ok(Self {
            format: "gguf",
            architecture: text(&settings, "general.architecture"),
            tensors: file.tensors.iter().map(listed).collect(),
            problem: check().err(),
            settings,
        })
    }

    fn of_folder(folder: &Path) -> Result<Self> {
        let config = Keys::read_optional(&folder.join(CONFIG_FILE))?.unwrap_or_default();
        let mut tensors = Checkpoint::open_as_stored(folder)?.listing();
        let check = |tensors: &mut Vec<Listed>| {
            if let Some(quantisation) = mlx::Quantisation::of(&config).at(|| CONFIG_FILE)? {
                quantisation.join_listed(tensors);
            }
            Wanted::Any.refuse_unknown_family(folder)?;
            if speech::recognises(folder) {
                return speech::Config::from_keys(Keys(config.0.clone())).map(drop);
            }
            if encoder::recognises(folder, Wanted::Any) { Ok(()) } else { Decoder::sizes(folder).map(drop) }
        };
        Ok(Self {
            format: if mlx::recognises(folder) { "mlx" } else { "safetensors" },
            architecture: text(&config.0, "model_type"),
            problem: check(&mut tensors).err(),
            settings: config.0,
            tensors,
        })
    }
}

fn text(settings: &Map<String, Value>, key: &str) -> Option<String> {
    settings.get(key)?.as_str().map(String::from)
}
