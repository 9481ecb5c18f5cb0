//! Finds the integer products of a dynamically quantised model, once for the file.
//!
//! `quantize_dynamic` writes each as `Mul(Cast(MatMulInteger(a, b, ..)), Mul(a_scale, b_scale))`. Taken node by node,
//! that is a sum of exact integers, which no engine can hold. Taken whole, it is a product of floats whose weight is
//! stored as integers. ONNX Runtime makes the same replacement, and calls the result `MatMulIntegerToFloat`.

use std::collections::{HashMap, HashSet};

use super::ops;
use super::schema::{Graph, Node};

/// The domain of the ops that only this pass writes.
pub const DOMAIN: &str = "anekit";

pub fn fuse_integer_products(graph: &mut Graph) {
    fuse(graph, &HashMap::new());
}

/// `outer` has the shapes of the initializers of the graphs around this one.
fn fuse(graph: &mut Graph, outer: &HashMap<String, Vec<i64>>) {
    let mut stored = outer.clone();
    stored.extend(graph.initializer.iter().map(|tensor| (tensor.name.clone(), tensor.dims.clone())));
    for attribute in graph.node.iter_mut().flat_map(|node| &mut node.attribute) {
        if let Some(inner) = &mut attribute.g {
            fuse(inner, &stored);
        }
    }

    let index = Index::new(graph, &stored);
    let found: Vec<_> =
        (0..graph.node.len()).filter_map(|position| index.product_ending_at(position)).collect();
    let mut dropped = HashSet::new();
    for Product { integer, cast, scaling, inputs } in found {
        let mut fused = std::mem::take(&mut graph.node[integer]);
        fused.domain = if fused.op_type == "MatMulInteger" { "com.microsoft" } else { DOMAIN }.into();
        fused.op_type += "ToFloat";
        fused.input = inputs;
        fused.output = std::mem::take(&mut graph.node[scaling].output);
        graph.node[scaling] = fused;
        dropped.extend([integer, cast]);
    }
    let nodes = std::mem::take(&mut graph.node).into_iter().enumerate();
    graph.node = nodes.filter(|(position, _)| !dropped.contains(position)).map(|(_, node)| node).collect();
}

/// The positions of three nodes, and the inputs of the one that takes their place.
struct Product {
    integer: usize,
    cast: usize,
    scaling: usize,
    inputs: Vec<String>,
}

struct Index<'a> {
    nodes: &'a [Node],
    stored: &'a HashMap<String, Vec<i64>>,
    makers: HashMap<&'a str, usize>,
    reads: HashMap<&'a str, usize>,
}

impl<'a> Index<'a> {
    fn new(graph: &'a Graph, stored: &'a HashMap<String, Vec<i64>>) -> Self {
        let mut makers = HashMap::new();
        for (position, node) in graph.node.iter().enumerate() {
            makers.extend(node.output.iter().map(|name| (name.as_str(), position)));
        }
        let mut reads = HashMap::new();
        let mut pending = vec![graph];
        while let Some(graph) = pending.pop() {
            let outputs = graph.output.iter().map(|output| &output.name);
            for name in graph.node.iter().flat_map(|node| &node.input).chain(outputs) {
                *reads.entry(name.as_str()).or_default() += 1;
            }
            let attributes = graph.node.iter().flat_map(|node| &node.attribute);
            pending.extend(attributes.filter_map(|attribute| attribute.g.as_deref()));
        }
        Self { nodes: &graph.node, stored, makers, reads }
    }

    fn is(&self, position: usize, op: &str) -> bool {
        let node = &self.nodes[position];
        node.op_type == op && ops::is_standard(&node.domain)
    }

    fn maker(&self, name: &str, op: &str) -> Option<usize> {
        self.makers.get(name).copied().filter(|&position| self.is(position, op))
    }

    /// The maker of a value that just one node reads.
    fn private_maker(&self, name: &str, op: &str) -> Option<usize> {
        let position = self.maker(name, op)?;
        (self.reads.get(name) == Some(&1) && self.nodes[position].output.len() == 1).then_some(position)
    }

    /// The inputs of a `Mul`, in both orders.
    fn factors(&self, position: usize) -> Vec<(&'a String, &'a String)> {
        match &self.nodes[position].input[..] {
            [first, second] if self.is(position, "Mul") => vec![(first, second), (second, first)],
            _ => Vec::new(),
        }
    }

    fn product_ending_at(&self, scaling: usize) -> Option<Product> {
        self.factors(scaling).into_iter().find_map(|(sums, scales)| {
            let cast = self.private_maker(sums, "Cast")?;
            let sums = self.nodes[cast].input.first()?;
            let integer =
                self.private_maker(sums, "MatMulInteger").or(self.private_maker(sums, "ConvInteger"))?;
            let product = &self.nodes[integer];
            let [a, b, zero_points @ ..] = &product.input[..] else { return None };
            let (a_scale, b_scale) =
                self.factors(self.maker(scales, "Mul")?).into_iter().find(|(first, second)| {
                    self.is_own_scale(first, a)
                        && (self.is_own_scale(second, b) || self.is_by_output(second, product))
                })?;
            let inputs = [a, b, a_scale, b_scale].into_iter().chain(zero_points).cloned().collect();
            Some(Product { integer, cast, scaling, inputs })
        })
    }

    /// Whether one `DynamicQuantizeLinear` makes both.
    fn is_own_scale(&self, scale: &str, codes: &str) -> bool {
        self.maker(codes, "DynamicQuantizeLinear")
            .is_some_and(|position| self.nodes[position].output.get(1).is_some_and(|own| own == scale))
    }

    /// Whether a stored scale is one number, or broadcasts along the output channels of a product.
    fn is_by_output(&self, scale: &str, product: &Node) -> bool {
        let Some(scale) = self.stored.get(scale) else { return false };
        if scale.is_empty() || scale == &[1] {
            return true;
        }
        let Some([outputs, _, kernel @ ..]) = self.stored.get(&product.input[1]).map(Vec::as_slice) else {
            return false;
        };
        if product.op_type == "MatMulInteger" {
            return kernel.is_empty() && scale[..] == self.stored[&product.input[1]][1..];
        }
        let channels = [&[1, *outputs][..], &vec![1; kernel.len()]].concat();
        *scale == channels || *scale == channels[1..]
    }
}
