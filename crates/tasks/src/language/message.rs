//! The turns of a conversation.

use anekit_mil::{Result, invalid};
use rand::SeedableRng;
use rand::distr::{Alphanumeric, SampleString};
use rand_chacha::ChaCha8Rng;
use serde_json::{Map, Value, json};

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What is said.
    pub content: String,
    /// The speaker's name. Few templates show it.
    pub name: Option<String>,
    /// What the assistant thought first. The template decides whether the model sees it again.
    pub reasoning: Option<String>,
    /// The tools that the assistant called.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's message answers.
    pub tool_call_id: Option<String>,
}

/// A model's request to run one of the [tools](super::Prompt::tools).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// What pairs the call with its [result](Message::tool_result).
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// A JSON object, as text.
    pub arguments: String,
}

impl Message {
    /// A message in any role that the model's template knows.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            content: content.into(),
            name: None,
            reasoning: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
        }
    }

    /// What a tool gave for the call with this id.
    pub fn tool_result(id: impl Into<String>, content: impl Into<String>) -> Self {
        Self { tool_call_id: Some(id.into()), ..Self::new("tool", content) }
    }

    /// The size of its text.
    pub(super) fn bytes(&self) -> usize {
        let arguments: usize = self.tool_calls.iter().map(|call| call.arguments.len()).sum();
        self.content.len() + self.reasoning.as_ref().map_or(0, String::len) + arguments
    }

    /// Templates test for a key's presence, so one that has no value is left out.
    pub(crate) fn for_template(&self) -> Result<Value> {
        let mut message = json!({"role": self.role, "content": self.content});
        let optional = [
            ("name", &self.name),
            ("reasoning_content", &self.reasoning),
            ("tool_call_id", &self.tool_call_id),
        ];
        for (key, text) in optional {
            if let Some(text) = text {
                message[key] = text.as_str().into();
            }
        }
        if !self.tool_calls.is_empty() {
            message["tool_calls"] =
                self.tool_calls.iter().map(ToolCall::for_template).collect::<Result<_>>()?;
        }
        Ok(message)
    }
}

impl ToolCall {
    /// A call from an earlier turn.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into() }
    }

    pub(super) fn with_new_id(name: String, arguments: String) -> Self {
        let letters = Alphanumeric.sample_string(&mut ChaCha8Rng::from_os_rng(), 24);
        Self { id: format!("call_{letters}"), name, arguments }
    }

    fn for_template(&self) -> Result<Value> {
        // Some clients send nothing for a function that has no parameters.
        let text = if self.arguments.trim().is_empty() { "{}" } else { &self.arguments };
        let arguments: Map<String, Value> = serde_json::from_str(text).map_err(|error| {
            invalid!("the arguments of the call {:?} must be a JSON object: {error}", self.id)
        })?;
        Ok(
            json!({"id": self.id, "type": "function", "function": {"name": self.name, "arguments": arguments}}),
        )
    }
}
