//! Renders chat templates in the Jinja environment that transformers gives them.

use anekit_mil::{Result, invalid};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, Value};

use super::tokenizer_config::TokenizerConfig;
use super::{one_line, python_json};

/// Ends a template that loops without end. Real ones take some hundred steps for each message.
const FUEL: u64 = 20_000_000;

pub fn render(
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
