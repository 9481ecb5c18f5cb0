//! Rewrites as plain messages whatever a template cannot show of tools, calls and their results.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::syntax::{TAUGHT, as_python};
use super::template::Abilities;
use super::{Chat, python_json};

/// The length that Mistral's templates demand of a call's id.
const SHORT_ID: usize = 9;
/// Without this a small model repeats its call for ever. It also copies any tags round a result, so there are none.
const AFTER_RESULTS: &str = "Tell me the answer in your own words.";

pub fn involves_tools(chat: &Chat) -> bool {
    !chat.tools.is_empty() || chat.messages.iter().any(|message| message["tool_calls"].is_array())
}

pub fn fit_to(abilities: &Abilities, chat: &mut Chat) {
    if abilities.syntax.has_short_ids {
        chat.messages.iter_mut().for_each(shorten_ids);
    }
    if !abilities.shows_results {
        chat.messages = with_results_from_user(&chat.messages);
    }
    if !abilities.shows_calls {
        chat.messages.iter_mut().for_each(|message| inline_calls(message, abilities));
    }
    if !abilities.shows_tools && !chat.tools.is_empty() {
        let instructions = instructions(&std::mem::take(&mut chat.tools));
        add_to_system_message(&mut chat.messages, &instructions);
        if !abilities.shows_system {
            give_system_message_to_user(&mut chat.messages);
        }
    }
}

fn instructions(tools: &[Value]) -> String {
    let functions = python_json::dumps(&tools.iter().map(|tool| tool["function"].clone()).collect());
    let example = json!({"function": {"name": "function_name", "arguments": {"argument_name": "value"}}});
    format!(
        "You are a helpful assistant that can call functions.\n\nFunctions:\n{functions}\n\nWhen a function can answer \
         the question, reply with only a call, in this format:\n{}\n\nOtherwise, and once you have the result, reply \
         in plain text.",
        TAUGHT.write(&[example])
    )
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

fn paragraphs(first: &str, second: &str) -> Value {
    if first.is_empty() { second.into() } else { format!("{first}\n\n{second}").into() }
}

fn add_to_system_message(messages: &mut Vec<Value>, text: &str) {
    match messages.first_mut() {
        Some(first) if first["role"] == "system" => first["content"] = paragraphs(content(first), text),
        _ => messages.insert(0, json!({"role": "system", "content": text})),
    }
}

fn give_system_message_to_user(messages: &mut Vec<Value>) {
    let system = messages.remove(0);
    match messages.first_mut() {
        Some(first) if first["role"] == "user" => {
            first["content"] = paragraphs(content(&system), content(first))
        }
        _ => messages.insert(0, json!({"role": "user", "content": content(&system)})),
    }
}

fn inline_calls(message: &mut Value, abilities: &Abilities) {
    let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
    if let Some(Value::Array(calls)) = calls {
        message["content"] = paragraphs(content(message), &abilities.syntax.write(&calls));
    }
}

/// Results join one another and any user's message after them, since many templates want the roles to alternate.
fn with_results_from_user(messages: &[Value]) -> Vec<Value> {
    let is_result = |message: &Value| message["role"] == "tool";
    let mut rewritten: Vec<Value> = Vec::new();
    for group in messages.chunk_by(|one, next| is_result(one) && (is_result(next) || next["role"] == "user"))
    {
        if !is_result(&group[0]) {
            rewritten.extend_from_slice(group);
            continue;
        }
        let calls = rewritten.last().map_or(&Value::Null, |last| &last["tool_calls"]);
        let mut parts: Vec<_> = group.iter().map(|message| reported(message, calls)).collect();
        if group.iter().all(is_result) {
            parts.push(AFTER_RESULTS.into());
        }
        rewritten.push(json!({"role": "user", "content": parts.join("\n\n")}));
    }
    rewritten
}

/// Where there were several `calls`, a result says which it answers.
fn reported(message: &Value, calls: &Value) -> String {
    let text = content(message);
    if message["role"] != "tool" {
        return text.into();
    }
    let mut several = calls.as_array().filter(|calls| calls.len() > 1).into_iter().flatten();
    match several.find(|call| call["id"] == message["tool_call_id"]) {
        Some(call) => format!("The result of {} is: {text}", as_python(&call["function"])),
        None => format!("The result is: {text}"),
    }
}

/// A hash keeps each result paired with its call.
fn shorten_ids(message: &mut Value) {
    let shorten = |id: &mut Value| {
        if let Some(text) = id.as_str().filter(|text| text.chars().count() != SHORT_ID) {
            *id = format!("{:x}", Sha256::digest(text))[..SHORT_ID].into();
        }
    };
    if let Some(id) = message.get_mut("tool_call_id") {
        shorten(id);
    }
    if let Some(Value::Array(calls)) = message.get_mut("tool_calls") {
        calls.iter_mut().for_each(|call| shorten(&mut call["id"]));
    }
}
