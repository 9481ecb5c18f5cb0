//! Text encoders, with the pooling of sentence-transformers and any scoring head, as portable graphs.

mod adapter;
mod block;
mod config;
mod families;
mod forward;
mod head;
mod masks;
mod modules;
mod names;
mod norm;
mod pooling;
mod settings;

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anekit_mil::{Context, Function, Result, ensure};
pub(crate) use config::Config;
pub(crate) use families::{Family, model_types};
pub(crate) use modules::files as module_files;
pub use modules::transformer_folder;
use modules::{MODULES_FILE, Modules};
pub use settings::TextSettings;

use crate::Wanted;
use crate::checkpoint::{CONFIG_FILE, Checkpoint};
use crate::json::{Keys, name_list};
use crate::layers::Parameters;
use crate::peft::Merged;

/// The inputs, each int32 `[batch, length]`, under transformers' names.
pub const TOKENS: &str = "input_ids";
pub const MASK: &str = "attention_mask";
pub const TOKEN_TYPES: &str = "token_type_ids";
/// The outputs: `[batch, length, hidden]`, `[batch, dimensions]` and, with a head, `[batch, labels]`.
pub const HIDDEN_STATE: &str = "last_hidden_state";
pub const EMBEDDING: &str = "sentence_embedding";
pub const LOGITS: &str = "logits";

pub struct Encoder {
    config: Config,
    /// Graphs of every shape share its tensors.
    parameters: Mutex<Parameters>,
    modules: Modules,
    /// What the user should be told, though it did not stop the loading.
    pub notes: Vec<String>,
}

/// Whether the model in `folder` is to be read as an encoder. Of one that could also generate text, the caller's
/// wish decides, or else whether it says how to pool.
pub(crate) fn recognises(folder: &Path, wanted: Wanted) -> bool {
    let Ok(config) = Keys::read(&transformer_folder(folder).join(CONFIG_FILE)) else { return false };
    let is_preferred = match wanted {
        Wanted::LanguageModel | Wanted::Speech => false,
        Wanted::Encoder | Wanted::CrossEncoder => true,
        Wanted::Graph | Wanted::Any => modules::has_pooling(folder),
    };
    if is_preferred { Family::named_by(&config).is_some() } else { Family::of(&config).is_some() }
}

/// The files that an encoder may have beside those of any model, as far as `folder` tells so far.
pub(crate) fn optional_files(folder: &Path, wanted: Wanted) -> Vec<String> {
    // For some families only those files tell whether a model is an encoder.
    let wanted = if wanted == Wanted::LanguageModel { wanted } else { Wanted::Encoder };
    if recognises(folder, wanted) { modules::files(folder) } else { Vec::new() }
}

/// The merged weights of the encoder in `folder`, and the config that goes with them.
pub(crate) fn merge(folder: &Path, adapter: &Path) -> Result<(Merged, Keys)> {
    // A model that cannot be loaded is not merged into either.
    Encoder::load(folder, Wanted::Any, None)?;
    let transformer = transformer_folder(folder);
    let mut keys = Keys::read(&transformer.join(CONFIG_FILE))?;
    let merged = adapter::merge(Checkpoint::open(&transformer)?, &mut keys, adapter)?;
    Ok((merged, keys))
}

impl Encoder {
    /// With the LoRA adapter in the folder `adapter`, if there is one.
    pub fn load(folder: &Path, wanted: Wanted, adapter: Option<&Path>) -> Result<Self> {
        let transformer = transformer_folder(folder);
        let path = transformer.join(CONFIG_FILE);
        let mut notes = Vec::new();
        let (merged, keys) = match adapter {
            Some(adapter) => merge(folder, adapter).map(|(merged, keys)| (Some(merged), keys))?,
            None => (None, Keys::read(&path)?),
        };
        let mut config = Config::from_keys(keys).at(|| path.display())?;
        let (modules, dense_layers) =
            Modules::read(folder, &transformer, &config, &mut notes).at(|| folder.display())?;
        let may_embed = !matches!(wanted, Wanted::CrossEncoder | Wanted::LanguageModel | Wanted::Speech);
        if modules.is_default && may_embed {
            notes.push(format!(
                "the model has no {MODULES_FILE} that says how to pool, so an embedding is the mean of its tokens, \
                 not normalised"
            ));
        }
        let mut checkpoint =
            merged.map_or_else(|| Checkpoint::open(&transformer), Merged::into_checkpoint)?;
        let prefix = choose_names(&mut config, &checkpoint);
        // Programs that run an encoder as a graph count on its two outputs. Only a reranker's folder needs a third.
        let is_kept = |labels| match wanted {
            Wanted::Graph => false,
            Wanted::Any => labels == 1,
            _ => true,
        };
        config.head =
            config.head.and_then(|head| head.fitted_to(&checkpoint)).filter(|head| is_kept(head.labels));
        config.takes_token_types |= config.head.is_some() && modules.text.gives_token_types;
        checkpoint.absorb(dense_layers, "");
        let mut parameters = Parameters::new(checkpoint, prefix);
        // The smallest graph asks for every tensor, so a checkpoint that does not fit is refused now.
        let mut smallest = |config: &Config| forward::forward(config, &modules, &mut parameters, 1, 1);
        if let Err(error) = smallest(&config) {
            // A head of the author's own design does not keep the encoder from other uses.
            if wanted == Wanted::CrossEncoder || config.head.take().is_none() {
                return Err(error).at(|| transformer.display());
            }
            smallest(&config).at(|| transformer.display())?;
            notes.push(format!("the model's scoring head is dropped: {error}"));
        }
        refuse_unused(&config, &parameters, prefix).at(|| transformer.display())?;
        Ok(Self { config, parameters: Mutex::new(parameters), modules, notes })
    }

