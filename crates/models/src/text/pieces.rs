//! Tokenizes a text of any length in little memory, to the ids that one call on all of it would give.
//!
//! The library takes some two hundred times its input in memory, so it gets a window at a time. No place is safe
//! to cut for every tokenizer: some add a space to each start, and some never split into words. So windows overlap,
//! and one takes over from the other at a token from which both read the overlap alike.

use std::ops::ControlFlow;

use anekit_mil::{Result, bail};

/// Both sizes are multiples of 3 and of 256, so that a long run of one character mostly stays in step.
const WINDOW_BYTES: usize = 48 << 10;
const OVERLAP_BYTES: usize = 3 << 10;
/// How many starts of the next window are tried. It is more than any token has characters.
const MOST_STARTS: usize = 512;
/// What a start in the middle of a text adds by itself: a space, and the rest of a word.
const START_TOKENS: usize = 2;

pub type Sink<'a> = &'a mut dyn FnMut(&[u32]) -> Result<ControlFlow<()>>;

/// Gives `sink` the ids of the joined `parts`, until they end or it breaks.
pub fn encode(
    parts: impl Iterator<Item = Result<impl AsRef<str>>>,
    encode_window: impl Fn(&str) -> Result<Vec<u32>>,
    sink: Sink,
) -> Result<ControlFlow<()>> {
    let mut window = String::new();
    // How many of the window's first ids the window before has answered for.
    let mut covered = 0;
    for part in parts {
        let part = part?;
        let mut rest = part.as_ref();
        while window.len() + rest.len() > WINDOW_BYTES {
            let (taken, later) = rest.split_at(rest.floor_char_boundary(WINDOW_BYTES - window.len()));
            window += taken;
            rest = later;
            let ids = encode_window(&window)?;
            let next = next_window(&window, &ids, &encode_window)?;
            if sink(ids.get(covered..ids.len() - next.shared).unwrap_or_default())?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
            window.drain(..next.start);
            covered = next.covered;
        }
        window += rest;
    }
    sink(encode_window(&window)?.get(covered..).unwrap_or_default())
}

struct NextWindow {
    /// Its first byte, in the window before.
    start: usize,
    /// How many of its first ids come of its starting in the middle of the text.
    covered: usize,
    /// How many ids after those are also the last of the window before. More text may still change them.
    shared: usize,
}

fn next_window(
    window: &str,
    ids: &[u32],
    encode_window: impl Fn(&str) -> Result<Vec<u32>>,
) -> Result<NextWindow> {
    let starts = (WINDOW_BYTES - OVERLAP_BYTES..window.len()).filter(|&start| window.is_char_boundary(start));
    for start in starts.take(MOST_STARTS) {
        let overlap = encode_window(&window[start..])?;
        let shared =
            overlap.iter().rev().zip(ids.iter().rev()).take_while(|(ours, theirs)| ours == theirs).count();
        let covered = overlap.len() - shared;
        // The handover must be well before the end, where the next window will see what this one could not.
        // An overlap that yields next to nothing, such as blank space, has only the tokens of its start to cover.
        if covered <= shared.max(START_TOKENS) {
            return Ok(NextWindow { start, covered, shared });
        }
    }
    bail!(
        "the tokenizer cannot take this text in pieces, since its tokens depend on text over {} KiB away; break \
         up its longest run without a space",
        OVERLAP_BYTES >> 10
    )
}
