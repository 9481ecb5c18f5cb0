//! Log-probabilities in OpenAI's two forms.

use anekit::Logprob;
use serde_json::{Map, Value, json};

/// A token that is part of a character is spelt as OpenAI spells it, which also keeps such tokens apart.
fn spelling(logprob: &Logprob) -> String {
    match str::from_utf8(&logprob.bytes) {
        Ok(text) => text.into(),
        Err(_) => logprob.bytes.iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}")),
    }
}

/// An object for each token.
pub fn objects(logprobs: &[Logprob]) -> Value {
    let plain = |one: &Logprob| json!({"token": spelling(one), "logprob": one.logprob, "bytes": one.bytes});
    let with_top = |one: &Logprob| {
        let mut object = plain(one);
        object["top_logprobs"] = one.top.iter().map(plain).collect();
        object
    };
    logprobs.iter().map(with_top).collect()
}

/// The older form, which has a list for each field. `offset` counts the characters of the tokens so far.
pub fn columns(logprobs: &[Logprob], offset: &mut usize) -> Value {
    let top = |one: &Logprob| {
        let entries = one.top.iter().chain([one]).map(|token| (spelling(token), token.logprob.into()));
        if one.logprob.is_nan() { Value::Null } else { Map::from_iter(entries).into() }
    };
    let mut offsets = Vec::new();
    for one in logprobs {
        offsets.push(*offset);
        let is_continuation = |byte: u8| byte & 0xC0 == 0x80;
        *offset += one.bytes.iter().filter(|&&byte| !is_continuation(byte)).count();
    }
    json!({
        "tokens": Value::from_iter(logprobs.iter().map(spelling)),
        "token_logprobs": Value::from_iter(logprobs.iter().map(|one| one.logprob)),
        "top_logprobs": Value::from_iter(logprobs.iter().map(top)),
        "text_offset": offsets,
    })
}
