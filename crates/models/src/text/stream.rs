//! Decodes tokens as they are generated.
//!
//! A token's text depends on its neighbours: it may hold part of a character, and SentencePiece drops the
//! space before a first word. So each new token is decoded after the last ones whose text was given out.

use anekit_mil::Result;

use super::Tokenizer;

/// The most tokens that one character can be spread over.
const LONGEST_CHARACTER: usize = 4;
/// How many tokens may wait before we look for bytes among them that will never form a character.
const PATIENCE: usize = 16;

#[derive(Debug)]
pub struct TextStream {
    tokenizer: Tokenizer,
    /// `settled` tokens whose text was given out, then those that wait.
    ids: Vec<u32>,
    settled: usize,
}

impl TextStream {
    pub(super) fn new(tokenizer: Tokenizer, prompt: &[u32]) -> Self {
        let written = prompt.iter().rev().copied().filter(|&id| tokenizer.has_text(id));
        let mut ids = Vec::new();
        for id in written.take(LONGEST_CHARACTER) {
            ids.insert(0, id);
            if tokenizer.decode(&ids).is_ok_and(|text| !text.starts_with(char::REPLACEMENT_CHARACTER)) {
                break;
            }
        }
        Self { tokenizer, settled: ids.len(), ids }
    }

    /// The text that this token completes, which may be empty.
    pub fn push(&mut self, id: u32) -> Result<String> {
        if !self.tokenizer.has_text(id) {
            return Ok(String::new());
        }
        self.ids.push(id);
        let text = self.tokenizer.decode(&self.ids)?;
        if !text.ends_with(char::REPLACEMENT_CHARACTER) {
            return self.settle(self.ids.len(), &text);
        }
        if self.ids.len() - self.settled > PATIENCE {
            // The cut is between characters if the two sides read the same apart as together.
            let cut = self.ids.len() - LONGEST_CHARACTER;
            let before = self.tokenizer.decode(&self.ids[..cut])?;
            if text.strip_prefix(&before) == Some(&self.tokenizer.decode(&self.ids[cut..])?) {
                return self.settle(cut, &before);
            }
        }
        Ok(String::new())
    }

    /// The text that still waits, with U+FFFD for an unfinished character.
    pub fn finish(mut self) -> Result<String> {
        let text = self.tokenizer.decode(&self.ids)?;
        self.settle(self.ids.len(), &text)
    }

    /// Gives out what is new in `text`, which the first `count` tokens decode to.
    fn settle(&mut self, count: usize, text: &str) -> Result<String> {
        let old = self.tokenizer.decode(&self.ids[..self.settled])?;
        let shared = old.chars().zip(text.chars()).take_while(|(old, new)| old == new);
        let start: usize = shared.map(|(letter, _)| letter.len_utf8()).sum();
        self.ids.drain(..self.settled);
        self.settled = count - self.settled;
        Ok(text[start..].into())
    }
}
