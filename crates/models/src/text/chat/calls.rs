//! Reads the calls that a model has written between its markers.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::syntax::{CallSyntax, Notation};
use super::values::Cursor;

#[derive(Debug, PartialEq, Eq)]
pub struct Call {
    pub name: String,
    /// A JSON object. Where the model wrote JSON it is that very text, so no number is rounded.
    pub arguments: String,
}

#[derive(Deserialize)]
struct JsonCall<'a> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

impl CallSyntax {
    /// `None` unless all of `text` is calls. `tools` give the types of arguments, where the notation has none.
    pub fn read(&self, text: &str, tools: &[Value]) -> Option<Vec<Call>> {
        let text = text.trim();
        let calls = json_calls(text).or_else(|| match self.notation {
            Notation::Json => None,
            Notation::NameThenJson => named_calls(text, self.open),
            Notation::Xml => Some(vec![xml_call(text, tools)?]),
            Notation::Gemma => Some(vec![gemma_call(text)?]),
            Notation::Python => python_calls(text),
        })?;
        // Without a marker, only its name tells a call from any other JSON.
        let is_call = |call: &Call| {
            if self.is_bare() { function_named(&call.name, tools).is_some() } else { !call.name.is_empty() }
        };
        (!calls.is_empty() && calls.iter().all(is_call)).then_some(calls)
    }
}

fn function_named<'a>(name: &str, tools: &'a [Value]) -> Option<&'a Value> {
    tools.iter().map(|tool| &tool["function"]).find(|function| function["name"] == name)
}

fn call(name: &str, arguments: &str) -> Option<Call> {
    arguments.starts_with('{').then(|| Call { name: name.trim().into(), arguments: arguments.into() })
}

fn json_calls(text: &str) -> Option<Vec<Call>> {
    let written: Vec<JsonCall> = if text.starts_with('[') {
        serde_json::from_str(text).ok()?
    } else {
        vec![serde_json::from_str(text).ok()?]
    };
    written.iter().map(|written| call(&written.name, written.arguments.map_or("{}", RawValue::get))).collect()
}

/// The JSON value with which `text` starts, and what follows it.
fn leading_json(text: &str) -> Option<(&str, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let value = values.next()?.ok()?;
    Some((value.get(), &text[values.byte_offset()..]))
}

fn named_calls(mut text: &str, separator: &str) -> Option<Vec<Call>> {
    let mut calls = Vec::new();
    loop {
        let (head, rest) = text.split_once("[ARGS]")?;
        let name = head.split_once("[CALL_ID]").map_or(head, |(name, _)| name);
        let (arguments, rest) = leading_json(rest)?;
        calls.push(call(name, arguments)?);
        if rest.is_empty() {
            return Some(calls);
        }
        text = rest.trim_start().strip_prefix(separator)?;
    }
}

fn gemma_call(text: &str) -> Option<Call> {
    let text = text.strip_prefix("call:")?;
    let (name, arguments) = text.split_at(text.find('{')?);
    if let Some((json, "")) = leading_json(arguments) {
        return call(name, json);
    }
    call(name, &Cursor::whole_value(arguments)?.to_string())
}

fn python_calls(text: &str) -> Option<Vec<Call>> {
    let mut cursor = Cursor::new(text);
    cursor.expect("[")?;
    let calls = cursor.list("]", |cursor| {
        let name = cursor.word()?;
        cursor.expect("(")?;
        call(name, &Value::from(cursor.entries("=", ")")?).to_string())
    })?;
    cursor.is_at_end().then_some(calls)
}

fn xml_call(text: &str, tools: &[Value]) -> Option<Call> {
    let inside = text.strip_prefix("<function=")?.strip_suffix("</function>")?;
    let (name, mut rest) = inside.split_once('>')?;
    let parameters = function_named(name, tools).map_or(&Value::Null, |function| &function["parameters"]);

    let mut arguments = Map::new();
    while !rest.trim().is_empty() {
        let (key, after_key) = rest.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
        let (value, after_value) = after_key.split_once("</parameter>")?;
        // The line breaks next to the tags are layout. Any others are the value's.
        let value = value.strip_prefix('\n').unwrap_or(value);
        let value = value.strip_suffix('\n').unwrap_or(value);
        arguments.insert(key.into(), typed(value, &parameters["properties"][key], parameters));
        rest = after_value;
    }
    call(name, &Value::from(arguments).to_string())
}

/// `42` is a number or a string, as the parameter's schema has it.
fn typed(text: &str, schema: &Value, root: &Value) -> Value {
    let allows = |kind| allows_type(schema, root, kind);
    match Cursor::whole_value(text) {
        Some(Value::Null) if allows("null") => Value::Null,
        Some(value) if !allows("string") => value,
        _ => text.into(),
    }
}

/// Whether a schema names a type: itself, in one of its alternatives, or in what either refers to.
fn allows_type(schema: &Value, root: &Value, kind: &str) -> bool {
    let alternatives = ["anyOf", "oneOf"].iter().filter_map(|key| schema[key].as_array()).flatten();
    [schema].into_iter().chain(alternatives).any(|option| {
        let referred = option["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
        let types = &referred.unwrap_or(option)["type"];
        types == kind || types.as_array().is_some_and(|types| types.iter().any(|one| one == kind))
    })
}
