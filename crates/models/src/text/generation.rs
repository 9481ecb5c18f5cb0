//! How a model's publisher wants it sampled.

use std::path::Path;

use anekit_mil::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{GENERATION_FILE, TOKENIZER_FILE, Tokenizer};
use crate::checkpoint::CONFIG_FILE;
use crate::json::Keys;
use crate::{files, gguf};

const END_TOKENS: &str = "eos_token_id";
/// What transformers samples from when a model asks for sampling and gives no `top_k`.
const DEFAULT_TOP_K: usize = 50;

/// Keys that we use, that only bound the length, or that matter only beside one in [`unimplemented_keys`].
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "begin_suppress_tokens", "diversity_penalty", "do_sample", "early_stopping", "length_penalty", "max_length",
    "max_new_tokens", "min_p", "num_return_sequences", "output_scores", "remove_invalid_values",
    "repetition_penalty", "return_dict_in_generate", "stop_strings", "suppress_tokens", "temperature", "top_k",
    "top_p",
];

/// Keys that change the text, each with the value that turns it off.
fn unimplemented_keys() -> impl Iterator<Item = (&'static str, Value)> {
    #[rustfmt::skip]
    let off_when_null = [
        "bad_words_ids", "constraints", "dola_layers", "exponential_decay_length_penalty", "force_words_ids",
        "forced_bos_token_id", "forced_decoder_ids", "forced_eos_token_id", "sequence_bias", "top_h",
        "watermarking_config",
    ];
    #[rustfmt::skip]
    let off_at_zero = [
        "encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "min_length", "min_new_tokens",
        "no_repeat_ngram_size", "penalty_alpha",
    ];
    let off_at_one =
        ["encoder_repetition_penalty", "guidance_scale", "num_beam_groups", "num_beams", "typical_p"];
    (off_when_null.map(|key| (key, Value::Null)).into_iter())
        .chain(off_at_zero.map(|key| (key, 0.into())))
        .chain(off_at_one.map(|key| (key, 1.into())))
        .chain([("token_healing", false.into())])
}

/// Whether a key is about generation. Older models keep these in `config.json`.
pub fn is_generation_key(key: &str) -> bool {
    key.ends_with("_token_id") || HARMLESS.contains(&key) || unimplemented_keys().any(|(name, _)| name == key)
}

#[derive(Clone, Debug, PartialEq)]
pub struct GenerationDefaults {
    /// Any of these ends the text.
    pub end_tokens: Vec<u32>,
    /// 0 for greedy decoding.
    pub temperature: f32,
    pub top_p: f32,
    pub top_k: Option<usize>,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub stop_strings: Vec<String>,
    /// Tokens that are never picked. As in transformers, an id that the model lacks does nothing.
    pub suppress_tokens: Vec<i64>,
    /// Tokens that are not picked first.
    pub begin_suppress_tokens: Vec<i64>,
    /// Keys that the model sets and that would change the text, but that we do not implement.
    pub unsupported: Vec<String>,
}

impl GenerationDefaults {
    pub fn load(folder: &Path) -> Result<Self> {
        if gguf::recognises(folder) {
            return Self::from_keys(gguf::Model::open(folder)?.generation_settings()?)
                .at(|| folder.display());
        }
        let config_path = folder.join(CONFIG_FILE);
        let read = |path: &Path| Keys::read_optional(path).map(Option::unwrap_or_default);
        let path = Some(folder.join(GENERATION_FILE)).filter(|path| files::is_listed(path));
        let path = path.as_ref().unwrap_or(&config_path);
        let mut defaults = Self::from_keys(read(path)?).at(|| path.display())?;
        if defaults.end_tokens.is_empty() {
            defaults.end_tokens =
                one_or_many(&mut read(&config_path)?, END_TOKENS).at(|| config_path.display())?;
        }
        if defaults.end_tokens.is_empty() && files::is_listed(&folder.join(TOKENIZER_FILE)) {
            defaults.end_tokens.extend(Tokenizer::load(folder)?.end_token());
        }
        Ok(defaults)
    }

    fn from_keys(mut keys: Keys) -> Result<Self> {
        let samples = keys.flag("do_sample", false)?;
        let mut number = |key: &str, default: f32, most: f32| {
            let number = keys.take(key)?.unwrap_or(default);
            let range = if most == 1.0 { "from 0 to 1" } else { "0 or more" };
            ensure!((0.0..=most).contains(&number), "`{key}` must be {range}, not {number}");
            Ok::<_, anekit_mil::Error>(number)
        };
        let temperature = number("temperature", 1.0, f32::MAX)?;
        let top_p = number("top_p", 1.0, 1.0)?;
        let min_p = number("min_p", 0.0, 1.0)?;
        let default_top_k = (samples && !keys.is_null("top_k")).then_some(DEFAULT_TOP_K);
        // Publishers turn it off with 0 or, for other runtimes, with -1.
        let top_k = keys.take::<i64>("top_k")?.map(|count| usize::try_from(count).unwrap_or(0));
        let stop_strings: Vec<String> = one_or_many(&mut keys, "stop_strings")?;
        ensure!(
            stop_strings.iter().all(|stop| !stop.is_empty()),
            "`stop_strings` cannot hold an empty string"
        );
        Ok(Self {
            end_tokens: one_or_many(&mut keys, END_TOKENS)?,
            stop_strings,
            suppress_tokens: one_or_many(&mut keys, "suppress_tokens")?,
            begin_suppress_tokens: one_or_many(&mut keys, "begin_suppress_tokens")?,
            temperature: if samples { temperature } else { 0.0 },
            top_p,
            top_k: top_k.or(default_top_k).filter(|&count| count > 0),
            min_p,
            repetition_penalty: keys.positive("repetition_penalty")?.unwrap_or(1.0) as f32,
            unsupported: unimplemented_keys()
                .filter_map(|(key, off)| keys.departs_from(key, off).then(|| key.into()))
                .collect(),
        })
    }
}

fn one_or_many<T: DeserializeOwned>(keys: &mut Keys, key: &str) -> Result<Vec<T>> {
    if keys.0.get(key).is_some_and(Value::is_array) {
        return Ok(keys.take(key)?.unwrap_or_default());
    }
    Ok(keys.take(key)?.into_iter().collect())
}
