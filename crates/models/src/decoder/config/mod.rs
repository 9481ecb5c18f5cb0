//! A decoder's shape, in the same terms for every family.

mod block;

use std::collections::BTreeSet;
use std::path::Path;

use anekit_mil::{Context, Result, bail, ensure};
pub use block::{Block, DeltaNet, Mixer, SelfAttention};
use serde_json::Value;

use super::families::{self, HEAD, Names};
use super::rope::Rope;
use crate::checkpoint::{CONFIG_FILE, Checkpoint};
use crate::json::{Keys, name_list};
use crate::layers::{Activation, Norm, Parameters};
use crate::text::is_generation_key;

pub struct Config {
    pub names: Names,
    pub vocabulary: usize,
    pub hidden: usize,
    pub heads: usize,
    pub max_context: usize,
    pub positions: Positions,
    pub norm: Norm,
    pub activation: Activation,
    pub biases: Biases,
    /// The output head is the embedding table.
    pub tied_head: bool,
    pub blocks: Vec<Block>,
    pub extras: Extras,
}

pub enum Positions {
    /// A table with this name and number of rows, added to the embeddings.
    Learned(&'static str, usize),
    /// Each attention names one of these, or none.
    Rotary(Vec<Rope>),
}

/// Which projections add a bias.
#[derive(Clone, Copy, Default)]
pub struct Biases {
    pub query_key_value: bool,
    pub attention_output: bool,
    pub mlp: bool,
}

/// What some families have and Llama has not.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    pub embedding_factor: Option<f32>,
    /// Multiplies what each mixer and each MLP adds to the residual stream.
    pub update_factor: Option<f32>,
    pub logit_factor: Option<f32>,
    /// The logits become `cap * tanh(logits / cap)`.
    pub logit_cap: Option<f32>,
    /// Each head's values are normalised, without a gain.
    pub normalises_values: bool,
    /// Each head's query is followed by a gate for that head's result.
    pub gates_attention: bool,
    /// Each block ends by multiplying the residual stream by a number of its own.
    pub scales_blocks: bool,
    pub layer_embeddings: Option<LayerEmbeddings>,
}

/// A further embedding of each token for each block.
#[derive(Clone, Copy)]
pub struct LayerEmbeddings {
    pub vocabulary: usize,
    /// For one block.
    pub width: usize,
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

    pub fn attentions_mut(&mut self) -> impl Iterator<Item = &mut SelfAttention> {
        self.blocks.iter_mut().filter_map(|block| match &mut block.mixer {
            Mixer::Attention(attention) => Some(attention),
            _ => None,
        })
    }

    /// The length past which a text has other rotary angles, if a text in this `context` can pass it.
    pub fn short_context(&self, context: usize) -> Option<usize> {
        let Positions::Rotary(ropes) = &self.positions else { return None };
        ropes.first()?.short_length(context)
    }

    pub fn parameters(&self, checkpoint: Checkpoint, notes: &mut Vec<String>) -> Result<Parameters> {
        let mut parameters = Parameters::new(checkpoint, self.names.prefix);
        parameters.spellings = self.names.spellings;
        let left_out: BTreeSet<_> =
            parameters.unused().filter_map(|name| self.names.other_part(name)).collect();
        if !left_out.is_empty() {
            notes.push(format!(
                "only the text model is loaded, without the tensors of {}",
                name_list(left_out)
            ));
        }
        if self.tied_head {
            parameters.tie(HEAD, self.names.embedding, [self.vocabulary, self.hidden], notes)?;
        }
        Ok(parameters)
    }

    /// To be called once a graph has asked for all its tensors.
    pub fn refuse_unused(&self, parameters: &Parameters) -> Result<()> {
        let unused: Vec<_> = parameters.unused().filter(|name| !self.is_inert(name)).collect();
        ensure!(
            unused.is_empty(),
            "the weights have tensors that this architecture does not use: {}; check that config.json \
             belongs to them",
            name_list(unused)
        );
        Ok(())
    }

    fn is_inert(&self, tensor: &str) -> bool {
        // A block that reads another's keys and values may still have been saved with layers that make its own.
        let is_superseded = |(index, block): (usize, &Block)| {
            let is_of =
                |layer: &&str| tensor.contains(&format!("layers.{index}.{}.{layer}.", self.names.attention));
            matches!(block.mixer, Mixer::Attention(SelfAttention { cache_of: Some(_), .. }))
                && ["k_proj", "v_proj", "k_norm", "v_norm"].iter().any(is_of)
        };
        self.names.inert.iter().any(|ending| tensor.ends_with(ending))
            || self.names.other_part(tensor).is_some()
            || self.blocks.iter().enumerate().any(is_superseded)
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
