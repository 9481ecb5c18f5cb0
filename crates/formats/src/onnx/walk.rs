//! Goes through a graph's nodes in order, and into its branches, loops and functions.

use std::collections::HashMap;

use anekit_mil::{Context, Result, ValueId, bail, ensure, invalid};

use super::emitter::Emitter;
use super::node::{Item, Node};
use super::schema::{self, Attribute};
use super::tensors::Store;
use super::{File, NEWEST_OPSET, ops};

/// How deeply graphs and function calls may nest.
const MOST_DEPTH: usize = 32;

/// A function's domain, name and overload.
type FunctionKey<'a> = (&'a str, &'a str, &'a str);

pub fn function_key(node: &schema::Node) -> FunctionKey<'_> {
    (&node.domain, &node.op_type, &node.overload)
}

pub fn functions(model: &schema::Model) -> HashMap<FunctionKey<'_>, &schema::Function> {
    model
        .functions
        .iter()
        .map(|function| ((&*function.domain, &*function.name, &*function.overload), function))
        .collect()
}

/// The version of the standard ops among a model's or a function's imports.
pub fn standard_opset(imports: &[schema::Opset]) -> Result<Option<i64>> {
    let version = imports.iter().find(|opset| ops::is_standard(&opset.domain)).map(|opset| opset.version);
    if let Some(version) = version.filter(|version| !(1..=NEWEST_OPSET).contains(version)) {
        bail!("opset {version} is not supported; export the model for opset {NEWEST_OPSET} or an older one");
    }
    Ok(version)
}

/// The names that a node can see, and what else it inherits from its surroundings.
pub struct Scope<'a> {
    surroundings: Surroundings<'a>,
    parent: Option<&'a Scope<'a>>,
    items: HashMap<&'a str, Option<Item>>,
}

#[derive(Clone, Copy)]
struct Surroundings<'a> {
    store: &'a Store,
    emitter: &'a Emitter,
    functions: &'a HashMap<FunctionKey<'a>, &'a schema::Function>,
    opset: Option<i64>,
    /// The attributes of the function that is being inlined.
    arguments: &'a [(&'a str, &'a Attribute)],
    depth: usize,
}

/// Translates some nodes of a model, which read these initializers and inputs, and gives the values of some names.
pub fn part<'a>(
    file: &'a File,
    emitter: &'a Emitter,
    stored: impl Iterator<Item = &'a schema::Tensor>,
    inputs: Vec<(&'a str, ValueId)>,
    nodes: impl Iterator<Item = &'a schema::Node>,
    outputs: impl Iterator<Item = &'a String>,
) -> Result<Vec<ValueId>> {
    let functions = &functions(&file.model);
    let opset = standard_opset(&file.model.opset_import)?;
    let surroundings =
        Surroundings { store: &file.store, emitter, functions, opset, arguments: &[], depth: 0 };
    refuse_sparse(&file.graph)?;
    let mut scope = Scope::nested(surroundings, None)?;
    scope.add_stored(stored.map(|tensor| tensor as &_))?;
    scope.items.extend(inputs.into_iter().map(|(name, id)| (name, Some(Item::Tensor(id)))));
    scope.run(nodes.map(|node| node as &_), outputs)?.iter().map(Item::tensor).collect()
}

fn refuse_sparse(graph: &schema::Graph) -> Result<()> {
    ensure!(graph.sparse_initializer.is_empty(), "sparse initializers are not supported; store them dense");
    Ok(())
}

