//! The config keys and tensor names of BERT and its relatives, with transformers' defaults.

use anekit_mil::{Result, bail, ensure};
use serde_json::Value;

use crate::json::{Keys, MAX_SIZE, name_list};
use crate::layers::Activation;

const MAX_BLOCKS: usize = 1024;
const MAX_POSITIONS: usize = 1 << 15;
const DEFAULT_EPSILON: f32 = 1e-12;

/// Layer paths. Those from `attention` on are relative to a block.
pub struct Names {
    /// Starts every path in a checkpoint that has a head.
    pub prefix: &'static str,
    pub blocks: &'static str,
    pub attention: &'static str,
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
    attention: "attention.self",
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
    attention: "attention.attn",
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
    attention: "attention",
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

/// The config keys that DistilBERT has its own names for.
struct ConfigKeys {
    hidden: &'static str,
    inner: &'static str,
    blocks: &'static str,
    heads: &'static str,
    activation: &'static str,
}

const BERT_KEYS: ConfigKeys = ConfigKeys {
    hidden: "hidden_size",
    inner: "intermediate_size",
    blocks: "num_hidden_layers",
    heads: "num_attention_heads",
    activation: "hidden_act",
};

const DISTILBERT_KEYS: ConfigKeys = ConfigKeys {
    hidden: "dim",
    inner: "hidden_dim",
    blocks: "n_layers",
    heads: "n_heads",
    activation: "activation",
};

struct Defaults {
    names: &'static Names,
    keys: ConfigKeys,
    vocabulary: usize,
    blocks: usize,
    padding_token: u32,
}

impl Family {
    fn defaults(self) -> Defaults {
        let bert =
            Defaults { names: &BERT, keys: BERT_KEYS, vocabulary: 30522, blocks: 12, padding_token: 0 };
        match self {
            Self::Bert => bert,
            Self::Roberta => Defaults { names: &ROBERTA, vocabulary: 50265, padding_token: 1, ..bert },
            Self::DistilBert => Defaults { names: &DISTILBERT, keys: DISTILBERT_KEYS, blocks: 6, ..bert },
            Self::MpNet => Defaults { names: &MPNET, vocabulary: 30527, padding_token: 1, ..bert },
        }
    }

    pub fn of(config: &Keys) -> Option<Self> {
        let model_type = config.0.get("model_type")?;
        MODEL_TYPES.iter().find(|(name, _)| model_type == name).map(|(_, family)| *family)
    }
}

pub fn model_types() -> impl Iterator<Item = &'static str> {
    MODEL_TYPES.into_iter().map(|(name, _)| name)
}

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
        let defaults = family.defaults();
        let ConfigKeys { hidden, inner, blocks, heads, activation } = defaults.keys;
        let mut config = Self {
            family,
            names: defaults.names,
            vocabulary: keys.size_or("vocab_size", defaults.vocabulary)?,
            hidden: keys.size_or(hidden, 768)?,
            inner: keys.size_or(inner, 3072)?,
            blocks: keys.size(blocks, MAX_BLOCKS)?.unwrap_or(defaults.blocks),
            heads: keys.size_or(heads, 12)?,
            positions: keys.size("max_position_embeddings", MAX_POSITIONS)?.unwrap_or(512),
            token_types: 0,
            relative_buckets: keys.size("relative_attention_num_buckets", MAX_SIZE)?.unwrap_or(32),
            epsilon: keys.positive("layer_norm_eps")?.map_or(DEFAULT_EPSILON, |epsilon| epsilon as f32),
            activation: Activation::configure(&mut keys, activation, "gelu")?,
            padding_token: keys.take("pad_token_id")?.unwrap_or(defaults.padding_token),
        };
        match family {
            Family::Bert | Family::Roberta => config.token_types = keys.size_or("type_vocab_size", 2)?,
            // transformers fixes these two, whatever the config says.
            Family::DistilBert => config.epsilon = DEFAULT_EPSILON,
            Family::MpNet => config.padding_token = defaults.padding_token,
        }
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
