//! Reads the arguments of models that do not write JSON: Python's literals, and Gemma's own.
//!
//! The two differ from JSON and from each other only in their quotes and constants, so one reader takes all three.

use serde_json::{Map, Value};

/// Gemma 4's and FunctionGemma's. Each is a token of its own, so nothing between two needs an escape.
pub const GEMMA_QUOTES: [&str; 2] = ["<|\"|>", "<escape>"];
const MAX_DEPTH: usize = 64;

pub struct Cursor<'a> {
    rest: &'a str,
    depth: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { rest: text, depth: 0 }
    }

    /// `None` unless all of `text` is one value.
    pub fn whole_value(text: &'a str) -> Option<Value> {
        let mut cursor = Self::new(text);
        let value = cursor.value()?;
        cursor.is_at_end().then_some(value)
    }

    pub fn is_at_end(&self) -> bool {
        self.rest.trim().is_empty()
    }

    pub fn expect(&mut self, symbol: &str) -> Option<()> {
        self.rest = self.rest.trim_start().strip_prefix(symbol)?;
        Some(())
    }

    fn takes(&mut self, symbol: &str) -> bool {
        self.expect(symbol).is_some()
    }

    /// A name, a number or a constant.
    pub fn word(&mut self) -> Option<&'a str> {
        let text = self.rest.trim_start();
        let end = text.find(|letter| ",:=()[]{}".contains(letter)).unwrap_or(text.len());
        self.rest = &text[end..];
        Some(text[..end].trim_end()).filter(|word| !word.is_empty())
    }

    /// Items with commas between them, up to and with `close`.
    pub fn list<T>(&mut self, close: &str, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        if self.depth == MAX_DEPTH {
            return None;
        }
        self.depth += 1;
        let mut items = Vec::new();
        while !self.takes(close) {
            items.push(item(self)?);
            if !self.takes(",") {
                self.expect(close)?;
                break;
            }
        }
        self.depth -= 1;
        Some(items)
    }

    pub fn entries(&mut self, after_key: &str, close: &str) -> Option<Map<String, Value>> {
        let entries = self.list(close, |cursor| {
            let key = match cursor.open_quote() {
                Some(quote) => cursor.string(quote)?,
                None => cursor.word()?.into(),
            };
            cursor.expect(after_key)?;
            Some((key, cursor.value()?))
        })?;
        Some(entries.into_iter().collect())
    }

    fn value(&mut self) -> Option<Value> {
        if let Some(quote) = self.open_quote() {
            return self.string(quote).map(Value::from);
        }
        if self.takes("{") {
            return self.entries(":", "}").map(Value::from);
        }
        for (open, close) in [("[", "]"), ("(", ")")] {
            if self.takes(open) {
                return self.list(close, Self::value).map(Value::from);
            }
        }
        match self.word()? {
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            "None" => Some(Value::Null),
            word => serde_json::from_str(word).ok(),
        }
    }

    fn open_quote(&mut self) -> Option<&'static str> {
        GEMMA_QUOTES.into_iter().chain(["\"\"\"", "'''", "\"", "'"]).find(|quote| self.takes(quote))
    }

    /// The rest of a string, after its opening quote.
    fn string(&mut self, quote: &str) -> Option<String> {
        let mut text = String::new();
        loop {
            if let Some(rest) = self.rest.strip_prefix(quote) {
                self.rest = rest;
                return Some(text);
            }
            match self.letter()? {
                '\\' if !GEMMA_QUOTES.contains(&quote) => self.unescape(&mut text)?,
                letter => text.push(letter),
            }
        }
    }

    fn letter(&mut self) -> Option<char> {
        let letter = self.rest.chars().next()?;
        self.rest = &self.rest[letter.len_utf8()..];
        Some(letter)
    }

    /// Reads what follows a backslash.
    fn unescape(&mut self, text: &mut String) -> Option<()> {
        match self.letter()? {
            'b' => text.push('\u{8}'),
            'f' => text.push('\u{c}'),
            'n' => text.push('\n'),
            'r' => text.push('\r'),
            't' => text.push('\t'),
            'x' => text.push(char::from_u32(self.hexadecimal(2)?)?),
            'U' => text.push(char::from_u32(self.hexadecimal(8)?)?),
            'u' => {
                // JSON spells a rare character as two of these.
                let mut units = vec![self.hexadecimal(4)? as u16];
                while let Some(rest) = self.rest.strip_prefix("\\u") {
                    self.rest = rest;
                    units.push(self.hexadecimal(4)? as u16);
                }
                text.push_str(&String::from_utf16(&units).ok()?);
            }
            letter @ ('\\' | '\'' | '"' | '/') => text.push(letter),
            // Python keeps an escape that it does not know, as in a regular expression.
            letter => text.extend(['\\', letter]),
        }
        Some(())
    }

    fn hexadecimal(&mut self, count: usize) -> Option<u32> {
        let (digits, rest) = self.rest.split_at_checked(count)?;
        self.rest = rest;
        u32::from_str_radix(digits, 16).ok()
    }
}
