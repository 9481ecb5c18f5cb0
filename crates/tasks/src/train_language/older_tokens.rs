//! How runs whose checkpoints lack `exact_tokens` turned text into tokens.
//!
//! Such a run cut its text at likely seams, which does not give every tokenizer the ids of the whole. It can only
//! be resumed on the very tokens that it began with, so nothing here may change.

use std::io::Read;

use anekit_mil::{Error, Result, invalid};
use anekit_models::Tokenizer;

use super::documents::Sink;
use crate::names::DATA;

const PIECE: usize = 64 << 10;

pub fn encode(
    mut reader: impl Read,
    tokenizer: &Tokenizer,
    mut add_special_tokens: bool,
    sink: Sink,
) -> Result<()> {
    let mut pending = Vec::new();
    loop {
        let room = (PIECE - pending.len()) as u64;
        let read = (&mut reader).take(room).read_to_end(&mut pending);
        read.map_err(|error| Error::system(format!("cannot read the data: {error}")))?;
        if pending.is_empty() {
            return Ok(());
        }
        let end = if pending.len() < PIECE { pending.len() } else { seam(&pending) };
        let text = str::from_utf8(&pending[..end]).map_err(|_| {
            invalid!("the data is not valid UTF-8; give the {DATA} that the run was started with")
        })?;
        sink(&tokenizer.encode_whole(&text.replace("\r\n", "\n"), add_special_tokens)?)?;
        add_special_tokens = false;
        pending.drain(..end);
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
