//! From text to ids, doing no more of it than the caller needs.

use std::iter;
use std::ops::ControlFlow;

use anekit_mil::{Result, invalid};
use tokenizers::{Encoding, Model, OffsetType, PreTokenizer, Token};

use super::literal::Marked;
use super::pieces::{self, Sink};
use super::tokenizer::contained;
use super::{Tokenizer, one_line};

/// The tokens that a model expects round plain text, such as a first token.
#[derive(Default)]
struct Frame {
    opening: Vec<u32>,
    closing: Vec<u32>,
}

/// What to do with a text that is too long for an encoder.
#[derive(Clone, Copy)]
pub struct Truncation {
    /// With any frame.
    pub max_tokens: usize,
    pub add_special_tokens: bool,
    /// The start of the text is dropped, and not its end.
    pub keeps_end: bool,
}

/// Two texts as a cross-encoder reads them.
pub struct Pair {
    pub ids: Vec<u32>,
    pub types: Vec<u32>,
    pub is_cut: bool,
}

impl Truncation {
    fn keep(self, ids: &[u32], count: usize) -> &[u32] {
        if self.keeps_end { &ids[ids.len() - count..] } else { &ids[..count] }
    }
}

impl Tokenizer {
    /// `add_special_tokens` adds the frame that the model expects round plain text.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        self.encode_start([Ok(text)], add_special_tokens, usize::MAX)
    }

    /// The first `count` ids of a text that comes in parts. The parts that those do not need are left unread.
    pub fn encode_start(
        &self,
        parts: impl IntoIterator<Item = Result<impl AsRef<str>>>,
        add_special_tokens: bool,
        count: usize,
    ) -> Result<Vec<u32>> {
        first_ids(count, |sink| self.encode_parts(parts, add_special_tokens, sink))
    }

    /// Gives `sink` the ids of a text that comes in parts, until they end or it breaks.
    pub fn encode_parts(
        &self,
        parts: impl IntoIterator<Item = Result<impl AsRef<str>>>,
        add_special_tokens: bool,
        sink: Sink,
    ) -> Result<ControlFlow<()>> {
        let frame = self.frame(add_special_tokens)?;
        if sink(&frame.opening)?.is_break()
            || pieces::encode(parts.into_iter(), |window| self.encode_window(window, None), sink)?.is_break()
        {
            return Ok(ControlFlow::Break(()));
        }
        sink(&frame.closing)
    }

    /// The first `count` ids of a rendered chat. Its template has written the frame.
    pub fn encode_chat(&self, chat: &Marked, count: usize) -> Result<Vec<u32>> {
        let text = iter::once(Ok(&chat.text));
        first_ids(count, |sink| pieces::encode(text, |window| self.encode_window(window, chat.mark), sink))
    }

    /// The ids that fit, in their whole frame, and whether text was cut.
    pub fn encode_within(&self, text: &str, truncation: Truncation) -> Result<(Vec<u32>, bool)> {
        let frame = self.frame(truncation.add_special_tokens)?;
        let room = truncation.max_tokens.saturating_sub(frame.opening.len() + frame.closing.len());
        let needed = if truncation.keeps_end { usize::MAX } else { room + 1 };
        let ids = self.encode_start([Ok(text)], false, needed)?;
        let kept = truncation.keep(&ids, room.min(ids.len()));
        Ok(([&frame.opening, kept, &frame.closing].concat(), ids.len() > room))
    }

    /// The unframed ids `first` and the text `second` as one pair. The longer of them is cut first.
    pub fn encode_pair(&self, first: &[u32], second: &str, truncation: Truncation) -> Result<Pair> {
        let join = |first: &[u32], second: &[u32]| {
            let [first, second] = [(first, 0), (second, 1)].map(|(ids, type_id)| encoding(ids, type_id));
            contained(|| self.inner.post_process(first, Some(second), truncation.add_special_tokens))
                .map_err(unencodable)
        };
        let room = truncation.max_tokens.saturating_sub(join(&[], &[])?.len());
        // Enough to tell whether it is cut, and which text is the longer.
        let needed = if truncation.keeps_end { usize::MAX } else { room.max(first.len()) + 1 };
        let second = self.encode_start([Ok(second)], false, needed)?;
        let [of_first, of_second] = share_room(room, [first.len(), second.len()]);
        let pair = join(truncation.keep(first, of_first), truncation.keep(&second, of_second))?;
        let is_cut = first.len() + second.len() > room;
        Ok(Pair { ids: pair.get_ids().into(), types: pair.get_type_ids().into(), is_cut })
    }

    /// One call of the library on all of `text`, which is what the pieces must equal. It takes some two hundred
    /// times the text in memory.
    pub fn encode_whole(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = contained(|| self.inner.encode_fast(text, add_special_tokens));
        Ok(encoding.map_err(unencodable)?.get_ids().to_vec())
    }

    /// The library's own steps without the frame, and with any marks dropped once special tokens are found.
    fn encode_window(&self, text: &str, mark: Option<char>) -> Result<Vec<u32>> {
        let encode = || {
            let inner = &self.inner;
            let mut splits = inner.get_added_vocabulary().extract_and_normalize(inner.get_normalizer(), text);
            if let Some(mark) = mark {
                splits.normalize(|split| {
                    split.filter(|letter| letter != mark);
                    Ok(())
                })?;
            }
            if let Some(pre_tokenizer) = inner.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut splits)?;
            }
            splits.tokenize(|split| inner.get_model().tokenize(split.get()))?;
            splits.into_encoding(None, 0, OffsetType::None)
        };
        Ok(contained(encode).map_err(unencodable)?.get_ids().to_vec())
    }

    /// Found by having the library frame one token that no vocabulary has.
    fn frame(&self, add_special_tokens: bool) -> Result<Frame> {
        const TEXT: u32 = u32::MAX;
        if !add_special_tokens {
            return Ok(Frame::default());
        }
        let text = encoding(&[TEXT], 0);
        let framed = contained(|| self.inner.post_process(text, None, true)).map_err(unencodable)?;
        let mut sides = framed.get_ids().split(|&id| id == TEXT).map(Vec::from);
        Ok(Frame { opening: sides.next().unwrap_or_default(), closing: sides.next().unwrap_or_default() })
    }
}

fn encoding(ids: &[u32], type_id: u32) -> Encoding {
    Encoding::from_tokens(ids.iter().map(|&id| Token::new(id, String::new(), (0, 0))).collect(), type_id)
}

/// How many tokens each of two texts keeps: the shorter up to half of the room, and the longer up to the rest.
fn share_room(room: usize, [first, second]: [usize; 2]) -> [usize; 2] {
    if first + second <= room {
        return [first, second];
    }
    let shorter = first.min(second).min(room / 2);
    if first > second { [room - shorter, shorter] } else { [shorter, room - shorter] }
}

fn first_ids(count: usize, encode: impl FnOnce(Sink) -> Result<ControlFlow<()>>) -> Result<Vec<u32>> {
    let mut all = Vec::new();
    let _ = encode(&mut |ids| {
        all.extend_from_slice(ids);
        Ok(if all.len() < count { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
    })?;
    all.truncate(count);
    Ok(all)
}

fn unencodable(error: tokenizers::Error) -> anekit_mil::Error {
    invalid!("the tokenizer cannot encode this text: {}", one_line(error))
}
