//! A GGUF file's metadata as the keys of a `config.json`, which the family's own description then reads.

use anekit_mil::{Result, bail, ensure, invalid};
use serde_json::{Map, Value, json};

use super::Model;
use crate::json::{Keys, MAX_SIZE, name_list};

/// Tensors that are settings of the rotary embedding.
pub const ROPE_TENSORS: [&str; 3] = [FACTORS, SHORT_FACTORS, LONG_FACTORS];
const FACTORS: &str = "rope_freqs.weight";
const SHORT_FACTORS: &str = "rope_factors_short.weight";
const LONG_FACTORS: &str = "rope_factors_long.weight";

/// The file's keys that have not been taken yet, without the architecture's name, and the config so far.
pub struct Translation<'a> {
    model: &'a Model,
    keys: Keys,
    config: Map<String, Value>,
    rope: Map<String, Value>,
    layers: usize,
    head_size: usize,
}

pub fn translate(model: &Model, notes: &mut Vec<String>) -> Result<Keys> {
    let architecture = model.architecture()?;
    let prefix = format!("{}.", architecture.name);
    let own = |key: &str| Some((key.strip_prefix(&prefix)?.into(), shared_by_layers(model.file.value(key)?)));
    let keys = Keys(model.file.keys().filter_map(own).collect());
    let mut to = Translation { model, keys, config: Map::new(), rope: Map::new(), layers: 0, head_size: 0 };
    to.set("model_type", architecture.model_type);
    to.common()?;
    (architecture.configure)(&mut to)?;
    to.keys.0.shift_remove("rope.scaling.finetuned");
    if let Some(key) = to.keys.0.keys().find(|key| key.starts_with("rope.")) {
        bail!(
            "`{prefix}{}` is not supported; use the model that the file was converted from",
            key.escape_debug()
        );
    }
    to.rope.entry("rope_theta").or_insert(1e4.into());
    to.config.entry("rope_parameters").or_insert(to.rope.into());
    if !to.keys.0.is_empty() {
        let unknown = name_list(to.keys.0.keys().map(|key| format!("{prefix}{key}")));
        notes.push(format!("the GGUF file has unknown keys, which are ignored: {unknown}"));
    }
    Ok(Keys(to.config))
}

/// A size may be listed for each layer though all have the same.
fn shared_by_layers(value: Value) -> Value {
    match value.as_array().map(Vec::as_slice) {
        Some([first @ Value::Number(_), rest @ ..]) if rest.iter().all(|other| other == first) => {
            first.clone()
        }
        _ => value,
    }
}

