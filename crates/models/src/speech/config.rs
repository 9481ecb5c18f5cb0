//! The sizes of a Whisper model, from its `config.json`. The defaults are transformers'.

use anekit_mil::{Result, ensure};

use super::MODEL_TYPE;
use crate::json::Keys;
use crate::layers::Activation;

const MOST_LAYERS: usize = 256;
/// There are 201 frequencies to share among them.
const MOST_MELS: usize = 256;
/// Of the encoder and of the decoder. Every published model has 1500 and 448.
const MOST_POSITIONS: usize = 8192;
/// A prompt's half must leave room for the tokens that open a transcript, and for some text.
const FEWEST_POSITIONS: usize = 16;

pub struct Config {
    pub width: usize,
    pub mels: usize,
    pub vocabulary: usize,
    pub encoder: Stack,
    pub decoder: Stack,
    pub activation: Activation,
    pub tied_head: bool,
}

#[derive(Clone, Copy)]
pub struct Stack {
    pub layers: usize,
    pub heads: usize,
    pub intermediate: usize,
    pub positions: usize,
}

impl Config {
    pub fn is_named_by(keys: &Keys) -> bool {
        keys.0.get("model_type").is_some_and(|name| name == MODEL_TYPE)
    }

    pub fn from_keys(mut keys: Keys) -> Result<Self> {
        let classes: Vec<String> = keys.take("architectures")?.unwrap_or_default();
        if let Some(class) =
            classes.iter().find(|class| class.ends_with("Classification") || class.ends_with("LM"))
        {
            anekit_mil::bail!("a {class:?} does not transcribe; use a `WhisperForConditionalGeneration`");
        }
        ensure!(
            !keys.flag("scale_embedding", false)?,
            "`scale_embedding` is set, which no Whisper was trained with; remove it"
        );
        let width = keys.size_or("d_model", 384)?;
        let mut stack = |side: &str, positions: &str, usual: usize| {
            let heads = keys.size_or(&format!("{side}_attention_heads"), 6)?;
            ensure!(width.is_multiple_of(heads), "`d_model` is {width}, which {heads} heads cannot share");
            let count = keys.size(positions, MOST_POSITIONS)?.unwrap_or(usual);
            ensure!(
                count >= FEWEST_POSITIONS,
                "`{positions}` must be at least {FEWEST_POSITIONS}, not {count}"
            );
            Ok(Stack {
                layers: keys.size(&format!("{side}_layers"), MOST_LAYERS)?.unwrap_or(4),
                heads,
                intermediate: keys.size_or(&format!("{side}_ffn_dim"), 1536)?,
                positions: count,
            })
        };
        Ok(Self {
            width,
            encoder: stack("encoder", "max_source_positions", 1500)?,
            decoder: stack("decoder", "max_target_positions", 448)?,
            mels: keys.size("num_mel_bins", MOST_MELS)?.unwrap_or(80),
            vocabulary: keys.size_or("vocab_size", 51865)?,
            activation: Activation::configure(&mut keys, "activation_function", "gelu")?,
            tied_head: keys.flag("tie_word_embeddings", true)?,
        })
    }
}
