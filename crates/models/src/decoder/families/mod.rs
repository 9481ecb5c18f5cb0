//! Each family's config keys, with transformers' defaults, and the names of its tensors.

mod gemma;
mod gpt2;
mod hybrids;
mod llama;
mod names;
mod shared;
mod wrappers;

use anekit_mil::{Result, bail, ensure};
pub use names::{HEAD, Names, Projections};

use super::config::Config;
use crate::json::{Keys, name_list};

struct Family {
    model_type: &'static str,
    architectures: &'static [&'static str],
    configure: fn(&mut Keys) -> Result<Config>,
}

const fn family(
    model_type: &'static str,
    architectures: &'static [&'static str],
    configure: fn(&mut Keys) -> Result<Config>,
) -> Family {
    Family { model_type, architectures, configure }
}

const GEMMA3: &[&str] = &["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"];
const GEMMA4: &[&str] = &["Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"];
const QWEN3_5: &[&str] = &["Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"];

const FAMILIES: &[Family] = &[
    family("llama", &["LlamaForCausalLM"], llama::llama),
    family("mistral", &["MistralForCausalLM"], llama::mistral),
    family("qwen2", &["Qwen2ForCausalLM"], llama::qwen2),
    family("qwen3", &["Qwen3ForCausalLM"], llama::qwen3),
    family("gpt2", &["GPT2LMHeadModel"], gpt2::gpt2),
    family("gemma3", GEMMA3, wrappers::gemma3),
    family("gemma4", GEMMA4, wrappers::gemma4),
    family("qwen3_5", QWEN3_5, wrappers::qwen3_5),
    family("phi3", &["Phi3ForCausalLM"], llama::phi3),
    family("smollm3", &["SmolLM3ForCausalLM"], llama::smollm3),
    family("granite", &["GraniteForCausalLM"], llama::granite),
    family("granitemoehybrid", &["GraniteMoeHybridForCausalLM"], llama::granite4),
    family("lfm2", &["Lfm2ForCausalLM"], hybrids::lfm2),
    family("gemma3_text", GEMMA3, gemma::gemma3),
    family("gemma4_text", GEMMA4, gemma::gemma4),
    family("qwen3_5_text", QWEN3_5, hybrids::qwen3_5),
];

pub fn model_types() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().map(|family| family.model_type)
}

/// Takes the keys that the model's family defines.
pub fn configure(keys: &mut Keys) -> Result<Config> {
    let supported = || Vec::from_iter(model_types().map(|name| format!("`{name}`"))).join(", ");
    let Some(model_type) = keys.take::<String>("model_type")? else {
        bail!("`model_type` is missing; it must be one of {}", supported());
    };
    let Some(family) = FAMILIES.iter().find(|family| family.model_type == model_type) else {
        bail!("the architecture {model_type:?} is not supported; use a model of type {}", supported());
    };
    let architectures: Vec<String> = keys.take("architectures")?.unwrap_or_default();
    // The first Llama conversions wrote `LLaMAForCausalLM`.
    let is_known = |name: &String| family.architectures.iter().any(|known| name.eq_ignore_ascii_case(known));
    ensure!(
        architectures.is_empty() || architectures.iter().any(is_known),
        "`architectures` is {}, which is not supported; use a `{}` model",
        name_list(architectures),
        family.architectures[0]
    );
    (family.configure)(keys)
}
