//! Llama, and the families that differ from it in little.

use anekit_mil::{Result, bail, ensure};
use serde_json::json;

use super::names::{self, Names};
use super::shared::{
    SLIDING, attention_biases, discard, fill, is_before_end, layers_of_type, llama_like, rename, require,
    set_windows, window, with_ropes,
};
use crate::decoder::config::{Biases, Config, Positions};
use crate::decoder::rope::Rope;
use crate::json::Keys;

pub fn llama(keys: &mut Keys) -> Result<Config> {
    let biases = Biases { mlp: keys.flag("mlp_bias", false)?, ..attention_biases(keys)? };
    Ok(Config { biases, ..llama_like(keys, names::LLAMA)? })
}

pub fn mistral(keys: &mut Keys) -> Result<Config> {
    let defaults = json!({
        "intermediate_size": 14336, "max_position_embeddings": 131072, "num_key_value_heads": 8,
        "sliding_window": 4096,
    });
    fill(keys, defaults);
    let mut config = llama_like(keys, names::LLAMA)?;
    let window = window(keys)?;
    let are_sliding = layers_of_type(keys, SLIDING, config.blocks.len(), |_| window.is_some())?;
    set_windows(&mut config, window, &are_sliding)?;
    Ok(config)
}

pub fn qwen2(keys: &mut Keys) -> Result<Config> {
    Ok(Config { biases: Biases { query_key_value: true, ..Biases::default() }, ..qwen(keys, names::LLAMA)? })
}

pub fn qwen3(keys: &mut Keys) -> Result<Config> {
    keys.0.retain(|key, value| key != "head_dim" || !value.is_null());
    fill(keys, json!({"head_dim": 128}));
    Ok(Config { biases: attention_biases(keys)?, ..qwen(keys, names::QWEN3)? })
}

fn qwen(keys: &mut Keys, names: Names) -> Result<Config> {
    let defaults = json!({
        "vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768,
        "num_key_value_heads": 32, "sliding_window": 4096,
    });
    fill(keys, defaults);
    let mut config = llama_like(keys, names)?;
    let window = if keys.flag("use_sliding_window", false)? { window(keys)? } else { None };
    discard(keys, &["sliding_window"]);
    let first = keys.take("max_window_layers")?.unwrap_or(28);
    let are_sliding =
        layers_of_type(keys, SLIDING, config.blocks.len(), |index| window.is_some() && index >= first)?;
    set_windows(&mut config, window, &are_sliding)?;
    Ok(config)
}

pub fn phi3(keys: &mut Keys) -> Result<Config> {
    let defaults = json!({
        "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
    });
    fill(keys, defaults);
    // `auto_map` names the code that came with the model before transformers had its own.
    discard(keys, &["auto_map"]);
    require(keys, "lm_head_bias", false, "a bias in the output head")?;
    require(keys, "full_attn_mod", 1, "sparse attention")?;
    require(keys, "interpolate_factor", 1, "interpolated positions")?;
    // The first releases had other names for longrope.
    for scaling in Rope::settings(keys) {
        for (key, kind) in scaling {
            if key.ends_with("type") && (kind == "su" || kind == "yarn") {
                *kind = "longrope".into();
            }
        }
    }
    let mut config = with_ropes(keys, names::PHI3, |keys, head_size, positions| {
        Ok(vec![Rope::configure_partial(keys, head_size, positions, 1.0)?])
    })?;
    let window = window(keys)?;
    config.attentions_mut().for_each(|attention| attention.window = window);
    Ok(config)
}

pub fn smollm3(keys: &mut Keys) -> Result<Config> {
    let defaults = json!({
        "vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16,
        "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": true,
    });
    fill(keys, defaults);
    discard(keys, &["max_window_layers"]);
    let mut config = llama(keys)?;
    let count = config.blocks.len();
    let interval = keys.size_or("no_rope_layer_interval", 4)?;
    // Despite its name, the list has a 1 for each layer that does rotate.
    let rotates: Vec<_> = match keys.take::<Vec<u8>>("no_rope_layers")? {
        Some(flags) => flags.iter().map(|&flag| flag != 0).collect(),
        None => (0..count).map(|index| is_before_end(index, interval)).collect(),
    };
    ensure!(
        rotates.len() >= count,
        "`no_rope_layers` has {} entries, but needs one for each of {count} layers",
        rotates.len()
    );
    for (attention, &rotates) in config.attentions_mut().zip(&rotates) {
        attention.rope = rotates.then_some(0);
    }
    let window = window(keys)?;
    let slides = keys.flag("use_sliding_window", false)? && window.is_some();
    let are_sliding = layers_of_type(keys, SLIDING, count, |index| slides && !rotates[index])?;
    set_windows(&mut config, window, &are_sliding)?;
    Ok(config)
}

pub fn granite(keys: &mut Keys) -> Result<Config> {
    let mut config = llama(keys)?;
    let mut factor = |key| keys.positive(key).map(|factor| factor.unwrap_or(1.0) as f32);
    config.extras.embedding_factor = Some(factor("embedding_multiplier")?);
    config.extras.update_factor = Some(factor("residual_multiplier")?);
    config.extras.logit_factor = Some(factor("logits_scaling")?.recip());
    let scale = factor("attention_multiplier")?;
    config.attentions_mut().for_each(|attention| attention.scale = scale);
    Ok(config)
}

/// Granite 4 has one type for all its models. Those without experts and Mamba layers are Granite with other names.
pub fn granite4(keys: &mut Keys) -> Result<Config> {
    fill(keys, json!({"num_local_experts": 8, "shared_intermediate_size": 1024}));
    require(keys, "num_local_experts", 0, "a mixture of experts")?;
    rename(keys, "layers_block_type", "layer_types");
    let types: Vec<String> = keys.take("layer_types")?.unwrap_or_default();
    ensure!(
        !types.is_empty() && types.iter().all(|kind| kind == "attention" || kind == "full_attention"),
        "`layer_types` asks for Mamba layers, which are not supported; use a model that has only attention, such \
         as one without `-h-` in its name"
    );
    keys.0.retain(|key, _| !key.starts_with("mamba_") && !key.starts_with("time_step_"));
    discard(keys, &["init_method", "num_experts_per_tok", "output_router_logits", "router_aux_loss_coef"]);
    require(keys, "normalization_function", "rmsnorm", "another norm")?;
    require(keys, "mlp_bias", false, "a bias in the MLP")?;
    rename(keys, "shared_intermediate_size", "intermediate_size");
    let mut config = Config { names: names::GRANITE4, ..granite(keys)? };
    match keys.take::<String>("position_embedding_type")?.as_deref() {
        Some("rope") => {}
        None | Some("nope") => {
            config.positions = Positions::Rotary(Vec::new());
            config.attentions_mut().for_each(|attention| attention.rope = None);
        }
        Some(other) => bail!("`position_embedding_type` is {other:?}; only rope and nope are supported"),
    }
    Ok(config)
}
