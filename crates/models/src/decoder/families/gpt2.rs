//! GPT-2, whose keys have names of their own.

use anekit_mil::{Result, ensure};

use super::names;
use super::shared::{MAX_BLOCKS, MAX_CONTEXT};
use crate::decoder::config::{Biases, Block, Config, Extras, Mixer, Positions, SelfAttention};
use crate::json::Keys;
use crate::layers::{Activation, Norm};

pub fn gpt2(keys: &mut Keys) -> Result<Config> {
    // transformers takes the names that other families use as well, and prefers them.
    let mut size =
        |key, alias, default| keys.size_or(key, default).and_then(|size| keys.size_or(alias, size));
    let hidden = size("n_embd", "hidden_size", 768)?;
    let heads = size("n_head", "num_attention_heads", 12)?;
    let blocks = size("n_layer", "num_hidden_layers", 12)?;
    let positions = size("n_positions", "max_position_embeddings", 1024)?;
    ensure!(hidden.is_multiple_of(heads), "`n_embd` ({hidden}) must be a multiple of `n_head` ({heads})");
    ensure!(blocks <= MAX_BLOCKS, "`n_layer` must be from 1 to {MAX_BLOCKS}, not {blocks}");
    let head_size = hidden / heads;
    let scale = if keys.flag("scale_attn_weights", true)? { (head_size as f64).sqrt().recip() } else { 1.0 };
    let by_depth = keys.flag("scale_attn_by_inverse_layer_idx", false)?;
    let intermediate = keys.size_or("n_inner", 4 * hidden)?;
    let block = |depth: usize| {
        let scale = if by_depth { scale / depth as f64 } else { scale } as f32;
        let attention = SelfAttention { scale, rope: None, ..SelfAttention::new(heads, head_size) };
        Block { mixer: Mixer::Attention(attention), intermediate }
    };
    Ok(Config {
        names: names::GPT2,
        vocabulary: keys.size_or("vocab_size", 50257)?,
        hidden,
        heads,
        max_context: positions.min(MAX_CONTEXT),
        positions: Positions::Learned("transformer.wpe", positions),
        norm: Norm::Layer { epsilon: keys.positive("layer_norm_epsilon")?.unwrap_or(1e-5) as f32 },
        activation: Activation::configure(keys, "activation_function", "gelu_new")?,
        biases: Biases { query_key_value: true, attention_output: true, mlp: true },
        tied_head: keys.flag("tie_word_embeddings", true)?,
        blocks: (1..=blocks).map(block).collect(),
        extras: Extras::default(),
    })
}
