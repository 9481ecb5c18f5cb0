//! The text models of Gemma 3 and Gemma 4. Most of their layers have a window, and a rope of their own.

use std::collections::BTreeMap;

use anekit_mil::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::names;
use super::shared::{
    FULL, SLIDING, attention_biases, count_gains_from_one, discard, fill, head_sizes, is_before_end,
    layers_of_type, require, set_windows, window, with_ropes,
};
use crate::decoder::config::{Config, LayerEmbeddings, Positions, SelfAttention};
use crate::decoder::rope::Rope;
use crate::json::{Keys, MAX_SIZE, name_list};
use crate::layers::Activation;

type Object = Map<String, Value>;

pub fn gemma3(keys: &mut Keys) -> Result<Config> {
    fill(keys, json!({"vocab_size": 262208, "num_hidden_layers": 26, "sliding_window": 4096}));
    discard(keys, &["cache_implementation"]);
    let (mut config, max_positions) = gemma(keys)?;
    count_gains_from_one(&mut config);
    let scale = keys.positive("query_pre_attn_scalar")?.unwrap_or(256.0).sqrt().recip() as f32;
    config.attentions_mut().for_each(|attention| attention.scale = scale);
    let period = keys.size_or("sliding_window_pattern", 6)?;
    let are_sliding =
        layers_of_type(keys, SLIDING, config.blocks.len(), |index| is_before_end(index, period))?;
    set_windows(&mut config, window(keys)?, &are_sliding)?;

    // Older configs have a key for each base, and a scaling for the layers without a window.
    let mut by_type: BTreeMap<String, Option<Object>> = keys.take("rope_parameters")?.unwrap_or_default();
    let mut of_type = |kind: &str, key, default| -> Result<Object> {
        let mut settings = by_type.remove(kind).flatten().unwrap_or_default();
        settings.entry("rope_theta").or_insert(keys.positive(key)?.unwrap_or(default).into());
        Ok(settings)
    };
    let mut full = of_type(FULL, "rope_theta", 1e6)?;
    let sliding = of_type(SLIDING, "rope_local_base_freq", 1e4)?;
    full.extend(keys.take::<Object>("rope_scaling")?.unwrap_or_default());
    set_ropes(keys, &mut config, max_positions, [full, sliding])?;
    Ok(config)
}

