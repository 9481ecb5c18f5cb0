//! A decoder's shape, in the same terms for every family.

use std::path::Path;

use anekit_mil::{Context, Result, bail, ensure};
use serde_json::Value;

use super::families::{self, HEAD, Names};
use super::rope::Rope;
use crate::checkpoint::{CONFIG_FILE, Checkpoint};
use crate::json::{Keys, name_list};
use crate::layers::{Activation, Norm, Parameters};
use crate::text::is_generation_key;

pub struct Config {
    pub names: &'static Names,
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_size: usize,
    pub max_context: usize,
    pub positions: Positions,
    pub norm: Norm,
    pub activation: Activation,
    pub biases: Biases,
    /// Each head's queries and keys are normalised before they are rotated.
    pub head_norms: bool,
    /// The output head is the embedding table.
    pub tied_head: bool,
    pub blocks: Vec<Block>,
}

pub enum Positions {
    /// A table with this name and number of rows, added to the embeddings.
    Learned(&'static str, usize),
    Rotary(Rope),
}

/// Which projections add a bias.
#[derive(Clone, Copy, Default)]
pub struct Biases {
    pub query_key_value: bool,
    pub attention_output: bool,
    pub mlp: bool,
}

/// What may differ from one block to the next.
#[derive(Clone, Copy)]
pub struct Block {
    pub window: Option<usize>,
    pub attention_scale: f32,
}

/// Keys that cannot change the logits at inference.
#[rustfmt::skip]
const INERT: &[&str] = &[
    "attention_dropout", "attn_implementation", "attn_pdrop", "chunk_size_feed_forward", "dtype",
    "embd_pdrop", "finetuning_task", "gradient_checkpointing", "id2label", "initializer_range", "is_decoder",
    "is_llama_config", "label2id", "n_ctx", "num_labels", "output_attentions", "output_hidden_states",
    "output_past", "prefix", "pretraining_tp", "problem_type", "reorder_and_upcast_attn", "resid_pdrop",
    "return_dict", "summary_activation", "summary_first_dropout", "summary_proj_to_labels", "summary_type",
    "summary_use_proj", "task_specific_params", "tf_legacy_loss", "tie_encoder_decoder", "tokenizer_class",
    "torch_dtype", "torchscript", "transformers.js_config", "transformers_version", "unsloth_fixed",
    "unsloth_version", "use_bfloat16", "use_cache",
    // These say how the weights are stored, which is checked when those are opened.
    "compression_config", "quantization", "quantization_config",
];

impl Config {
    pub fn read(path: &Path, notes: &mut Vec<String>) -> Result<Self> {
        Self::from_keys(Keys::read(path)?, notes).at(|| path.display())
    }

    pub fn from_keys(mut keys: Keys, notes: &mut Vec<String>) -> Result<Self> {
        let config = families::configure(&mut keys)?;
        refuse_other_features(&mut keys)?;
        let is_known = |key: &str| key.starts_with('_') || INERT.contains(&key) || is_generation_key(key);
        let unknown: Vec<_> = keys.0.keys().filter(|key| !is_known(key)).collect();
        if !unknown.is_empty() {
            notes.push(format!("{CONFIG_FILE} has unknown keys, which are ignored: {}", name_list(unknown)));
        }
        Ok(config)
    }

    pub fn parameters(&self, checkpoint: Checkpoint, notes: &mut Vec<String>) -> Result<Parameters> {
        let mut parameters = Parameters::new(checkpoint, self.names.prefix);
        if self.tied_head {
            parameters.tie(HEAD, self.names.embedding, [self.vocabulary, self.hidden], notes)?;
        }
        Ok(parameters)
    }

    /// To be called once a graph has asked for all its tensors.
    pub fn refuse_unused(&self, parameters: &Parameters) -> Result<()> {
        let is_inert = |name: &str| self.names.inert.iter().any(|ending| name.ends_with(ending));
        let unused: Vec<_> = parameters.unused().filter(|name| !is_inert(name)).collect();
        ensure!(
            unused.is_empty(),
            "the weights have tensors that this architecture does not use: {}; check that config.json \
             belongs to them",
            name_list(unused)
        );
        Ok(())
    }
}

/// Refuses keys that would change the logits, unless they have the value that turns the feature off.
fn refuse_other_features(keys: &mut Keys) -> Result<()> {
    let features: [(_, Value); _] = [
        ("add_cross_attention", false.into()),
        ("attention_bias", false.into()),
        ("attention_chunk_size", Value::Null),
        ("attn_logit_softcapping", Value::Null),
        ("clip_qkv", Value::Null),
        ("cross_attention_hidden_size", Value::Null),
        ("final_logit_softcapping", Value::Null),
        ("is_causal", true.into()),
        ("is_encoder_decoder", false.into()),
        ("layer_types", Value::Null),
        ("mlp_bias", false.into()),
        ("partial_rotary_factor", 1.into()),
        ("per_layer_config", Value::Object(Default::default())),
        ("pruned_heads", Value::Object(Default::default())),
        ("rope_interleaved", false.into()),
        ("sliding_window", Value::Null),
        ("use_bidirectional_attention", false.into()),
        ("use_mrope", false.into()),
    ];
    for (key, neutral) in features {
        if keys.departs_from(key, neutral.clone()) {
            bail!("`{key}` is not supported for this `model_type`; use a model where it is {neutral}");
        }
    }
    Ok(())
}
