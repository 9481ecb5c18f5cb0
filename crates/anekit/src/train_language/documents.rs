//! Turns a data file into tokens, a piece at a time.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use anekit_import::Tokenizer;
use anekit_mil::{Context, Error, Result, bail, ensure, invalid};
use serde_json::Value;

/// The tokenizer takes some hundred times its input in memory, so it gets this much at a time.
const PIECE: usize = 64 << 10;
const MOST_LINE_BYTES: usize = 64 << 20;
const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

type Sink<'a> = &'a mut dyn FnMut(&[u32]) -> Result<()>;

/// Reads the file once from start to end, so it may be a pipe.
pub fn tokenize(path: &Path, tokenizer: &Tokenizer, sink: Sink) -> Result<()> {
    let failed = |error| Error::file("read", path, error);
    let mut file = File::open(path).map_err(failed)?;
    let mut head = Vec::new();
    (&mut file).take(PIECE as u64).read_to_end(&mut head).map_err(failed)?;
    let head = head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&head);
    let reader = BufReader::new(Cursor::new(head).chain(file));
    let mut encoder = Encoder { tokenizer, sink };
    let read = if is_json_lines(path, head) {
        encoder.json_lines(reader)
    } else {
        encoder.text(reader, true).map(drop)
    };
    read.at(|| path.display())
}

fn is_json_lines(path: &Path, head: &[u8]) -> bool {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let first = head.trim_ascii_start().split(|&byte| byte == b'\n').next().unwrap_or_default();
    match extension.as_str() {
        "jsonl" | "ndjson" | "json" => true,
        "txt" => false,
        _ => serde_json::from_slice(first).is_ok_and(|line: Value| line.is_object()),
    }
}

struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    sink: Sink<'a>,
}

impl Encoder<'_> {
    /// Encodes one text of any length, and gives its last token.
    fn text(&mut self, mut reader: impl Read, mut add_special_tokens: bool) -> Result<Option<u32>> {
        let (mut pending, mut line, mut last) = (Vec::new(), 1, None);
        let lines_in = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == b'\n').count();
        loop {
            let room = (PIECE - pending.len()) as u64;
            (&mut reader).take(room).read_to_end(&mut pending).map_err(unreadable)?;
            if pending.is_empty() {
                return Ok(last);
            }
            let end = if pending.len() < PIECE { pending.len() } else { seam(&pending) };
            let text = str::from_utf8(&pending[..end])
                .map_err(|error| not_utf8(line + lines_in(&pending[..error.valid_up_to()])))?;
            let tokens = self.tokenizer.encode(&text.replace("\r\n", "\n"), add_special_tokens)?;
            (self.sink)(&tokens)?;
            last = tokens.last().copied().or(last);
            line += lines_in(&pending[..end]);
            add_special_tokens = false;
            pending.drain(..end);
        }
    }

    fn json_lines(&mut self, mut reader: impl BufRead) -> Result<()> {
        let mut bytes = Vec::new();
        for number in 1.. {
            bytes.clear();
            let limit = MOST_LINE_BYTES as u64 + 1;
            if (&mut reader).take(limit).read_until(b'\n', &mut bytes).map_err(unreadable)? == 0 {
                break;
            }
            ensure!(
                bytes.len() <= MOST_LINE_BYTES,
                "line {number} is over {} MiB; write one document on each line",
                MOST_LINE_BYTES >> 20
            );
            let line = str::from_utf8(&bytes).map_err(|_| not_utf8(number))?.trim_end();
            if !line.is_empty() {
                self.document(line).at(|| format!("line {number}"))?;
            }
        }
        Ok(())
    }

    fn document(&mut self, line: &str) -> Result<()> {
        let document: Value = serde_json::from_str(line).map_err(|error| {
            invalid!("not valid JSON at column {}; write one whole object on each line", error.column())
        })?;
        let last = match (&document["text"], &document["messages"]) {
            (Value::String(text), Value::Null) => self.text(text.as_bytes(), true)?,
            (Value::Null, Value::Array(messages)) if !messages.is_empty() => {
                let turns = messages.iter().map(turn).collect::<Result<Vec<_>>>()?;
                // The template writes the special tokens, and ends each turn itself.
                return self.text(self.tokenizer.render_conversation(&turns)?.as_bytes(), false).map(drop);
            }
            _ => bail!("write an object with either a string `text` or a non-empty list `messages`"),
        };
        match self.tokenizer.end_token() {
            Some(end) if last.is_some_and(|last| last != end) => (self.sink)(&[end]),
            _ => Ok(()),
        }
    }
}

