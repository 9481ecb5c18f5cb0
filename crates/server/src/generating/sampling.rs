//! The fields that steer the choice of tokens, which all of a language model's routes take.

use anekit::GenerateOptions;
use serde_json::{Value, json};

use crate::fields::Fields;
use crate::reply::Reply;

pub const MAX_TOKENS: usize = i32::MAX as usize;
pub const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOPS: usize = 16;
/// Other servers' settings, each with the value that turns it off. Clients that were written for those send them.
const OFF: [(&str, u8); 6] = [
    ("best_of", 1),
    ("length_penalty", 1),
    ("min_tokens", 0),
    ("mirostat", 0),
    ("repeat_penalty", 1),
    ("typical_p", 1),
];

pub fn options(fields: &mut Fields) -> Reply<GenerateOptions> {
    for (name, off) in OFF {
        fields.unused(name, &[json!(off), json!(f64::from(off))])?;
    }
    let mut options = GenerateOptions::new().ignore_eos(fields.flag("ignore_eos")?);
    let presence = fields.number("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0);
    let frequency = fields.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0);
    options = options.penalties(presence, frequency);
    if let Some(penalty) = fields.number("repetition_penalty", 0.01..=100.0)? {
        options = options.repetition_penalty(penalty);
    }
    if let Some(temperature) = fields.number("temperature", 0.0..=2.0)? {
        options = options.temperature(temperature);
    }
    if let Some(top_p) = fields.number("top_p", 0.0..=1.0)? {
        options = options.top_p(top_p);
    }
    if let Some(min_p) = fields.number("min_p", 0.0..=1.0)? {
        options = options.min_p(min_p);
    }
    if let Some(top_k) = fields.get("top_k", "a whole number, or 0 or -1 for all", top_k)? {
        options = options.top_k(top_k);
    }
    let expected = "an object with token ids as its keys, and numbers from -100 to 100";
    for (token, bias) in fields.get("logit_bias", expected, biases)?.unwrap_or_default() {
        options = options.logit_bias(token, bias);
    }
    for stop in fields.texts("stop", MAX_STOPS)? {
        options = options.stop(stop);
    }
    Ok(options)
}

pub fn seed(fields: &mut Fields) -> Reply<Option<u64>> {
    fields.get("seed", "a whole number", |seed| seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned)))
}

/// Whether a stream is to end with the counts of tokens.
pub fn streams_usage(fields: &mut Fields) -> Reply<bool> {
    let Some(mut options) = fields.object("stream_options")? else { return Ok(false) };
    let streams_usage = options.flag("include_usage")?;
    options.finish()?;
    Ok(streams_usage)
}

fn top_k(count: Value) -> Option<usize> {
    if count == -1 { Some(0) } else { count.as_u64()?.try_into().ok() }
}

fn biases(object: Value) -> Option<Vec<(u32, f32)>> {
    let entry = |(token, bias): (&String, &Value)| {
        let bias = bias.as_f64().filter(|bias| bias.abs() <= 100.0)?;
        Some((token.parse().ok()?, bias as f32))
    };
    object.as_object()?.iter().map(entry).collect()
}
