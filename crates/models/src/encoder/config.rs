//! An encoder's shape, in the same terms for every family.

use anekit_mil::{Result, bail, ensure};
use serde_json::Value;

use super::families::{Family, model_types};
use super::head::Head;
use super::names::Names;
use super::norm::Norm;
use crate::decoder::rope::Rope;
use crate::json::{Keys, name_list};
use crate::layers::Activation;

pub struct Config {
    pub names: &'static Names,
    /// The names in the checkpoints of the family's own authors, if they are not transformers'.
    pub original_names: Option<&'static Names>,
    pub vocabulary: usize,
    pub padding_token: u32,
    /// The rows of the table of token types; 0 without one.
    pub token_types: usize,
    /// The token types are an input. Otherwise they are all 0.
    pub takes_token_types: bool,
    /// The longest row that the model has positions for.
    pub max_tokens: usize,
    pub positions: Positions,
    pub hidden: usize,
    pub inner: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_size: usize,
    /// A token sees none that come after it.
    pub is_causal: bool,
    /// For each block, how far away a token that is seen may be, if not any distance.
    pub reaches: Vec<Option<usize>>,
    pub norm: Norm,
    pub norm_place: NormPlace,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    pub activation: Activation,
    /// What the model has on top, if it classifies sequences.
    pub head: Option<Head>,
}

pub enum Positions {
    /// A table that is added to the words, from the row `first` on. MPNet also biases its scores by distance.
    Learned { first: usize, relative_buckets: Option<usize> },
    /// The blocks with a reach may have a rotation of their own.
    Rotary { rope: Rope, local_rope: Option<Rope> },
}

/// Where the two norms of a block are.
#[derive(Clone, Copy, PartialEq)]
pub enum NormPlace {
    AfterSum,
    Before,
    /// The first block's attention has none, since the embeddings have just had one.
    BeforeAllButFirst,
}

impl Config {
    pub fn from_keys(mut keys: Keys) -> Result<Self> {
        let Some(family) = Family::named_by(&keys) else {
            bail!("`model_type` must be one of {}", name_list(model_types()))
        };
        let architectures: Vec<String> = keys.take("architectures")?.unwrap_or_default();
        let mut config = (family.configure)(&mut keys)?;
        if architectures.iter().all(|name| name.ends_with("ForSequenceClassification")) {
            config.head = Some((family.head)(&mut keys, &config)?);
        }
        refuse_features(
            &mut keys,
            [
                ("add_cross_attention", false.into()),
                ("auto_map", Value::Null),
                ("is_decoder", false.into()),
                ("partial_rotary_factor", 1.into()),
                ("per_layer_config", Value::Object(Default::default())),
                ("position_embedding_type", "absolute".into()),
                ("pruned_heads", Value::Object(Default::default())),
                ("quantization", Value::Null),
                ("quantization_config", Value::Null),
            ],
        )?;
        ensure!(
            (config.padding_token as usize) < config.vocabulary,
            "`pad_token_id` must be below `vocab_size`"
        );
        ensure!(config.max_tokens > 2, "`max_position_embeddings` leaves no room for text");
        Ok(config)
    }
}

/// Refuses keys that would change the result, unless they have the value that turns the feature off.
pub fn refuse_features<const N: usize>(keys: &mut Keys, features: [(&str, Value); N]) -> Result<()> {
    for (key, neutral) in features {
        ensure!(
            !keys.departs_from(key, neutral.clone()),
            "`{key}` is not supported; use a model where it is {neutral}"
        );
    }
    Ok(())
}
