//! Which families of Hugging Face models a caller takes, so that an unknown one gets advice that applies.

use std::path::Path;

use anekit_mil::{Result, bail};

use crate::checkpoint::CONFIG_FILE;
use crate::json::Keys;
use crate::{decoder, encoder, speech};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    LanguageModel,
    Encoder,
    /// An encoder with a head that scores a pair of texts.
    CrossEncoder,
    Speech,
    /// An encoder, or anything that has been exported.
    Graph,
    Any,
}

impl Wanted {
    /// Refuses a folder whose config is of no family that anekit knows. Its readers report any other fault.
    pub fn refuse_unknown_family(self, folder: &Path) -> Result<()> {
        let Ok(Keys(config)) = Keys::read(&folder.join(CONFIG_FILE)) else { return Ok(()) };
        let mut known = decoder::model_types().chain(encoder::model_types()).chain([speech::MODEL_TYPE]);
        match config.get("model_type").and_then(|name| name.as_str()) {
            Some(name) if known.any(|known| known == name) => Ok(()),
            Some(name) => bail!("the architecture {name:?} is not supported; {}", self.advice()),
            None => bail!("{CONFIG_FILE} has no `model_type`; {}", self.advice()),
        }
    }

    /// Whether the model in `folder` is to be read as an encoder, and not as a language model.
    pub fn takes_as_encoder(self, folder: &Path) -> bool {
        encoder::recognises(folder, self)
    }

    pub fn advice(self) -> String {
        let decoders = format!("a language model of type {}", whole_list(decoder::model_types()));
        let encoders = format!("a text encoder of type {}", whole_list(encoder::model_types()));
        let speech = format!("a speech model of type `{}`", speech::MODEL_TYPE);
        let export = "export the model to ONNX or Core ML and give that file";
        match self {
            Self::LanguageModel => format!("use {decoders}"),
            Self::Encoder => format!("use {encoders}"),
            Self::CrossEncoder => format!("use {encoders} that was saved as a `ForSequenceClassification`"),
            Self::Speech => format!("use {speech}, such as openai/whisper-base"),
            Self::Graph => format!("{export}, or use {encoders}"),
            Self::Any => format!("{export}, or use {decoders}, or {encoders}, or {speech}"),
        }
    }
}

/// The user may be looking for any of the names, so none is left out.
fn whole_list(names: impl Iterator<Item = &'static str>) -> String {
    names.map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}
