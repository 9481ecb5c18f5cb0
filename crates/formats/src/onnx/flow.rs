//! Which of a part's nodes reads what another makes, and what each value depends on.

use std::collections::HashMap;

use super::part::{DRAW, Part};
use super::{ops, schema};

/// What a value follows from. Each is more than the one before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dependence {
    Constants,
    Shapes,
    Data,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    Input(usize),
    Stored(usize),
    /// A node, and which of its outputs.
    Made(usize, usize),
}

pub struct Flow<'a> {
    pub nodes: Vec<&'a schema::Node>,
    /// For each node, what it reads, with all that its branches or its body take from outside.
    pub reads: Vec<Vec<Source>>,
    pub outputs: Vec<Source>,
}

impl<'a> Flow<'a> {
    /// `None` if a name is defined twice or an output never, which translation reports.
    pub fn of(part: &'a Part) -> Option<Self> {
        let mut sources = HashMap::new();
        for (index, input) in part.inputs.iter().enumerate() {
            sources.insert(input.name.as_str(), Source::Input(index));
        }
        for (index, &at) in part.stored.iter().enumerate() {
            sources.insert(part.file.stored(at).name.as_str(), Source::Stored(index));
        }
        let nodes: Vec<_> = part.all_nodes().collect();
        let mut reads = Vec::new();
        for (index, &node) in nodes.iter().enumerate() {
            let mut names = names_read(node);
            names.extend(part.file.is_random(node).then_some(DRAW));
            reads.push(names.into_iter().filter_map(|name| sources.get(name).copied()).collect());
            for (output, name) in node.output.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
                if sources.insert(name, Source::Made(index, output)).is_some() {
                    return None;
                }
            }
        }
        let outputs = part.outputs.iter().map(|output| sources.get(output.name.as_str()).copied());
        Some(Self { outputs: outputs.collect::<Option<_>>()?, nodes, reads })
    }

    /// The nodes that make what a node reads.
    pub fn makers(&self, node: usize) -> impl Iterator<Item = usize> {
        self.reads[node].iter().filter_map(|source| source.node())
    }

    /// For each node, what its results depend on. Those that are `taken_for_data` do, whatever they read.
    pub fn dependences(&self, part: &Part, taken_for_data: impl Fn(usize) -> bool) -> Vec<Dependence> {
        let mut all = Vec::new();
        for (index, node) in self.nodes.iter().enumerate() {
            let most = self.reads[index].iter().map(|source| source.dependence(part, &all)).max();
            let most = most.unwrap_or(Dependence::Constants);
            all.push(match node.op_type.as_str() {
                _ if taken_for_data(index) => Dependence::Data,
                "Shape" | "Size" if ops::is_standard(&node.domain) => most.min(Dependence::Shapes),
                _ => most,
            });
        }
        all
    }

    /// For each node, whether an output needs it.
    pub fn live(&self) -> Vec<bool> {
        let mut live = vec![false; self.nodes.len()];
        self.outputs.iter().filter_map(|output| output.node()).for_each(|node| live[node] = true);
        for node in (0..live.len()).rev() {
            if live[node] {
                self.makers(node).for_each(|maker| live[maker] = true);
            }
        }
        live
    }
}

impl Source {
    pub fn node(self) -> Option<usize> {
        if let Self::Made(node, _) = self { Some(node) } else { None }
    }

    /// Given those of the nodes.
    pub fn dependence(self, part: &Part, nodes: &[Dependence]) -> Dependence {
        match self {
            Self::Input(input) if part.inputs[input].is_extent => Dependence::Shapes,
            Self::Input(_) => Dependence::Data,
            Self::Stored(_) => Dependence::Constants,
            Self::Made(node, _) => nodes[node],
        }
    }
}

/// A node, and those of its branches or its body at any depth.
pub fn with_inner(node: &schema::Node) -> Vec<&schema::Node> {
    let mut nodes = vec![node];
    let mut done = 0;
    while let Some(&node) = nodes.get(done) {
        nodes.extend(graphs(node).flat_map(|graph| &graph.node));
        done += 1;
    }
    nodes
}

pub fn graphs(node: &schema::Node) -> impl Iterator<Item = &schema::Graph> {
    node.attribute.iter().filter_map(|attribute| attribute.g.as_deref())
}

/// Names that inner graphs define for themselves are among them, which does no harm.
fn names_read(node: &schema::Node) -> Vec<&str> {
    let mut names = Vec::new();
    for node in with_inner(node) {
        names.extend(node.input.iter().map(String::as_str));
        names.extend(graphs(node).flat_map(|graph| &graph.output).map(|output| output.name.as_str()));
    }
    names
}
