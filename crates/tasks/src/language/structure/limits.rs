//! The limits within which llguidance compiles a schema quickly, and within a thread's stack.
//!
//! It has limits of its own, but they count neither its recursion nor its copies.

use std::collections::{HashMap, HashSet};

use anekit_mil::{Error, Result, ensure, invalid};
use serde_json::Value;

/// In levels of JSON, of which a nested object takes two.
pub const MAX_DEPTH: usize = 64;
const MAX_DEPTH_WITH_REFERENCES: usize = 160;
/// JSON values, counting those behind a reference wherever it is used, since they may be copied there.
const MAX_VALUES: usize = 100_000;
/// It recurses over an object's properties, and `allOf` can bring all of a schema's into one object.
pub const MAX_NAMES: usize = 1000;
/// Its time grows with the square of an object's properties, and with the cube where they are counted.
const MAX_PROPERTIES: usize = 5000;
const MAX_COUNTED_PROPERTIES: usize = 200;
/// It compares each pattern for a property's name with each other one.
const MAX_PATTERNS: usize = 64;

pub fn check(schema: &Value) -> Result<()> {
    let mut census = Census::default();
    census.take(schema, 0, false)?;
    if census.has_counts {
        let what = "properties beside `minProperties` or `maxProperties`";
        at_most(census.properties, MAX_COUNTED_PROPERTIES, what)?;
    }
    at_most(census.names.len(), MAX_NAMES, "properties of different names")?;
    at_most(census.properties, MAX_PROPERTIES, "properties")?;
    at_most(census.patterns, MAX_PATTERNS, "`patternProperties`")?;
    Expansion { root: schema, sizes: HashMap::new() }.size(schema, 0).map(drop)
}

pub fn too_deep(limit: usize) -> Error {
    invalid!("the schema is nested too deeply, at over {limit} levels of JSON; flatten it")
}

fn at_most(count: usize, limit: usize, what: &str) -> Result<()> {
    ensure!(count <= limit, "the schema is too large, at over {limit} {what}; simplify it");
    Ok(())
}

/// Each with its key, which is empty in a list.
fn children(value: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let items = value.as_array().into_iter().flatten().map(|item| ("", item));
    items.chain(value.as_object().into_iter().flatten().map(|(key, item)| (key.as_str(), item)))
}

/// What a schema has, as it is written.
#[derive(Default)]
struct Census<'a> {
    names: HashSet<&'a str>,
    properties: usize,
    patterns: usize,
    has_counts: bool,
}

impl<'a> Census<'a> {
    fn take(&mut self, value: &'a Value, depth: usize, is_constant: bool) -> Result<()> {
        if depth > MAX_DEPTH {
            return Err(too_deep(MAX_DEPTH));
        }
        let keys = |object: &'a Value| object.as_object().into_iter().flatten().map(|(key, _)| key.as_str());
        let mut names: HashSet<_> = keys(&value["properties"]).collect();
        names.extend(children(&value["required"]).filter_map(|(_, name)| name.as_str()));
        // A constant is compiled as a schema that has its keys as properties.
        if is_constant {
            names.extend(keys(value));
        }
        self.properties += names.len();
        self.names.extend(names);
        self.patterns += keys(&value["patternProperties"]).count();
        self.has_counts |= value["minProperties"].is_number() || value["maxProperties"].is_number();
        for (key, child) in children(value) {
            self.take(child, depth + 1, is_constant || key == "const" || key == "enum")?;
        }
        Ok(())
    }
}

/// Measures a schema as if each reference were written out. One that leads back to itself counts once.
struct Expansion<'a> {
    root: &'a Value,
    sizes: HashMap<&'a str, usize>,
}

impl<'a> Expansion<'a> {
    fn size(&mut self, value: &'a Value, depth: usize) -> Result<usize> {
        if depth > MAX_DEPTH_WITH_REFERENCES {
            return Err(too_deep(MAX_DEPTH_WITH_REFERENCES));
        }
        let mut size = 1;
        if let Some(reference) = value["$ref"].as_str() {
            size += self.size_behind(reference, depth)?;
        }
        for (_, child) in children(value) {
            size += self.size(child, depth + 1)?;
            at_most(size, MAX_VALUES, "values once its references are followed")?;
        }
        Ok(size)
    }

    /// A reference that leads nowhere is left for llguidance to report.
    fn size_behind(&mut self, reference: &'a str, depth: usize) -> Result<usize> {
        if let Some(&size) = self.sizes.get(reference) {
            return Ok(size);
        }
        let Some(target) = follow(reference, self.root) else { return Ok(0) };
        self.sizes.insert(reference, 0);
        let size = self.size(target, depth + 1)?;
        self.sizes.insert(reference, size);
        Ok(size)
    }
}

/// As llguidance does it, which is not quite by the rules of a JSON pointer.
pub fn follow<'a>(reference: &str, root: &'a Value) -> Option<&'a Value> {
    reference.strip_prefix("#/")?.split('/').try_fold(root, |value, step| match value {
        Value::Array(items) => items.get(step.parse::<usize>().ok()?),
        _ => value.get(step),
    })
}
