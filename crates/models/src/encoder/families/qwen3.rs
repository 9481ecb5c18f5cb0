//! Qwen3 without its language head, as Qwen3-Embedding uses it. A token sees only those before it.

use anekit_mil::{Result, ensure};

use super::{MAX_BLOCKS, MAX_POSITIONS, check_rotary_head, reaches, rotary_length};
use crate::decoder::rope::Rope;
use crate::encoder::config::{Config, NormPlace, Positions, refuse_features};
use crate::encoder::head::Head;
use crate::encoder::modules::Pooling;
use crate::encoder::names::{Names, whole};
use crate::encoder::norm::Norm;
use crate::json::Keys;
use crate::layers::Activation;

const NAMES: Names = Names {
    prefix: "model.",
    words: "embed_tokens",
    embedding_norm: None,
    final_norm: Some("norm"),
    blocks: "layers",
    attention: "self_attn",
    query_key_value: [whole("self_attn.q_proj"), whole("self_attn.k_proj"), whole("self_attn.v_proj")],
    head_norms: Some(["self_attn.q_norm", "self_attn.k_norm"]),
    attention_output: "self_attn.o_proj",
    attention_norm: "input_layernorm",
    gate: Some(whole("mlp.gate_proj")),
    up: whole("mlp.up_proj"),
    down: "mlp.down_proj",
    mlp_norm: "post_attention_layernorm",
};

pub fn configure(keys: &mut Keys) -> Result<Config> {
    refuse_features(keys, [("is_causal", true.into()), ("use_bidirectional_attention", false.into())])?;
    // It is causal whatever this says.
    keys.0.shift_remove("is_decoder");
    let heads = keys.size_or("num_attention_heads", 32)?;
    let default_key_heads = if keys.is_null("num_key_value_heads") { heads } else { 32 };
    let key_heads = keys.size_or("num_key_value_heads", default_key_heads)?;
    ensure!(
        heads.is_multiple_of(key_heads),
        "`num_attention_heads` ({heads}) must be a multiple of `num_key_value_heads` ({key_heads})"
    );
    let head_size = keys.size_or("head_dim", 128)?;
    check_rotary_head(head_size)?;
    let length = rotary_length(keys, "max_position_embeddings")?.unwrap_or(32768);
    let blocks = keys.size("num_hidden_layers", MAX_BLOCKS)?.unwrap_or(32);
    let reach = reach(keys)?;
    let first_local = keys.take("max_window_layers")?.unwrap_or(28);
    Ok(Config {
        names: &NAMES,
        original_names: None,
        vocabulary: keys.size_or("vocab_size", 151_936)?,
        // The head still needs to know whether there is one.
        padding_token: Keys(keys.0.clone()).take("pad_token_id")?.unwrap_or(0),
        token_types: 0,
        takes_token_types: false,
        max_tokens: length.min(MAX_POSITIONS),
        positions: Positions::Rotary { rope: Rope::configure(keys, head_size, length)?, local_rope: None },
        hidden: keys.size_or("hidden_size", 4096)?,
        inner: keys.size_or("intermediate_size", 22016)?,
        heads,
        key_heads,
        head_size,
        is_causal: true,
        reaches: reaches(keys, blocks, reach, |index| index >= first_local)?,
        norm: Norm::Rms { epsilon: keys.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32 },
        norm_place: NormPlace::Before,
        attention_bias: keys.flag("attention_bias", false)?,
        mlp_bias: false,
        activation: Activation::configure(keys, "hidden_act", "silu")?,
        head: None,
    })
}

/// A window counts the token itself.
fn reach(keys: &mut Keys) -> Result<Option<usize>> {
    if !keys.flag("use_sliding_window", false)? || keys.is_null("sliding_window") {
        return Ok(None);
    }
    Ok(Some(keys.size_or("sliding_window", 4096)? - 1))
}

pub fn head(keys: &mut Keys, _: &Config) -> Result<Head> {
    let skipped_token = keys.take("pad_token_id")?;
    Ok(Head { skipped_token, has_bias: false, ..Head::new(Pooling::Last, Vec::new(), "score") })
}
