//! Turns a data file into tokens, a piece at a time.

use std::io::{BufRead, BufReader, Read};
use std::iter;
use std::ops::ControlFlow;
use std::path::Path;

use anekit_mil::{Error, Result, bail, ensure};
use anekit_models::files::{self, TextFile};
use anekit_models::{Chat, Tokenizer};
use serde_json::Value;

use super::answers::Example;
use super::conversation::{Conversation, Row};
use super::older_tokens;
use super::rows::{self, Layout};
use super::settings::Loss;
use crate::names::LOSS;

/// How much of a file is looked at to tell text from JSON.
const HEAD_BYTES: usize = 32 << 10;

pub type Sink<'a> = &'a mut dyn FnMut(&[u32]) -> Result<()>;
type OnPart<'a> = &'a mut dyn FnMut(Part) -> Result<()>;

/// What a file is read as. Rows are numbered from 1.
pub enum Part<'a> {
    /// With a loss on all tokens, the next of them.
    Stream(&'a [u32]),
    Example {
        row: usize,
        example: Example,
    },
    Unanswered {
        row: usize,
    },
}

/// What a file has turned out to hold.
#[derive(Default)]
pub struct Contents {
    pub loss: Loss,
    pub has_conversations: bool,
    rows: usize,
}

#[derive(Clone, Copy)]
pub struct Encoder<'a> {
    pub tokenizer: &'a Tokenizer,
    /// The tokens at which generation stops.
    pub end_tokens: &'a [u32],
    pub parses_special_tokens: bool,
    /// False to resume a run that needs [`older_tokens`].
    pub is_exact: bool,
    /// False to resume a run that showed its template only the messages.
    pub reads_tools: bool,
    /// What a template takes for the present, so that a run has the same tokens on any day.
    pub time: Option<i64>,
}

