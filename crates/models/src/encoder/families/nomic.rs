//! Nomic's BERT: rotary positions and a gated MLP. Its authors' keys and names are read as well as transformers'.

use anekit_mil::{Result, bail};
use serde_json::Value;

use super::{MAX_BLOCKS, MAX_POSITIONS, check_rotary_head, rotary_length};
use crate::decoder::rope::Rope;
use crate::encoder::config::{Config, NormPlace, Positions, refuse_features};
use crate::encoder::names::{Names, thirds, whole};
use crate::encoder::norm::Norm;
use crate::json::{Keys, MAX_SIZE};
use crate::layers::Activation;

const NAMES: Names = Names {
    prefix: "nomic_bert.",
    words: "embeddings.word_embeddings",
    embedding_norm: Some("embeddings.LayerNorm"),
    final_norm: None,
    blocks: "layers",
    attention: "self_attn",
    query_key_value: [whole("self_attn.q_proj"), whole("self_attn.k_proj"), whole("self_attn.v_proj")],
    head_norms: None,
    attention_output: "self_attn.o_proj",
    attention_norm: "post_attention_layernorm",
    gate: Some(whole("mlp.gate_proj")),
    up: whole("mlp.up_proj"),
    down: "mlp.down_proj",
    mlp_norm: "post_mlp_layernorm",
};

const ORIGINAL_NAMES: Names = Names {
    embedding_norm: Some("emb_ln"),
    blocks: "encoder.layers",
    attention: "attn",
    query_key_value: thirds("attn.Wqkv"),
    attention_output: "attn.out_proj",
    attention_norm: "norm1",
    gate: Some(whole("mlp.fc12")),
    up: whole("mlp.fc11"),
    down: "mlp.fc2",
    mlp_norm: "norm2",
    ..NAMES
};

const DEFAULT_LENGTH: usize = 2048;

pub fn configure(keys: &mut Keys) -> Result<Config> {
    refuse_other_variants(keys)?;
    // It names the authors' code, which transformers has its own version of.
    keys.0.shift_remove("auto_map");
    // Where a config has both spellings, transformers' counts.
    let mut size = |key, original, limit, default| -> Result<usize> {
        Ok(keys.size(key, limit)?.or(keys.size(original, limit)?).unwrap_or(default))
    };
    let hidden = size("hidden_size", "n_embd", MAX_SIZE, 768)?;
    let heads = size("num_attention_heads", "n_head", MAX_SIZE, 12)?;
    let inner = size("intermediate_size", "n_inner", MAX_SIZE, 3072)?;
    let blocks = size("num_hidden_layers", "n_layer", MAX_BLOCKS, 12)?;
    let head_size = keys.size_or("head_dim", hidden / heads)?;
    check_rotary_head(head_size)?;
    let length = length(keys)?;
    let epsilon = keys.positive("layer_norm_eps")?.or(keys.positive("layer_norm_epsilon")?);
    let theta = keys.positive("rope_theta")?.or(keys.positive("rotary_emb_base")?);
    keys.0.insert("rope_theta".into(), theta.unwrap_or(1000.0).into());
    Ok(Config {
        names: &NAMES,
        original_names: Some(&ORIGINAL_NAMES),
        vocabulary: keys.size_or("vocab_size", 30528)?,
        padding_token: keys.take("pad_token_id")?.unwrap_or(0),
        token_types: keys.size_or("type_vocab_size", 2)?,
        takes_token_types: true,
        max_tokens: length.min(MAX_POSITIONS),
        positions: Positions::Rotary { rope: Rope::configure(keys, head_size, length)?, local_rope: None },
        hidden,
        inner,
        heads,
        key_heads: heads,
        head_size,
        is_causal: false,
        reaches: vec![None; blocks],
        norm: Norm::Layer { epsilon: epsilon.unwrap_or(1e-12) as f32, has_bias: true },
        norm_place: NormPlace::AfterSum,
        attention_bias: false,
        mlp_bias: false,
        activation: activation(keys)?,
        head: None,
    })
}

fn length(keys: &mut Keys) -> Result<usize> {
    let claimed = rotary_length(keys, "max_position_embeddings")?.or(rotary_length(keys, "n_positions")?);
    let length = claimed.unwrap_or(DEFAULT_LENGTH);
    if keys.positive("rotary_scaling_factor")?.is_none() {
        return Ok(length);
    }
    // That scaling depends on the text's length, and only begins past the length of training.
    Ok(length.min(rotary_length(keys, "max_trained_positions")?.unwrap_or(DEFAULT_LENGTH)))
}

fn activation(keys: &mut Keys) -> Result<Activation> {
    let original = match keys.take::<String>("activation_function")?.as_deref() {
        None | Some("swiglu") => "silu",
        Some("geglu") => "gelu",
        Some(other) => bail!("`activation_function` is {other:?}; only swiglu and geglu are supported"),
    };
    Activation::configure(keys, "hidden_act", original)
}

/// The authors' code has these options, and transformers' has none of them.
fn refuse_other_variants(keys: &mut Keys) -> Result<()> {
    refuse_features(
        keys,
        [
            ("causal", false.into()),
            ("moe_every_n_layers", 0.into()),
            ("mlp_fc1_bias", false.into()),
            ("mlp_fc2_bias", false.into()),
            ("norm_mlp", false.into()),
            ("num_heads_kv", Value::Null),
            ("parallel_block", false.into()),
            ("prenorm", false.into()),
            ("qkv_proj_bias", false.into()),
            ("rotary_emb_fraction", 1.into()),
            ("rotary_emb_interleaved", false.into()),
            ("rotary_emb_scale_base", Value::Null),
            ("use_rms_norm", false.into()),
        ],
    )
}