impl Translation<'_> {
    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.config.insert(key.into(), value.into());
    }

    /// Carries over each value that the file has, under transformers' name for it.
    fn carry(&mut self, names: &[(&str, &str)]) {
        for (from, to) in names {
            if let Some(value) = self.keys.0.shift_remove(*from) {
                self.set(to, value);
            }
        }
    }

    fn size(&mut self, key: &str) -> Result<usize> {
        let size = self.keys.size(key, MAX_SIZE)?;
        size.ok_or_else(|| invalid!("it lacks `{key}`; convert the model again with llama.cpp"))
    }

    fn has_tensor(&self, ending: &str) -> bool {
        self.model.file.tensors.iter().any(|entry| entry.name.ends_with(ending))
    }

    fn factors(&self, name: &str) -> Result<Option<Vec<f32>>> {
        let Some(tensor) = self.model.tensor(name)? else { return Ok(None) };
        ensure!(tensor.count() <= self.head_size, "`{name}` has more factors than a head has channels");
        Ok(Some(tensor.to_f32().into()))
    }

    /// Takes back a setting that the file may give once, or for each layer.
    fn by_layer(&mut self, key: &str) -> Result<Vec<usize>> {
        let numbers = match self.config.shift_remove(key) {
            Some(Value::Array(numbers)) => numbers,
            number => vec![number.unwrap_or_default(); self.layers],
        };
        let numbers: Option<Vec<_>> = numbers.iter().map(|number| Some(number.as_u64()? as usize)).collect();
        numbers
            .filter(|numbers| numbers.len() == self.layers)
            .ok_or_else(|| invalid!("`{key}` is not given for each layer"))
    }

    /// `other` where `is_other`, and else full attention.
    fn set_layer_types(&mut self, other: &str, is_other: impl IntoIterator<Item = bool>) {
        let name = |is_other| if is_other { other } else { "full_attention" };
        self.set("layer_types", is_other.into_iter().take(self.layers).map(name).collect::<Vec<_>>());
    }

    fn common(&mut self) -> Result<()> {
        const MOST_LAYERS: usize = 1024;
        ensure!(
            !self.keys.departs_from("expert_count", 0),
            "mixtures of experts are not supported; use a dense model"
        );
        ensure!(
            !self.keys.departs_from("attention.causal", true),
            "it is an encoder, which is not supported in GGUF"
        );
        // Layers that predict further tokens come last, and serve only for drafts.
        let further: usize = self.keys.take("nextn_predict_layers")?.unwrap_or(0);
        self.layers = self.size("block_count")?.saturating_sub(further);
        ensure!((1..=MOST_LAYERS).contains(&self.layers), "`block_count` must be from 1 to {MOST_LAYERS}");
        let hidden = self.size("embedding_length")?;
        let heads = self.size("attention.head_count")?;
        self.head_size = self.keys.size_or("attention.key_length", hidden / heads)?;
        ensure!(
            !self.keys.departs_from("attention.value_length", self.head_size),
            "keys and values of different sizes are not supported"
        );
        let embedding = self.model.tensor("token_embd.weight")?;
        let vocabulary = embedding.and_then(|table| table.shape().first().copied());
        self.set(
            "vocab_size",
            vocabulary.ok_or_else(|| {
                invalid!("it has no tensor `token_embd.weight`, so it is not a whole model")
            })?,
        );
        self.set("num_hidden_layers", self.layers);
        self.set("hidden_size", hidden);
        self.set("num_attention_heads", heads);
        self.set("num_key_value_heads", heads);
        self.set("head_dim", self.head_size);
        self.set("tie_word_embeddings", self.model.tensor("output.weight")?.is_none());
        self.carry(&[
            ("context_length", "max_position_embeddings"),
            ("feed_forward_length", "intermediate_size"),
            ("attention.head_count_kv", "num_key_value_heads"),
            ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
        ]);
        for inert in ["vocab_size", "expert_used_count", "attention.layer_norm_epsilon"] {
            self.keys.0.shift_remove(inert);
        }
        self.rope()
    }

    fn rope(&mut self) -> Result<()> {
        let names = [
            ("rope.freq_base", "rope_theta"),
            // Ollama's spelling for Gemma.
            ("rope.global.freq_base", "rope_theta"),
            ("rope.scaling.type", "rope_type"),
            ("rope.scaling.factor", "factor"),
            ("rope.scaling.original_context_length", "original_max_position_embeddings"),
            ("rope.scaling.attn_factor", "attention_factor"),
            ("rope.scaling.yarn_attn_factor", "attention_factor"),
            ("rope.scaling.yarn_beta_fast", "beta_fast"),
            ("rope.scaling.yarn_beta_slow", "beta_slow"),
        ];
        for (from, to) in names {
            self.rope.extend(self.keys.0.shift_remove(from).map(|value| (to.into(), value)));
        }
        // As in llama.cpp, a factor without a type is linear, and a factor of 0 is none.
        let has_factor = self.rope.get("factor").is_some_and(|factor| factor != 0.0);
        let kind = self.rope.entry("rope_type").or_insert(if has_factor { "linear" } else { "none" }.into());
        if kind == "none" {
            *kind = "default".into();
            self.rope.shift_remove("factor");
        }
        let rotated = self.keys.size_or("rope.dimension_count", self.head_size)?;
        if rotated != self.head_size {
            // transformers rounds the product down.
            self.rope.insert(
                "partial_rotary_factor".into(),
                ((rotated as f64 + 0.5) / self.head_size as f64).into(),
            );
        }
        Ok(())
    }

    /// Gemma's windowed layers have a rotary embedding of their own.
    fn gemma(&mut self) -> Result<Vec<bool>> {
        let has_window = self.keys.0.get("attention.sliding_window").is_some_and(|window| window != 0);
        let is_windowed = match self.keys.0.shift_remove("attention.sliding_window_pattern") {
            Some(Value::Array(flags)) => flags.iter().map(|flag| flag == true || flag == 1).collect(),
            period => {
                let period = period.and_then(|period| period.as_u64()).unwrap_or(6) as usize;
                Vec::from_iter((1..=self.layers).map(|layer| has_window && !layer.is_multiple_of(period)))
            }
        };
        self.set_layer_types("sliding_attention", is_windowed.clone());
        self.carry(&[
            ("attention.sliding_window", "sliding_window"),
            ("final_logit_softcapping", "final_logit_softcapping"),
        ]);
        self.rope.entry("rope_theta").or_insert(1e6.into());
        let theta =
            self.keys.positive("rope.freq_base_swa")?.or(self.keys.positive("rope.local.freq_base")?);
        let theta = theta.unwrap_or(1e4);
        let windowed = json!({"rope_type": "default", "rope_theta": theta});
        self.set("rope_parameters", json!({"full_attention": self.rope, "sliding_attention": windowed}));
        Ok(is_windowed)
    }
}

