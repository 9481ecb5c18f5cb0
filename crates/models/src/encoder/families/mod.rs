//! Each family's config keys, with transformers' defaults, and the names of its tensors.

mod bert;
mod modern_bert;
mod nomic;
mod qwen3;

use anekit_mil::{Result, bail, ensure};

use super::config::Config;
use super::head::Head;
use crate::json::Keys;

const MAX_BLOCKS: usize = 1024;
const MAX_HEAD_SIZE: usize = 4096;
const MAX_POSITIONS: usize = 1 << 15;

pub struct Family {
    model_type: &'static str,
    /// Takes the keys that the family defines.
    pub(super) configure: fn(&mut Keys) -> Result<Config>,
    /// The layers of its `ForSequenceClassification`.
    pub(super) head: fn(&mut Keys, &Config) -> Result<Head>,
}

const FAMILIES: &[Family] = &[
    Family { model_type: "bert", configure: bert::bert, head: bert::pooler_head },
    Family { model_type: "roberta", configure: bert::roberta, head: bert::roberta_head },
    Family { model_type: "xlm-roberta", configure: bert::roberta, head: bert::roberta_head },
    Family { model_type: "camembert", configure: bert::roberta, head: bert::roberta_head },
    Family { model_type: "distilbert", configure: bert::distilbert, head: bert::distilbert_head },
    Family { model_type: "mpnet", configure: bert::mpnet, head: bert::roberta_head },
    Family { model_type: "modernbert", configure: modern_bert::configure, head: modern_bert::head },
    Family { model_type: "nomic_bert", configure: nomic::configure, head: bert::pooler_head },
    Family { model_type: "qwen3", configure: qwen3::configure, head: qwen3::head },
];

pub fn model_types() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().map(|family| family.model_type)
}

impl Family {
    pub fn named_by(config: &Keys) -> Option<&'static Self> {
        let model_type = config.0.get("model_type")?;
        FAMILIES.iter().find(|family| model_type == family.model_type)
    }

    /// The family of a model that is an encoder and cannot also be a language model.
    pub fn of(config: &Keys) -> Option<&'static Self> {
        let family = Self::named_by(config)?;
        let has_decoders = crate::decoder::model_types().any(|name| name == family.model_type);
        let architecture = config.0.get("architectures").and_then(|names| names[0].as_str());
        let generates = has_decoders && architecture.is_none_or(|name| name.ends_with("ForCausalLM"));
        (!generates).then_some(family)
    }
}

/// A rotation has no table to run out of, so a config may claim more than [`MAX_POSITIONS`].
fn rotary_length(keys: &mut Keys, key: &str) -> Result<Option<usize>> {
    keys.size(key, usize::MAX)
}

fn check_rotary_head(head_size: usize) -> Result<()> {
    ensure!(
        (2..=MAX_HEAD_SIZE).contains(&head_size) && head_size.is_multiple_of(2),
        "`head_dim`, by default `hidden_size` / `num_attention_heads`, must be even and from 2 to \
         {MAX_HEAD_SIZE}, not {head_size}"
    );
    Ok(())
}

/// Gives `reach` to the blocks that `layer_types` picks, or without that to those for which `is_local` holds.
fn reaches(
    keys: &mut Keys,
    blocks: usize,
    reach: Option<usize>,
    is_local: impl Fn(usize) -> bool,
) -> Result<Vec<Option<usize>>> {
    let Some(types) = keys.take::<Vec<String>>("layer_types")? else {
        return Ok((0..blocks).map(|index| reach.filter(|_| is_local(index))).collect());
    };
    ensure!(
        types.len() == blocks,
        "`layer_types` has {} entries, but needs one for each of {blocks} layers",
        types.len()
    );
    let of_type = |name: &String| match name.as_str() {
        "full_attention" => Ok(None),
        "sliding_attention" if reach.is_some() => Ok(reach),
        "sliding_attention" => bail!(
            "`layer_types` has sliding layers but there is no window; set `sliding_window` and `use_sliding_window`"
        ),
        _ => bail!("`layer_types` has {name:?}; only full_attention and sliding_attention are supported"),
    };
    types.iter().map(of_type).collect()
}
