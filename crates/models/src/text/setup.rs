//! What transformers 5 changes in a `tokenizer.json` when it loads one.
//!
//! Its generic class takes the file as it is. The classes of particular models build parts of the tokenizer anew,
//! from `tokenizer_config.json`.

use anekit_mil::{Result, ensure, invalid};
use serde_json::{Value, json};
use tokenizers::{
    AddedToken, AddedVocabulary, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer,
};

use super::TOKENIZER_FILE;
use super::tokenizer_config::TokenizerConfig;

/// The classes that take their normalizer's settings from the config.
const BERT_CLASSES: [&str; 3] = ["BertTokenizer", "DistilBertTokenizer", "MPNetTokenizer"];
/// The classes that take `add_prefix_space` from the config.
const GPT2_CLASSES: [&str; 2] = ["GPT2Tokenizer", "RobertaTokenizer"];
/// For these, transformers does not believe a config that names Llama's class.
const NEVER_LLAMA: [&str; 2] = ["mistral", "qwen2"];

pub fn apply_class(tokenizer: &mut Tokenizer, config: &TokenizerConfig) -> Result<()> {
    let class = config.class.trim_end_matches("Fast");
    if class == "LlamaTokenizer"
        && !NEVER_LLAMA.contains(&config.model_type.as_str())
        && !is_byte_level(tokenizer)
    {
        set_up_llama(tokenizer, config)?;
    }
    if BERT_CLASSES.contains(&class)
        && let Some(NormalizerWrapper::BertNormalizer(mut normalizer)) = tokenizer.get_normalizer().cloned()
    {
        normalizer.lowercase = config.flag("do_lower_case").unwrap_or(normalizer.lowercase);
        normalizer.strip_accents = config.flag("strip_accents").or(normalizer.strip_accents);
        normalizer.handle_chinese_chars =
            config.flag("tokenize_chinese_chars").unwrap_or(normalizer.handle_chinese_chars);
        tokenizer.with_normalizer(Some(normalizer));
    }
    if GPT2_CLASSES.contains(&class)
        && let Some(PreTokenizerWrapper::ByteLevel(level)) = tokenizer.get_pre_tokenizer().cloned()
        && let Some(add_prefix_space) = config.flag("add_prefix_space")
    {
        tokenizer.with_pre_tokenizer(Some(level.add_prefix_space(add_prefix_space)));
    }
    renew_added_tokens(tokenizer, config);
    tokenizer.set_encode_special_tokens(config.flag("split_special_tokens") == Some(true));
    Ok(())
}

pub fn is_byte_level(tokenizer: &Tokenizer) -> bool {
    json!([tokenizer.get_pre_tokenizer(), tokenizer.get_decoder()]).to_string().contains("\"ByteLevel\"")
}

/// Llama 2's own file puts a space after every special token, which only the `legacy` setting keeps.
fn set_up_llama(tokenizer: &mut Tokenizer, config: &TokenizerConfig) -> Result<()> {
    let add_prefix_space = config.flag("add_prefix_space").unwrap_or(true);
    let scheme = match (add_prefix_space, config.flag("legacy")) {
        (false, _) => "never",
        (true, Some(true)) => "always",
        (true, _) => "first",
    };
    let metaspace =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    let decoders = json!([
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": u8::from(add_prefix_space), "stop": 0},
    ]);
    tokenizer.with_normalizer(None::<NormalizerWrapper>);
    tokenizer.with_pre_tokenizer(Some(part::<PreTokenizerWrapper>(metaspace)?));
    tokenizer.with_decoder(Some(part::<DecoderWrapper>(json!({"type": "Sequence", "decoders": decoders}))?));
    Ok(())
}

fn part<T: serde::de::DeserializeOwned>(description: Value) -> Result<T> {
    serde_json::from_str(&description.to_string()).map_err(|error| invalid!("{error}"))
}

/// An added token is searched for as the normalizer spells it, and with the config's flags where it has some.
fn renew_added_tokens(tokenizer: &mut Tokenizer, config: &TokenizerConfig) {
    let mut saved: Vec<_> = tokenizer.get_added_tokens_decoder().into_iter().collect();
    saved.sort_by_key(|(id, _)| *id);
    let configured = |(id, token): (u32, AddedToken)| match config.added_tokens.get(&id) {
        Some(other) if other.content == token.content => {
            other.clone().special(other.special || token.special)
        }
        _ => token,
    };
    let tokens: Vec<_> = saved.into_iter().map(configured).collect();
    let mut vocabulary = AddedVocabulary::new();
    vocabulary.add_tokens(&tokens, tokenizer.get_model(), tokenizer.get_normalizer());
    tokenizer.with_added_vocabulary(vocabulary);
}

/// Adds the tokens that only the config lists, and marks as special those that it gives a role.
pub fn add_configured_tokens(tokenizer: &mut Tokenizer, config: &TokenizerConfig) -> Result<()> {
    let known = tokenizer.get_added_tokens_decoder();
    let new = || config.added_tokens.iter().filter(|(id, _)| !known.contains_key(id));
    if new().next().is_some() {
        tokenizer.add_tokens(&new().map(|(_, token)| token.clone()).collect::<Vec<_>>());
    }
    for (&id, token) in new() {
        ensure!(
            tokenizer.token_to_id(&token.content) == Some(id),
            "the added token {:?} cannot have the id {id} in {TOKENIZER_FILE}; take both files \
             from one model",
            token.content
        );
    }
    let added = tokenizer.get_added_vocabulary().get_vocab();
    let unmarked: Vec<_> = (config.named_tokens.values().chain(&config.extra_tokens))
        .filter(|text| !added.contains_key(*text) && tokenizer.token_to_id(text).is_some())
        .map(|text| AddedToken::from(text, true))
        .collect();
    if !unmarked.is_empty() {
        tokenizer.add_special_tokens(&unmarked);
    }
    Ok(())
}
