//! Decides which parts of a graph we take, and why ONNX Runtime keeps the rest.

use std::collections::{HashMap, HashSet};

use anekit_compiler::{Chip, estimate};
use anekit_formats::onnx::{self, Trial};
use anekit_mil::{DType, bail, ensure};
use anekit_runtime::{Device, Placement, Result, Target};

use crate::graph::{self, Graph, Node};
use crate::partition::{self, Piece};
use crate::settings::{EXCLUDE_OPS, Settings};

/// Nodes go by their indices in the graph.
#[derive(Default)]
pub struct Claims {
    pub parts: Vec<Vec<usize>>,
    pub left: Vec<Left>,
    /// We could run these, but the engine would gain nothing.
    pub without_products: Vec<usize>,
    pub too_small: Vec<usize>,
}

pub struct Left {
    pub node: usize,
    pub reason: String,
    /// We cannot run it. Otherwise it is better left, or the user has asked for that.
    pub is_unsupported: bool,
}

enum Verdict {
    NotOurs,
    Ours {
        /// By estimate. `None` if its shapes are not known yet.
        host_ms: Option<f64>,
    },
}

pub fn decide(graph: &Graph, settings: &Settings, target: &Target) -> Claims {
    let chip = target.settings().chosen_chip();
    let makers = makers(graph);
    let mut claims = Claims::default();
    let mut verdicts = Vec::new();
    for (index, (node, place)) in graph.nodes.iter().zip(places(graph, &makers)).enumerate() {
        let mut leave = |reason, is_unsupported| {
            claims.left.push(Left { node: index, reason, is_unsupported });
            Verdict::NotOurs
        };
        verdicts.push(if !place.is_needed || node.is_taken {
            Verdict::NotOurs
        } else if let Some(reason) = better_left(node, graph, place, settings) {
            leave(reason, false)
        } else {
            match examine(node, graph) {
                Ok(trial) => Verdict::Ours { host_ms: host_ms(&trial) },
                Err(reason) => leave(reason.to_string(), true),
            }
        });
    }

    let has_product = |piece: &Piece| piece.iter().any(|&index| graph.nodes[index].has_product());
    for pieces in partition::parts(&links(graph, makers, &verdicts)) {
        if target.settings().placement == Placement::Engine {
            claims.parts.push(pieces.concat());
            continue;
        }
        let (heavy, light): (Vec<_>, Vec<_>) = pieces.into_iter().partition(has_product);
        claims.without_products.extend(light.concat());
        let part = heavy.concat();
        if target.device() != Device::Cpu && is_too_small(&part, graph, &verdicts, chip) {
            claims.too_small.extend(part);
        } else if !part.is_empty() {
            claims.parts.push(part);
        }
    }
    claims
}

/// For each node, those whose results it reads.
fn makers(graph: &Graph) -> Vec<Vec<usize>> {
    let mut by_value = HashMap::new();
    let mut makers = Vec::new();
    for (index, node) in graph.nodes.iter().enumerate() {
        makers.push(node.reads.iter().filter_map(|value| by_value.get(&value.name).copied()).collect());
        by_value.extend(node.makes.iter().map(|value| (&value.name, index)));
    }
    makers
}

/// What lies before and after a node.
#[derive(Clone, Copy, Default)]
struct Place {
    /// An output depends on it.
    is_needed: bool,
    follows_product: bool,
    leads_to_product: bool,
}

fn places(graph: &Graph, makers: &[Vec<usize>]) -> Vec<Place> {
    let mut places = vec![Place::default(); graph.nodes.len()];
    for index in 0..places.len() {
        let is_after = |&maker: &usize| places[maker].follows_product || graph.nodes[maker].has_product();
        places[index].follows_product = makers[index].iter().any(is_after);
    }
    let outputs: HashSet<_> = graph.outputs.iter().collect();
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        places[index].is_needed |= node.makes.iter().any(|value| outputs.contains(&value.name));
        let Place { is_needed, leads_to_product, .. } = places[index];
        for &maker in &makers[index] {
            places[maker].is_needed |= is_needed;
            places[maker].leads_to_product |= leads_to_product || node.has_product();
        }
    }
    places
}

fn better_left(node: &Node, graph: &Graph, place: Place, settings: &Settings) -> Option<String> {
    if settings.excluded_ops.contains(&onnx::full_name(&node.outline)) {
        return Some(format!("`{EXCLUDE_OPS}` names it"));
    }
    // ONNX Runtime may yet inline any other op that has a graph, and cannot do so once a part of that is fused.
    if let Some(op) = graph.parent.as_deref().filter(|op| !["If", "Loop", "Scan"].contains(op)) {
        return Some(format!("it is inside {}, which may yet be rewritten", op.escape_debug()));
    }
    if node.has_graphs {
        return Some("it is control flow, whose inner graphs are considered one by one".into());
    }
    // Between products we take such an op after all. The guard only sees how an error grows within one part.
    if onnx::is_for_host(&node.outline) && !(place.follows_product && place.leads_to_product) {
        return Some("its result is random or has a size that depends on data".into());
    }
    None
}

/// The error says why we cannot run the node as ONNX Runtime would.
fn examine(node: &Node, graph: &Graph) -> Result<Trial> {
    for value in node.reads.iter().chain(&node.makes) {
        let name = value.name.escape_debug();
        let Some(ty) = &value.ty else { bail!("`{name}` is not known to be a tensor") };
        let dtype = onnx::element_type(ty.elem_type.into())?;
        ensure!(dtype != DType::Fp64, "`{name}` is a double, and anekit computes in fp32 at best");
    }
    let alone = graph::extract(std::slice::from_ref(node), &node.outline.output)?;
    let is_seeded = alone.node[0].attribute.iter().any(|attribute| attribute.name == "seed");
    ensure!(
        !(is_seeded && onnx::is_for_host(&node.outline)),
        "it has a seed, from which anekit would draw other numbers"
    );
    Ok(onnx::try_node(alone, &graph.opsets)?)
}

fn host_ms(trial: &Trial) -> Option<f64> {
    let Trial::Translated(function) = trial else { return None };
    let ops: Vec<_> = function.computations().collect();
    Some(estimate::host_ms(function, &ops))
}

fn links(graph: &Graph, makers: Vec<Vec<usize>>, verdicts: &[Verdict]) -> Vec<partition::Node> {
    let mut links: Vec<partition::Node> = Vec::new();
    for ((node, makers), verdict) in graph.nodes.iter().zip(makers).zip(verdicts) {
        let reads_input = node.reads.iter().filter(|value| !value.is_constant).count() > makers.len();
        let is_constant = !reads_input && makers.iter().all(|&maker| links[maker].is_constant);
        links.push(partition::Node { is_ours: matches!(verdict, Verdict::Ours { .. }), makers, is_constant });
    }
    links
}

/// Whether the host is done in less time than a dispatch takes. A product whose shapes are open may be of any size.
fn is_too_small(part: &[usize], graph: &Graph, verdicts: &[Verdict], chip: Chip) -> bool {
    let mut total = 0.0;
    for &index in part {
        match verdicts[index] {
            Verdict::Ours { host_ms: Some(ms) } => total += ms,
            _ if graph.nodes[index].has_product() => return false,
            _ => {}
        }
    }
    total < estimate::dispatch_ms(chip)
}
