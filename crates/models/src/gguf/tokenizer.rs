//! A GGUF file's vocabulary as a `tokenizer.json` that gives llama.cpp's tokens, with the settings around it.
//!
//! The file only names how text is split into words. The patterns for each name are those of the models' own tokenizers.

use std::collections::HashMap;

use anekit_mil::{Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::Model;
use crate::json::Keys;
use crate::text::{GENERATION_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE};

const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
/// A longer piece gets no merges, which bounds the work of finding them.
const LONGEST_PIECE: usize = 256;

/// Control tokens that end an answer. Many files name only one of their model's.
#[rustfmt::skip]
const ENDS: &[&str] = &[
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<end_of_turn>", "<eos>", "<turn|>",
];

struct Vocabulary {
    tokens: Vec<String>,
    kinds: Vec<i32>,
}

impl Vocabulary {
    fn read(model: &Model) -> Result<Self> {
        let tokens: Vec<String> = model.require("tokenizer.ggml.tokens")?;
        let kinds = model.get("tokenizer.ggml.token_type")?.unwrap_or(vec![NORMAL; tokens.len()]);
        ensure!(kinds.len() == tokens.len(), "`tokenizer.ggml.token_type` is not given for each token");
        Ok(Self { tokens, kinds })
    }

    /// The id and the text of the token with a role, such as `bos`.
    fn role(&self, model: &Model, role: &str) -> Result<Option<(usize, &str)>> {
        // Some converters write -1 for none, as either type.
        let id = model.get::<i64>(&format!("tokenizer.ggml.{role}_token_id"))?;
        Ok(id.and_then(|id| Some((id as usize, self.tokens.get(id as usize)?.as_str()))))
    }
}

pub fn files(model: &Model) -> Result<Vec<(&'static str, Vec<u8>)>> {
    let vocabulary = Vocabulary::read(model)?;
    let mut config = json!({"tokenizer_class": "PreTrainedTokenizerFast"});
    for (role, key) in
        [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")]
    {
        if let Some((_, text)) = vocabulary.role(model, role)? {
            config[key] = text.into();
        }
    }
    if let Some(template) = model.get::<String>("tokenizer.chat_template")? {
        config["chat_template"] = template.into();
    }
    Ok(vec![
        (TOKENIZER_FILE, tokenizer(model, &vocabulary)?.to_string().into()),
        (TOKENIZER_CONFIG_FILE, format!("{config:#}\n").into()),
        (GENERATION_FILE, format!("{:#}\n", Value::from(generation_settings(model)?.0)).into()),
    ])
}

pub fn generation_settings(model: &Model) -> Result<Keys> {
    let vocabulary = Vocabulary::read(model)?;
    let mut ends = Vec::new();
    for role in ["eos", "eot", "eom"] {
        ends.extend(vocabulary.role(model, role)?.map(|(id, _)| id));
    }
    let is_end =
        |&id: &usize| vocabulary.kinds[id] != NORMAL && ENDS.contains(&vocabulary.tokens[id].as_str());
    ends.extend((0..vocabulary.tokens.len()).filter(is_end));
    ends.sort();
    ends.dedup();
    let mut settings = Map::from_iter([("eos_token_id".into(), ends.into())]);
    let names = [("temp", "temperature"), ("top_k", "top_k"), ("top_p", "top_p"), ("min_p", "min_p")];
    for (from, to) in names {
        if let Some(value) = model.file.value(&format!("general.sampling.{from}")) {
            settings.extend([(to.into(), value), ("do_sample".into(), true.into())]);
        }
    }
    settings.extend(
        model.file.value("general.sampling.penalty_repeat").map(|value| ("repetition_penalty".into(), value)),
    );
    Ok(Keys(settings))
}

fn tokenizer(model: &Model, vocabulary: &Vocabulary) -> Result<Value> {
    let mut ids = Map::new();
    for (id, token) in vocabulary.tokens.iter().enumerate() {
        ids.insert(token.clone(), id.into());
    }
    let kind: String = model.require("tokenizer.ggml.model")?;
    let (mut tokenizer, merges, starts_with_bos) = match kind.as_str() {
        "gpt2" => {
            let splitting =
                Splitting::named(&model.get::<String>("tokenizer.ggml.pre")?.unwrap_or("default".into()))?;
            (splitting.byte_level(), listed_merges(model, &ids)?, splitting.is_like_llama_3)
        }
        "llama" => (
            sentence_piece(model, model.require::<String>("general.architecture")? != "gemma3")?,
            merges_by_score(model, vocabulary)?,
            true,
        ),
        "gemma4" => (sentence_piece(model, false)?, listed_merges(model, &ids)?, true),
        other => bail!(
            "the tokenizer {other:?} is not supported; use a model whose tokenizer is gpt2, llama or gemma4"
        ),
    };
    tokenizer["added_tokens"] = added_tokens(model, vocabulary)?.into();
    if model.get("tokenizer.ggml.add_bos_token")?.unwrap_or(starts_with_bos)
        && let Some((id, text)) = vocabulary.role(model, "bos")?
    {
        let pieces =
            json!([{"SpecialToken": {"id": text, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
        tokenizer["post_processor"] = json!({
            "type": "TemplateProcessing",
            "single": pieces,
            "pair": [pieces[0], pieces[1], {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {text: {"id": text, "ids": [id], "tokens": [text]}},
        });
    }
    tokenizer["model"]["vocab"] = ids.into();
    tokenizer["model"]["merges"] = merges.into();
    Ok(tokenizer)
}

/// The tokens that are found in text before it is split.
fn added_tokens(model: &Model, vocabulary: &Vocabulary) -> Result<Vec<Value>> {
    // Phi-3's markers take the spaces after them, which the file has no way to say.
    let name = model.get::<String>("general.name")?.unwrap_or_default().to_lowercase();
    let is_phi = name.contains("phi-3") || name.contains("phi3");
    let mut added = Vec::new();
    for (id, (text, &kind)) in vocabulary.tokens.iter().zip(&vocabulary.kinds).enumerate() {
        if matches!(kind, UNKNOWN | CONTROL | USER_DEFINED) && !text.is_empty() {
            added.push(json!({
                "id": id,
                "content": text,
                "single_word": false,
                "lstrip": false,
                "rstrip": is_phi && !["<unk>", "<s>", "<|endoftext|>"].contains(&text.as_str()),
                "normalized": false,
                "special": kind != USER_DEFINED || ENDS.contains(&text.as_str()),
            }));
        }
    }
    Ok(added)
}

/// Without those that llama.cpp could never use, and `tokenizers` would refuse.
fn listed_merges(model: &Model, ids: &Map<String, Value>) -> Result<Vec<Value>> {
    let merges: Vec<String> = model.require("tokenizer.ggml.merges")?;
    let pair = |merge: &String| {
        // A piece may itself be a space.
        let (at, _) = merge.char_indices().skip(1).find(|&(_, letter)| letter == ' ')?;
        let (left, right) = (&merge[..at], &merge[at + 1..]);
        [left, right, &format!("{left}{right}")]
            .iter()
            .all(|&piece| ids.contains_key(piece))
            .then(|| json!([left, right]))
    };
    Ok(merges.iter().filter_map(pair).collect())
}

/// SentencePiece joins the two neighbours that make the piece with the best score.
fn merges_by_score(model: &Model, vocabulary: &Vocabulary) -> Result<Vec<Value>> {
    let scores: Vec<f32> = model.require("tokenizer.ggml.scores")?;
    ensure!(scores.len() == vocabulary.tokens.len(), "`tokenizer.ggml.scores` is not given for each token");
    let pieces: HashMap<&str, f32> = vocabulary.tokens.iter().map(String::as_str).zip(scores).collect();
    let mut merges = Vec::new();
    for piece in vocabulary.tokens.iter().filter(|piece| piece.len() <= LONGEST_PIECE) {
        for (at, _) in piece.char_indices().skip(1) {
            let (left, right) = piece.split_at(at);
            if pieces.contains_key(left) && pieces.contains_key(right) {
                merges.push((pieces[piece.as_str()], left, right));
            }
        }
    }
    // Among equals it takes the leftmost, so in a run of one letter the left piece grows.
    merges.sort_by(|first, second| second.0.total_cmp(&first.0).then(second.1.len().cmp(&first.1.len())));
    Ok(merges.into_iter().map(|(_, left, right)| json!([left, right])).collect())
}

fn sentence_piece(model: &Model, starts_with_space: bool) -> Result<Value> {
    let starts_with_space = model.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(starts_with_space);
    let mut normalizers = vec![json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})];
    if starts_with_space {
        normalizers.insert(0, json!({"type": "Prepend", "prepend": "▁"}));
    }
    let decoders = json!([
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": u8::from(starts_with_space), "stop": 0},
    ]);
    Ok(json!({
        "version": "1.0",
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "byte_fallback": true},
    }))
}

/// How a byte-level tokenizer finds words.
struct Splitting {
    /// Each splits what the ones before it have left.
    patterns: Vec<String>,
    /// A word that is a token needs no merges, and text starts with the `bos` token unless the file says otherwise.
    is_like_llama_3: bool,
}

impl Splitting {
    fn named(name: &str) -> Result<Self> {
        const GPT_2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";
        const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
        const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
        const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
        const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
        const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
        let gpt_4 = |letters: &str, digits: &str| {
            vec![format!(
                r"{CONTRACTION}|{LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}"
            )]
        };
        let by_case = |ending: &str, digits: &str| {
            let words = format!("{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}");
            vec![format!(r"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}")]
        };
        let (patterns, is_like_llama_3) = match name {
            "gpt-2" | "phi-2" | "olmo" => (vec![GPT_2.into()], false),
            "smollm" | "starcoder" | "refact" => (vec![r"\p{N}".into(), GPT_2.into()], false),
            "llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "lfm2" => (gpt_4(r"\p{L}", "{1,3}"), true),
            "dbrx" | "smaug-bpe" => (gpt_4(r"\p{L}", "{1,3}"), false),
            "qwen2" | "deepseek-r1-qwen" => (gpt_4(r"\p{L}", ""), false),
            "qwen35" => (gpt_4(r"\p{L}\p{M}", ""), false),
            "gpt-4o" => (by_case(&format!("{CONTRACTION}?"), "{1,3}"), false),
            "tekken" => (by_case("", ""), true),
            "default" => bail!(
                "it does not say how text is split (`tokenizer.ggml.pre`), so its tokens would be wrong; use a newer conversion"
            ),
            _ => bail!(
                "the pre-tokenizer {name:?} is not supported; use the model that the file was converted from"
            ),
        };
        Ok(Self { patterns, is_like_llama_3 })
    }

    fn byte_level(&self) -> Value {
        let level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let steps: Vec<_> = self.patterns.iter().map(split).chain([level.clone()]).collect();
        json!({
            "version": "1.0",
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": level,
            "model": {"type": "BPE", "ignore_merges": self.is_like_llama_3},
        })
    }
}