fn turn(message: &Value) -> Result<(&str, &str)> {
    let (Some(role), Some(content)) = (message["role"].as_str(), message["content"].as_str()) else {
        bail!("give each message a string `role` and a string `content`");
    };
    let mut fields = message.as_object().into_iter().flatten();
    match fields.find(|(key, value)| !matches!(key.as_str(), "role" | "content") && !value.is_null()) {
        Some((key, _)) => bail!("a message has the field {key:?}, which is not supported; remove it"),
        None => Ok((role, content)),
    }
}

/// Where to end a full piece: if possible where tokenizers split anyway, and never inside a letter or a CRLF.
fn seam(bytes: &[u8]) -> usize {
    let last = |fits: &dyn Fn(usize) -> bool| (bytes.len() / 2..bytes.len()).rev().find(|&at| fits(at));
    let is_visible = |at: usize| !bytes[at].is_ascii_whitespace();
    last(&|at| {
        bytes[at - 1] == b'\n' && is_visible(at) && is_visible(at - 2 - usize::from(bytes[at - 2] == b'\r'))
    })
    .or_else(|| last(&|at| bytes[at] == b' ' && is_visible(at - 1)))
    .or_else(|| last(&|at| bytes[at] & 0xC0 != 0x80 && bytes[at - 1..=at] != *b"\r\n"))
    .unwrap_or(bytes.len())
}

fn not_utf8(line: usize) -> Error {
    invalid!("line {line} is not valid UTF-8; save the file as UTF-8 text")
}

fn unreadable(error: io::Error) -> Error {
    Error::system(format!("cannot read on: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokenizer() -> Tokenizer {
        Tokenizer::load(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/models/llama"))
            .unwrap()
    }

    fn tokens(name: &str, content: impl AsRef<[u8]>) -> Result<Vec<u32>> {
        let scratch = tempfile::tempdir().unwrap();
        std::fs::write(scratch.path().join(name), content).unwrap();
        let mut all = Vec::new();
        tokenize(&scratch.path().join(name), &tokenizer(), &mut |tokens| {
            all.extend(tokens);
            Ok(())
        })?;
        Ok(all)
    }

    #[test]
    fn pieces_give_the_tokens_of_the_whole() {
        for unit in ["one line\n", "two words ", "語", "\n"] {
            let text = unit.repeat(2 * PIECE / unit.len() + 5);
            let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
            assert!(
                tokens("a.txt", windows).unwrap() == tokenizer().encode(&text, true).unwrap(),
                "{unit:?}"
            );
        }
    }

    #[test]
    fn a_bad_byte_in_a_later_piece_has_its_line() {
        let error = tokens("a.txt", [b"abc\n".repeat(PIECE / 2), b"\xff".to_vec()].concat()).unwrap_err();
        assert!(error.to_string().contains(&format!("line {} is not valid UTF-8", PIECE / 2 + 1)), "{error}");
    }

    #[test]
    fn documents_are_ended_and_conversations_rendered() {
        let lines = "\u{feff}{\"text\": \"a\", \"id\": 7}\r\n\r\n{\"messages\": [{\"role\": \"a\", \"content\": \"b\"}]}";
        // In the fixture, `a` is 64 and a line feed is 198; 259 begins a turn and 258 ends it.
        for name in ["a.jsonl", "piped"] {
            assert_eq!(tokens(name, lines).unwrap(), [64, 258, 259, 64, 198, 65, 258, 198]);
        }
    }
}
