//! Puts nodes after those whose results they read. The standard asks for that order, but ONNX Runtime does not, and
//! its own tools write files without it.

use std::collections::HashMap;

use super::schema::{Graph, Node};

/// Nodes that are in order stay as they are. A cycle is left for the translation to report.
pub fn sort(graph: &mut Graph) {
    for attribute in graph.node.iter_mut().flat_map(|node| &mut node.attribute) {
        if let Some(inner) = &mut attribute.g {
            sort(inner);
        }
    }
    let order = order(&graph.node);
    let mut nodes = std::mem::take(&mut graph.node);
    graph.node = order.into_iter().map(|position| std::mem::take(&mut nodes[position])).collect();
}

fn order(nodes: &[Node]) -> Vec<usize> {
    let mut makers = HashMap::new();
    for (position, node) in nodes.iter().enumerate() {
        makers
            .extend(node.output.iter().filter(|name| !name.is_empty()).map(|name| (name.as_str(), position)));
    }
    let mut order = Vec::new();
    let mut is_seen = vec![false; nodes.len()];
    // Each node with whether its makers have been seen to.
    let mut pending: Vec<_> = (0..nodes.len()).rev().map(|position| (position, false)).collect();
    while let Some((position, is_ready)) = pending.pop() {
        if is_ready {
            order.push(position);
        } else if !std::mem::replace(&mut is_seen[position], true) {
            pending.push((position, true));
            let needed = reads(&nodes[position]).into_iter().filter_map(|name| makers.get(name));
            pending.extend(needed.map(|&maker| (maker, false)));
        }
    }
    order
}

/// The names that a node reads, and those that its graphs take from outside.
fn reads(node: &Node) -> Vec<&str> {
    let mut names: Vec<_> = node.input.iter().map(String::as_str).collect();
    for graph in node.attribute.iter().filter_map(|attribute| attribute.g.as_deref()) {
        let results = graph.node.iter().flat_map(|node| &node.output);
        let inputs = graph.input.iter().map(|input| &input.name);
        let stored = graph.initializer.iter().map(|tensor| &tensor.name);
        let own: std::collections::HashSet<_> =
            results.chain(inputs).chain(stored).map(String::as_str).collect();
        let outputs = graph.output.iter().map(|output| output.name.as_str());
        names.extend(graph.node.iter().flat_map(reads).chain(outputs).filter(|name| !own.contains(name)));
    }
    names
}
