//! Which language models a server is to have, by the order of its `--model` and `--adapter` flags.

use std::path::{Path, PathBuf};

use anekit::LanguageModel;
use clap::{ArgMatches, Args, Command, FromArgMatches};

use crate::failure::{Failure, Outcome};

#[derive(clap::Args)]
struct Flags {
    /// The language model, as for --model
    #[arg(value_name = "MODEL", conflicts_with = "model")]
    named_model: Option<PathBuf>,
    /// A language model: a Hugging Face id or folder, a .gguf file or owner/name:Q4_K_M, an MLX folder, or a compiled
    /// folder; repeatable [default: SmolLM2-135M-Instruct, unless only --embed, --rerank or --transcribe is given]
    #[arg(long, short)]
    model: Vec<PathBuf>,
    /// A LoRA adapter for the model before it; repeatable. One with a name, or one of several, is served beside the
    /// plain model
    #[arg(long, value_name = "[NAME=]DIR")]
    adapter: Vec<PathBuf>,
}

/// Each model with its adapters. It is empty if none of the flags was given.
pub struct ModelFlags(Vec<(PathBuf, Vec<PathBuf>)>);

pub struct Served {
    pub name: PathBuf,
    pub alias: Option<PathBuf>,
    pub model: PathBuf,
    pub adapter: Option<PathBuf>,
}

impl Served {
    fn plain(model: &Path) -> Self {
        Self { name: model.into(), alias: None, model: model.into(), adapter: None }
    }
}

impl ModelFlags {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn served(&self) -> Outcome<Vec<Served>> {
        if self.is_empty() {
            return Ok(vec![Served::plain(LanguageModel::DEFAULT.as_ref())]);
        }
        let mut served = Vec::new();
        for (model, adapters) in &self.0 {
            if let [adapter] = &adapters[..]
                && named(adapter).is_none()
            {
                let adapter = Some(adapter.clone());
                served.push(Served { alias: adapter.clone(), adapter, ..Served::plain(model) });
                continue;
            }
            served.push(Served::plain(model));
            for adapter in adapters {
                let (name, folder) = named(adapter).unwrap_or((adapter, adapter));
                served.push(Served {
                    name: name.into(),
                    adapter: Some(folder.into()),
                    ..Served::plain(model)
                });
            }
        }
        for (index, one) in served.iter().enumerate() {
            if served[..index].iter().any(|earlier| earlier.name == one.name) {
                return Err(Failure::Input(format!(
                    "{} would be served twice; give each model once, and its adapters as --adapter NAME=DIR",
                    one.name.display()
                )));
            }
        }
        Ok(served)
    }
}

/// The two sides of `NAME=DIR`. A folder's own name may hold a `=` too.
fn named(adapter: &Path) -> Option<(&Path, &Path)> {
    let (name, folder) = adapter.to_str()?.split_once('=')?;
    (!adapter.exists() && !name.is_empty()).then(|| (name.as_ref(), folder.as_ref()))
}

// The derived parser loses the order between two flags.
impl FromArgMatches for ModelFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let Flags { named_model, model, adapter } = Flags::from_arg_matches(matches)?;
        let mut models: Vec<_> =
            named_model.into_iter().chain(model).map(|model| (model, Vec::new())).collect();
        if models.is_empty() && !adapter.is_empty() {
            models.push((LanguageModel::DEFAULT.into(), Vec::new()));
        }
        let places = |flag| matches.indices_of(flag).into_iter().flatten();
        for (adapter, place) in adapter.into_iter().zip(places("adapter")) {
            let models_before = places("model").filter(|&model| model < place).count();
            models[models_before.saturating_sub(1)].1.push(adapter);
        }
        Ok(Self(models))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl Args for ModelFlags {
    fn augment_args(command: Command) -> Command {
        Flags::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Flags::augment_args_for_update(command)
    }
}
