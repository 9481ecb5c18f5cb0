//! A model's `tokenizer.json`, set up as transformers sets it up.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use aho_corasick::AhoCorasick;
use anekit_mil::{Context, Error, Result, ensure, invalid};

use super::tokenizer_config::TokenizerConfig;
use super::{TEXT_FILES, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, TextStream, one_line, setup};
use crate::{files, gguf};

/// Cloning one shares its tables.
#[derive(Clone)]
pub struct Tokenizer {
    pub(super) inner: Arc<tokenizers::Tokenizer>,
    pub(super) config: Arc<TokenizerConfig>,
    /// Finds the spellings of the special tokens.
    pub(super) special_tokens: AhoCorasick,
    pub(super) token_bytes: Arc<OnceLock<Result<Vec<Vec<u8>>>>>,
}

impl Tokenizer {
    pub fn load(folder: &Path) -> Result<Self> {
        if gguf::recognises(folder) {
            return Self::from_files(&super::text_files(folder)?);
        }
        Self::load_with(folder, setup::apply_class)
    }

    /// Without the changes that the tokenizer's class makes, as older training runs had it.
    pub fn load_as_saved(folder: &Path) -> Result<Self> {
        Self::load_with(folder, |_, _| Ok(()))
    }

    fn load_with(
        folder: &Path,
        set_up: fn(&mut tokenizers::Tokenizer, &TokenizerConfig) -> Result<()>,
    ) -> Result<Self> {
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
        set_up(&mut inner, &config)
            .and_then(|()| setup::add_configured_tokens(&mut inner, &config))
            .at(|| folder.join(TOKENIZER_CONFIG_FILE).display().to_string())?;
        let added = inner.get_added_tokens_decoder();
        let spellings = added.values().filter(|token| token.special).map(|token| &token.content);
        let special_tokens = AhoCorasick::new(spellings)
            .map_err(|error| invalid!("{} has too many special tokens: {error}", path.display()))?;
        Ok(Self { inner: inner.into(), config: config.into(), special_tokens, token_bytes: Arc::default() })
    }

    /// Loads the files of a folder that is not on disk yet.
    pub fn from_files(files: &[(impl AsRef<str>, Vec<u8>)]) -> Result<Self> {
        // A scratch folder keeps to one reader, so these files mean the same once they are saved.
        let folder =
            tempfile::tempdir().map_err(|error| Error::file("write in", &std::env::temp_dir(), error))?;
        for (name, content) in files.iter().filter(|(name, _)| TEXT_FILES.contains(&name.as_ref())) {
            let path = folder.path().join(name.as_ref());
            std::fs::write(&path, content).map_err(|error| Error::file("write", &path, error))?;
        }
        Self::load(folder.path())
    }

    /// One more than the highest id, which is how many rows a model's embedding needs.
    pub fn vocabulary_size(&self) -> usize {
        self.inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1)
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

    pub fn end_token(&self) -> Option<u32> {
        self.id_of(self.config.named_tokens.get("eos_token")?)
    }

    pub fn id_of(&self, spelling: &str) -> Option<u32> {
        self.inner.token_to_id(spelling)
    }

    /// How a special token is spelt, or `None` for any other.
    pub fn special_spelling(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id).filter(|token| self.inner.get_added_vocabulary().is_special_token(token))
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
pub(super) fn contained<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    let inconsistent = |_| Err(format!("the parts of {TOKENIZER_FILE} do not fit together").into());
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(inconsistent)
}
