//! Reads a row of JSON data: a text, a conversation, or a prompt and its completion.

use anekit_mil::{Context, Result, bail, ensure, invalid};
use serde_json::{Map, Value, json};

use crate::{Message, Tool, ToolCall};

pub enum Row<'a> {
    Text(&'a str),
    Messages(Conversation),
    Completion(Conversation),
    /// Two strings, for a model without a chat template.
    Continuation {
        prompt: &'a str,
        completion: &'a str,
    },
}

/// In the form that a chat template takes.
#[derive(Default)]
pub struct Conversation {
    pub messages: Vec<Value>,
    /// The indices of the assistant's messages that are to be learnt.
    pub answers: Vec<usize>,
    pub tools: Vec<Value>,
    pub variables: Map<String, Value>,
}

impl<'a> Row<'a> {
    /// Data sets often keep a `prompt` beside their `text` or `messages`, so those two come first.
    pub fn read(row: &'a Value, has_template: bool) -> Result<Self> {
        match (&row["text"], &row["messages"]) {
            (Value::String(text), Value::Null) => Ok(Self::Text(text)),
            (Value::Null, Value::Array(messages)) if !messages.is_empty() => {
                let mut conversation = Conversation::default();
                conversation.extend(messages)?;
                Ok(Self::Messages(conversation))
            }
            (Value::Null, Value::Null) if !row["prompt"].is_null() && !row["completion"].is_null() => {
                Self::completion(row, has_template)
            }
            _ => bail!(
                "write an object with either a string `text`, a non-empty list `messages`, or both `prompt` and \
                 `completion`"
            ),
        }
    }

    fn completion(row: &'a Value, has_template: bool) -> Result<Self> {
        if let (Some(prompt), Some(completion)) = (row["prompt"].as_str(), row["completion"].as_str())
            && !has_template
            && row["tools"].is_null()
        {
            return Ok(Self::Continuation { prompt, completion });
        }
        let mut conversation = Conversation::default();
        conversation.extend(&as_messages(row, "prompt", "user")?)?;
        // The assistant's turns in a prompt are only examples.
        conversation.answers.clear();
        conversation.extend(&as_messages(row, "completion", "assistant")?)?;
        Ok(Self::Completion(conversation))
    }
}

fn as_messages(row: &Value, key: &str, role: &str) -> Result<Vec<Value>> {
    match &row[key] {
        Value::String(text) => Ok(vec![json!({"role": role, "content": text})]),
        Value::Array(messages) if !messages.is_empty() => Ok(messages.clone()),
        _ => bail!("`{key}` must be a string or a non-empty list of messages; put a number in quotes"),
    }
}

impl Conversation {
    fn extend(&mut self, messages: &[Value]) -> Result<()> {
        for given in messages {
            let message = message(given)?;
            if message.role == "assistant" && is_learnt(given)? {
                self.answers.push(self.messages.len());
            }
            self.messages.push(message.for_template()?);
        }
        Ok(())
    }

    /// Takes what a row gives the template beside its messages.
    pub fn take_settings(&mut self, row: &Value) -> Result<()> {
        self.tools = tools(&row["tools"])?;
        match &row["chat_template_kwargs"] {
            Value::Null => {}
            Value::Object(variables) => self.variables = variables.clone(),
            _ => bail!("`chat_template_kwargs` must be an object"),
        }
        Ok(())
    }
}

fn tools(given: &Value) -> Result<Vec<Value>> {
    let definitions = match given {
        Value::Null => Vec::new(),
        Value::Array(definitions) => definitions.clone(),
        // A table's column cannot hold schemas of many shapes, so data sets store them as text.
        Value::String(json) if json.trim().is_empty() => Vec::new(),
        Value::String(json) => serde_json::from_str(json)
            .map_err(|error| invalid!("`tools` is a string, but not a list in JSON ({error})"))?,
        _ => bail!("`tools` must be a list of tools"),
    };
    definitions.into_iter().map(tool).collect()
}

/// Many data sets list bare functions. They get the form in which a model is offered them when it generates.
fn tool(mut definition: Value) -> Result<Value> {
    if let Value::Object(bare) = &mut definition
        && bare.contains_key("name")
    {
        bare.shift_remove("type");
        definition = json!({"type": "function", "function": bare});
    }
    Tool::check_definition(&definition)?;
    Ok(definition)
}

/// OpenAI's data gives a weight of 0 to an answer that is not to be learnt.
fn is_learnt(message: &Value) -> Result<bool> {
    let weight = &message["weight"];
    match weight.as_f64() {
        None if weight.is_null() => Ok(true),
        Some(1.0) => Ok(true),
        Some(0.0) => Ok(false),
        _ => bail!("a message's `weight` must be 0 or 1, not {weight}"),
    }
}

fn message(given: &Value) -> Result<Message> {
    const FIELDS: [&str; 8] =
        ["role", "content", "name", "reasoning_content", "thinking", "tool_calls", "tool_call_id", "weight"];
    let tool_calls = match &given["tool_calls"] {
        Value::Null => Vec::new(),
        Value::Array(calls) => calls.iter().map(tool_call).collect::<Result<_>>()?,
        _ => bail!("`tool_calls` must be a list"),
    };
    let content = match &given["content"] {
        Value::Null if !tool_calls.is_empty() => Some(String::new()),
        content => text_of(content),
    };
    let (Some(role), Some(content)) = (given["role"].as_str(), content) else {
        bail!("give each message a string `role`, and a `content` that is a string or a list of text parts");
    };
    for (key, value) in given.as_object().into_iter().flatten() {
        ensure!(
            value.is_null() || FIELDS.contains(&key.as_str()),
            "a message has the field {key:?}, which is not supported; remove it"
        );
    }
    ensure!(
        tool_calls.is_empty() || role == "assistant",
        "only the assistant's messages may have `tool_calls`, and this is from {role:?}"
    );
    Ok(Message {
        name: optional_text(given, "name")?,
        reasoning: optional_text(given, "reasoning_content")?.or(optional_text(given, "thinking")?),
        tool_call_id: optional_text(given, "tool_call_id")?,
        tool_calls,
        ..Message::new(role, content)
    })
}

/// Parts are joined as the server joins them.
fn text_of(content: &Value) -> Option<String> {
    let Value::Array(parts) = content else { return content.as_str().map(String::from) };
    let texts: Option<Vec<_>> = parts.iter().map(|part| part["text"].as_str()).collect();
    Some(texts?.join("\n"))
}

fn optional_text(object: &Value, key: &str) -> Result<Option<String>> {
    match &object[key] {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text.clone())),
        _ => bail!("`{key}` must be a string"),
    }
}

/// OpenAI writes a call's arguments as text, and transformers as an object.
fn tool_call(given: &Value) -> Result<ToolCall> {
    let function = given.get("function").unwrap_or(given);
    let Some(name) = function["name"].as_str() else {
        bail!(r#"each of `tool_calls` must have the form {{"function": {{"name": ..., "arguments": ...}}}}"#);
    };
    let arguments = match &function["arguments"] {
        Value::Null => String::new(),
        Value::String(json) => json.clone(),
        object => object.to_string(),
    };
    let id = optional_text(given, "id").at(|| format!("the call of {name:?}"))?;
    Ok(ToolCall::new(id.unwrap_or_default(), name, arguments))
}
