//! Hub ids: `name` or `owner/name`, with an optional `@revision`.

use anekit_mil::{Result, ensure};

const MAX_NAME: usize = 96;

#[derive(Debug)]
pub struct ModelId {
    pub repository: String,
    pub revision: String,
}

impl ModelId {
    /// Both parts become paths in the cache, so neither may hold anything that leaves it.
    pub fn parse(text: &str) -> Result<Self> {
        let (repository, revision) = text.split_once('@').unwrap_or((text, "main"));
        ensure!(
            !text.contains("://"),
            "{text:?} is an address; name the model by its id, such as openai-community/gpt2"
        );
        let looks_like_path = repository.starts_with(['.', '/', '~'])
            || repository.ends_with('/')
            || repository.contains('\\')
            || repository.matches('/').count() > 1;
        ensure!(
            !looks_like_path,
            "there is no folder {text:?}; check the path, or give a hub id: owner/name"
        );
        ensure!(
            repository.split('/').all(is_name) && !repository.contains("--"),
            "{text:?} is neither a folder nor a hub id, which is owner/name in letters, digits, `-`, \
             `_` and `.`"
        );
        ensure!(
            revision.split('/').all(|part| is_name(&part.replace('+', "_"))),
            "{revision:?} is not a revision; after `@`, name a branch, a tag or a commit"
        );
        Ok(Self { repository: repository.into(), revision: revision.into() })
    }
}

impl std::fmt::Display for ModelId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.revision.as_str() {
            "main" => f.write_str(&self.repository),
            revision => write!(f, "{}@{revision}", self.repository),
        }
    }
}

/// Whether text is safe as one part of a path.
pub fn is_name(text: &str) -> bool {
    (1..=MAX_NAME).contains(&text.len())
        && !text.starts_with('.')
        && text.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
}

pub fn is_commit(text: &str) -> bool {
    is_hex(text, 40)
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
