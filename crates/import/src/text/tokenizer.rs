//! A model's `tokenizer.json`, set up as transformers sets it up.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use anekit_mil::{Context, Error, Result, bail, ensure, invalid};
use tokenizers::AddedToken;

use super::tokenizer_config::TokenizerConfig;
use super::{
    CHAT_TEMPLATE_FILE, TEXT_FILES, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, TextStream, chat, one_line,
};
use crate::files;

/// Cloning one shares its tables.
#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    config: Arc<TokenizerConfig>,
}

impl Tokenizer {
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join(TOKENIZER_FILE);
        ensure!(
            files::is_listed(&path),
            "{} has no {TOKENIZER_FILE}; write one with transformers' `AutoTokenizer` and `save_pretrained`",
            folder.display()
        );
        let json = files::read_text(&path)?;
        let parse = || {
            let mut inner: tokenizers::Tokenizer = json.parse()?;
            inner.with_padding(None).with_truncation(None)?;
            Ok(inner)
        };
        let mut inner = contained(parse)
            .map_err(|error| invalid!("not a valid tokenizer ({}); restore the file", one_line(error)))
            .at(|| path.display())?;
        let config = TokenizerConfig::load(folder)?;
        add_configured_tokens(&mut inner, &config)
            .at(|| folder.join(TOKENIZER_CONFIG_FILE).display().to_string())?;
        Ok(Self { inner: inner.into(), config: config.into() })
    }

    /// Loads the files of a folder that is not on disk yet.
    pub fn from_files(files: &[(String, Vec<u8>)]) -> Result<Self> {
        // A scratch folder keeps to one reader, so these files mean the same once they are saved.
        let folder =
            tempfile::tempdir().map_err(|error| Error::file("write in", &std::env::temp_dir(), error))?;
        for (name, content) in files.iter().filter(|(name, _)| TEXT_FILES.contains(&name.as_str())) {
            let path = folder.path().join(name);
            std::fs::write(&path, content).map_err(|error| Error::file("write", &path, error))?;
        }
        Self::load(folder.path())
    }

    /// One more than the highest id, which is how many rows a model's embedding needs.
    pub fn vocabulary_size(&self) -> usize {
        self.inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1)
    }

    /// `add_special_tokens` adds what the model expects round plain text, such as a first token. A
    /// rendered chat already has those.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        Ok(self.encoding(text, add_special_tokens)?.get_ids().to_vec())
    }

    /// At most `limit` tokens, with those that the model expects round them, and whether text was cut to fit.
    pub fn encode_within(&self, text: &str, limit: usize) -> Result<(Vec<u32>, bool)> {
        let encoding = self.encoding(text, true)?;
        let mut ids = encoding.get_ids().to_vec();
        let closing =
            encoding.get_special_tokens_mask().iter().rev().take_while(|&&is_added| is_added == 1).count();
        let is_cut = ids.len() > limit;
        if is_cut {
            ids.drain(limit.saturating_sub(closing)..ids.len() - closing.min(limit));
        }
        Ok((ids, is_cut))
    }

    fn encoding(&self, text: &str, add_special_tokens: bool) -> Result<tokenizers::Encoding> {
        let encoding = contained(|| self.inner.encode_fast(text, add_special_tokens));
        encoding.map_err(|error| invalid!("the tokenizer cannot encode this text: {}", one_line(error)))
    }

    /// The text of tokens, without the special ones.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let decoded = contained(|| self.inner.decode(ids, true));
        decoded.map_err(|error| invalid!("the tokenizer cannot decode these tokens: {}", one_line(error)))
    }

    /// Decodes, piece by piece, the tokens that follow `prompt`.
    pub fn stream(&self, prompt: &[u32]) -> TextStream {
        TextStream::new(self.clone(), prompt)
    }

    pub fn has_chat_template(&self) -> bool {
        self.config.chat_template.is_some()
    }

    /// The prompt that asks for the assistant's reply to `(role, content)` messages.
    pub fn render_chat(&self, messages: &[(&str, &str)]) -> Result<String> {
        self.render(messages, true)
    }

    /// The text of a finished conversation, as a model is trained on it.
    pub fn render_conversation(&self, messages: &[(&str, &str)]) -> Result<String> {
        self.render(messages, false)
    }

    fn render(&self, messages: &[(&str, &str)], ask_for_reply: bool) -> Result<String> {
        let Some(template) = &self.config.chat_template else {
            bail!("the model has no chat template; give it plain text, or add a {CHAT_TEMPLATE_FILE}");
        };
        chat::render(template, &self.config, messages, ask_for_reply)
    }

    pub fn end_token(&self) -> Option<u32> {
        self.inner.token_to_id(self.config.named_tokens.get("eos_token")?)
    }

    /// False for special tokens, and for the ids that only pad a model's vocabulary to a round size.
    pub(super) fn has_text(&self, id: u32) -> bool {
        let token = self.inner.id_to_token(id);
        token.is_some_and(|token| !self.inner.get_added_vocabulary().is_special_token(&token))
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}

/// The library panics on some files whose parts do not fit together, which is the file's fault.
fn contained<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    let inconsistent = |_| Err(format!("the parts of {TOKENIZER_FILE} do not fit together").into());
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(inconsistent)
}

/// Adds the tokens that only the config lists, and marks as special those that it gives a role.
fn add_configured_tokens(tokenizer: &mut tokenizers::Tokenizer, config: &TokenizerConfig) -> Result<()> {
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
