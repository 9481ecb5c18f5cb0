//! What a request for a response asks for.

use anekit::{GenerateOptions, Message, Prompt, ToolCall};
use serde_json::{Value, json};

use super::response::Response;
use crate::fields::Fields;
use crate::generating::sampling::{self, MAX_TOKENS, MAX_TOP_LOGPROBS};
use crate::generating::{Request, Served, conversation};
use crate::reply::Reply;

const STORES_NOTHING: &str = "this server stores nothing; send the whole conversation as `input`";

pub fn parse(mut fields: Fields, served: &Served) -> Reply<(Request, Response)> {
    let response = Response::new(&served.model, &fields);
    for name in ["previous_response_id", "conversation", "prompt"] {
        if fields.take(name).is_some() {
            let problem = format_args!("cannot be used, since {STORES_NOTHING}");
            return Err(fields.refuse(name, problem).code("unsupported_parameter"));
        }
    }
    fields.unused("background", &[json!(false)])?;
    fields.unused("context_management", &[json!([])])?;
    // With either, input that is too long is refused.
    fields.unused("truncation", &[json!("disabled"), json!("auto")])?;
    // This limits OpenAI's own tools.
    fields.ignore(&["max_tool_calls"]);

    let prompt = conversation::with_tools(Prompt::chat(messages(&mut fields)?), &mut fields)?;
    let prompt = conversation::with_variables(prompt, effort(&mut fields)?, &mut fields, served)?;
    let request = Request {
        field: "input",
        prompts: vec![prompt],
        answers_each: 1,
        echoes: Vec::new(),
        options: options(&mut fields)?,
        seed: sampling::seed(&mut fields)?,
        is_streamed: fields.flag("stream")?,
    };
    // A response always ends with its usage.
    sampling::streams_usage(&mut fields)?;
    fields.finish()?;
    Ok((request, response))
}

fn effort(fields: &mut Fields) -> Reply<Option<&'static str>> {
    let Some(mut reasoning) = fields.object("reasoning")? else { return Ok(None) };
    let effort = conversation::effort(&mut reasoning, "effort")?;
    // The thoughts come back whole, and the template decides which earlier ones the model sees.
    reasoning.ignore(&["summary", "generate_summary", "context"]);
    reasoning.finish()?;
    Ok(effort)
}

fn options(fields: &mut Fields) -> Reply<GenerateOptions> {
    let max_tokens = fields.count("max_output_tokens", 1..=MAX_TOKENS)?.unwrap_or(MAX_TOKENS);
    let mut options = sampling::options(fields)?.max_tokens(max_tokens).separate_reasoning(true);
    if let Some(mut text) = fields.object("text")? {
        if let Some(schema) = conversation::schema(&mut text, "format")? {
            options = options.schema(schema);
        }
        text.unused("verbosity", &[json!("medium")])?;
        text.finish()?;
    }
    // The other things that can be included belong to items that are never made here.
    let includes = fields.list("include")?.unwrap_or_default();
    let top = fields.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    if top > 0 || includes.contains(&json!("message.output_text.logprobs")) {
        options = options.logprobs(top);
    }
    Ok(options)
}

fn messages(fields: &mut Fields) -> Reply<Vec<Message>> {
    let mut messages = Vec::from_iter(fields.text("instructions")?.map(|text| Message::new("system", text)));
    if let Value::String(_) = fields.peek("input") {
        messages.push(Message::new("user", fields.required_text("input")?));
    }
    for item in fields.objects("input")? {
        join(&mut messages, message(item)?);
    }
    if messages.is_empty() {
        return Err(fields.refuse("input", "must be a text, or hold at least one item"));
    }
    Ok(messages)
}

/// An item as a message of its own.
fn message(mut item: Fields) -> Reply<Message> {
    let mut message = Message::new("assistant", "");
    match item.text("type")?.as_deref() {
        None | Some("message") if !item.peek("role").is_null() => {
            message.role = conversation::role(&mut item)?.into();
            let content = conversation::content(&mut item, "content")?;
            message.content = content.ok_or_else(|| item.refuse("content", "is missing"))?;
            message.name = item.text("name")?;
        }
        Some("reasoning") => {
            let summary = conversation::content(&mut item, "summary")?;
            message.reasoning = conversation::content(&mut item, "content")?.or(summary);
            // Only the server that made it can read this.
            item.ignore(&["encrypted_content"]);
        }
        Some("function_call") => {
            let id = item.required_text("call_id")?;
            let name = item.required_text("name")?;
            message.tool_calls.push(ToolCall::new(id, name, item.required_text("arguments")?));
            item.ignore(&["parsed_arguments"]);
        }
        Some("function_call_output") => {
            let output = conversation::content(&mut item, "output")?;
            let output = output.ok_or_else(|| item.refuse("output", "is missing"))?;
            message = Message::tool_result(item.required_text("call_id")?, output);
            message.name = item.text("name")?;
        }
        None | Some("message") => return Err(item.refuse("role", "is missing")),
        Some("item_reference") => {
            return Err(item.refuse("type", format_args!("cannot be item_reference, since {STORES_NOTHING}")));
        }
        Some(_) => {
            return Err(
                item.refuse("type", "must be message, reasoning, function_call or function_call_output")
            );
        }
    }
    item.ignore(&["id", "status", "phase"]);
    item.finish()?;
    Ok(message)
}

/// A template takes one message for each of the assistant's turns, and many take only one from the system.
fn join(messages: &mut Vec<Message>, next: Message) {
    let is_joined =
        |last: &&mut Message| last.role == next.role && ["assistant", "system"].contains(&&*next.role);
    let Some(last) = messages.last_mut().filter(is_joined) else { return messages.push(next) };
    add_paragraph(&mut last.content, &next.content);
    if let Some(reasoning) = &next.reasoning {
        add_paragraph(last.reasoning.get_or_insert_default(), reasoning);
    }
    last.tool_calls.extend(next.tool_calls);
}

fn add_paragraph(text: &mut String, paragraph: &str) {
    if !text.is_empty() && !paragraph.is_empty() {
        *text += "\n\n";
    }
    *text += paragraph;
}
