//! The keys that most families have from Llama, and the ways in which they tell their layers apart.

use anekit_mil::{Result, bail, ensure};
use serde_json::Value;

use super::Names;
use crate::decoder::config::{Biases, Block, Config, Extras, Mixer, Positions, SelfAttention};
use crate::decoder::rope::Rope;
use crate::json::Keys;
use crate::layers::{Activation, Norm};

pub const MAX_BLOCKS: usize = 1024;
const MAX_HEAD_SIZE: usize = 4096;
/// Bounds the rotary tables and the caches, whatever length a config claims.
pub const MAX_CONTEXT: usize = 1 << 20;

pub const FULL: &str = "full_attention";
pub const SLIDING: &str = "sliding_attention";

/// Gives the keys that are missing the values of a family's `defaults`, which is an object.
pub fn fill(keys: &mut Keys, defaults: Value) {
    for (key, value) in defaults.as_object().into_iter().flatten() {
        keys.0.entry(key).or_insert_with(|| value.clone());
    }
}

/// Has the key `own` stand for the one that Llama has.
pub fn rename(keys: &mut Keys, own: &str, usual: &str) {
    if let Some(value) = keys.0.shift_remove(own) {
        keys.0.insert(usual.into(), value);
    }
}

/// Drops keys that published configs carry, and that cannot change the logits.
pub fn discard(keys: &mut Keys, inert: &[&str]) {
    keys.0.retain(|key, _| !inert.contains(&key.as_str()));
}

/// Refuses a key unless it is missing, null or `supported`.
pub fn require(keys: &mut Keys, key: &str, supported: impl Into<Value>, feature: &str) -> Result<()> {
    let supported = supported.into();
    ensure!(
        !keys.departs_from(key, supported.clone()),
        "`{key}` asks for {feature}, which is not supported; use a model where it is {supported}"
    );
    Ok(())
}

pub fn llama_like(keys: &mut Keys, names: Names) -> Result<Config> {
    with_ropes(keys, names, |keys, head_size, positions| {
        Ok(vec![Rope::configure(keys, head_size, positions)?])
    })
}

/// As [`llama_like`]. `ropes` gets the head size and the number of positions, and every block starts with its first.
pub fn with_ropes(
    keys: &mut Keys,
    names: Names,
    ropes: impl FnOnce(&mut Keys, usize, usize) -> Result<Vec<Rope>>,
) -> Result<Config> {
    let hidden = keys.size_or("hidden_size", 4096)?;
    let heads = keys.size_or("num_attention_heads", 32)?;
    let attention = head_sizes(keys, heads, SelfAttention::new(heads, hidden / heads))?;
    let max_positions = keys.size("max_position_embeddings", usize::MAX)?.unwrap_or(2048);
    let block =
        Block { mixer: Mixer::Attention(attention), intermediate: keys.size_or("intermediate_size", 11008)? };
    Ok(Config {
        names,
        vocabulary: keys.size_or("vocab_size", 32000)?,
        hidden,
        heads,
        max_context: max_positions.min(MAX_CONTEXT),
        positions: Positions::Rotary(ropes(keys, attention.head_size, max_positions)?),
        norm: Norm::Rms { epsilon: keys.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32 },
        activation: Activation::configure(keys, "hidden_act", "silu")?,
        biases: Biases::default(),
        tied_head: keys.flag("tie_word_embeddings", false)?,
        blocks: vec![block; keys.size("num_hidden_layers", MAX_BLOCKS)?.unwrap_or(32)],
        extras: Extras::default(),
    })
}

/// An attention with the config's key heads and head size, or else with those of `usual`.
pub fn head_sizes(keys: &mut Keys, heads: usize, usual: SelfAttention) -> Result<SelfAttention> {
    let key_heads = keys.size_or("num_key_value_heads", usual.key_heads)?;
    ensure!(
        heads.is_multiple_of(key_heads),
        "`num_attention_heads` ({heads}) must be a multiple of `num_key_value_heads` ({key_heads})"
    );
    let head_size = keys.size_or("head_dim", usual.head_size)?;
    ensure!(
        (2..=MAX_HEAD_SIZE).contains(&head_size) && head_size.is_multiple_of(2),
        "`head_dim`, by default `hidden_size` / `num_attention_heads`, must be even and from 2 to \
         {MAX_HEAD_SIZE}, not {head_size}"
    );
    Ok(SelfAttention::new(key_heads, head_size))
}

pub fn attention_biases(keys: &mut Keys) -> Result<Biases> {
    let present = keys.flag("attention_bias", false)?;
    Ok(Biases { query_key_value: present, attention_output: present, mlp: false })
}

/// For each of `count` layers, whether `layer_types` has `other` for it rather than full attention. Without that key,
/// `otherwise` says so from the layer's index.
pub fn layers_of_type(
    keys: &mut Keys,
    other: &str,
    count: usize,
    otherwise: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    let Some(types) = keys.take::<Vec<String>>("layer_types")? else {
        return Ok((0..count).map(otherwise).collect());
    };
    ensure!(
        types.len() == count,
        "`layer_types` has {} entries, but needs one for each of {count} layers",
        types.len()
    );
    let is_other = |kind: &String| match kind.as_str() {
        FULL | "attention" => Ok(false),
        kind if kind == other => Ok(true),
        _ => bail!("`layer_types` has {kind:?}; only {FULL} and {other} are supported"),
    };
    types.iter().map(is_other).collect()
}

/// Whether a layer is not the last of a run of `period`.
pub fn is_before_end(index: usize, period: usize) -> bool {
    !(index + 1).is_multiple_of(period)
}

pub fn window(keys: &mut Keys) -> Result<Option<usize>> {
    keys.size("sliding_window", usize::MAX)
}

/// Gives the window to the layers that are sliding.
pub fn set_windows(config: &mut Config, window: Option<usize>, are_sliding: &[bool]) -> Result<()> {
    ensure!(
        window.is_some() || !are_sliding.contains(&true),
        "`layer_types` has sliding layers but there is no window; set `sliding_window`, and for Qwen \
         `use_sliding_window`"
    );
    for (attention, &is_sliding) in config.attentions_mut().zip(are_sliding) {
        attention.window = window.filter(|_| is_sliding);
    }
    Ok(())
}

/// For a family whose norms store their gains less 1.
pub fn count_gains_from_one(config: &mut Config) {
    if let Norm::Rms { epsilon } = config.norm {
        config.norm = Norm::RmsFromOne { epsilon };
    }
}