pub fn biases(to: &mut Translation) -> Result<()> {
    to.set("attention_bias", to.has_tensor(".attn_q.bias") || to.has_tensor(".attn_qkv.bias"));
    Ok(())
}

pub fn llama(to: &mut Translation) -> Result<()> {
    to.set("mlp_bias", to.has_tensor(".ffn_up.bias"));
    // Llama 3's scaling is stored as its result.
    if let Some(factors) = to.factors(FACTORS)? {
        to.rope.insert("rope_type".into(), "gguf".into());
        to.rope.insert("factors".into(), factors.into());
    }
    biases(to)
}

pub fn smollm3(to: &mut Translation) -> Result<()> {
    if let Some(has_rope) = to.keys.take::<Vec<bool>>("attention.rope_pattern")? {
        to.set("no_rope_layers", Vec::from_iter(has_rope.into_iter().map(u8::from)));
    }
    llama(to)
}

pub fn granite(to: &mut Translation) -> Result<()> {
    ensure!(
        !to.keys.departs_from("rope.scaling.finetuned", true),
        "Granite without a rotary embedding is not supported"
    );
    // Granite 4 has these even where it has neither experts nor Mamba layers, whose tensors would be refused.
    to.keys.0.retain(|key, _| !key.starts_with("ssm."));
    if let Some(width) =
        to.keys.take::<usize>("expert_shared_feed_forward_length")?.filter(|&width| width > 0)
    {
        to.set("intermediate_size", width);
    }
    to.set("attention_multiplier", (to.head_size as f64).sqrt().recip());
    to.carry(&[
        ("attention.scale", "attention_multiplier"),
        ("embedding_scale", "embedding_multiplier"),
        ("residual_scale", "residual_multiplier"),
        ("logit_scale", "logits_scaling"),
    ]);
    llama(to)
}

pub fn phi3(to: &mut Translation) -> Result<()> {
    let window = to.keys.take::<usize>("attention.sliding_window")?;
    to.set("sliding_window", window.filter(|&window| window > 0));
    if let Some(length) = to.rope.shift_remove("original_max_position_embeddings") {
        to.set("original_max_position_embeddings", length);
    }
    if let Some((short, long)) = to.factors(SHORT_FACTORS)?.zip(to.factors(LONG_FACTORS)?) {
        to.rope.insert("rope_type".into(), "longrope".into());
        to.rope.insert("short_factor".into(), short.into());
        to.rope.insert("long_factor".into(), long.into());
    }
    Ok(())
}

