//! Describes a model that is tensors and settings, with no program.

use std::collections::BTreeMap;
use std::path::Path;

use anekit_mil::Result;
use anekit_models::Listing;
use serde::Serialize;
use serde_json::Value;

/// The longest list and the longest text that are shown whole.
const SHOWN_ITEMS: usize = 64;
const SHOWN_LETTERS: usize = 200;

/// A model's settings and tensors.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct CheckpointInfo {
    /// Its family, as the file names it.
    pub architecture: Option<String>,
    /// A GGUF file's metadata, or a folder's config. Of a long list or text, only the length is given.
    pub metadata: BTreeMap<String, String>,
    /// Its tensors. The codes, scales and offsets of an MLX matrix count as one.
    pub tensors: Vec<TensorInfo>,
    /// How many numbers those stand for.
    pub parameters: usize,
    /// Their size as they are stored.
    pub weight_bytes: usize,
    /// Why it would not load, as far as its settings and the types of its tensors show.
    pub problems: Vec<String>,
}

/// One tensor of a checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its name in the file.
    pub name: String,
    /// How it is stored, such as `F16` or `Q4_K`.
    pub dtype: String,
    /// Its dimensions, outermost first.
    pub shape: Vec<usize>,
    /// The length of its data, if the type is known.
    pub bytes: Option<usize>,
}

/// With the name of its format.
pub fn describe(path: &Path) -> Result<(&'static str, CheckpointInfo)> {
    let Listing { format, architecture, settings, tensors, problem } = Listing::of(path)?;
    let tensors: Vec<_> = tensors
        .into_iter()
        .map(|tensor| TensorInfo {
            name: tensor.name,
            dtype: tensor.form,
            shape: tensor.shape,
            bytes: tensor.bytes,
        })
        .collect();
    let checkpoint = CheckpointInfo {
        architecture,
        metadata: settings.into_iter().map(|(key, value)| (key, shown(value))).collect(),
        parameters: tensors.iter().map(|tensor| tensor.shape.iter().product::<usize>()).sum(),
        weight_bytes: tensors.iter().filter_map(|tensor| tensor.bytes).sum(),
        tensors,
        problems: Vec::from_iter(problem.map(|error| error.to_string())),
    };
    Ok((format, checkpoint))
}

fn shown(value: Value) -> String {
    match value {
        Value::Array(items) if items.len() > SHOWN_ITEMS => format!("a list of {}", items.len()),
        Value::String(text) if text.len() > SHOWN_LETTERS => {
            format!("a text of {} characters", text.chars().count())
        }
        Value::String(text) => text,
        other => other.to_string(),
    }
}
