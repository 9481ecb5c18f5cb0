//! Each family's config keys, with transformers' defaults, and the names of its tensors.

use anekit_mil::{Result, bail, ensure};

use super::config::{Biases, Block, Config, Positions};
use super::rope::Rope;
use crate::json::{Keys, name_list};
use crate::layers::{Activation, Norm};

const MAX_BLOCKS: usize = 1024;
const MAX_HEAD_SIZE: usize = 4096;
/// Bounds the rotary tables and the caches, whatever length a config claims.
const MAX_CONTEXT: usize = 1 << 20;

/// Layer paths. Those from `attention_norm` on are relative to a block.
pub struct Names {
    /// Starts every path but the head's. A checkpoint may leave it out.
    pub prefix: &'static str,
    pub embedding: &'static str,
    pub final_norm: &'static str,
    pub blocks: &'static str,
    pub attention_norm: &'static str,
    pub attention: &'static str,
    pub query_key_value: Projections,
    pub attention_output: &'static str,
    pub mlp_norm: &'static str,
    pub gate: Option<&'static str>,
    pub up: &'static str,
    pub down: &'static str,
    /// The blocks' matrices are stored as `[inputs, outputs]`.
    pub transposed: bool,
    /// The endings of buffers that some writers saved, and that follow from the config.
    pub inert: &'static [&'static str],
}

