//! Hub ids: `name` or `owner/name`, with an optional `@revision`, and then an optional `:tag` of a GGUF file.

use anekit_mil::{Result, ensure};

const MAX_NAME: usize = 96;

#[derive(Debug)]
pub struct ModelId {
    pub repository: String,
    pub revision: String,
    pub tag: Option<String>,
}

impl ModelId {
    /// Both parts become paths in the cache, so neither may hold anything that leaves it.
    pub fn parse(text: &str) -> Result<Self> {
        // Ollama's users write the host too.
        let id = text.strip_prefix("hf.co/").filter(|id| id.contains('/')).unwrap_or(text);
        let (id, tag) = id.split_once(':').map_or((id, None), |(id, tag)| (id, Some(tag)));
        let (repository, revision) = id.split_once('@').unwrap_or((id, "main"));
        ensure!(
            !text.contains("://"),
            "{text:?} is an address; name the model by its id, such as openai-community/gpt2"
        );
        ensure!(
            !repository.to_lowercase().ends_with(".gguf") || tag.is_some(),
            "there is no file {text:?}; check the path, or give a hub id and a tag: owner/name:Q4_K_M"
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
        if let Some(tag) = tag {
            ensure!(
                is_name(tag),
                "{tag:?} is not a tag; after `:`, name the end of a GGUF file's name, such as Q4_K_M"
            );
            ensure!(
                repository.contains('/'),
                "{text:?} looks like a name in Ollama's own library; give a hub id and a tag, as in owner/name:Q4_K_M, or the \
                 path of Ollama's file"
            );
        }
        Ok(Self { repository: repository.into(), revision: revision.into(), tag: tag.map(String::from) })
    }
}

impl std::fmt::Display for ModelId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.repository)?;
        if self.revision != "main" {
            write!(f, "@{}", self.revision)?;
        }
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))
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
