//! The parts of a conversation that the chat and responses routes share: text, tools, schemas and thinking.
//!
//! The first nests a thing's fields under its type, as in `{"type": "function", "function": {"name": ...}}`, and the
//! second does not. Both forms are taken everywhere.

use anekit::{Prompt, Schema, Tool, ToolChoice};
use serde_json::{Value, json};

use super::Served;
use crate::fields::Fields;
use crate::reply::Reply;

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// Gives an object's type, and its fields in the flat form.
fn typed(mut fields: Fields) -> Reply<(String, Fields)> {
    let kind = fields.required_text("type")?;
    let Some(inner) = fields.object(&kind)? else { return Ok((kind, fields)) };
    fields.finish()?;
    Ok((kind, inner))
}

pub fn role(fields: &mut Fields) -> Reply<&'static str> {
    match fields.text("role")?.as_deref() {
        Some("system" | "developer") => Ok("system"),
        Some("user") => Ok("user"),
        Some("assistant") => Ok("assistant"),
        Some("tool") => Ok("tool"),
        _ => Err(fields.refuse("role", "must be system, developer, user, assistant or tool")),
    }
}

/// A field that is a string, or a list of parts that are text.
pub fn content(fields: &mut Fields, name: &str) -> Reply<Option<String>> {
    fields.get(name, "a string, or a list of text parts, since the models here read only text", |content| {
        if let Value::String(text) = content {
            return Some(text);
        }
        let texts = content.as_array()?.iter().map(|part| match part["type"].as_str()? {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                part["text"].as_str()
            }
            "refusal" => part["refusal"].as_str(),
            _ => None,
        });
        Some(texts.collect::<Option<Vec<_>>>()?.join("\n"))
    })
}

pub fn with_tools(prompt: Prompt, fields: &mut Fields) -> Reply<Prompt> {
    let definitions = fields.list("tools")?.unwrap_or_default().into_iter().enumerate();
    // Each tool's schema is compiled, so this comes first.
    if definitions.len() > Prompt::MAX_TOOLS {
        return Err(fields.refuse("tools", format_args!("has over {} tools; offer fewer", Prompt::MAX_TOOLS)));
    }
    let mut tools: Vec<_> =
        definitions.map(|(index, given)| tool(fields, index, given)).collect::<Reply<_>>()?;
    let choice = tool_choice(fields, &mut tools)?;
    let is_parallel = fields.get("parallel_tool_calls", "true or false", |value| value.as_bool())?;
    Ok(prompt.tools(tools).tool_choice(choice).parallel_tool_calls(is_parallel.unwrap_or(true)))
}

fn tool(fields: &Fields, index: usize, mut definition: Value) -> Reply<Tool> {
    let path = format!("tools[{index}]");
    if definition["type"] != "function" {
        return Err(
            fields.refuse(&path, "must have the type `function`, since the server runs no tool itself")
        );
    }
    if let Value::Object(flat) = &mut definition
        && !flat.contains_key("function")
    {
        flat.retain(|key, value| key != "type" && !value.is_null());
        definition = json!({"type": "function", "function": flat});
    }
    definition.to_string().parse().map_err(|error| fields.refuse_for(&path, &error))
}

/// A choice may also narrow the `tools`.
fn tool_choice(fields: &mut Fields, tools: &mut Vec<Tool>) -> Reply<ToolChoice> {
    if !fields.peek("tool_choice").is_object() {
        return mode(fields, "tool_choice");
    }
    let (kind, mut choice) = typed(fields.required_object("tool_choice")?)?;
    let chosen = match kind.as_str() {
        "function" => ToolChoice::Named(choice.required_text("name")?),
        "allowed_tools" => {
            let mut names = Vec::new();
            for allowed in choice.objects("tools")? {
                names.push(typed(allowed)?.1.required_text("name")?);
            }
            if let Some(name) = names.iter().find(|name| tools.iter().all(|tool| tool.name() != *name)) {
                return Err(
                    choice.refuse("tools", format_args!("has {name:?}, which is not among the tools"))
                );
            }
            tools.retain(|tool| names.iter().any(|name| name == tool.name()));
            mode(&mut choice, "mode")?
        }
        _ => return Err(fields.refuse("tool_choice.type", "must be function or allowed_tools")),
    };
    choice.finish()?;
    Ok(chosen)
}

fn mode(fields: &mut Fields, name: &str) -> Reply<ToolChoice> {
    let mode = fields.get(name, "auto, none or required", |mode| match mode.as_str()? {
        "auto" => Some(ToolChoice::Auto),
        "none" => Some(ToolChoice::None),
        "required" => Some(ToolChoice::Required),
        _ => None,
    });
    Ok(mode?.unwrap_or_default())
}

/// The schema that a format asks for. Plain text has none.
pub fn schema(fields: &mut Fields, name: &str) -> Reply<Option<Schema>> {
    let Some(format) = fields.object(name)? else { return Ok(None) };
    let (kind, mut format) = typed(format)?;
    // These describe a schema, which is always enforced.
    format.ignore(&["name", "description", "strict"]);
    let schema = match kind.as_str() {
        "text" => None,
        // llama.cpp's clients give their schema with the first of these.
        "json_object" | "json_schema" => match format.take("schema") {
            Some(schema) => {
                Some(schema.to_string().parse().map_err(|error| format.refuse_for("schema", &error))?)
            }
            None if kind == "json_object" => Some(Schema::any_object()),
            None => return Err(format.refuse("schema", "is required")),
        },
        _ => return Err(fields.refuse(&format!("{name}.type"), "must be text, json_object or json_schema")),
    };
    format.finish()?;
    Ok(schema)
}

pub fn effort(fields: &mut Fields, name: &str) -> Reply<Option<&'static str>> {
    let expected = format!("one of {}", EFFORTS.join(", "));
    fields.get(name, &expected, |given| EFFORTS.into_iter().find(|effort| given == *effort))
}

/// A template's own variables win over the effort, and that over the server's default.
pub fn with_variables(
    mut prompt: Prompt,
    effort: Option<&str>,
    fields: &mut Fields,
    served: &Served,
) -> Reply<Prompt> {
    if let Some(is_on) = effort.map(|effort| effort != "none").or(served.thinking) {
        prompt = prompt.thinking(is_on);
    }
    if let Some(effort) = effort {
        prompt = prompt.template_variables(&json!({"reasoning_effort": effort}).to_string())?;
    }
    let name = "chat_template_kwargs";
    match fields.take(name) {
        Some(variables) => {
            prompt.template_variables(&variables.to_string()).map_err(|error| fields.refuse_for(name, &error))
        }
        None => Ok(prompt),
    }
}
