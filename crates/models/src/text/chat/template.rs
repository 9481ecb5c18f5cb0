//! A chat template, and what it can do.
//!
//! No file says that, and a template drops what it does not know without a word. So it is given a small
//! conversation, and we look for each part in the result.

use std::sync::OnceLock;

use anekit_mil::Result;
use serde_json::{Map, Value, json};

use super::syntax::{CallSyntax, TAUGHT};
use super::{Chat, jinja, thinking_variables};
use crate::text::tokenizer_config::TokenizerConfig;

pub struct Template {
    pub source: String,
    abilities: OnceLock<Abilities>,
}

pub struct Abilities {
    pub shows_system: bool,
    pub shows_tools: bool,
    /// Those of earlier turns.
    pub shows_calls: bool,
    pub shows_results: bool,
    /// Whether the model may think when nobody has said.
    pub thinks_by_default: bool,
    pub syntax: &'static CallSyntax,
}

impl Template {
    pub fn new(source: String) -> Self {
        Self { source, abilities: OnceLock::new() }
    }

    pub fn render(&self, config: &TokenizerConfig, mut chat: Chat) -> Result<String> {
        // Some templates have an older name for thoughts, and transformers gives them both.
        for message in &mut chat.messages {
            if let Some(reasoning) = message.get("reasoning_content").cloned() {
                message["thinking"] = reasoning;
            }
        }
        let mut variables = Map::new();
        for (name, text) in &config.named_tokens {
            variables.insert(name.clone(), text.as_str().into());
        }
        variables.insert("additional_special_tokens".into(), config.extra_tokens.clone().into());
        variables.insert("documents".into(), Value::Null);
        variables.extend(chat.variables);
        variables.insert("messages".into(), chat.messages.into());
        variables.insert("tools".into(), if chat.tools.is_empty() { Value::Null } else { chat.tools.into() });
        variables.insert("add_generation_prompt".into(), chat.asks_for_reply.into());
        jinja::render(&self.source, &variables.into(), chat.time)
    }

    pub fn abilities(&self, config: &TokenizerConfig) -> &Abilities {
        self.abilities.get_or_init(|| self.probe(config))
    }

    fn probe(&self, config: &TokenizerConfig) -> Abilities {
        let argument = json!({"type": "string", "description": "A word."});
        let parameters = json!({"type": "object", "properties": {"word": argument}, "required": ["word"]});
        let function = json!({"name": "probe", "description": "probed-tool", "parameters": parameters});
        let tool = json!({"type": "function", "function": function});
        let shows = |messages: &[&Value], text: &str| {
            let messages = messages.iter().copied().cloned().collect();
            let chat = Chat { messages, tools: vec![tool.clone()], asks_for_reply: true, ..Chat::default() };
            self.render(config, chat).is_ok_and(|rendered| rendered.contains(text))
        };

        let system = json!({"role": "system", "content": "probed-system"});
        let user = json!({"role": "user", "content": "Hello"});
        let called = json!({"name": "probe", "arguments": {"word": "probed-call"}});
        let call = json!({"id": "123456789", "type": "function", "function": called});
        let assistant = json!({"role": "assistant", "content": "", "tool_calls": [call]});
        let result = json!({"role": "tool", "content": "probed-result", "tool_call_id": "123456789"});

        let with_thinking = |is_on: Option<bool>| {
            let variables = is_on.map(thinking_variables).unwrap_or_default();
            let chat =
                Chat { messages: vec![user.clone()], variables, asks_for_reply: true, ..Chat::default() };
            self.render(config, chat).ok()
        };

        // A template that knows no tools may still print any role, but its model was not trained on that.
        let shows_tools = shows(&[&user], "probed-tool");
        Abilities {
            shows_system: shows(&[&system, &user], "probed-system"),
            shows_tools,
            shows_calls: shows_tools && shows(&[&user, &assistant, &result], "probed-call"),
            shows_results: shows_tools && shows(&[&user, &assistant, &result], "probed-result"),
            thinks_by_default: with_thinking(None) == with_thinking(Some(true)),
            syntax: if shows_tools { CallSyntax::of(&self.source) } else { &TAUGHT },
        }
    }
}
