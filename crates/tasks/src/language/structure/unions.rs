//! Turns a `oneOf` into an `anyOf` where no value can match two of its choices.
//!
//! llguidance refuses a `oneOf` unless it sees that itself, and it does not look behind a `$ref`. That is just how
//! pydantic writes a tagged union.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::limits::follow;

pub fn simplify(schema: &Value) -> Value {
    let mut simplified = schema.clone();
    visit(&mut simplified, schema);
    simplified
}

fn visit(value: &mut Value, root: &Value) {
    if value["anyOf"].is_null()
        && let Some(choices) = value["oneOf"].as_array().and_then(|choices| told_apart(choices, root))
        && let Value::Object(schema) = value
    {
        schema.shift_remove("oneOf");
        schema.insert("anyOf".into(), choices.into());
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| visit(item, root)),
        Value::Object(entries) => {
            let schemas = entries.iter_mut().filter(|(key, _)| !["const", "enum"].contains(&key.as_str()));
            schemas.for_each(|(_, item)| visit(item, root));
        }
        _ => {}
    }
}

/// The choices, narrowed as far as it takes for them to exclude one another.
fn told_apart(choices: &[Value], root: &Value) -> Option<Vec<Value>> {
    let resolved: Vec<_> = choices.iter().map(|choice| resolve(choice, root)).collect();
    if have_distinct_values(resolved.iter().copied()) {
        return Some(choices.into());
    }
    let is_tag = |name: &&String| {
        have_distinct_values(resolved.iter().map(|choice| resolve(&choice["properties"][*name], root)))
    };
    let tag = resolved.first()?["properties"].as_object()?.keys().find(is_tag)?;
    let with_tag = |(choice, resolved): (&Value, &&Value)| {
        let requires_tag = resolved["required"].as_array().is_some_and(|names| names.contains(&json!(tag)));
        if requires_tag && resolved["type"] == "object" {
            choice.clone()
        } else {
            json!({"allOf": [choice, {"type": "object", "required": [tag]}]})
        }
    };
    Some(choices.iter().zip(&resolved).map(with_tag).collect())
}

fn resolve<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    schema["$ref"].as_str().and_then(|reference| follow(reference, root)).unwrap_or(schema)
}

/// Whether each schema lists its values, and no two have one in common.
fn have_distinct_values<'a>(mut schemas: impl Iterator<Item = &'a Value>) -> bool {
    let mut seen = HashSet::new();
    // Others can be equal though they are written differently, as 1 and 1.0 are.
    let mut is_new =
        |value: &'a Value| (value.is_string() || value.is_i64() || value.is_boolean()) && seen.insert(value);
    schemas.all(|schema| match (schema.get("const"), &schema["enum"]) {
        (Some(value), _) => is_new(value),
        (None, Value::Array(values)) => values.iter().all(&mut is_new),
        _ => false,
    })
}
