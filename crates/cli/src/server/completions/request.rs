//! What a completion request asks for.

use anekit::{GenerateOptions, Message, Prompt};
use serde_json::{Value, json};

use crate::server::fields::Fields;
use crate::server::reply::Reply;
use crate::settings::given;

/// Prompts times `n`.
const MOST_CHOICES: usize = 128;
const MOST_STOPS: usize = 16;
const MOST_TOKENS: usize = i32::MAX as usize;
/// OpenAI's default for a plain completion. A chat goes on to the end of the context.
const COMPLETION_TOKENS: usize = 16;

pub struct Asked {
    pub is_chat: bool,
    /// Each prompt, and the text to put before its answer.
    pub prompts: Vec<(Prompt, String)>,
    pub answers_each: usize,
    pub options: GenerateOptions,
    pub seed: Option<u64>,
    pub is_streamed: bool,
    pub streams_usage: bool,
}

impl Asked {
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
        let most = fields.count("max_completion_tokens", 1..=MOST_TOKENS)?;
        Self::new(fields, true, vec![(prompt, String::new())], most.unwrap_or(MOST_TOKENS))
    }

    pub fn text(mut fields: Fields) -> Reply<Self> {
        let (texts, echo) = (fields.texts("prompt", MOST_CHOICES)?, fields.flag("echo")?);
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
        let max_tokens =
            fields.count("max_tokens", usize::from(is_chat)..=MOST_TOKENS)?.unwrap_or(max_tokens);
        let [presence, frequency] =
            ["presence_penalty", "frequency_penalty"].map(|name| fields.number(name, -2.0..=2.0));
        let mut options =
            GenerateOptions::new().max_tokens(max_tokens).ignore_eos(fields.flag("ignore_eos")?);
        options = options.penalties(presence?.unwrap_or(0.0), frequency?.unwrap_or(0.0));
        options = given(options, fields.number("temperature", 0.0..=2.0)?, GenerateOptions::temperature);
        options = given(options, fields.number("top_p", 0.0..=1.0)?, GenerateOptions::top_p);
        options = given(options, fields.count("top_k", 0..=MOST_TOKENS)?, GenerateOptions::top_k);
        options = fields.texts("stop", MOST_STOPS)?.into_iter().fold(options, GenerateOptions::stop);

        let mut streams_usage = false;
        if let Some(object) = fields.take("stream_options") {
            let mut stream_options = Fields::of("stream_options", object)?;
            streams_usage = stream_options.flag("include_usage")?;
            stream_options.unused("include_obfuscation", &[json!(false)])?;
            stream_options.finish()?;
        }
        let asked = Self {
            is_chat,
            answers_each: fields.count("n", 1..=MOST_CHOICES / prompts.len())?.unwrap_or(1),
            prompts,
            options,
            seed: fields.get("seed", "a whole number", |seed| {
                seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned))
            })?,
            is_streamed: fields.flag("stream")?,
            streams_usage,
        };
        fields.finish().and(Ok(asked))
    }
}

fn message(mut fields: Fields) -> Reply<Message> {
    let role = match fields.text("role")?.as_deref() {
        Some("system" | "developer") => "system",
        Some("user") => "user",
        Some("assistant") => "assistant",
        _ => return Err(fields.refuse("role", "must be system, developer, user or assistant")),
    };
    let part = |part: &Value| part["text"].as_str().filter(|_| part["type"] == "text").map(String::from);
    let content = fields.get("content", "a string, or a list of text parts", |content| match content {
        Value::String(text) => Some(text),
        parts => Some(parts.as_array()?.iter().map(part).collect::<Option<Vec<_>>>()?.join("\n")),
    })?;
    let content = content.ok_or_else(|| fields.refuse("content", "is missing"))?;
    // A client that sends our own answer back may fill these in.
    ["tool_calls", "annotations"].iter().try_for_each(|name| fields.unused(name, &[json!([])]))?;
    fields.finish().and(Ok(Message::new(role, content)))
}
