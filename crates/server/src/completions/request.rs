//! What a completion request asks for.

use anekit::{GenerateOptions, Message, Prompt, ToolCall};
use serde_json::{Value, json};

use super::response::{Completion, Wishes};
use crate::fields::Fields;
use crate::generating::sampling::{self, MAX_TOKENS, MAX_TOP_LOGPROBS};
use crate::generating::{Echo, Request, Served, conversation};
use crate::reply::Reply;

/// Prompts times `n`.
const MAX_CHOICES: usize = 128;
/// OpenAI's default for a plain completion. A chat goes on to the end of the context.
const COMPLETION_TOKENS: usize = 16;

pub fn chat(mut fields: Fields, served: &Served) -> Reply<(Request, Completion)> {
    let messages: Vec<_> = fields.objects("messages")?.into_iter().map(message).collect::<Reply<_>>()?;
    if messages.is_empty() {
        return Err(fields.refuse("messages", "must hold at least one message"));
    }
    let prompt = conversation::with_tools(Prompt::chat(messages), &mut fields)?;
    let effort = conversation::effort(&mut fields, "reasoning_effort")?;
    let prompt = conversation::with_variables(prompt, effort, &mut fields, served)?;
    fields.unused("modalities", &[json!(["text"])])?;
    fields.unused("verbosity", &[json!("medium")])?;
    fields.unused("functions", &[json!([])])?;
    fields.unused("function_call", &[json!("none"), json!("auto")])?;

    let newer = fields.count("max_completion_tokens", 1..=MAX_TOKENS)?;
    let max_tokens = fields.count("max_tokens", 1..=MAX_TOKENS)?.or(newer).unwrap_or(MAX_TOKENS);
    let mut options = options(&mut fields)?.max_tokens(max_tokens).separate_reasoning(true);
    let has_logprobs = fields.flag("logprobs")?;
    let top = fields.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    if has_logprobs {
        options = options.logprobs(top);
    } else if top > 0 {
        return Err(fields.refuse("top_logprobs", "needs `logprobs: true`"));
    }

    let request = request(&mut fields, "messages", vec![prompt], options)?;
    let wishes = Wishes { is_chat: true, has_logprobs, scores_prompt: false };
    finish(fields, request, wishes, served)
}

pub fn text(mut fields: Fields, served: &Served) -> Reply<(Request, Completion)> {
    let expected = format!("a text or a list of token ids, or a list of at most {MAX_CHOICES} of either");
    let given = fields.get("prompt", &expected, prompts)?.unwrap_or_default();
    if given.is_empty() {
        return Err(fields.refuse("prompt", "must hold at least one text"));
    }
    let prompts = given.iter().map(|prompt| match prompt {
        Echo::Text(text) => Prompt::raw(text),
        Echo::Ids(ids) => Prompt::ids(ids.clone()),
    });
    let echoes = fields.flag("echo")?;
    fields.unused("suffix", &[json!("")])?;

    // It may ask for no tokens, to have its prompt echoed or scored.
    let max_tokens = fields.count("max_tokens", 0..=MAX_TOKENS)?.unwrap_or(COMPLETION_TOKENS);
    let mut options = options(&mut fields)?.max_tokens(max_tokens);
    let top = match fields.peek("logprobs") {
        Value::Bool(_) => fields.flag("logprobs")?.then_some(0),
        _ => fields.count("logprobs", 0..=MAX_TOP_LOGPROBS)?,
    };
    if let Some(top) = top {
        options = options.logprobs(top);
        if echoes {
            options = options.prompt_logprobs(top);
        }
    }

    let mut request = request(&mut fields, "prompt", prompts.collect(), options)?;
    if echoes {
        request.echoes = given;
    }
    let wishes =
        Wishes { is_chat: false, has_logprobs: top.is_some(), scores_prompt: echoes && top.is_some() };
    finish(fields, request, wishes, served)
}

fn options(fields: &mut Fields) -> Reply<GenerateOptions> {
    let options = sampling::options(fields)?;
    Ok(match conversation::schema(fields, "response_format")? {
        Some(schema) => options.schema(schema),
        None => options,
    })
}

fn request(
    fields: &mut Fields,
    field: &'static str,
    prompts: Vec<Prompt>,
    options: GenerateOptions,
) -> Reply<Request> {
    Ok(Request {
        field,
        answers_each: fields.count("n", 1..=MAX_CHOICES / prompts.len())?.unwrap_or(1),
        prompts,
        echoes: Vec::new(),
        options,
        seed: sampling::seed(fields)?,
        is_streamed: fields.flag("stream")?,
    })
}

fn finish(
    mut fields: Fields,
    request: Request,
    wishes: Wishes,
    served: &Served,
) -> Reply<(Request, Completion)> {
    let streams_usage = sampling::streams_usage(&mut fields)?;
    fields.finish()?;
    let completion = Completion::new(&served.model, wishes, request.is_streamed, streams_usage);
    Ok((request, completion))
}

fn prompts(given: Value) -> Option<Vec<Echo>> {
    let one = |prompt: Value| match prompt {
        Value::String(text) => Some(Echo::Text(text)),
        ids => serde_json::from_value(ids).ok().map(Echo::Ids),
    };
    match given {
        Value::Array(list) if !list.first().is_some_and(Value::is_number) => {
            if list.len() > MAX_CHOICES {
                None
            } else {
                list.into_iter().map(one).collect()
            }
        }
        single => Some(vec![one(single)?]),
    }
}

fn message(mut fields: Fields) -> Reply<Message> {
    let mut message = Message::new(conversation::role(&mut fields)?, "");
    message.name = fields.text("name")?;
    let mut content = conversation::content(&mut fields, "content")?;
    if message.role == "assistant" {
        message.tool_calls =
            fields.objects("tool_calls")?.into_iter().map(tool_call).collect::<Reply<_>>()?;
        message.reasoning = fields.text("reasoning_content")?.or(fields.text("reasoning")?);
        content = content.or(fields.text("refusal")?);
        if !message.tool_calls.is_empty() || message.reasoning.is_some() {
            content.get_or_insert_default();
        }
    }
    if message.role == "tool" {
        message.tool_call_id = Some(fields.required_text("tool_call_id")?);
    }
    message.content = content.ok_or_else(|| fields.refuse("content", "is missing"))?;
    // A client that sends an answer back may fill these in.
    fields.unused("tool_calls", &[json!([])])?;
    fields.ignore(&["annotations", "id", "parsed", "provider_specific_fields", "status", "timestamp"]);
    fields.finish()?;
    Ok(message)
}

fn tool_call(mut fields: Fields) -> Reply<ToolCall> {
    let mut function = fields.required_object("function")?;
    let arguments = match function.take("arguments") {
        Some(Value::String(json)) => json,
        Some(object) => object.to_string(),
        None => String::new(),
    };
    let call = ToolCall::new(fields.required_text("id")?, function.required_text("name")?, arguments);
    function.ignore(&["parsed_arguments"]);
    function.finish()?;
    fields.unused("type", &[json!("function")])?;
    fields.ignore(&["index"]);
    fields.finish()?;
    Ok(call)
}
