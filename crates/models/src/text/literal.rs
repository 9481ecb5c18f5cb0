//! Keeps the special tokens that a message spells out from becoming control tokens.
//!
//! A template joins its own text and the messages into one string, which must be tokenized as one to get the ids
//! that the model was trained on. So each spelling in a message gets a mark after its first character. The search
//! for special tokens then misses it, and the marks are dropped before the text is cut into tokens.

use aho_corasick::AhoCorasick;
use anekit_mil::{Result, invalid};
use serde_json::Value;

/// Unicode keeps these for a program's own use, so no normalizer changes them.
const MARKS: std::ops::RangeInclusive<char> = '\u{FDD0}'..='\u{FDEF}';

/// A text for the tokenizer.
pub struct Marked {
    pub text: String,
    /// The character in `text` that is not part of it.
    pub mark: Option<char>,
}

/// A mark that `text` does not hold.
pub fn free_mark(text: &str) -> Result<char> {
    let mut marks = MARKS;
    marks.find(|&mark| !text.contains(mark)).ok_or_else(|| {
        invalid!("the conversation holds all of the noncharacters U+FDD0 to U+FDEF; remove one of them")
    })
}

/// Whether any string of a JSON value spells a special token.
pub fn spells_any(value: &Value, special_tokens: &AhoCorasick) -> bool {
    match value {
        Value::String(text) => special_tokens.is_match(text),
        Value::Array(items) => items.iter().any(|item| spells_any(item, special_tokens)),
        Value::Object(entries) => {
            entries.iter().any(|(key, item)| special_tokens.is_match(key) || spells_any(item, special_tokens))
        }
        _ => false,
    }
}

/// Marks every string of a JSON value, keys too.
pub fn mark_all(value: &mut Value, special_tokens: &AhoCorasick, mark: char) {
    match value {
        Value::String(text) => *text = marked(text, special_tokens, mark),
        Value::Array(items) => items.iter_mut().for_each(|item| mark_all(item, special_tokens, mark)),
        Value::Object(entries) => {
            for (key, mut item) in std::mem::take(entries) {
                mark_all(&mut item, special_tokens, mark);
                entries.insert(marked(&key, special_tokens, mark), item);
            }
        }
        _ => {}
    }
}

/// `text`, with a mark inside each special token that it spells.
fn marked(text: &str, special_tokens: &AhoCorasick, mark: char) -> String {
    // One spelling may begin inside another.
    let mut starts: Vec<_> = special_tokens.find_overlapping_iter(text).map(|found| found.start()).collect();
    starts.sort_unstable();
    starts.dedup();
    let mut marked = String::new();
    let mut copied = 0;
    for start in starts {
        let end = text.ceil_char_boundary(start + 1);
        marked += &text[copied..end];
        marked.push(mark);
        copied = end;
    }
    marked + &text[copied..]
}

/// The text that a template made of marked messages.
pub fn rendered(text: String, mark: char) -> Marked {
    // `tojson(ensure_ascii=true)` writes a mark as an escape.
    Marked { text: text.replace(&format!("\\u{:x}", u32::from(mark)), &mark.to_string()), mark: Some(mark) }
}
