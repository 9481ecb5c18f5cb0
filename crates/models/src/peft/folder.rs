//! The Hugging Face folder of a model that has an adapter merged into it.

use std::path::Path;

use anekit_formats::output::Draft;
use anekit_mil::{Context, Result, ensure};

use super::Merged;
use crate::checkpoint::{CONFIG_FILE, SINGLE_FILE};
use crate::decoder::{self, export};
use crate::json::Keys;
use crate::{TEXT_FILES, Wanted, encoder, files, gguf, mlx, speech};

/// What other libraries read of a model, and anekit does not.
const OTHER_FILES: [&str; 8] = [
    "added_tokens.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
];

/// Writes all its files, and gives the number of matrices that the adapter has changed.
pub fn write_merged(folder: &Path, adapter: &Path, as_fp16: bool, draft: &mut Draft) -> Result<usize> {
    let name = folder.display();
    ensure!(
        !gguf::recognises(folder) && !mlx::recognises(folder),
        "{name} is a GGUF or quantised MLX model, which cannot be merged into; give the model that it was made from"
    );
    ensure!(!speech::recognises(folder), "{name} is a speech model, which takes no adapter");
    let transformer = encoder::transformer_folder(folder);
    Wanted::LanguageModel.refuse_unknown_family(&transformer).at(|| name)?;
    let (merged, config): (Merged, Keys) = if Wanted::Any.takes_as_encoder(folder) {
        encoder::merge(folder, adapter)?
    } else {
        decoder::merge(folder, adapter)?
    };

    let within = transformer.strip_prefix(folder).unwrap_or(Path::new(""));
    let beside_weights = |name: &str| within.join(name).display().to_string();
    let dtype = if as_fp16 { "float16" } else { "float32" };
    draft.write(&beside_weights(CONFIG_FILE), &export::config(config.0, dtype))?;
    draft.fill(&beside_weights(SINGLE_FILE), |file| merged.write(file, as_fp16))?;

    let modules = encoder::module_files(folder);
    let own = TEXT_FILES.iter().copied().chain(OTHER_FILES).chain(modules.iter().map(String::as_str));
    for name in own.map(beside_weights).chain(modules.iter().cloned()) {
        if !draft.names().contains(&name) && folder.join(&name).is_file() {
            draft.write(&name, &files::map(&folder.join(&name))?)?;
        }
    }
    Ok(merged.changed())
}
