//! The models that also read images or sound. Only the text model within is loaded.

use anekit_mil::{Context, Result};

use super::shared::{discard, require};
use super::{gemma, hybrids};
use crate::decoder::config::Config;
use crate::json::Keys;

const TIED: &str = "tie_word_embeddings";

/// The keys of the parts that are left out.
#[rustfmt::skip]
const OTHER_PARTS: &[&str] = &[
    "audio_config", "boi_token_index", "eoa_token_index", "eoi_token_index", "image_token_index",
    "mm_tokens_per_image", "vision_config", "vision_soft_tokens_per_image",
];

pub fn gemma3(keys: &mut Keys) -> Result<Config> {
    let tied_head = keys.flag(TIED, true)?;
    let config = text_model(keys, "gemma3_text", |keys| {
        // transformers applies it to the text model alone, but not within this one.
        require(keys, "final_logit_softcapping", (), "capped logits in a model that reads images")?;
        gemma::gemma3(keys)
    })?;
    Ok(Config { tied_head, ..config })
}

pub fn gemma4(keys: &mut Keys) -> Result<Config> {
    Ok(Config { tied_head: keys.flag(TIED, true)?, ..text_model(keys, "gemma4_text", gemma::gemma4)? })
}

/// transformers goes by the outer key when it loads the whole model, and by the inner one when it loads the text model.
pub fn qwen3_5(keys: &mut Keys) -> Result<Config> {
    let mut config = text_model(keys, "qwen3_5_text", hybrids::qwen3_5)?;
    config.tied_head |= keys.flag(TIED, false)?;
    Ok(config)
}

fn text_model(
    keys: &mut Keys,
    model_type: &str,
    configure: impl FnOnce(&mut Keys) -> Result<Config>,
) -> Result<Config> {
    discard(keys, OTHER_PARTS);
    let mut inner = Keys(keys.take("text_config")?.unwrap_or_default());
    discard(&mut inner, &["architectures"]);
    let config = require(&mut inner, "model_type", model_type, "another text model")
        .and_then(|()| configure(&mut inner))
        .at(|| "`text_config`")?;
    // What is left is refused or noted as the outer keys are.
    keys.0.extend(inner.0);
    Ok(Config { names: config.names.wrapped(), ..config })
}