pub enum Projections {
    Separate([&'static str; 3]),
    /// One layer whose outputs are the three side by side.
    Fused(&'static str),
}

pub const HEAD: &str = "lm_head";

const LLAMA_NAMES: Names = Names {
    prefix: "model.",
    embedding: "model.embed_tokens",
    final_norm: "model.norm",
    blocks: "model.layers",
    attention_norm: "input_layernorm",
    attention: "self_attn",
    query_key_value: Projections::Separate(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    attention_output: "self_attn.o_proj",
    mlp_norm: "post_attention_layernorm",
    gate: Some("mlp.gate_proj"),
    up: "mlp.up_proj",
    down: "mlp.down_proj",
    transposed: false,
    inert: &["rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"],
};

const GPT2_NAMES: Names = Names {
    prefix: "transformer.",
    embedding: "transformer.wte",
    final_norm: "transformer.ln_f",
    blocks: "transformer.h",
    attention_norm: "ln_1",
    attention: "attn",
    query_key_value: Projections::Fused("attn.c_attn"),
    attention_output: "attn.c_proj",
    mlp_norm: "ln_2",
    gate: None,
    up: "mlp.c_fc",
    down: "mlp.c_proj",
    transposed: true,
    inert: &[".attn.bias", ".attn.masked_bias"],
};

struct Family {
    model_type: &'static str,
    architecture: &'static str,
    configure: fn(&mut Keys) -> Result<Config>,
}

const FAMILIES: &[Family] = &[
    Family { model_type: "llama", architecture: "LlamaForCausalLM", configure: llama },
    Family { model_type: "mistral", architecture: "MistralForCausalLM", configure: mistral },
    Family { model_type: "qwen2", architecture: "Qwen2ForCausalLM", configure: qwen2 },
    Family { model_type: "qwen3", architecture: "Qwen3ForCausalLM", configure: qwen3 },
    Family { model_type: "gpt2", architecture: "GPT2LMHeadModel", configure: gpt2 },
];

pub fn model_types() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().map(|family| family.model_type)
}

/// Takes the keys that the model's family defines.
pub fn configure(keys: &mut Keys) -> Result<Config> {
    let supported = || name_list(model_types());
    let Some(model_type) = keys.take::<String>("model_type")? else {
        bail!("`model_type` is missing; it must be one of {}", supported());
    };
    let Some(family) = FAMILIES.iter().find(|family| family.model_type == model_type) else {
        bail!("the architecture {model_type:?} is not supported; use a model of type {}", supported());
    };
    let architectures: Vec<String> = keys.take("architectures")?.unwrap_or_default();
    // The first Llama conversions wrote `LLaMAForCausalLM`.
    ensure!(
        architectures.is_empty()
            || architectures.iter().any(|name| name.eq_ignore_ascii_case(family.architecture)),
        "`architectures` is {}, which is not supported; use a `{}` model",
        name_list(architectures),
        family.architecture
    );
    (family.configure)(keys)
}

/// The defaults in which Llama's relatives differ.
struct Defaults {
    vocabulary: usize,
    intermediate: usize,
    max_positions: usize,
    key_heads: Option<usize>,
    head_size: Option<usize>,
}

const LLAMA: Defaults = Defaults {
    vocabulary: 32000,
    intermediate: 11008,
    max_positions: 2048,
    key_heads: None,
    head_size: None,
};
const MISTRAL: Defaults =
    Defaults { intermediate: 14336, max_positions: 131072, key_heads: Some(8), ..LLAMA };
const QWEN2: Defaults =
    Defaults { vocabulary: 151936, intermediate: 22016, max_positions: 32768, key_heads: Some(32), ..LLAMA };
const QWEN3: Defaults = Defaults { head_size: Some(128), ..QWEN2 };

fn llama(keys: &mut Keys) -> Result<Config> {
    let biases = Biases { mlp: keys.flag("mlp_bias", false)?, ..attention_biases(keys)? };
    Ok(Config { biases, ..llama_like(keys, LLAMA)? })
}

fn mistral(keys: &mut Keys) -> Result<Config> {
    let mut config = llama_like(keys, MISTRAL)?;
    let window = sliding_window(keys)?;
    set_windows(keys, &mut config.blocks, window, 0)?;
    Ok(config)
}

fn qwen2(keys: &mut Keys) -> Result<Config> {
    Ok(Config { biases: Biases { query_key_value: true, ..Biases::default() }, ..qwen(keys, QWEN2)? })
}

fn qwen3(keys: &mut Keys) -> Result<Config> {
    Ok(Config { biases: attention_biases(keys)?, head_norms: true, ..qwen(keys, QWEN3)? })
}

fn qwen(keys: &mut Keys, defaults: Defaults) -> Result<Config> {
    let mut config = llama_like(keys, defaults)?;
    let window = if keys.flag("use_sliding_window", false)? { sliding_window(keys)? } else { None };
    keys.0.shift_remove("sliding_window");
    let first_windowed = keys.take("max_window_layers")?.unwrap_or(28);
    set_windows(keys, &mut config.blocks, window, first_windowed)?;
    Ok(config)
}

fn llama_like(keys: &mut Keys, defaults: Defaults) -> Result<Config> {
    let hidden = keys.size_or("hidden_size", 4096)?;
    let heads = keys.size_or("num_attention_heads", 32)?;
    let default_key_heads = if keys.is_null("num_key_value_heads") { None } else { defaults.key_heads };
    let key_heads = keys.size_or("num_key_value_heads", default_key_heads.unwrap_or(heads))?;
    ensure!(
        heads.is_multiple_of(key_heads),
        "`num_attention_heads` ({heads}) must be a multiple of `num_key_value_heads` ({key_heads})"
    );
    let head_size = keys.size_or("head_dim", defaults.head_size.unwrap_or(hidden / heads))?;
    ensure!(
        (2..=MAX_HEAD_SIZE).contains(&head_size) && head_size.is_multiple_of(2),
        "`head_dim`, by default `hidden_size` / `num_attention_heads`, must be even and from 2 to \
         {MAX_HEAD_SIZE}, not {head_size}"
    );
    let max_positions = keys.size("max_position_embeddings", usize::MAX)?.unwrap_or(defaults.max_positions);
    let block = Block { window: None, attention_scale: (head_size as f64).sqrt().recip() as f32 };
    Ok(Config {
        names: &LLAMA_NAMES,
        vocabulary: keys.size_or("vocab_size", defaults.vocabulary)?,
        hidden,
        intermediate: keys.size_or("intermediate_size", defaults.intermediate)?,
        heads,
        key_heads,
        head_size,
        max_context: max_positions.min(MAX_CONTEXT),
        positions: Positions::Rotary(Rope::configure(keys, head_size, max_positions)?),
        norm: Norm::Rms { epsilon: keys.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32 },
        activation: Activation::configure(keys, "hidden_act", "silu")?,
        biases: Biases::default(),
        head_norms: false,
        tied_head: keys.flag("tie_word_embeddings", false)?,
        blocks: vec![block; keys.size("num_hidden_layers", MAX_BLOCKS)?.unwrap_or(32)],
    })
}

fn attention_biases(keys: &mut Keys) -> Result<Biases> {
    let present = keys.flag("attention_bias", false)?;
    Ok(Biases { query_key_value: present, attention_output: present, mlp: false })
}

fn sliding_window(keys: &mut Keys) -> Result<Option<usize>> {
    let default = (!keys.is_null("sliding_window")).then_some(4096);
    Ok(keys.size("sliding_window", usize::MAX)?.or(default))
}

/// Gives the window to the blocks that `layer_types` picks, or else to those from `first` on.
fn set_windows(keys: &mut Keys, blocks: &mut [Block], window: Option<usize>, first: usize) -> Result<()> {
    let Some(types) = keys.take::<Vec<String>>("layer_types")? else {
        blocks.iter_mut().skip(first).for_each(|block| block.window = window);
        return Ok(());
    };
    ensure!(
        types.len() == blocks.len(),
        "`layer_types` has {} entries, but needs one for each of {} layers",
        types.len(),
        blocks.len()
    );
    for (block, kind) in blocks.iter_mut().zip(types) {
        match kind.as_str() {
            "full_attention" => {}
            "sliding_attention" if window.is_some() => block.window = window,
            "sliding_attention" => bail!(
                "`layer_types` has sliding layers but there is no window; set `sliding_window`, and for \
                 Qwen `use_sliding_window`"
            ),
            _ => bail!("`layer_types` has {kind:?}; only full_attention and sliding_attention are supported"),
        }
    }
    Ok(())
}

fn gpt2(keys: &mut Keys) -> Result<Config> {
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
    let block = |depth: usize| Block {
        window: None,
        attention_scale: if by_depth { scale / depth as f64 } else { scale } as f32,
    };
    Ok(Config {
        names: &GPT2_NAMES,
        vocabulary: keys.size_or("vocab_size", 50257)?,
        hidden,
        intermediate: keys.size_or("n_inner", 4 * hidden)?,
        heads,
        key_heads: heads,
        head_size,
        max_context: positions.min(MAX_CONTEXT),
        positions: Positions::Learned("transformer.wpe", positions),
        norm: Norm::Layer { epsilon: keys.positive("layer_norm_epsilon")?.unwrap_or(1e-5) as f32 },
        activation: Activation::configure(keys, "activation_function", "gelu_new")?,
        biases: Biases { query_key_value: true, attention_output: true, mlp: true },
        head_norms: false,
        tied_head: keys.flag("tie_word_embeddings", true)?,
        blocks: (1..=blocks).map(block).collect(),
    })
}
