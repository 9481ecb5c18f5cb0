//! ModernBERT: rotary positions, a gated MLP, and blocks of which most see only nearby tokens.

use anekit_mil::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::{MAX_BLOCKS, MAX_POSITIONS, check_rotary_head, reaches, rotary_length};
use crate::decoder::rope::Rope;
use crate::encoder::config::{Config, NormPlace, Positions};
use crate::encoder::head::Head;
use crate::encoder::modules::{Pooling, Step};
use crate::encoder::names::{Names, share, thirds};
use crate::encoder::norm::Norm;
use crate::json::Keys;
use crate::layers::{Activation, Linear};

const NAMES: Names = Names {
    prefix: "model.",
    words: "embeddings.tok_embeddings",
    embedding_norm: Some("embeddings.norm"),
    final_norm: Some("final_norm"),
    blocks: "layers",
    attention: "attn",
    query_key_value: thirds("attn.Wqkv"),
    head_norms: None,
    attention_output: "attn.Wo",
    attention_norm: "attn_norm",
    gate: Some(share("mlp.Wi", 0, 2)),
    up: share("mlp.Wi", 1, 2),
    down: "mlp.Wo",
    mlp_norm: "mlp_norm",
};

pub fn configure(keys: &mut Keys) -> Result<Config> {
    let hidden = keys.size_or("hidden_size", 768)?;
    let heads = keys.size_or("num_attention_heads", 12)?;
    ensure!(hidden.is_multiple_of(heads), "`hidden_size` must be a multiple of `num_attention_heads`");
    let head_size = hidden / heads;
    check_rotary_head(head_size)?;
    let length = rotary_length(keys, "max_position_embeddings")?.unwrap_or(8192);
    let blocks = keys.size("num_hidden_layers", MAX_BLOCKS)?.unwrap_or(22);
    let span = keys.size_or("local_attention", 128)?;
    let reach = keys.take("sliding_window")?.unwrap_or(span / 2);
    let period = keys.size_or("global_attn_every_n_layers", 3)?;
    let epsilon = keys.positive("norm_eps")?.unwrap_or(1e-5) as f32;
    // Published configs have this key from BERT, with various values. Nothing reads it.
    keys.0.shift_remove("position_embedding_type");
    Ok(Config {
        names: &NAMES,
        original_names: None,
        vocabulary: keys.size_or("vocab_size", 50368)?,
        padding_token: keys.take("pad_token_id")?.unwrap_or(0),
        token_types: 0,
        takes_token_types: false,
        max_tokens: length.min(MAX_POSITIONS),
        positions: positions(keys, head_size, length)?,
        hidden,
        inner: keys.size_or("intermediate_size", 1152)?,
        heads,
        key_heads: heads,
        head_size,
        is_causal: false,
        reaches: reaches(keys, blocks, Some(reach), |index| index % period != 0)?,
        norm: Norm::Layer { epsilon, has_bias: keys.flag("norm_bias", false)? },
        norm_place: NormPlace::BeforeAllButFirst,
        attention_bias: keys.flag("attention_bias", false)?,
        mlp_bias: keys.flag("mlp_bias", false)?,
        activation: Activation::configure(keys, "hidden_activation", "gelu")?,
        head: None,
    })
}

/// Each type of layer has its own `rope_parameters`. Older configs have a key for each theta, and one scaling.
fn positions(keys: &mut Keys, head_size: usize, length: usize) -> Result<Positions> {
    let global_theta = keys.positive("global_rope_theta")?.unwrap_or(160_000.0);
    let default_local_theta = if keys.is_null("local_rope_theta") { global_theta } else { 10_000.0 };
    let local_theta = keys.positive("local_rope_theta")?.unwrap_or(default_local_theta);
    let scaling: Map<_, _> = keys.take("rope_scaling")?.unwrap_or_default();
    let mut by_type = Keys(keys.take("rope_parameters")?.unwrap_or_default());
    let mut rope = |layer_type: &str, theta: f64| {
        let unscaled = || Map::from_iter([("rope_type".into(), "default".into())]);
        let mut parameters: Map<_, _> = by_type.take(layer_type)?.unwrap_or_else(unscaled);
        parameters.extend(scaling.clone());
        let own =
            [("rope_theta".into(), theta.into()), ("rope_parameters".into(), Value::Object(parameters))];
        Rope::configure(&mut Keys(Map::from_iter(own)), head_size, length).at(|| format!("`{layer_type}`"))
    };
    Ok(Positions::Rotary {
        rope: rope("full_attention", global_theta)?,
        local_rope: Some(rope("sliding_attention", local_theta)?),
    })
}

pub fn head(keys: &mut Keys, config: &Config) -> Result<Head> {
    let pooling = match keys.take::<String>("classifier_pooling")?.as_deref() {
        None | Some("cls") => Pooling::First,
        Some("mean") => Pooling::Mean,
        Some(other) => bail!("`classifier_pooling` is {other:?}; only cls and mean are supported"),
    };
    let dense = Step::Dense {
        path: "head.dense".into(),
        linear: Linear::new(config.hidden, keys.flag("classifier_bias", false)?),
        activation: Some(Activation::configure(keys, "classifier_activation", "gelu")?),
    };
    let norm = Step::Norm { path: "head.norm", norm: config.norm };
    Ok(Head::new(pooling, vec![dense, norm], "classifier"))
}
