//! A Whisper with random weights, for timing a machine without a download.

use anekit_mil::{Result, Tensor, invalid};
use serde_json::{Value, json};

use super::config::Config;
use super::forward;
use crate::checkpoint::{CONFIG_FILE, Checkpoint, SINGLE_FILE};
use crate::decoder::{export, random};
use crate::json::Keys;
use crate::layers::Parameters;
use crate::text::byte_tokenizer_with;

/// After the end of a text, in the order of their ids.
const CONTROL_TOKENS: [&str; 7] = [
    "<|startoftranscript|>",
    "<|en|>",
    "<|translate|>",
    "<|transcribe|>",
    "<|startofprev|>",
    "<|nospeech|>",
    "<|notimestamps|>",
];

/// The files of a Hugging Face folder. `config` needs only the sizes.
pub fn random_files(mut config: Value) -> Result<Vec<(String, Vec<u8>)>> {
    config["model_type"] = json!(super::MODEL_TYPE);
    let keys = config.as_object().cloned().ok_or_else(|| invalid!("a config is an object"))?;
    let mut parameters = Parameters::new(Checkpoint::blank(), "model.");
    parameters.are_inputs = true;
    let (_, mut inputs) = forward::functions(&Config::from_keys(Keys(keys))?, &mut parameters)?;
    // The head is the embedding.
    inputs.retain(|input| !input.tensor.starts_with(forward::HEAD));
    let mut tensors = Vec::new();
    for input in &inputs {
        let mut tensor = random::normal(input, 0, 0.03)?;
        if input.tensor.ends_with("norm.weight") {
            tensor = Tensor::new(tensor.shape(), vec![1f32; tensor.count()]);
        }
        tensors.push((input.tensor.clone(), tensor));
    }
    let mut files = byte_tokenizer_with(&CONTROL_TOKENS);
    files.push((CONFIG_FILE.into(), config.to_string().into()));
    files.push((SINGLE_FILE.into(), export::weights(&inputs, &tensors)?));
    Ok(files)
}
