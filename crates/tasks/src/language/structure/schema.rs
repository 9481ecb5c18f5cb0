//! JSON schemas.

use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;

use anekit_mil::{self as mil, bail, ensure, invalid};
use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use serde_json::{Value, json};

use super::{limits, unions};
use crate::{Error, Result};

/// What may stand between two pieces of JSON. With no limit, a small model can write blank space for ever.
const SPACE: &str = r" |\n[ \t]{0,40}";

/// A JSON schema that [an answer must obey](crate::GenerateOptions::schema). It is parsed from JSON.
///
/// Parsing fails if the schema is too large, too deep, or has a keyword that cannot be enforced.
///
/// ```
/// use anekit::{GenerateOptions, Schema};
///
/// let schema: Schema = r#"{"type": "array", "items": {"enum": ["red", "green"]}, "maxItems": 3}"#.parse()?;
/// let options = GenerateOptions::new().schema(schema);
/// # Ok::<(), anekit::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Schema(Arc<Value>);

impl FromStr for Schema {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self> {
        let schema = match parse(json, "the schema")? {
            Value::Bool(true) => json!({}),
            object @ Value::Object(_) => object,
            _ => bail!(r#"a schema must be a JSON object, such as {{"type": "string"}}"#),
        };
        limits::check(&schema)?;
        Ok(Self::enforceable(schema)?)
    }
}

impl Schema {
    /// The most JSON that a schema or a tool may have.
    pub const MAX_BYTES: usize = 256 << 10;

    /// The schema that every JSON object obeys.
    pub fn any_object() -> Self {
        Self(json!({"type": "object"}).into())
    }

    /// `schema` is an object that is within the limits.
    pub(super) fn enforceable(schema: Value) -> mil::Result<Self> {
        let schema = Self(unions::simplify(&schema).into());
        let grammar = GrammarInit::Serialized(TopLevelGrammar::from_json_schema(schema.for_grammar()));
        let compile = || grammar.to_internal(None, ParserLimits::default());
        llguidance::panic_utils::catch_unwind(std::panic::AssertUnwindSafe(compile))
            .map_err(unenforceable)?;
        Ok(schema)
    }

    /// With our settings for llguidance in place of any of its own, which could turn checks off.
    pub(super) fn for_grammar(&self) -> Value {
        let mut schema = Value::clone(&self.0);
        schema["x-guidance"] = json!({"whitespace_pattern": SPACE});
        schema
    }

    /// The schema of an object that has a constant `name`, and then this one under `key`.
    pub(super) fn after_name(&self, name: &str, key: &str) -> Self {
        let mut inner = Value::clone(&self.0);
        move_references(&mut inner, &format!("#/properties/{key}"));
        let properties = json!({"name": {"const": name}, key: inner});
        let required = ["name", key];
        let outer = json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});
        Self(outer.into())
    }
}

fn move_references(value: &mut Value, root: &str) {
    if let Some(Value::String(reference)) = value.get_mut("$ref")
        && let Some(path) = reference.strip_prefix('#')
    {
        *reference = format!("{root}{}", path.trim_end_matches('/'));
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| move_references(item, root)),
        Value::Object(entries) => entries.values_mut().for_each(|item| move_references(item, root)),
        _ => {}
    }
}

pub(super) fn unenforceable(error: impl Display) -> mil::Error {
    let message = error.to_string().replace("<non-verbose/>", "");
    let message = message.split_whitespace().collect::<Vec<_>>().join(" ");
    // These advise settings of llguidance's own.
    let cause = if message.contains("coerce_one_of") {
        "the choices of a `oneOf` may overlap, so use `anyOf`"
    } else if message.contains("'referencing'") {
        "a `$ref` must point into the schema, as in `#/$defs/Name`"
    } else if ["fuel", "max is", "(limit ", "too many expressions"].iter().any(|sign| message.contains(sign))
    {
        "it is too large or too complex"
    } else {
        &message[..message.floor_char_boundary(300)]
    };
    invalid!("the schema cannot be enforced ({cause}); remove or simplify that part")
}

pub(super) fn parse(json: &str, subject: &str) -> mil::Result<Value> {
    ensure!(
        json.len() <= Schema::MAX_BYTES,
        "{subject} is too large, at over {} KiB; shorten it",
        Schema::MAX_BYTES >> 10
    );
    serde_json::from_str(json).map_err(|error| match error.to_string() {
        cause if cause.starts_with("recursion limit") => limits::too_deep(limits::MAX_DEPTH),
        cause => invalid!("{subject} is not JSON: {cause}"),
    })
}