impl<'a> Scope<'a> {
    pub fn store(&self) -> &'a Store {
        self.surroundings.store
    }

    fn nested(surroundings: Surroundings<'a>, parent: Option<&'a Scope<'a>>) -> Result<Self> {
        ensure!(
            surroundings.depth < MOST_DEPTH,
            "graphs and functions nest more than {MOST_DEPTH} deep, which is the limit"
        );
        surroundings.emitter.step()?;
        let surroundings = Surroundings { depth: surroundings.depth + 1, ..surroundings };
        Ok(Self { surroundings, parent, items: HashMap::new() })
    }

    /// Translates a graph that may read this scope's names.
    pub fn graph(&self, graph: &schema::Graph, inputs: Vec<Item>) -> Result<Vec<Item>> {
        refuse_sparse(graph)?;
        let mut scope = Scope::nested(self.surroundings, Some(self))?;
        scope.add_stored(graph.initializer.iter())?;
        let names = graph.input.iter().map(|input| input.name.as_str());
        let names: Vec<_> = names.filter(|name| !scope.items.contains_key(name)).collect();
        ensure!(names.len() == inputs.len(), "the graph takes {} inputs, not {}", names.len(), inputs.len());
        scope.items.extend(names.into_iter().zip(inputs.into_iter().map(Some)));
        scope.run(graph.node.iter(), graph.output.iter().map(|output| &output.name))
    }

    fn add_stored(&mut self, initializers: impl Iterator<Item = &'a schema::Tensor>) -> Result<()> {
        let Surroundings { emitter, store, .. } = self.surroundings;
        for stored in initializers {
            emitter.step()?;
            let weight = emitter.tensor(store.tensor(stored)?);
            emitter.name(weight.id, &stored.name);
            self.items.insert(&stored.name, Some(weight.into()));
        }
        Ok(())
    }

    fn run<'n>(
        mut self,
        nodes: impl Iterator<Item = &'a schema::Node>,
        outputs: impl Iterator<Item = &'n String>,
    ) -> Result<Vec<Item>> {
        for node in nodes {
            let label = [&node.name].into_iter().chain(&node.output).find(|name| !name.is_empty());
            let label = label.unwrap_or(&node.op_type);
            let place = || format!("node `{}` ({})", label.escape_debug(), ops::full_name(node));
            self.surroundings.emitter.enter(label);
            let results = self.node(node).at(place)?;
            self.surroundings.emitter.note_types(node, &results);
            let mut results = results.into_iter();
            for (index, name) in node.output.iter().enumerate() {
                match results.next() {
                    _ if name.is_empty() => {}
                    None => bail!("{}: its output {index} is not supported", place()),
                    Some(item) => {
                        for id in item.tensor().into_iter() {
                            self.surroundings.emitter.name(id, name);
                        }
                        let earlier = self.items.insert(name, Some(item));
                        ensure!(earlier.is_none(), "{}: `{}` is defined twice", place(), name.escape_debug());
                    }
                }
            }
        }
        let output = |name: &String| self.find(name)?.ok_or_else(|| invalid!("an output has no value"));
        outputs.map(output).collect()
    }

    /// What a name stands for; `None` for an optional input that was left out.
    fn find(&self, name: &str) -> Result<Option<Item>> {
        match (self.items.get(name), self.parent) {
            _ if name.is_empty() => Ok(None),
            (Some(item), _) => Ok(item.clone()),
            (None, Some(parent)) => parent.find(name),
            (None, None) => {
                bail!("`{}` is used before any input, initializer or node defines it", name.escape_debug())
            }
        }
    }

    fn node(&self, node: &schema::Node) -> Result<Vec<Item>> {
        let Surroundings { emitter, functions, opset, arguments, .. } = self.surroundings;
        emitter.step()?;
        let items = node.input.iter().map(|name| self.find(name)).collect::<Result<Vec<_>>>()?;
        let mut attributes = Vec::new();
        for attribute in &node.attribute {
            let value = match attribute.ref_attr_name.as_str() {
                "" => Some(attribute),
                name => arguments.iter().find(|(argument, _)| *argument == name).map(|(_, value)| *value),
            };
            attributes.extend(value.map(|value| (attribute.name.as_str(), value)));
        }
        if let Some(function) = functions.get(&function_key(node)) {
            attributes
                .extend(function.attribute_proto.iter().map(|default| (default.name.as_str(), default)));
            return self.call(function, items, &attributes);
        }
        let definition = ops::lookup(node).map_err(|fault| invalid!("not supported: {fault}"))?;
        let opset = opset.ok_or_else(|| invalid!("the model names no opset; it may be truncated"))?;
        let node = Node {
            scope: self,
            emitter,
            opset,
            items: &items,
            attributes: &attributes,
            outputs: &node.output,
        };
        definition.translate(node)
    }

    fn call(
        &self,
        function: &schema::Function,
        mut items: Vec<Option<Item>>,
        arguments: &[(&str, &Attribute)],
    ) -> Result<Vec<Item>> {
        let takes = function.input.len();
        ensure!(items.len() <= takes, "the function takes {takes} inputs, not {}", items.len());
        items.resize(takes, None);
        let opset = standard_opset(&function.opset_import)?.or(self.surroundings.opset);
        let mut scope = Scope::nested(Surroundings { opset, arguments, ..self.surroundings }, None)?;
        scope.items.extend(function.input.iter().map(String::as_str).zip(items));
        scope.run(function.node.iter(), function.output.iter())
    }
}
