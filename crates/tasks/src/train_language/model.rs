//! The model and the tokenizer from which a run starts.

use std::fs;
use std::path::{Path, PathBuf};

use anekit_formats::output::Names;
use anekit_mil::{Context, Error, Function, Result, ensure, invalid};
use anekit_models::{
    GenerationDefaults, Tokenizer, Trainable, Wanted, byte_tokenizer_files, files, gguf, mlx, text_files,
};
use serde_json::Value;

use super::TrainingRun;
use super::adapting::Adapting;
use super::output::CHECKPOINT;
use super::settings::Recipe;
use crate::names::{LORA, TOKENIZER};
use crate::source::compress_like_decoder;
use crate::{Options, Weights};

const CONFIG: &str = "config.json";
const GENERATION: &str = "generation_config.json";

type Files = Vec<(String, Vec<u8>)>;

pub struct Start {
    pub model: Trainable,
    pub is_pretrained: bool,
    pub tokenizer: Tokenizer,
    /// A checksum of the config and of any pretrained weights.
    pub fingerprint: u32,
    text_files: Files,
    /// Where the tokenizer is, unless it is the built-in one.
    tokenizer_folder: Option<PathBuf>,
    /// How an adapter refers to the model.
    name: String,
    pub adapting: Adapting,
    /// Where a frozen model is and how to convert its weights, if they are not to stay as they are stored.
    conversion: Option<(PathBuf, Options)>,
}

impl Start {
    pub fn open(run: &TrainingRun, adapting: Adapting, seed: u64, options: &Options) -> Result<Self> {
        let config = match run.model.to_str().and_then(Trainable::preset) {
            Some(preset) => {
                if run.model.join(CONFIG).is_file() {
                    let name = run.model.display();
                    options.note(format!("{name} is the preset; for the folder, write ./{name}"));
                }
                Some(preset)
            }
            None if gguf::recognises(&run.model) => None,
            None if run.model.is_file() || run.model.extension().is_some_and(|end| end == "json") => {
                Some(read_config(&run.model)?)
            }
            None => None,
        };
        let start = match config {
            Some(config) => {
                ensure!(
                    adapting.lora()?.is_none(),
                    "{LORA} adapts a trained model, but {} starts from random weights; drop {LORA}, or name \
                     a Hugging Face id or folder",
                    run.model.display()
                );
                Self::random(run, config, seed, options)?
            }
            None => Self::pretrained(run, adapting, seed, options)?,
        };
        start.model.notes.iter().for_each(|note| options.note(note));
        let needed = start.tokenizer.vocabulary_size();
        let vocabulary = start.model.vocabulary;
        ensure!(
            needed <= vocabulary,
            "the tokenizer has {needed} tokens, but the model's vocabulary is {vocabulary}; name a {TOKENIZER} \
             that fits, or a config.json with a larger vocab_size"
        );
        Ok(start)
    }

    fn random(run: &TrainingRun, mut config: Value, seed: u64, options: &Options) -> Result<Self> {
        let fingerprint = config_checksum(&config).finalize();
        let tokenizer_folder = run.tokenizer.as_ref().map(|name| locate(name, options)).transpose()?;
        let (tokenizer, text_files) = match &tokenizer_folder {
            Some(folder) => read_tokenizer(folder, false)?,
            None => {
                let text_files = byte_tokenizer_files();
                (Tokenizer::from_files(&text_files)?, text_files)
            }
        };
        // Generation must stop at the token that ends the training documents.
        if let Some(end) = tokenizer.end_token() {
            config["eos_token_id"] = end.into();
        }
        let name = run.model.display().to_string();
        let model = Trainable::random(config, seed).at(|| &name)?;
        Ok(Self {
            model,
            is_pretrained: false,
            tokenizer,
            fingerprint,
            text_files,
            tokenizer_folder,
            name,
            adapting: Adapting::default(),
            conversion: None,
        })
    }

    fn pretrained(run: &TrainingRun, adapting: Adapting, seed: u64, options: &Options) -> Result<Self> {
        let lora = adapting.lora()?;
        let folder = locate(&run.model, options)?;
        ensure!(
            !gguf::recognises(&folder) && !mlx::recognises(&folder),
            "{} is a GGUF or quantised MLX model, which cannot be trained; give the model that it was made from",
            run.model.display()
        );
        let model = Trainable::pretrained_with(&folder, lora, seed)?;
        let tokenizer_folder =
            run.tokenizer.as_ref().map_or(Ok(folder.clone()), |name| locate(name, options))?;
        let (tokenizer, text_files) = read_tokenizer(&tokenizer_folder, run.tokenizer.is_none())?;
        let name = run.model.canonicalize().unwrap_or_else(|_| run.model.clone()).display().to_string();
        let fingerprint = folder_checksum(&folder)?;
        let tokenizer_folder = Some(tokenizer_folder);
        let mut conversion = None;
        if adapting.weights != Weights::Stored {
            conversion = Some((folder, options.clone().weights(adapting.weights)));
        }
        Ok(Self {
            model,
            is_pretrained: true,
            tokenizer,
            fingerprint,
            text_files,
            tokenizer_folder,
            name,
            adapting,
            conversion,
        })
    }

