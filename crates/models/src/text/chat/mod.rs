//! From a conversation to the text that a model reads, by the model's own template.

mod adapt;
mod calls;
mod jinja;
mod python_json;
mod syntax;
mod template;
mod values;

use anekit_mil::{Result, invalid};
pub use calls::Call;
use serde_json::{Map, Value, json};
pub use syntax::{CallSyntax, Thoughts};
pub use template::Template;

use super::literal::{self, Marked};
use super::{CHAT_TEMPLATE_FILE, Tokenizer};

/// The roles whose text comes from the program or the model, and so may hold control tokens on purpose.
const TRUSTED_ROLES: [&str; 3] = ["system", "developer", "assistant"];

/// The names by which templates know whether to think. Granite's and DeepSeek's is the second.
const THINKING_VARIABLES: [&str; 2] = ["enable_thinking", "thinking"];

pub fn thinking_variables(is_on: bool) -> Map<String, Value> {
    THINKING_VARIABLES.into_iter().map(|name| (name.into(), is_on.into())).collect()
}

/// Whether some variables turn thinking on or off, if they do either.
pub fn thinking_in(variables: &Map<String, Value>) -> Option<bool> {
    THINKING_VARIABLES.iter().find_map(|name| variables.get(*name)?.as_bool())
}

/// What a template is given. Messages and tools have the form that transformers takes.
#[derive(Clone, Default)]
pub struct Chat {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    /// Any more variables, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// False for a finished conversation, as a model is trained on it.
    pub asks_for_reply: bool,
    /// Whether the special tokens that any message spells are control tokens, as they are in transformers.
    pub parses_special_tokens: bool,
    /// For a template that writes the date, seconds since 1970. By default the present.
    pub time: Option<i64>,
}

impl Chat {
    /// The parts that may have come from anyone. A tool's description may, and so may the arguments of a call.
    fn untrusted_parts(&mut self) -> Vec<&mut Value> {
        let mut parts: Vec<_> = self.tools.iter_mut().chain(self.variables.values_mut()).collect();
        for message in self.messages.iter_mut().filter_map(Value::as_object_mut) {
            let is_trusted = TRUSTED_ROLES.iter().any(|role| message["role"] == *role);
            for (key, value) in message {
                let is_own_text = key == "content" || key == "reasoning_content";
                if !(is_trusted && is_own_text) {
                    parts.push(value);
                }
            }
        }
        parts
    }
}

impl Tokenizer {
    pub fn has_chat_template(&self) -> bool {
        self.config.chat_template.is_some()
    }

    /// How the model writes calls, when it is offered tools.
    pub fn call_syntax(&self) -> &'static CallSyntax {
        self.template(true).map_or(&syntax::TAUGHT, |template| template.abilities(&self.config).syntax)
    }

    /// How the model sets its thoughts apart, if its template knows of any.
    pub fn thoughts(&self) -> Option<&'static Thoughts> {
        Thoughts::of(&self.config.chat_template.as_ref()?.source)
    }

    pub fn thinks_by_default(&self) -> bool {
        self.template(false).is_ok_and(|template| template.abilities(&self.config).thinks_by_default)
    }

    pub fn render_chat(&self, mut chat: Chat) -> Result<Marked> {
        let template = self.template(!chat.tools.is_empty())?;
        let mark = if chat.parses_special_tokens { None } else { self.mark_special_tokens(&mut chat)? };
        if adapt::involves_tools(&chat) {
            adapt::fit_to(template.abilities(&self.config), &mut chat);
        }
        let text = template.render(&self.config, chat)?;
        Ok(match mark {
            Some(mark) => literal::rendered(text, mark),
            None => Marked { text, mark },
        })
    }

    fn template(&self, offers_tools: bool) -> Result<&Template> {
        if offers_tools && let Some(template) = &self.config.tool_template {
            return Ok(template);
        }
        self.config.chat_template.as_ref().ok_or_else(|| {
            invalid!("the model has no chat template; give it plain text, or add a {CHAT_TEMPLATE_FILE}")
        })
    }

    /// Gives the mark, if any was needed.
    fn mark_special_tokens(&self, chat: &mut Chat) -> Result<Option<char>> {
        if !chat.untrusted_parts().into_iter().any(|part| literal::spells_any(part, &self.special_tokens)) {
            return Ok(None);
        }
        let mark = literal::free_mark(&json!([chat.messages, chat.tools, chat.variables]).to_string())?;
        for part in chat.untrusted_parts() {
            literal::mark_all(part, &self.special_tokens, mark);
        }
        Ok(Some(mark))
    }
}
