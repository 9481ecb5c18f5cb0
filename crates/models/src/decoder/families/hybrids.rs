//! The families that have a recurrence in place of attention in most of their layers.

use anekit_mil::{Result, ensure};
use serde_json::json;

use super::names;
use super::shared::{
    attention_biases, count_gains_from_one, discard, fill, is_before_end, layers_of_type, llama_like, rename,
    require, with_ropes,
};
use crate::decoder::config::{Config, DeltaNet, Mixer};
use crate::decoder::rope::Rope;
use crate::json::{Keys, MAX_SIZE};

const MAX_TAPS: usize = 64;
/// Bounds the heads of a delta net and their sizes, so that no product of them overflows.
const MAX_DELTA_SIZE: usize = 4096;

/// What LFM2's configs have from the code that trained it. transformers reads none of them.
#[rustfmt::skip]
const LFM2_INERT: &[&str] = &[
    "block_dim", "block_mlp_init_scale", "block_norm_eps", "block_out_init_scale", "block_use_xavier_init",
    "conv_dim", "conv_dim_out", "conv_use_xavier_init", "num_heads",
];

pub fn lfm2(keys: &mut Keys) -> Result<Config> {
    let defaults = json!({
        "vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_key_value_heads": 8,
        "max_position_embeddings": 128000, "norm_eps": 1e-5, "rope_theta": 1e6, "tie_word_embeddings": true,
        "block_ffn_dim_multiplier": 1,
    });
    fill(keys, defaults);
    discard(keys, LFM2_INERT);
    require(keys, "block_use_swiglu", true, "an MLP without a gate")?;
    require(keys, "use_pos_enc", true, "attention without positions")?;
    require(keys, "hidden_act", "silu", "another activation")?;
    rename(keys, "norm_eps", "rms_norm_eps");
    rename(keys, "tie_embedding", "tie_word_embeddings");
    rename(keys, "block_ff_dim", "intermediate_size");
    let mut config = llama_like(keys, names::LFM2)?;
    let intermediate = adjusted_width(keys, config.blocks[0].intermediate)?;
    config.blocks.iter_mut().for_each(|block| block.intermediate = intermediate);

    let convolution =
        Mixer::ShortConv { taps: taps(keys, "conv_L_cache", 3)?, bias: keys.flag("conv_bias", false)? };
    let attending: Option<Vec<usize>> = keys.take("full_attn_idxs")?;
    let is_convolution = |index| attending.as_ref().is_some_and(|attending| !attending.contains(&index));
    let chosen = layers_of_type(keys, "conv", config.blocks.len(), is_convolution)?;
    set_mixers(&mut config, convolution, &chosen);
    Ok(config)
}

/// The width of LFM2's MLP, from the one that it would have without a gate.
fn adjusted_width(keys: &mut Keys, width: usize) -> Result<usize> {
    let multiplier = keys.positive("block_ffn_dim_multiplier")?;
    let multiple = keys.size_or("block_multiple_of", 256)?;
    if !keys.flag("block_auto_adjust_ff_dim", true)? {
        return Ok(width);
    }
    let mut width = 2 * width / 3;
    if let Some(multiplier) = multiplier {
        width = ((multiplier * width as f64) as usize).min(2 * MAX_SIZE).next_multiple_of(multiple);
    }
    ensure!(
        (1..=MAX_SIZE).contains(&width),
        "`block_ff_dim` and `block_ffn_dim_multiplier` must give a width from 1 to {MAX_SIZE}"
    );
    Ok(width)
}

pub fn qwen3_5(keys: &mut Keys) -> Result<Config> {
    let defaults = json!({
        "vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 32768,
    });
    fill(keys, defaults);
    discard(
        keys,
        &["mamba_ssm_dtype", "mlp_only_layers", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"],
    );
    require(keys, "attn_output_gate", true, "attention without a gate")?;
    require(keys, "output_gate_type", "swish", "another gate")?;
    // These share the channels among time, height and width. In text, all three are the position.
    for settings in Rope::settings(keys) {
        settings.retain(|key, _| key != "mrope_section" && key != "mrope_interleaved");
    }
    let mut config = with_ropes(keys, names::QWEN3_5, |keys, head_size, positions| {
        Ok(vec![Rope::configure_partial(keys, head_size, positions, 0.25)?])
    })?;
    count_gains_from_one(&mut config);
    config.biases = attention_biases(keys)?;
    config.extras.gates_attention = true;

    let net = delta_net(keys)?;
    let period = keys.size_or("full_attention_interval", 4)?;
    let chosen =
        layers_of_type(keys, "linear_attention", config.blocks.len(), |index| is_before_end(index, period))?;
    set_mixers(&mut config, Mixer::DeltaNet(net), &chosen);
    Ok(config)
}

fn delta_net(keys: &mut Keys) -> Result<DeltaNet> {
    let mut size = |key, default| keys.size(key, MAX_DELTA_SIZE).map(|size| size.unwrap_or(default));
    let heads = size("linear_num_value_heads", 32)?;
    let key_heads = size("linear_num_key_heads", 16)?;
    let key_size = size("linear_key_head_dim", 128)?;
    let value_size = size("linear_value_head_dim", 128)?;
    ensure!(
        heads.is_multiple_of(key_heads),
        "`linear_num_value_heads` ({heads}) must be a multiple of `linear_num_key_heads` ({key_heads})"
    );
    Ok(DeltaNet { heads, key_heads, key_size, value_size, taps: taps(keys, "linear_conv_kernel_dim", 4)? })
}

fn taps(keys: &mut Keys, key: &str, default: usize) -> Result<usize> {
    let taps = keys.take(key)?.unwrap_or(default);
    ensure!((2..=MAX_TAPS).contains(&taps), "`{key}` must be from 2 to {MAX_TAPS}, not {taps}");
    Ok(taps)
}

fn set_mixers(config: &mut Config, mixer: Mixer, chosen: &[bool]) {
    for (block, _) in config.blocks.iter_mut().zip(chosen).filter(|(_, is_chosen)| **is_chosen) {
        block.mixer = mixer;
    }
}
