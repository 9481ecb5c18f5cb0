//! Picks a repository's GGUF file by its tag, such as `Q4_K_M`, as Ollama and llama.cpp do.

use std::collections::BTreeSet;

use anekit_mil::{Result, bail};

use super::id::ModelId;
use crate::json::name_list;

const ENDING: &str = ".gguf";

/// A GGUF file's name without its ending, and without the number of its part. Lower case, since tags are written both ways.
fn stem(file: &str) -> Option<String> {
    let file = file.to_lowercase();
    let stem = file.strip_suffix(ENDING)?;
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    let whole = match stem.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [count, "of", part, whole] if is_number(count) && is_number(part) => whole,
        _ => stem,
    };
    Some(whole.into())
}

/// Whether a file has the tag at the end of its name, or is named by it whole.
pub fn has_tag(file: &str, tag: &str) -> bool {
    let tag = stem(tag).unwrap_or(tag.to_lowercase());
    let start = stem(file).and_then(|stem| Some(stem.strip_suffix(&tag)?.to_string()));
    start.is_some_and(|start| start.is_empty() || start.ends_with(['-', '.', '_', '/']))
}

/// The language models among `files`. A projector for images has the same tags.
fn models(files: &[String]) -> impl Iterator<Item = &String> {
    files.iter().filter(|file| stem(file).is_some_and(|stem| !stem.contains("mmproj")))
}

/// The parts of the one model that has the tag, in order.
pub fn choose(id: &ModelId, tag: &str, files: &[String]) -> Result<Vec<String>> {
    let parts: BTreeSet<_> = models(files).filter(|file| has_tag(file, tag)).cloned().collect();
    let stems: BTreeSet<_> = parts.iter().map(|file| stem(file)).collect();
    match stems.len() {
        1 => Ok(parts.into_iter().collect()),
        0 => bail!("{} has no GGUF file that ends in {tag}; {}", id.repository, advice(id, files)),
        _ => bail!(
            "several files of {} end in {tag}: {}; give more of one's name after the `:`",
            id.repository,
            name_list(parts)
        ),
    }
}

/// Whether no part is missing from what [`choose`] gave.
pub fn is_whole(parts: &[String]) -> bool {
    let first = parts[0].to_lowercase();
    stem(&first).is_some_and(|stem| first == stem + ENDING)
        || first.ends_with(&format!("-of-{:05}{ENDING}", parts.len()))
}

pub fn has_models(files: &[String]) -> bool {
    models(files).next().is_some()
}

/// How to name one of a repository's GGUF files.
pub fn advice(id: &ModelId, files: &[String]) -> String {
    let tag = |file: &String| Some(stem(file)?.rsplit(['-', '.', '/']).next()?.to_uppercase());
    let tags: BTreeSet<_> = models(files).filter_map(tag).collect();
    if tags.is_empty() {
        return "it has no GGUF files at all, so drop the `:` and what follows it".into();
    }
    let tags: Vec<_> = tags.iter().map(|tag| tag.escape_debug().to_string()).collect();
    format!("name one as {}:TAG, where TAG is one of {}", id.repository, tags.join(", "))
}
