//! The Jinja environment that transformers gives chat templates.

use anekit_mil::{Result, invalid};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use super::python_json;
use crate::text::one_line;

/// Ends a template that loops without end. Real ones take some hundred steps for each message.
const FUEL: u64 = 20_000_000;

/// `variables` is an object. `time` is in seconds since 1970, if the template is not to be told the present.
pub fn render(template: &str, variables: &serde_json::Value, time: Option<i64>) -> Result<String> {
    let source = without_generation_tags(template);
    let variables = Value::from(Serde(variables));
    environment(time).and_then(|jinja| jinja.render_named_str("template", &source, variables)).map_err(
        |error| match error.kind() {
            ErrorKind::OutOfFuel => {
                invalid!("the chat template does not finish; correct it, or give plain text")
            }
            _ => invalid!("the chat template failed: {}", one_line(error)),
        },
    )
}

fn environment(time: Option<i64>) -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(FUEL));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_filter("tojson", python_json::tojson);
    jinja.add_filter("string", python_json::text_of);
    jinja.set_formatter(|output, _, value| Ok(output.write_str(&python_json::text_of(value))?));
    // Python cannot iterate over None, and its strings and dictionaries pass for sequences.
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::Seq | ValueKind::String | ValueKind::Map)
    });
    jinja.add_function("raise_exception", |message: String| {
        Err::<Value, _>(Error::new(ErrorKind::InvalidOperation, message))
    });
    jinja.add_function("strftime_now", move |format: String| {
        let now = time.map_or_else(|| Ok(Timestamp::now()), Timestamp::from_second);
        now.and_then(|now| jiff::fmt::strtime::format(format, &now.to_zoned(TimeZone::system())))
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