    pub fn text_settings(&self) -> &TextSettings {
        &self.modules.text
    }

    pub fn function(&self, batch: usize, length: usize) -> Result<Function> {
        let longest = self.config.max_tokens;
        ensure!(
            batch > 0 && (1..=longest).contains(&length),
            "the model takes one or more rows of 1 to {longest} tokens, not {batch} of {length}"
        );
        let mut parameters = self.parameters.lock().unwrap_or_else(PoisonError::into_inner);
        let (function, _) = forward::forward(&self.config, &self.modules, &mut parameters, batch, length)?;
        Ok(function)
    }
}

/// Settles which of its family's names a checkpoint uses, and gives the prefix that it has before them.
fn choose_names(config: &mut Config, checkpoint: &Checkpoint) -> &'static str {
    let has = |prefix: &str, path: &str| checkpoint.contains(&format!("{prefix}{path}.weight"));
    let prefix = if has("", config.names.words) { "" } else { config.names.prefix };
    if let Some(original) = config.original_names
        && has(prefix, &format!("{}.0.{}", original.blocks, original.down))
    {
        config.names = original;
    }
    prefix
}

/// Heads and the pooler come after the last hidden state, and buffers follow from the config.
fn refuse_unused(config: &Config, parameters: &Parameters, prefix: &str) -> Result<()> {
    let is_ours = |name: &&str| {
        let name = name.strip_prefix(prefix).unwrap_or_default();
        let is_buffer = name.ends_with("_ids") || name.ends_with("inv_freq");
        config.names.is_in_encoder(name) && !is_buffer
    };
    let unused: Vec<_> = parameters.unused().filter(is_ours).collect();
    ensure!(
        unused.is_empty(),
        "the encoder has no place for {}; check that config.json belongs to the weights",
        name_list(unused)
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use anekit_mil::Tensor;
    use anekit_mil::reference::{States, evaluate};

    use super::*;
    use crate::layers::ParameterInput;
    use crate::layers::lora::{Lora, LowRank, WIDEN};

    const FAMILIES: [&str; 7] =
        ["bert", "distilbert", "mpnet", "roberta", "modernbert", "nomic_bert", "qwen3"];

    /// The embedding of one text, and how many parameters were inputs. `value` gives each of those.
    fn embed(
        family: &str,
        configure: impl FnOnce(&mut Parameters),
        value: impl Fn(&mut Parameters, &ParameterInput) -> Tensor,
    ) -> (Vec<f64>, usize) {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/encoders").join(family);
        let encoder = Encoder::load(&folder, Wanted::Encoder, None).unwrap();
        let mut parameters = encoder.parameters.into_inner().unwrap();
        configure(&mut parameters);
        let (function, inputs) =
            forward::forward(&encoder.config, &encoder.modules, &mut parameters, 1, 3).unwrap();
        let text = [vec![5, 6, 7], vec![1; 3], vec![0; 3]].map(|ids| Tensor::new([1, 3], ids));
        let mut arguments = text[..function.arguments().count() - inputs.len()].to_vec();
        arguments.extend(inputs.iter().map(|input| value(&mut parameters, input)));
        (evaluate(&function, &arguments, &mut States::new()).unwrap()[1].to_f64(), inputs.len())
    }

    fn frozen(family: &str) -> Vec<f64> {
        embed(family, |_| {}, |_, _| unreachable!("a frozen model has no parameter inputs")).0
    }

    #[test]
    fn parameters_may_be_inputs() {
        for family in FAMILIES {
            let make_inputs = |parameters: &mut Parameters| parameters.are_inputs = true;
            let (embedding, inputs) =
                embed(family, make_inputs, |parameters, input| parameters.read(input).unwrap());
            assert!(inputs > 16, "{family}: {inputs}");
            assert_eq!(embedding, frozen(family), "{family}");
        }
    }

    #[test]
    fn an_adapter_changes_the_result_unless_it_is_zero() {
        for family in FAMILIES {
            let adapted = |widening: f64| {
                let adapt = |parameters: &mut Parameters| {
                    parameters.low_rank = Some(LowRank::New(Lora { rank: 2, alpha: 2.0 }.into()))
                };
                let value = |_: &mut Parameters, input: &ParameterInput| {
                    let size = if input.tensor.ends_with(WIDEN) { widening } else { 1.0 };
                    Tensor::from_numbers(
                        input.ty(),
                        (0..input.ty().count()).map(|at| size * (at as f64).sin()),
                    )
                };
                embed(family, adapt, value).0
            };
            assert_eq!(adapted(0.0), frozen(family), "{family}");
            assert_ne!(adapted(0.1), frozen(family), "{family}");
        }
    }
}
