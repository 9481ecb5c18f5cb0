//! The paths of each family's layers, as transformers has them.

pub const HEAD: &str = "lm_head";

/// Those from `mixer_norm` on are relative to a block.
#[derive(Clone, Copy)]
pub struct Names {
    /// Starts every path but the head's. A checkpoint may leave it out.
    pub prefix: &'static str,
    /// For some starts of paths, what other checkpoints have in their place.
    pub spellings: &'static [(&'static str, &'static str)],
    /// The starts of the tensors that text does not need, such as those that read images.
    pub other_parts: &'static [&'static str],
    pub embedding: &'static str,
    pub final_norm: &'static str,
    pub blocks: &'static str,
    /// Comes before the attention, or whatever a block has in its place.
    pub mixer_norm: &'static str,
    pub attention: &'static str,
    pub query_key_value: Projections,
    /// If each head's queries and keys are normalised before they are rotated, those norms within `attention`.
    pub head_norms: Option<[&'static str; 2]>,
    pub attention_output: &'static str,
    pub mlp_norm: &'static str,
    pub mlp: &'static str,
    /// If it is the same as `up`, the two are the halves of that layer.
    pub gate: Option<&'static str>,
    pub up: &'static str,
    pub down: &'static str,
    /// If the results of the mixer and the MLP are normalised before they are added, those norms.
    pub update_norms: Option<[&'static str; 2]>,
    /// The blocks' matrices are stored as `[inputs, outputs]`.
    pub transposed: bool,
    /// The endings of buffers that some writers saved, and that follow from the config.
    pub inert: &'static [&'static str],
}

#[derive(Clone, Copy)]
pub enum Projections {
    Separate([&'static str; 3]),
    /// One layer whose outputs are the three side by side.
    Fused(&'static str),
}

pub const LLAMA: Names = Names {
    prefix: "model.",
    spellings: &[],
    other_parts: &[],
    embedding: "model.embed_tokens",
    final_norm: "model.norm",
    blocks: "model.layers",
    mixer_norm: "input_layernorm",
    attention: "self_attn",
    query_key_value: Projections::Separate(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    head_norms: None,
    attention_output: "self_attn.o_proj",
    mlp_norm: "post_attention_layernorm",
    mlp: "mlp",
    gate: Some("mlp.gate_proj"),
    up: "mlp.up_proj",
    down: "mlp.down_proj",
    update_norms: None,
    transposed: false,
    inert: &["rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"],
};

pub const QWEN3: Names = Names { head_norms: Some(["q_norm", "k_norm"]), ..LLAMA };

pub const QWEN3_5: Names = Names { spellings: UNWRAPPED_SPELLINGS, other_parts: OTHER_PARTS, ..QWEN3 };

pub const PHI3: Names = Names {
    query_key_value: Projections::Fused("self_attn.qkv_proj"),
    gate: Some("mlp.gate_up_proj"),
    up: "mlp.gate_up_proj",
    ..LLAMA
};

pub const GRANITE4: Names = Names {
    mlp: "shared_mlp",
    gate: Some("shared_mlp.input_linear"),
    up: "shared_mlp.input_linear",
    down: "shared_mlp.output_linear",
    ..LLAMA
};

pub const GEMMA: Names = Names {
    spellings: UNWRAPPED_SPELLINGS,
    other_parts: OTHER_PARTS,
    mlp_norm: "pre_feedforward_layernorm",
    update_norms: Some(["post_attention_layernorm", "post_feedforward_layernorm"]),
    ..QWEN3
};

pub const LFM2: Names = Names {
    final_norm: "model.embedding_norm",
    mixer_norm: "operator_norm",
    head_norms: Some(["q_layernorm", "k_layernorm"]),
    attention_output: "self_attn.out_proj",
    mlp_norm: "ffn_norm",
    mlp: "feed_forward",
    gate: Some("feed_forward.w1"),
    up: "feed_forward.w3",
    down: "feed_forward.w2",
    ..LLAMA
};

pub const GPT2: Names = Names {
    prefix: "transformer.",
    embedding: "transformer.wte",
    final_norm: "transformer.ln_f",
    blocks: "transformer.h",
    mixer_norm: "ln_1",
    attention: "attn",
    query_key_value: Projections::Fused("attn.c_attn"),
    attention_output: "attn.c_proj",
    mlp_norm: "ln_2",
    gate: None,
    up: "mlp.c_fc",
    down: "mlp.c_proj",
    transposed: true,
    inert: &[".attn.bias", ".attn.masked_bias"],
    ..LLAMA
};

const WRAPPED: &str = "model.language_model.";

const WRAPPED_SPELLINGS: &[(&str, &str)] = &[
    (WRAPPED, "language_model.model."),
    (WRAPPED, "language_model."),
    (WRAPPED, "model."),
    (HEAD, "language_model.lm_head"),
];

/// A text model that was taken out of its wrapper may be saved under the names that it had there.
const UNWRAPPED_SPELLINGS: &[(&str, &str)] =
    &[("model.", WRAPPED), ("model.", "language_model.model."), (HEAD, "language_model.lm_head")];

/// Each may also follow `model.`.
const OTHER_PARTS: &[&str] = &[
    "audio_tower.",
    "embed_audio.",
    "embed_vision.",
    "mtp.",
    "multi_modal_projector.",
    "vision_tower.",
    "visual.",
];

impl Names {
    /// As they are within a model that also reads images or sound.
    pub fn wrapped(self) -> Self {
        Self {
            prefix: WRAPPED,
            spellings: WRAPPED_SPELLINGS,
            embedding: "model.language_model.embed_tokens",
            final_norm: "model.language_model.norm",
            blocks: "model.language_model.layers",
            ..self
        }
    }

    pub fn is_wrapped(&self) -> bool {
        self.prefix == WRAPPED
    }

    /// Which of the [other parts](Self::other_parts) a tensor belongs to, if any.
    pub fn other_part(&self, tensor: &str) -> Option<&'static str> {
        let name = tensor.strip_prefix("model.").unwrap_or(tensor);
        self.other_parts.iter().find(|part| name.starts_with(*part)).map(|part| part.trim_end_matches('.'))
    }
}
