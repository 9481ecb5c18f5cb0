//! The config keys and tensor names of BERT and its relatives, with transformers' defaults.

use anekit_mil::{Result, bail, ensure};
use serde_json::Value;

use crate::json::{Keys, MAX_SIZE, name_list};

const MAX_BLOCKS: usize = 1024;
const MAX_POSITIONS: usize = 1 << 15;

/// Layer paths. Those from `query` on are relative to a block.
pub struct Names {
    /// Starts every path in a checkpoint that has a head.
    pub prefix: &'static str,
    pub blocks: &'static str,
    pub query: &'static str,
    pub key: &'static str,
    pub value: &'static str,
    pub attention_output: &'static str,
    pub attention_norm: &'static str,
    pub up: &'static str,
    pub down: &'static str,
    pub output_norm: &'static str,
}

const BERT: Names = Names {
    prefix: "bert.",
    blocks: "encoder.layer",
    query: "attention.self.query",
    key: "attention.self.key",
    value: "attention.self.value",
    attention_output: "attention.output.dense",
    attention_norm: "attention.output.LayerNorm",
    up: "intermediate.dense",
    down: "output.dense",
    output_norm: "output.LayerNorm",
};

const ROBERTA: Names = Names { prefix: "roberta.", ..BERT };

const MPNET: Names = Names {
    prefix: "mpnet.",
    query: "attention.attn.q",
    key: "attention.attn.k",
    value: "attention.attn.v",
    attention_output: "attention.attn.o",
    attention_norm: "attention.LayerNorm",
    ..BERT
};

const DISTILBERT: Names = Names {
    prefix: "distilbert.",
    blocks: "transformer.layer",
    query: "attention.q_lin",
    key: "attention.k_lin",
    value: "attention.v_lin",
    attention_output: "attention.out_lin",
    attention_norm: "sa_layer_norm",
    up: "ffn.lin1",
    down: "ffn.lin2",
    output_norm: "output_layer_norm",
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Bert,
    Roberta,
    DistilBert,
    MpNet,
}

const MODEL_TYPES: [(&str, Family); 6] = [
    ("bert", Family::Bert),
    ("roberta", Family::Roberta),
    ("xlm-roberta", Family::Roberta),
    ("camembert", Family::Roberta),
    ("distilbert", Family::DistilBert),
    ("mpnet", Family::MpNet),
];

impl Family {
    pub fn of(config: &Keys) -> Option<Self> {
        let model_type = config.0.get("model_type")?;
        MODEL_TYPES.iter().find(|(name, _)| model_type == name).map(|(_, family)| *family)
    }
}

pub fn model_types() -> impl Iterator<Item = &'static str> {
    MODEL_TYPES.into_iter().map(|(name, _)| name)
}

/// An activation, as MIL's op and its mode.
pub type Activation = (&'static str, Option<&'static str>);

pub struct Config {
    pub family: Family,
    pub names: &'static Names,
    pub vocabulary: usize,
    pub hidden: usize,
    pub inner: usize,
    pub blocks: usize,
    pub heads: usize,
    pub positions: usize,
    pub token_types: usize,
    pub relative_buckets: usize,
    pub epsilon: f32,
    pub activation: Activation,
    pub padding_token: u32,
}

impl Config {
    pub fn from_keys(mut keys: Keys) -> Result<Self> {
        let Some(family) = Family::of(&keys) else {
            bail!("`model_type` must be one of {}", name_list(model_types()))
        };
        refuse_other_features(&mut keys)?;
        let (names, vocabulary, padding_token) = match family {
            Family::Bert => (&BERT, 30522, 0),
            Family::Roberta => (&ROBERTA, 50265, 1),
            Family::DistilBert => (&DISTILBERT, 30522, 0),
            Family::MpNet => (&MPNET, 30527, 1),
        };
        let ([hidden, inner, blocks, heads, activation], default_blocks) = match family {
            Family::DistilBert => (["dim", "hidden_dim", "n_layers", "n_heads", "activation"], 6),
            _ => (
                [
                    "hidden_size",
                    "intermediate_size",
                    "num_hidden_layers",
                    "num_attention_heads",
                    "hidden_act",
                ],
                12,
            ),
        };
        let config = Self {
            family,
            names,
            vocabulary: keys.size_or("vocab_size", vocabulary)?,
            hidden: keys.size_or(hidden, 768)?,
            inner: keys.size_or(inner, 3072)?,
            blocks: keys.size(blocks, MAX_BLOCKS)?.unwrap_or(default_blocks),
            heads: keys.size_or(heads, 12)?,
            positions: keys.size("max_position_embeddings", MAX_POSITIONS)?.unwrap_or(512),
            token_types: if matches!(family, Family::Bert | Family::Roberta) {
                keys.size_or("type_vocab_size", 2)?
            } else {
                0
            },
            relative_buckets: keys.size("relative_attention_num_buckets", MAX_SIZE)?.unwrap_or(32),
            epsilon: keys
                .positive("layer_norm_eps")?
                .filter(|_| family != Family::DistilBert)
                .unwrap_or(1e-12) as f32,
            activation: match keys.take::<String>(activation)?.as_deref().unwrap_or("gelu") {
                "gelu" | "gelu_python" => ("gelu", None),
                "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => ("gelu", Some("TANH_APPROXIMATION")),
                "relu" => ("relu", None),
                "silu" | "swish" => ("silu", None),
                other => {
                    bail!("`{activation}` = {other:?} is not supported; use a model with gelu, relu or silu")
                }
            },
            // MPNet's is fixed, whatever its config says.
            padding_token: keys
                .take("pad_token_id")?
                .filter(|_| family != Family::MpNet)
                .unwrap_or(padding_token),
        };
        ensure!(config.hidden.is_multiple_of(config.heads), "`{hidden}` must be a multiple of `{heads}`");
        ensure!(
            (config.padding_token as usize) < config.vocabulary,
            "`pad_token_id` must be below `vocab_size`"
        );
        ensure!(
            config.first_position() + 2 < config.positions,
            "`max_position_embeddings` leaves no room for text"
        );
        Ok(config)
    }

    /// RoBERTa and MPNet count positions from just after the padding token's id.
    pub fn first_position(&self) -> usize {
        if matches!(self.family, Family::Roberta | Family::MpNet) {
            self.padding_token as usize + 1
        } else {
            0
        }
    }
}

/// Refuses keys that would change the result, unless they have the value that turns the feature off.
fn refuse_other_features(keys: &mut Keys) -> Result<()> {
    let features: [(_, Value); _] = [
        ("add_cross_attention", false.into()),
        ("auto_map", Value::Null),
        ("is_decoder", false.into()),
        ("position_embedding_type", "absolute".into()),
        ("pruned_heads", Value::Object(Default::default())),
        ("quantization_config", Value::Null),
    ];
    for (key, neutral) in features {
        ensure!(
            !keys.departs_from(key, neutral.clone()),
            "`{key}` is not supported; use a model where it is {neutral}"
        );
    }
    Ok(())
}
