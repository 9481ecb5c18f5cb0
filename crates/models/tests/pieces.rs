//! Tokenizing in pieces, against one call of the library on the whole text.

use std::fs;

use anekit_models::{Tokenizer, Truncation};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};
use tempfile::TempDir;

/// Several windows' worth.
const TEXT_BYTES: usize = 150 << 10;
const LETTERS: [&str; 9] = ["a", "b", "1", "2", "=", "é", "語", "\n", "▁"];

/// Every pair of letters merges, and so do runs of up to 16.
fn merging_model(space: &str) -> Value {
    let letters = LETTERS.map(|letter| if letter == "▁" { space } else { letter }.to_string());
    let mut merges: Vec<_> = letters
        .iter()
        .flat_map(|first| letters.iter().map(|second| [first.clone(), second.clone()]))
        .collect();
    for length in [2, 4, 8] {
        merges.extend(letters.iter().map(|letter| [letter.repeat(length), letter.repeat(length)]));
    }
    let tokens = letters.iter().cloned().chain(merges.iter().map(|pair| pair.concat()));
    json!({"type": "BPE", "vocab": numbered(tokens), "merges": merges})
}

fn numbered(tokens: impl Iterator<Item = String>) -> Value {
    let special = ["<s>", "</s>", "[UNK]"].map(String::from);
    special.into_iter().chain(tokens).zip(0..).map(|(token, id)| (token, json!(id))).collect()
}

/// One of each way in which tokenizers depend on what surrounds a place.
fn tokenizers() -> Vec<(&'static str, Tokenizer)> {
    let sentencepiece = json!([
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]);
    let pattern = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let word_pieces = LETTERS.iter().flat_map(|letter| [letter.to_string(), format!("##{letter}")]);
    let kinds = [
        (
            "no words, and a space before each start",
            json!({
                "normalizer": {"type": "Sequence", "normalizers": sentencepiece},
                "model": merging_model("▁"),
            }),
        ),
        (
            "a pattern that looks ahead and counts digits",
            json!({
                "normalizer": {"type": "NFC"},
                "pre_tokenizer": {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false},
                "model": merging_model(" "),
            }),
        ),
        (
            "spaces that vanish, and long words that are one token",
            json!({
                "pre_tokenizer": {"type": "BertPreTokenizer"},
                "model": {
                    "type": "WordPiece",
                    "vocab": numbered(word_pieces),
                    "unk_token": "[UNK]",
                    "continuing_subword_prefix": "##",
                    "max_input_chars_per_word": 100,
                },
            }),
        ),
    ];
    let load = |(name, mut content): (&'static str, Value)| {
        content["post_processor"] = json!({"type": "BertProcessing", "cls": ["<s>", 0], "sep": ["</s>", 1]});
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("tokenizer.json"), content.to_string()).unwrap();
        fs::write(folder.path().join("tokenizer_config.json"), r#"{"eos_token": "</s>"}"#).unwrap();
        (name, Tokenizer::load(folder.path()).unwrap())
    };
    kinds.map(load).into()
}

/// Words and runs, some of which are longer than a window.
fn text(random: &mut impl Rng, longest_run: usize) -> String {
    let units = ["a", "b", "ab", "1", "12", "=", "e\u{301}", "語", "\n", " ", " ", " \n", "</s>"];
    let mut text = String::new();
    while text.len() < TEXT_BYTES {
        let unit = units.choose(random).unwrap();
        text += &unit.repeat(random.random_range(1..=longest_run).div_ceil(unit.len()));
    }
    text
}

#[test]
fn pieces_give_the_ids_of_the_whole() {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for (name, tokenizer) in tokenizers() {
        for longest_run in [4, 300, 70_000] {
            let text = text(&mut random, longest_run);
            let whole = tokenizer.encode_whole(&text, true).unwrap();
            let cut = text.floor_char_boundary(random.random_range(0..text.len()));
            let pieces =
                tokenizer.encode_start([Ok(&text[..cut]), Ok(&text[cut..])], true, usize::MAX).unwrap();
            assert!(pieces == whole, "{name}, with runs of up to {longest_run}");
        }
    }
}

#[test]
fn the_start_of_an_endless_text_is_tokenized() {
    for (name, tokenizer) in tokenizers() {
        let start = tokenizer.encode_start(std::iter::repeat(Ok("ab 12\n")), true, 100).unwrap();
        assert_eq!(start, tokenizer.encode_whole(&"ab 12\n".repeat(200), true).unwrap()[..100], "{name}");
    }
}

#[test]
fn a_cut_text_keeps_its_frame() {
    let (_, tokenizer) = tokenizers().remove(2);
    let id = |word| tokenizer.encode(word, false).unwrap()[0];
    let cut = |max_tokens, add_special_tokens, keeps_end| {
        tokenizer.encode_within("a b 1", Truncation { max_tokens, add_special_tokens, keeps_end }).unwrap()
    };
    assert_eq!(cut(5, true, false), (vec![0, id("a"), id("b"), id("1"), 1], false));
    assert_eq!(cut(4, true, false), (vec![0, id("a"), id("b"), 1], true));
    assert_eq!(cut(4, true, true), (vec![0, id("b"), id("1"), 1], true));
    assert_eq!(cut(2, false, false), (vec![id("a"), id("b")], true));
}
