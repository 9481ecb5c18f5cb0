//! Renders chat templates in the Jinja environment that transformers gives them.

use anekit_mil::{Result, bail, invalid};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};

use super::literal::{self, Marked};
use super::tokenizer_config::TokenizerConfig;
use super::{CHAT_TEMPLATE_FILE, Tokenizer, one_line, python_json};

/// Ends a template that loops without end. Real ones take some hundred steps for each message.
const FUEL: u64 = 20_000_000;

/// The roles whose text comes from the program or the model, and so may hold control tokens on purpose.
const TRUSTED_ROLES: [&str; 3] = ["system", "developer", "assistant"];

#[derive(Clone, Copy)]
pub struct Chat<'a> {
    /// Each with its role and its content.
    pub messages: &'a [(&'a str, &'a str)],
    /// False for a finished conversation, as a model is trained on it.
    pub asks_for_reply: bool,
    /// Whether the special tokens that any message spells are control tokens, as they are in transformers.
    pub parses_special_tokens: bool,
}

impl Tokenizer {
    pub fn has_chat_template(&self) -> bool {
        self.config.chat_template.is_some()
    }

    pub fn render_chat(&self, chat: Chat) -> Result<Marked> {
        let Some(template) = &self.config.chat_template else {
            bail!("the model has no chat template; give it plain text, or add a {CHAT_TEMPLATE_FILE}");
        };
        let needs_marks = |&(role, content): &(&str, &str)| {
            !chat.parses_special_tokens
                && !TRUSTED_ROLES.contains(&role)
                && self.special_tokens.is_match(content)
        };
        if !chat.messages.iter().any(needs_marks) {
            let text = render(template, &self.config, chat.messages, chat.asks_for_reply)?;
            return Ok(Marked { text, mark: None });
        }
        let mark = literal::free_mark(chat.messages.iter().map(|(_, content)| *content))?;
        let content = |message: &(&str, &str)| {
            if needs_marks(message) {
                literal::mark(message.1, &self.special_tokens, mark)
            } else {
                message.1.into()
            }
        };
        let contents: Vec<_> = chat.messages.iter().map(content).collect();
        let roles = chat.messages.iter().map(|(role, _)| *role);
        let messages: Vec<_> = roles.zip(contents.iter().map(String::as_str)).collect();
        Ok(literal::rendered(render(template, &self.config, &messages, chat.asks_for_reply)?, mark))
    }
}

fn render(
    template: &str,
    config: &TokenizerConfig,
    messages: &[(&str, &str)],
    ask_for_reply: bool,
) -> Result<String> {
    let message = |&(role, content): &(&str, &str)| Value::from_pairs([("role", role), ("content", content)]);
    let tokens = config.named_tokens.iter().map(|(name, text)| (name.as_str(), Value::from(text.as_str())));
    let variables = Value::from_pairs(tokens.chain([
        ("messages", Value::from(messages.iter().map(message).collect::<Vec<_>>())),
        ("add_generation_prompt", Value::from(ask_for_reply)),
        ("additional_special_tokens", Value::from(config.extra_tokens.clone())),
        ("tools", Value::from(())),
        ("documents", Value::from(())),
    ]));
    let source = without_generation_tags(template);
    environment().and_then(|jinja| jinja.render_named_str("template", &source, variables)).map_err(|error| {
        match error.kind() {
            ErrorKind::OutOfFuel => {
                invalid!("the chat template does not finish; correct it, or give plain text")
            }
            _ => invalid!("the chat template failed: {}", one_line(error)),
        }
    })
}

fn environment() -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(FUEL));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_filter("tojson", python_json::tojson);
    // Python cannot iterate over None, and its strings and dictionaries pass for sequences.
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::Seq | ValueKind::String | ValueKind::Map)
    });
    jinja.add_function("raise_exception", |message: String| {
        Err::<Value, _>(Error::new(ErrorKind::InvalidOperation, message))
    });
    jinja.add_function("strftime_now", |format: String| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now())
            .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
    });
    Ok(jinja)
}

/// `{% generation %}` only marks the assistant's text for training, so a plain scope does in its place.
fn without_generation_tags(template: &str) -> String {
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation" | "endgeneration") => piece.replacen("generation", "with", 1),
            _ => piece.into(),
        }
    };
    template.split_inclusive("{%").map(rewrite).collect()
}