    /// The loss of one batch, as a function of the trained parameters.
    pub fn loss(&mut self, recipe: &Recipe) -> Result<Function> {
        self.model.is_packed = recipe.is_packed();
        let function = self.model.loss(recipe.batch, recipe.sequence)?;
        match &self.conversion {
            Some((folder, options)) => {
                compress_like_decoder(function, self.model.decoder()?, folder, options)
            }
            None => Ok(function),
        }
    }

    /// The tokens at which generation stops.
    pub fn end_tokens(&self) -> Vec<u32> {
        // A fault in the settings for sampling is for generation to report.
        let defaults =
            self.tokenizer_folder.as_ref().and_then(|folder| GenerationDefaults::load(folder).ok());
        defaults
            .into_iter()
            .flat_map(|defaults| defaults.end_tokens)
            .chain(self.tokenizer.end_token())
            .collect()
    }

    /// Goes back to the tokenizer that a run without `exact_tokens` began with.
    pub fn use_tokenizer_as_saved(&mut self) -> Result<()> {
        if let Some(folder) = &self.tokenizer_folder {
            self.tokenizer = Tokenizer::load_as_saved(folder)?;
        }
        Ok(())
    }

    pub fn width(&self) -> usize {
        let width = ["hidden_size", "n_embd"].iter().find_map(|&key| self.model.config[key].as_u64());
        // GPT-2's config may leave its width at this default.
        width.unwrap_or(768) as usize
    }

    /// The names of the files that [`export`](Self::export) gives.
    pub fn export_names(&self) -> Names {
        let text_files = self.text_files.iter().map(|(name, _)| name.clone());
        text_files.chain(self.model.export_names().map(String::from)).collect()
    }

    /// The files of a Hugging Face folder, or of a PEFT adapter, with these parameters.
    pub fn export(&self, parameters: &[(String, anekit_mil::Tensor)]) -> Result<Files> {
        let mut all = self.text_files.clone();
        all.extend(self.model.export(parameters, &self.name)?);
        Ok(all)
    }
}

fn locate(name: &Path, options: &Options) -> Result<PathBuf> {
    crate::source::locate(name, Wanted::LanguageModel, options)
}

fn read_config(path: &Path) -> Result<Value> {
    let refused = |why: String| {
        invalid!(
            "{} is not a config.json ({why}); give one, a preset (tiny, stories110m), or a Hugging Face id or folder",
            path.display()
        )
    };
    let config: Value =
        serde_json::from_str(&files::read_text(path)?).map_err(|error| refused(error.to_string()))?;
    if config.is_object() { Ok(config) } else { Err(refused("it holds no object".into())) }
}

/// Generation settings go with a tokenizer only to the model that they were chosen for.
fn read_tokenizer(folder: &Path, with_generation: bool) -> Result<(Tokenizer, Files)> {
    let tokenizer = Tokenizer::load(folder)?;
    let mut files = text_files(folder)?;
    files.retain(|&(name, _)| name != CONFIG && (with_generation || name != GENERATION));
    Ok((tokenizer, files.into_iter().map(|(name, content)| (name.into(), content)).collect()))
}

fn config_checksum(config: &Value) -> crc32fast::Hasher {
    let mut config = config.clone();
    config.sort_all_objects();
    let mut checksum = crc32fast::Hasher::new();
    checksum.update(config.to_string().as_bytes());
    checksum
}

fn folder_checksum(folder: &Path) -> Result<u32> {
    let mut checksum = config_checksum(&read_config(&folder.join(CONFIG))?);
    let listing = fs::read_dir(folder).map_err(|error| Error::file("read", folder, error))?;
    let mut paths: Vec<_> = listing.flatten().map(|entry| entry.path()).collect();
    paths.retain(|path| {
        path.extension().is_some_and(|end| end == "safetensors") && !path.ends_with(CHECKPOINT)
    });
    paths.sort();
    for path in paths {
        checksum.update(&files::map(&path)?);
    }
    Ok(checksum.finalize())
}
