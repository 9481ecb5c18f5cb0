//! Which keys a query sees, as one bit for each. Key `k` is bit `k % 32` of word `k / 32`.
//!
//! A mask of floats would do, but a prompt's chunk over a long cache would make it megabytes, in which every layer
//! would have to search for the few keys that count.

use std::ops::Range;

/// The keys in a word.
pub const WORD: usize = i32::BITS as usize;

pub fn show(words: &mut [i32], key: usize) {
    words[key / WORD] |= 1 << (key % WORD);
}

pub fn shows(words: &[i32], key: usize) -> bool {
    words.get(key / WORD).is_some_and(|word| word >> (key % WORD) & 1 == 1)
}

/// From the first to the last of the keys `within` that are seen. It is empty if none is.
pub fn extent(words: &[i32], within: Range<usize>) -> Range<usize> {
    let keys_of_used_words =
        |word: usize| if words[word] == 0 { 0..0 } else { word * WORD..(word + 1) * WORD };
    let used = (within.start / WORD..within.end.div_ceil(WORD).min(words.len())).flat_map(keys_of_used_words);
    let mut seen = used.filter(|&key| within.contains(&key) && shows(words, key));
    let Some(first) = seen.next() else { return 0..0 };
    first..seen.next_back().unwrap_or(first) + 1
}