pub fn gemma3(to: &mut Translation) -> Result<()> {
    // The file does not say. The 27B, which has 62 layers, is the one size that does not scale by its heads' size.
    let is_27b = to.layers == 62;
    to.set("query_pre_attn_scalar", if is_27b { 168 } else { to.head_size });
    to.gemma().map(drop)
}

pub fn gemma4(to: &mut Translation) -> Result<()> {
    // The pairs that do not turn have a huge factor.
    if let Some(factors) = to.factors(FACTORS)? {
        let turning = factors.iter().filter(|&&factor| factor == 1.0).count();
        to.rope.insert("rope_type".into(), "proportional".into());
        to.rope.insert(
            "partial_rotary_factor".into(),
            ((turning as f64 + 0.25) / factors.len() as f64).min(1.0).into(),
        );
    }
    let is_windowed = to.gemma()?;
    let head_size = to.size("attention.key_length_swa")?;
    for key in ["attention.value_length_swa", "rope.dimension_count_swa"] {
        ensure!(!to.keys.departs_from(key, head_size), "`{key}` must equal `attention.key_length_swa`");
    }
    to.set("global_head_dim", to.head_size);
    to.set("head_dim", head_size);
    to.set("vocab_size_per_layer_input", to.config["vocab_size"].clone());
    to.carry(&[
        ("attention.shared_kv_layers", "num_kv_shared_layers"),
        ("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
    ]);
    let widths = to.by_layer("intermediate_size")?;
    to.set("intermediate_size", widths[0]);
    to.set("use_double_wide_mlp", widths.iter().any(|&width| width != widths[0]));
    let key_heads = to.by_layer("num_key_value_heads")?;
    let of_kind =
        |wanted: bool| is_windowed.iter().zip(&key_heads).find(|pair| *pair.0 == wanted).map(|pair| *pair.1);
    to.set("num_key_value_heads", of_kind(true).or(of_kind(false)));
    to.set("num_global_key_value_heads", of_kind(false));
    let has = |layer: usize, name: &str| to.has_tensor(&format!("blk.{layer}.{name}.weight"));
    let shares_keys = (0..to.layers).any(|layer| has(layer, "attn_k") && !has(layer, "attn_v"));
    to.set("attention_k_eq_v", shares_keys);
    Ok(())
}

pub fn lfm2(to: &mut Translation) -> Result<()> {
    // A layer without key heads is a convolution.
    let key_heads = to.by_layer("num_key_value_heads")?;
    to.set_layer_types("conv", key_heads.iter().map(|&heads| heads == 0));
    to.set("num_key_value_heads", key_heads.into_iter().max());
    to.set("block_auto_adjust_ff_dim", false);
    to.set("conv_bias", to.has_tensor(".shortconv.conv.bias"));
    to.carry(&[("shortconv.l_cache", "conv_L_cache")]);
    let epsilon = to.config.shift_remove("rms_norm_eps");
    to.set("norm_eps", epsilon);
    Ok(())
}

pub fn qwen35(to: &mut Translation) -> Result<()> {
    let period = to.keys.size_or("full_attention_interval", 4)?;
    let by_period = (1..=to.layers).map(|layer| !layer.is_multiple_of(period)).collect();
    let is_recurrent: Vec<bool> = to.keys.take("attention.recurrent_layers")?.unwrap_or(by_period);
    to.set_layer_types("linear_attention", is_recurrent);
    let value_heads = to.size("ssm.time_step_rank")?;
    let value_size = to.size("ssm.inner_size")? / value_heads;
    to.set("linear_num_value_heads", value_heads);
    to.set("linear_value_head_dim", value_size);
    to.carry(&[
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
        ("ssm.state_size", "linear_key_head_dim"),
        ("ssm.group_count", "linear_num_key_heads"),
    ]);
    to.rope.entry("partial_rotary_factor").or_insert(1.into());
    // Text has the same position in each section.
    to.keys.0.shift_remove("rope.dimension_sections");
    biases(to)
}
