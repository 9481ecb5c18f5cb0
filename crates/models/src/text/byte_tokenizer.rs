//! A tokenizer that needs no training: each byte is its own token.

use serde_json::{Map, Value, json};

use super::{TOKENIZER_CONFIG_FILE, TOKENIZER_FILE};

const END: &str = "<|endoftext|>";
const CHAT_TEMPLATE: &str = "{% for message in messages %}{{ message['role'] + ': ' + message['content'] }}\
    {{ eos_token if message['role'] == 'assistant' else '\\n' }}{% endfor %}\
    {% if add_generation_prompt %}{{ 'assistant: ' }}{% endif %}";

/// The files of a tokenizer whose ids are the values of bytes, with 256 to end a text.
pub fn byte_tokenizer_files() -> Vec<(String, Vec<u8>)> {
    byte_tokenizer_with(&[])
}

/// The same, with more special tokens after that one.
pub fn byte_tokenizer_with(special_tokens: &[&str]) -> Vec<(String, Vec<u8>)> {
    // GPT-2's spelling of bytes: printable ones stand for themselves, and the rest count on from U+0100.
    let mut spare = '\u{100}'..;
    let spelling = |byte: u8| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => Some(char::from(byte)),
        _ => spare.next(),
    };
    let letters = (0..=u8::MAX).filter_map(spelling).map(String::from);
    let vocabulary: Map<_, _> = letters.chain([END.into()]).zip((0..).map(|id: u32| id.into())).collect();
    let level =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let added = |(content, id): (&&str, u32)| {
        json!({
            "id": id,
            "content": content,
            "single_word": false,
            "lstrip": false,
            "rstrip": false,
            "normalized": false,
            "special": true,
        })
    };
    let added_tokens: Vec<_> = [END].iter().chain(special_tokens).zip(256..).map(added).collect();
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": added_tokens,
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    });
    let config = json!({
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END,
        "clean_up_tokenization_spaces": false,
        "model_input_names": ["input_ids", "attention_mask"],
        "chat_template": CHAT_TEMPLATE,
    });
    let file = |name: &str, content: Value| (name.into(), format!("{content:#}\n").into());
    vec![file(TOKENIZER_FILE, tokenizer), file(TOKENIZER_CONFIG_FILE, config)]
}
