//! Whisper, as portable graphs.

mod config;
mod features;
mod forward;
mod languages;
mod random;
mod vocabulary;

use std::path::Path;

use anekit_mil::{Context, Program, Result, ensure};
pub(crate) use config::Config;
pub use features::{DECIBELS, Features, HOP};
pub use forward::{ENCODE, NEXT, SCORE};
pub use random::random_files;
pub use vocabulary::{Language, Vocabulary};

use crate::checkpoint::{CONFIG_FILE, Checkpoint};
use crate::json::{Keys, name_list};
use crate::layers::Parameters;

pub(crate) const MODEL_TYPE: &str = "whisper";

pub struct Whisper {
    /// The functions [`SCORE`] and [`NEXT`], as a [`Decoder`](crate::Decoder) has them, and then [`ENCODE`].
    ///
    /// That one takes the [`Features`] of a window of sound, and fills states that the other two attend to.
    pub program: Program,
    pub notes: Vec<String>,
}

pub fn recognises(folder: &Path) -> bool {
    Keys::read(&folder.join(CONFIG_FILE)).is_ok_and(|keys| Config::is_named_by(&keys))
}

impl Whisper {
    pub fn load(folder: &Path) -> Result<Self> {
        Self::build(&folder.join(CONFIG_FILE), || Checkpoint::open(folder))
    }

    /// The model that a config describes, with blanks for weights. `None` if it describes another kind.
    pub fn outline(config: &Path) -> Result<Option<Self>> {
        let is_whisper = Keys::read(config).is_ok_and(|keys| Config::is_named_by(&keys));
        is_whisper.then(|| Self::build(config, || Ok(Checkpoint::blank()))).transpose()
    }

    fn build(path: &Path, open: impl FnOnce() -> Result<Checkpoint>) -> Result<Self> {
        let config = Config::from_keys(Keys::read(path)?).at(|| path.display())?;
        let mut parameters = Parameters::new(open()?, "model.");
        let mut notes = Vec::new();
        let mut build = || {
            if config.tied_head {
                let shape = [config.vocabulary, config.width];
                parameters.tie(forward::HEAD, forward::EMBEDDING, shape, &mut notes)?;
            }
            let (functions, _) = forward::functions(&config, &mut parameters)?;
            let unused: Vec<_> = parameters.unused().collect();
            ensure!(
                unused.is_empty(),
                "the model has no place for {}; check that {CONFIG_FILE} belongs to the weights",
                name_list(unused)
            );
            Ok(functions)
        };
        let functions = build().at(|| path.parent().unwrap_or(path).display())?;
        Ok(Self { program: Program::new(functions), notes })
    }
}
