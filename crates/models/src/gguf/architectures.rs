//! What llama.cpp's converter does to each family, so that it can be undone.

use anekit_mil::{Result, invalid};

use super::config::{self, Translation};

/// GGUF's name for a layer, and transformers'.
pub type Renames = &'static [(&'static str, &'static str)];

pub struct Architecture {
    pub name: &'static str,
    pub model_type: &'static str,
    /// Takes the keys that only this family has.
    pub configure: fn(&mut Translation) -> Result<()>,
    /// Those that differ from [`COMMON`].
    pub renames: &'static [Renames],
    /// Queries and keys have each pair of rotated channels side by side, not half a head apart.
    pub pairs_channels: bool,
    /// The 1 that transformers adds to a norm's gain is in the file's.
    pub gains_have_one: bool,
}

/// Layers outside the blocks have whole paths.
pub const COMMON: Renames = &[
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

const PHI: Renames = &[("attn_qkv", "self_attn.qkv_proj"), ("ffn_up", "mlp.gate_up_proj")];

const GEMMA: Renames =
    &[("ffn_norm", "pre_feedforward_layernorm"), ("post_ffw_norm", "post_feedforward_layernorm")];

const GEMMA_4: Renames = &[
    ("per_layer_token_embd", "model.embed_tokens_per_layer"),
    ("per_layer_model_proj", "model.per_layer_model_projection"),
    ("per_layer_proj_norm", "model.per_layer_projection_norm"),
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    ("post_norm", "post_per_layer_input_norm"),
    ("layer_output_scale.weight", "layer_scalar"),
];

const LFM: Renames = &[
    ("token_embd_norm", "model.embedding_norm"),
    ("attn_norm", "operator_norm"),
    ("attn_q_norm", "self_attn.q_layernorm"),
    ("attn_k_norm", "self_attn.k_layernorm"),
    ("attn_output", "self_attn.out_proj"),
    ("shortconv.in_proj", "conv.in_proj"),
    ("shortconv.conv", "conv.conv"),
    ("shortconv.out_proj", "conv.out_proj"),
    ("ffn_norm", "ffn_norm"),
    ("ffn_gate", "feed_forward.w1"),
    ("ffn_up", "feed_forward.w3"),
    ("ffn_down", "feed_forward.w2"),
];

const DELTA_NET: Renames = &[
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_a", "linear_attn.A_log"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
];

const fn plain(name: &'static str, configure: fn(&mut Translation) -> Result<()>) -> Architecture {
    Architecture {
        name,
        model_type: name,
        configure,
        renames: &[],
        pairs_channels: false,
        gains_have_one: false,
    }
}

const ARCHITECTURES: &[Architecture] = &[
    Architecture { pairs_channels: true, ..plain("llama", config::llama) },
    plain("qwen2", |_| Ok(())),
    plain("qwen3", config::biases),
    Architecture {
        model_type: "qwen3_5_text",
        renames: &[DELTA_NET],
        gains_have_one: true,
        ..plain("qwen35", config::qwen35)
    },
    Architecture {
        model_type: "gemma3_text",
        renames: &[GEMMA],
        gains_have_one: true,
        ..plain("gemma3", config::gemma3)
    },
    Architecture { model_type: "gemma4_text", renames: &[GEMMA, GEMMA_4], ..plain("gemma4", config::gemma4) },
    Architecture { renames: &[PHI], ..plain("phi3", config::phi3) },
    Architecture { pairs_channels: true, ..plain("smollm3", config::smollm3) },
    Architecture { pairs_channels: true, ..plain("granite", config::granite) },
    Architecture { renames: &[LFM], ..plain("lfm2", config::lfm2) },
];

pub fn named(name: &str) -> Result<&'static Architecture> {
    ARCHITECTURES.iter().find(|architecture| architecture.name == name).ok_or_else(|| {
        let names: Vec<_> = ARCHITECTURES.iter().map(|architecture| architecture.name).collect();
        invalid!(
            "the architecture {name:?} is not supported in GGUF; use a language model of {}",
            names.join(", ")
        )
    })
}