impl Encoder<'_> {
    /// Reads the file once from start to end, so it may be a pipe. Without a `loss`, its first row decides that.
    pub fn file(&self, path: &Path, loss: Option<Loss>, on_part: OnPart) -> Result<Contents> {
        let mut file = files::open(path)?;
        let mut head = Vec::new();
        let failed = |error| Error::file("read", path, error);
        (&mut file).take(HEAD_BYTES as u64).read_to_end(&mut head).map_err(failed)?;
        let is_whole = head.len() < HEAD_BYTES;
        // A fault in the text is reported when it is read in earnest.
        let start: String = TextFile::of(path, &head[..]).map_while(Result::ok).collect();
        let bytes = head.as_slice().chain(file);

        let mut contents = Contents { loss: loss.unwrap_or_default(), ..Contents::default() };
        let mut on_row = |row| self.row(&row, loss, &mut contents, on_part);
        match Layout::of(path, &start, is_whole) {
            Layout::Lines => rows::read_lines(path, TextFile::of(path, bytes), &mut on_row)?,
            Layout::Array if self.is_exact => rows::read_array(path, TextFile::of(path, bytes), &mut on_row)?,
            _ if loss == Some(Loss::Answers) => bail!(
                "{} is plain text, which has no answers; give JSON rows with `messages`, or with `prompt` and \
                 `completion`, or use {}",
                path.display(),
                LOSS.to(Loss::All)
            ),
            _ => self.text(path, bytes, &mut |tokens| on_part(Part::Stream(tokens)))?,
        }
        Ok(contents)
    }

    fn text(&self, path: &Path, bytes: impl Read, sink: Sink) -> Result<()> {
        const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";
        if self.is_exact {
            return self.exact(TextFile::of(path, bytes), sink);
        }
        let mut reader = BufReader::new(bytes);
        if reader.fill_buf().map_err(|error| Error::file("read", path, error))?.starts_with(BYTE_ORDER_MARK) {
            reader.consume(BYTE_ORDER_MARK.len());
        }
        older_tokens::encode(reader, self.tokenizer, true, sink)
    }

    fn exact(&self, text: impl Iterator<Item = Result<String>>, sink: Sink) -> Result<()> {
        // An empty text gets no first token either.
        let mut text = text.skip_while(|part| part.as_ref().is_ok_and(String::is_empty)).peekable();
        if text.peek().is_none() {
            return Ok(());
        }
        self.tokenizer
            .encode_parts(text, true, &mut |tokens| sink(tokens).map(ControlFlow::Continue))
            .map(drop)
    }

    fn row(&self, json: &Value, asked: Option<Loss>, contents: &mut Contents, on_part: OnPart) -> Result<()> {
        let mut row = Row::read(json, self.tokenizer.has_chat_template())?;
        if let Row::Messages(conversation) | Row::Completion(conversation) = &mut row {
            contents.has_conversations |= !conversation.answers.is_empty();
            if self.reads_tools {
                conversation.take_settings(json)?;
            }
        }
        contents.rows += 1;
        if asked.is_none() && matches!(row, Row::Completion(_) | Row::Continuation { .. }) {
            ensure!(
                contents.rows == 1 || contents.loss == Loss::Answers,
                "this row has a `prompt` and the first has none, so they differ in what is learnt; choose {} or {}",
                LOSS.to(Loss::Answers),
                LOSS.to(Loss::All)
            );
            contents.loss = Loss::Answers;
        }
        match contents.loss {
            Loss::All => self.all_of(row, &mut |tokens| on_part(Part::Stream(tokens))),
            Loss::Answers => self.answers_of(row, contents.rows, on_part),
        }
    }

    fn all_of(&self, row: Row, sink: Sink) -> Result<()> {
        match row {
            Row::Text(text) => self.document(text, sink),
            Row::Continuation { prompt, completion } => self.document(&format!("{prompt}{completion}"), sink),
            Row::Messages(conversation) | Row::Completion(conversation) => {
                self.conversation(conversation, sink)
            }
        }
    }

    fn answers_of(&self, row: Row, number: usize, on_part: OnPart) -> Result<()> {
        let examples = match row {
            Row::Text(_) => bail!("a row of `text` has no answer; remove it, or use {}", LOSS.to(Loss::All)),
            Row::Continuation { prompt, completion } => {
                Vec::from_iter(self.continuation(prompt, completion)?)
            }
            Row::Messages(conversation) | Row::Completion(conversation) => self.examples(&conversation)?,
        };
        if examples.is_empty() {
            return on_part(Part::Unanswered { row: number });
        }
        examples.into_iter().try_for_each(|example| on_part(Part::Example { row: number, example }))
    }

    pub(super) fn document(&self, text: &str, sink: Sink) -> Result<()> {
        let mut last = None;
        let mut remembering = |tokens: &[u32]| {
            last = tokens.last().copied().or(last);
            sink(tokens)
        };
        if self.is_exact {
            self.exact(iter::once(Ok(text.replace("\r\n", "\n"))), &mut remembering)?;
        } else {
            older_tokens::encode(text.as_bytes(), self.tokenizer, true, &mut remembering)?;
        }
        match self.tokenizer.end_token() {
            Some(end) if last.is_some_and(|last| last != end) => sink(&[end]),
            _ => Ok(()),
        }
    }

    /// The template writes the special tokens, and ends each turn itself.
    fn conversation(&self, conversation: Conversation, sink: Sink) -> Result<()> {
        if self.is_exact {
            return sink(&self.chat(&conversation, &conversation.messages, false)?);
        }
        let chat = Chat { messages: conversation.messages, parses_special_tokens: true, ..Chat::default() };
        older_tokens::encode(self.tokenizer.render_chat(chat)?.text.as_bytes(), self.tokenizer, false, sink)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PIECE: usize = 64 << 10;

    fn tokenizer() -> Tokenizer {
        Tokenizer::load(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/models/llama"))
            .unwrap()
    }

    fn tokens(name: &str, content: impl AsRef<[u8]>) -> Result<Vec<u32>> {
        let scratch = tempfile::tempdir().unwrap();
        std::fs::write(scratch.path().join(name), content).unwrap();
        let mut all = Vec::new();
        let encoder = Encoder {
            tokenizer: &tokenizer(),
            end_tokens: &[],
            parses_special_tokens: false,
            is_exact: true,
            reads_tools: true,
            time: None,
        };
        encoder.file(&scratch.path().join(name), None, &mut |part| {
            let Part::Stream(tokens) = part else { panic!("the loss is on all tokens") };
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
                tokens("a.txt", windows).unwrap() == tokenizer().encode_whole(&text, true).unwrap(),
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
        let array = "\u{feff}[\r\n {\"text\": \"a\"},\r\n {\"messages\": [{\"role\": \"a\", \"content\": \"b\"}]}\r\n]";
        let utf16: Vec<_> = lines.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for content in [lines.as_bytes(), lines.replace("\r\n", "\r").as_bytes(), array.as_bytes(), &utf16] {
            for name in ["a.jsonl", "a.json", "piped"] {
                assert_eq!(tokens(name, content).unwrap(), [64, 258, 259, 64, 198, 65, 258, 198]);
            }
        }
    }

    #[test]
    fn a_nameless_file_is_json_however_long_its_first_row_is() {
        let text = "é".repeat(HEAD_BYTES);
        let expected = [tokenizer().encode_whole(&text, true).unwrap(), vec![258]].concat();
        for content in [format!("{{\"text\": \"{text}\"}}"), format!("[{{\"text\": \"{text}\"}}]")] {
            assert!(tokens("piped", content).unwrap() == expected);
        }
        for prose in ["[1] A footnote", "{\"a\": 1} and more", "{ a brace\n}", "{\"unclosed\": 1\nthen prose"]
        {
            assert_eq!(tokens("piped", prose).unwrap(), tokenizer().encode_whole(prose, true).unwrap());
        }
    }

    #[test]
    fn a_users_special_tokens_are_text() {
        let row = r#"{"messages": [{"role": "user", "content": "<|end|>"}]}"#;
        assert_eq!(tokens("a.jsonl", row).unwrap().iter().filter(|&&token| token == 258).count(), 1);
    }
}
