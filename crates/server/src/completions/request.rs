//! What a completion request asks for.

use anekit::{GenerateOptions, Message, Prompt};
use serde_json::{Value, json};

use crate::fields::Fields;
use crate::reply::Reply;

/// Prompts times `n`.
const MAX_CHOICES: usize = 128;
const MAX_STOPS: usize = 16;
const MAX_TOKENS: usize = i32::MAX as usize;
/// OpenAI's default for a plain completion. A chat goes on to the end of the context.
const COMPLETION_TOKENS: usize = 16;

pub struct CompletionRequest {
    pub is_chat: bool,
    /// Each prompt, and the text to put before its answer.
    pub prompts: Vec<(Prompt, String)>,
    pub answers_each: usize,
    pub options: GenerateOptions,
    pub seed: Option<u64>,
    pub is_streamed: bool,
    pub streams_usage: bool,
}

impl CompletionRequest {
    pub fn chat(mut fields: Fields) -> Reply<Self> {
        let list =
            fields.get("messages", "a list", |value| serde_json::from_value::<Vec<Value>>(value).ok())?;
        let list = list
            .filter(|list| !list.is_empty())
            .ok_or_else(|| fields.refuse("messages", "must hold at least one message"))?;
        let messages = list
            .into_iter()
            .enumerate()
            .map(|(index, value)| message(Fields::of(&format!("messages[{index}]"), value)?));
        let prompt = Prompt::chat(messages.collect::<Reply<Vec<_>>>()?);
        fields.unused("tools", &[json!([])])?;
        fields.unused("tool_choice", &[json!("none"), json!("auto")])?;
        fields.unused("parallel_tool_calls", &[json!(true), json!(false)])?;
        fields.unused("response_format", &[json!({"type": "text"})])?;
        fields.unused("modalities", &[json!(["text"])])?;
        fields.unused("top_logprobs", &[json!(0)])?;
        let most = fields.count("max_completion_tokens", 1..=MAX_TOKENS)?;
        Self::new(fields, true, vec![(prompt, String::new())], most.unwrap_or(MAX_TOKENS))
    }

    pub fn text(mut fields: Fields) -> Reply<Self> {
        let texts = fields.texts("prompt", MAX_CHOICES)?;
        let echo = fields.flag("echo")?;
        if texts.is_empty() {
            return Err(fields.refuse("prompt", "must hold at least one text"));
        }
        fields.unused("best_of", &[json!(1)])?;
        fields.unused("suffix", &[json!("")])?;
        let prompts =
            texts.into_iter().map(|text| (Prompt::raw(&text), if echo { text } else { String::new() }));
        Self::new(fields, false, prompts.collect(), COMPLETION_TOKENS)
    }

    fn new(
        mut fields: Fields,
        is_chat: bool,
        prompts: Vec<(Prompt, String)>,
        max_tokens: usize,
    ) -> Reply<Self> {
        fields.unused("logprobs", &[json!(false)])?;
        fields.unused("logit_bias", &[json!({})])?;
        // A plain completion may ask for no tokens, to have its prompt echoed.
        let fewest = if is_chat { 1 } else { 0 };
        let max_tokens = fields.count("max_tokens", fewest..=MAX_TOKENS)?.unwrap_or(max_tokens);
        let options = sampling(&mut fields)?.max_tokens(max_tokens);

        let mut streams_usage = false;
        if let Some(object) = fields.take("stream_options") {
            let mut stream_options = Fields::of("stream_options", object)?;
            streams_usage = stream_options.flag("include_usage")?;
            stream_options.unused("include_obfuscation", &[json!(false)])?;
            stream_options.finish()?;
        }
        let request = Self {
            is_chat,
            answers_each: fields.count("n", 1..=MAX_CHOICES / prompts.len())?.unwrap_or(1),
            prompts,
            options,
            seed: fields.get("seed", "a whole number", |seed| {
                seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned))
            })?,
            is_streamed: fields.flag("stream")?,
            streams_usage,
        };
        fields.finish()?;
        Ok(request)
    }
}

fn sampling(fields: &mut Fields) -> Reply<GenerateOptions> {
    let mut options = GenerateOptions::new().ignore_eos(fields.flag("ignore_eos")?);
    let presence = fields.number("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0);
    let frequency = fields.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0);
    options = options.penalties(presence, frequency);
    if let Some(temperature) = fields.number("temperature", 0.0..=2.0)? {
        options = options.temperature(temperature);
    }
    if let Some(top_p) = fields.number("top_p", 0.0..=1.0)? {
        options = options.top_p(top_p);
    }
    if let Some(top_k) = fields.count("top_k", 0..=MAX_TOKENS)? {
        options = options.top_k(top_k);
    }
    for stop in fields.texts("stop", MAX_STOPS)? {
        options = options.stop(stop);
    }
    Ok(options)
}

fn message(mut fields: Fields) -> Reply<Message> {
    let role = match fields.text("role")?.as_deref() {
        Some("system" | "developer") => "system",
        Some("user") => "user",
        Some("assistant") => "assistant",
        _ => return Err(fields.refuse("role", "must be system, developer, user or assistant")),
    };
    let content = fields.get("content", "a string, or a list of text parts", content_text)?;
    let content = content.ok_or_else(|| fields.refuse("content", "is missing"))?;
    // A client that sends our own answer back may fill these in.
    fields.unused("tool_calls", &[json!([])])?;
    fields.unused("annotations", &[json!([])])?;
    fields.finish()?;
    Ok(Message::new(role, content))
}

fn content_text(content: Value) -> Option<String> {
    if let Value::String(text) = content {
        return Some(text);
    }
    let mut texts = Vec::new();
    for part in content.as_array()? {
        if part["type"] != "text" {
            return None;
        }
        texts.push(part["text"].as_str()?);
    }
    Some(texts.join("\n"))
}
