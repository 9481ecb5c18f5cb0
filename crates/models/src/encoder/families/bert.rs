//! BERT, RoBERTa, DistilBERT and MPNet: learned positions, and a norm after each sum.

use anekit_mil::{Result, ensure};

use super::{MAX_BLOCKS, MAX_POSITIONS};
use crate::encoder::config::{Config, NormPlace, Positions};
use crate::encoder::head::Head;
use crate::encoder::names::{Names, whole};
use crate::encoder::norm::Norm;
use crate::json::Keys;
use crate::layers::Activation;

const DEFAULT_EPSILON: f32 = 1e-12;

const BERT: Names = Names {
    prefix: "bert.",
    words: "embeddings.word_embeddings",
    embedding_norm: Some("embeddings.LayerNorm"),
    final_norm: None,
    blocks: "encoder.layer",
    attention: "attention.self",
    query_key_value: [
        whole("attention.self.query"),
        whole("attention.self.key"),
        whole("attention.self.value"),
    ],
    head_norms: None,
    attention_output: "attention.output.dense",
    attention_norm: "attention.output.LayerNorm",
    gate: None,
    up: whole("intermediate.dense"),
    down: "output.dense",
    mlp_norm: "output.LayerNorm",
};

const ROBERTA: Names = Names { prefix: "roberta.", ..BERT };

const MPNET: Names = Names {
    prefix: "mpnet.",
    attention: "attention.attn",
    query_key_value: [whole("attention.attn.q"), whole("attention.attn.k"), whole("attention.attn.v")],
    attention_output: "attention.attn.o",
    attention_norm: "attention.LayerNorm",
    ..BERT
};

const DISTILBERT: Names = Names {
    prefix: "distilbert.",
    blocks: "transformer.layer",
    attention: "attention",
    query_key_value: [whole("attention.q_lin"), whole("attention.k_lin"), whole("attention.v_lin")],
    attention_output: "attention.out_lin",
    attention_norm: "sa_layer_norm",
    up: whole("ffn.lin1"),
    down: "ffn.lin2",
    mlp_norm: "output_layer_norm",
    ..BERT
};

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

const DEFAULTS: Defaults =
    Defaults { names: &BERT, keys: BERT_KEYS, vocabulary: 30522, blocks: 12, padding_token: 0 };

pub fn bert(keys: &mut Keys) -> Result<Config> {
    let token_types = keys.size_or("type_vocab_size", 2)?;
    Ok(Config { token_types, takes_token_types: true, ..bert_like(keys, DEFAULTS)? })
}

pub fn roberta(keys: &mut Keys) -> Result<Config> {
    let config =
        bert_like(keys, Defaults { names: &ROBERTA, vocabulary: 50265, padding_token: 1, ..DEFAULTS })?;
    Ok(Config { token_types: keys.size_or("type_vocab_size", 2)?, ..counting_from_padding(config, None) })
}

pub fn distilbert(keys: &mut Keys) -> Result<Config> {
    let config =
        bert_like(keys, Defaults { names: &DISTILBERT, keys: DISTILBERT_KEYS, blocks: 6, ..DEFAULTS })?;
    // transformers fixes this, whatever the config says.
    Ok(Config { norm: Norm::Layer { epsilon: DEFAULT_EPSILON, has_bias: true }, ..config })
}

pub fn mpnet(keys: &mut Keys) -> Result<Config> {
    let config = bert_like(keys, Defaults { names: &MPNET, vocabulary: 30527, ..DEFAULTS })?;
    let buckets = keys.size_or("relative_attention_num_buckets", 32)?;
    // transformers fixes the padding token, whatever the config says.
    Ok(counting_from_padding(Config { padding_token: 1, ..config }, Some(buckets)))
}

/// RoBERTa and MPNet count positions from just after the padding token's id.
fn counting_from_padding(config: Config, relative_buckets: Option<usize>) -> Config {
    let first = config.padding_token as usize + 1;
    let positions = Positions::Learned { first, relative_buckets };
    Config { positions, max_tokens: config.max_tokens.saturating_sub(first), ..config }
}

fn bert_like(keys: &mut Keys, defaults: Defaults) -> Result<Config> {
    let spelt = defaults.keys;
    let hidden = keys.size_or(spelt.hidden, 768)?;
    let heads = keys.size_or(spelt.heads, 12)?;
    ensure!(hidden.is_multiple_of(heads), "`{}` must be a multiple of `{}`", spelt.hidden, spelt.heads);
    let epsilon = keys.positive("layer_norm_eps")?.map_or(DEFAULT_EPSILON, |epsilon| epsilon as f32);
    Ok(Config {
        names: defaults.names,
        original_names: None,
        vocabulary: keys.size_or("vocab_size", defaults.vocabulary)?,
        padding_token: keys.take("pad_token_id")?.unwrap_or(defaults.padding_token),
        token_types: 0,
        takes_token_types: false,
        max_tokens: keys.size("max_position_embeddings", MAX_POSITIONS)?.unwrap_or(512),
        positions: Positions::Learned { first: 0, relative_buckets: None },
        hidden,
        inner: keys.size_or(spelt.inner, 3072)?,
        heads,
        key_heads: heads,
        head_size: hidden / heads,
        is_causal: false,
        reaches: vec![None; keys.size(spelt.blocks, MAX_BLOCKS)?.unwrap_or(defaults.blocks)],
        norm: Norm::Layer { epsilon, has_bias: true },
        norm_place: NormPlace::AfterSum,
        attention_bias: true,
        mlp_bias: true,
        activation: Activation::configure(keys, spelt.activation, "gelu")?,
        head: None,
    })
}

pub fn pooler_head(_: &mut Keys, config: &Config) -> Result<Head> {
    Ok(Head::of_first_token(config, "pooler.dense", Activation::Tanh, "classifier"))
}

pub fn roberta_head(_: &mut Keys, config: &Config) -> Result<Head> {
    Ok(Head::of_first_token(config, "classifier.dense", Activation::Tanh, "classifier.out_proj"))
}

pub fn distilbert_head(_: &mut Keys, config: &Config) -> Result<Head> {
    Ok(Head::of_first_token(config, "pre_classifier", Activation::Relu, "classifier"))
}