pub fn gemma4(keys: &mut Keys) -> Result<Config> {
    let defaults = json!({
        "vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512,
        "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256,
    });
    fill(keys, defaults);
    require(keys, "enable_moe_block", false, "a mixture of experts")?;
    discard(keys, &["expert_intermediate_size", "moe_intermediate_size", "num_experts", "top_k_experts"]);
    // With "vision", only an image's own tokens see ahead.
    require(keys, "use_bidirectional_attention", "vision", "attention to later text")?;
    let (mut config, max_positions) = gemma(keys)?;
    config.extras.normalises_values = true;
    config.extras.scales_blocks = true;
    config.extras.layer_embeddings = layer_embeddings(keys, &config)?;

    let count = config.blocks.len();
    let mut are_sliding = layers_of_type(keys, SLIDING, count, |index| is_before_end(index, 6))?;
    // transformers overrules the config here.
    are_sliding[count - 1] = false;
    let values_are_keys = keys.flag("attention_k_eq_v", false)?;
    size_heads(keys, &mut config, &are_sliding, values_are_keys)?;
    for (attention, is_sliding) in config.attentions_mut().zip(&are_sliding) {
        attention.scale = 1.0;
        attention.values_are_keys = values_are_keys && !is_sliding;
    }
    set_windows(&mut config, window(keys)?, &are_sliding)?;
    share_caches(keys, &mut config)?;

    let mut by_type: BTreeMap<String, Object> = keys.take("rope_parameters")?.unwrap_or_default();
    let mut of_type = |kind: &str, default: Value| {
        by_type.remove(kind).or_else(|| default.as_object().cloned()).unwrap_or_default()
    };
    let full =
        of_type(FULL, json!({"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}));
    let sliding = of_type(SLIDING, json!({"rope_theta": 1e4}));
    set_ropes(keys, &mut config, max_positions, [full, sliding])?;
    Ok(config)
}

/// What the two have in common, without any rope yet, and the number of positions.
fn gemma(keys: &mut Keys) -> Result<(Config, usize)> {
    let defaults = json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 131072, "tie_word_embeddings": true,
    });
    fill(keys, defaults);
    // Some conversions have this beside `hidden_activation`, which is the one that counts.
    discard(keys, &["hidden_act"]);
    let mut max_positions = 0;
    let mut config = with_ropes(keys, names::GEMMA, |_, _, positions| {
        max_positions = positions;
        Ok(Vec::new())
    })?;
    config.activation = Activation::configure(keys, "hidden_activation", "gelu_pytorch_tanh")?;
    config.biases = attention_biases(keys)?;
    config.extras.embedding_factor = Some((config.hidden as f32).sqrt());
    config.extras.logit_cap = keys.positive("final_logit_softcapping")?.map(|cap| cap as f32);
    Ok((config, max_positions))
}

/// Makes a rope for the layers without a window and one for those with, from the `settings` of each.
fn set_ropes(
    keys: &mut Keys,
    config: &mut Config,
    max_positions: usize,
    settings: [Object; 2],
) -> Result<()> {
    let mut ropes = Vec::new();
    for (kind, settings) in [FULL, SLIDING].into_iter().zip(settings) {
        let is_of_kind = |attention: &&mut SelfAttention| attention.window.is_some() == (kind == SLIDING);
        let mut head_size = None;
        for attention in config.attentions_mut().filter(is_of_kind) {
            attention.rope = Some(ropes.len());
            ensure!(
                *head_size.get_or_insert(attention.head_size) == attention.head_size,
                "`per_layer_config` must give one `head_dim` to all the layers of type {kind}"
            );
        }
        let Some(head_size) = head_size else { continue };
        let mut own = Keys(Object::from_iter([("rope_parameters".into(), settings.into())]));
        ropes.push(Rope::configure(&mut own, head_size, max_positions).at(|| kind)?);
        keys.0.extend(own.0);
    }
    config.positions = Positions::Rotary(ropes);
    Ok(())
}

fn layer_embeddings(keys: &mut Keys, config: &Config) -> Result<Option<LayerEmbeddings>> {
    let vocabulary = keys.take::<usize>("vocab_size_per_layer_input")?.unwrap_or(0);
    let width = keys.take::<usize>("hidden_size_per_layer_input")?.unwrap_or(0);
    if width == 0 {
        return Ok(None);
    }
    let most = MAX_SIZE / config.blocks.len();
    ensure!(width <= most, "`hidden_size_per_layer_input` must be at most {most}, not {width}");
    ensure!(
        (config.vocabulary..=MAX_SIZE).contains(&vocabulary),
        "`vocab_size_per_layer_input` must be from `vocab_size` ({}) to {MAX_SIZE}, not {vocabulary}",
        config.vocabulary
    );
    Ok(Some(LayerEmbeddings { vocabulary, width }))
}

/// Newer configs list the layers whose heads differ. Older ones have keys for all the layers without a window.
fn size_heads(
    keys: &mut Keys,
    config: &mut Config,
    are_sliding: &[bool],
    values_are_keys: bool,
) -> Result<()> {
    let mut of_full = Object::new();
    of_full.insert("head_dim".into(), keys.size_or("global_head_dim", 512)?.into());
    let key_heads = keys.size("num_global_key_value_heads", MAX_SIZE)?;
    of_full.insert("num_key_value_heads".into(), key_heads.filter(|_| values_are_keys).into());
    let mut changes: BTreeMap<usize, Object> = BTreeMap::new();
    if keys.0.contains_key("per_layer_config") {
        for (layer, change) in keys.take::<BTreeMap<String, Object>>("per_layer_config")?.unwrap_or_default()
        {
            let Some(index) = layer.parse().ok().filter(|&index| index < are_sliding.len()) else {
                bail!("`per_layer_config` has {layer:?}, which is not the index of a layer");
            };
            changes.insert(index, change);
        }
    } else {
        let full = (0..are_sliding.len()).filter(|&index| !are_sliding[index]);
        changes.extend(full.map(|index| (index, of_full.clone())));
    }
    let heads = config.heads;
    for (index, attention) in config.attentions_mut().enumerate() {
        let mut change = Keys(changes.remove(&index).unwrap_or_default());
        *attention = head_sizes(&mut change, heads, *attention).at(|| format!("layer {index}"))?;
        ensure!(
            change.0.is_empty(),
            "`per_layer_config` changes {}; only `head_dim` and `num_key_value_heads` are supported there",
            name_list(change.0.keys())
        );
    }
    Ok(())
}

/// The last layers read the keys and values of the last layer of their type that has its own.
fn share_caches(keys: &mut Keys, config: &mut Config) -> Result<()> {
    let shared = keys.take::<usize>("num_kv_shared_layers")?.unwrap_or(0);
    let first = config.blocks.len().saturating_sub(shared);
    let owners: Vec<_> = config.attentions_mut().take(first).map(|attention| *attention).collect();
    for attention in config.attentions_mut().skip(first) {
        let owner = owners.iter().rposition(|owner| owner.window == attention.window);
        attention.cache_of = owner.filter(|&owner| owners[owner].key_heads == attention.key_heads);
        ensure!(
            attention.cache_of.is_some(),
            "`num_kv_shared_layers` is {shared}, which leaves a layer with no earlier one of its type and size to \
             share with; lower it"
        );
    }
    if keys.flag("use_double_wide_mlp", false)? {
        config.blocks[first..].iter_mut().for_each(|block| block.intermediate *= 2);
    }
    Ok(())
}
