//! The tools that a model is offered.

use std::str::FromStr;
use std::sync::Arc;

use anekit_mil::{self as mil, Context, bail, ensure, invalid};
use serde_json::{Map, Value, json};

use super::limits;
use super::schema::{self, Schema};
use crate::{Error, Prompt, Result};

const MAX_NAME: usize = 128;
/// With any of these, an object's own `properties` may not be all that it needs.
const OPENING_KEYWORDS: [&str; 7] =
    ["additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"];

/// A function that a model may ask to have run. It is parsed from JSON in OpenAI's form.
///
/// ```
/// let tool: anekit::Tool = r#"{"type": "function", "function": {
///     "name": "weather",
///     "description": "Today's weather in a city.",
///     "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
/// }}"#.parse()?;
/// assert_eq!(tool.name(), "weather");
/// # Ok::<(), anekit::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Tool {
    /// As it was given, since a template may print all of it.
    definition: Arc<Value>,
    /// The error, if the schema is one that cannot be enforced.
    arguments: Result<Schema, String>,
}

/// Whether a model has to call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It calls none, and is not shown them.
    None,
    /// It calls at least one.
    Required,
    /// It calls the tool of this name, once.
    Named(String),
}

/// The tools of one prompt, and the terms on which they are offered.
#[derive(Clone, Debug, Default)]
pub struct Offer {
    pub tools: Vec<Tool>,
    pub choice: ToolChoice,
    pub is_one_call_at_most: bool,
}

impl FromStr for Tool {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self> {
        let definition = schema::parse(json, "the tool")?;
        Self::check_definition(&definition)?;
        let function = &definition["function"];
        let name = function["name"].as_str().unwrap_or_default();
        let arguments = arguments_schema(&function["parameters"]).at(|| format!("the tool `{name}`"))?;
        let arguments = Schema::enforceable(arguments).map_err(|error| error.to_string());
        Ok(Self { definition: definition.into(), arguments })
    }
}

/// A function takes no arguments but those that it lists, unless its schema says so.
fn arguments_schema(parameters: &Value) -> mil::Result<Value> {
    let mut schema = match parameters {
        Value::Null => Map::from_iter([("properties".into(), json!({}))]),
        Value::Object(schema) => schema.clone(),
        _ => bail!("`parameters` must be a JSON schema"),
    };
    ensure!(
        *schema.entry("type").or_insert("object".into()) == "object",
        "`parameters` must be of type object"
    );
    if let Some(Value::Object(listed)) = schema.get("properties") {
        let mut required = parameters["required"].as_array().into_iter().flatten();
        let lists_all = required.all(|name| name.as_str().is_some_and(|name| listed.contains_key(name)));
        if lists_all && !OPENING_KEYWORDS.iter().any(|keyword| schema.contains_key(*keyword)) {
            schema.insert("additionalProperties".into(), false.into());
        }
    }
    let schema = schema.into();
    limits::check(&schema)?;
    Ok(schema)
}

impl Tool {
    /// Checks what a template needs of a tool, and not its schema.
    pub(crate) fn check_definition(definition: &Value) -> mil::Result<()> {
        let function = &definition["function"];
        ensure!(
            definition["type"] == "function" && function.is_object(),
            r#"a tool must have the form {{"type": "function", "function": {{"name": ...}}}}"#
        );
        let name = function["name"].as_str().unwrap_or_default();
        let is_plain = |letter: char| letter.is_alphanumeric() || "_-./".contains(letter);
        ensure!(
            (1..=MAX_NAME).contains(&name.len()) && name.chars().all(is_plain),
            "a tool needs a `name` of 1 to {MAX_NAME} letters, digits and the signs _ - . /"
        );
        Ok(())
    }

    /// The function's name.
    pub fn name(&self) -> &str {
        self.definition["function"]["name"].as_str().expect("it was checked")
    }

    fn is_strict(&self) -> bool {
        self.definition["function"]["strict"] == true
    }

    /// Any object will do for a schema that cannot be enforced. [`Offer::check`] has seen that none was promised.
    pub(super) fn arguments(&self) -> Schema {
        self.arguments.clone().unwrap_or_else(|_| Schema::any_object())
    }
}

impl Offer {
    pub fn check(&self) -> mil::Result<()> {
        let most = Prompt::MAX_TOOLS;
        ensure!(self.tools.len() <= most, "there are over {most} tools; offer fewer");
        for (index, tool) in self.tools.iter().enumerate() {
            let is_new = self.tools[..index].iter().all(|earlier| earlier.name() != tool.name());
            ensure!(is_new, "two tools have the name `{}`; rename one", tool.name());
        }
        if self.needs_call() && self.callable().is_empty() {
            return Err(match &self.choice {
                ToolChoice::Named(name) => {
                    invalid!("the chosen tool {name:?} is not among the tools; add it")
                }
                _ => invalid!("a call is required, but there are no tools; add some"),
            });
        }
        for tool in self.callable() {
            if let Err(cause) = &tool.arguments
                && (tool.is_strict() || self.needs_call())
            {
                bail!("the tool `{}`: {cause}", tool.name());
            }
        }
        Ok(())
    }

    /// What the template is shown.
    pub fn definitions(&self) -> Vec<Value> {
        if self.choice == ToolChoice::None {
            return Vec::new();
        }
        self.tools.iter().map(|tool| Value::clone(&tool.definition)).collect()
    }

    pub(super) fn callable(&self) -> Vec<&Tool> {
        let is_callable = |tool: &&Tool| match &self.choice {
            ToolChoice::Auto | ToolChoice::Required => true,
            ToolChoice::None => false,
            ToolChoice::Named(name) => tool.name() == name,
        };
        self.tools.iter().filter(is_callable).collect()
    }

    pub(super) fn needs_call(&self) -> bool {
        matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    pub(super) fn allows_several(&self) -> bool {
        !self.is_one_call_at_most && !matches!(self.choice, ToolChoice::Named(_))
    }

    pub(super) fn needs_guarantee(&self) -> bool {
        self.needs_call() || !self.allows_several() || self.tools.iter().any(Tool::is_strict)
    }
}
