//! Keeps text from files and models from steering the terminal.

use std::borrow::Cow;

/// Writes the control characters of `text` as escapes, except those in `kept`.
///
/// The escapes are JSON's, so a line of JSON means the same afterwards.
pub fn escape<'a>(text: &'a str, kept: &[char]) -> Cow<'a, str> {
    let steers = |letter: char| {
        let turns_direction = matches!(letter, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
        (letter.is_control() || turns_direction) && !kept.contains(&letter)
    };
    if !text.contains(steers) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for letter in text.chars() {
        if steers(letter) {
            escaped += &format!("\\u{:04x}", u32::from(letter));
        } else {
            escaped.push(letter);
        }
    }
    escaped.into()
}

/// A name from a file, which may not even start a new line.
pub fn name(name: &str) -> Cow<'_, str> {
    escape(name, &[])
}
