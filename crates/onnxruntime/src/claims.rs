//! Decides which parts of a graph we take, and says why ONNX Runtime keeps the rest.

use std::collections::{BTreeMap, HashMap, HashSet};

use anekit_compiler::{Chip, estimate};
use anekit_formats::onnx::{self, Trial};
use anekit_mil::{DType, bail, ensure};
use anekit_runtime::{Device, Placement, Result, Target};

use crate::graph::{self, Graph, Node};
use crate::partition;
use crate::settings::{EXCLUDE_OPS, Settings};

pub struct Claims {
    /// The indices of each part's nodes.
    pub parts: Vec<Vec<usize>>,
    pub remarks: Vec<Remark>,
}

/// A line for the log.
pub struct Remark {
    pub text: String,
    pub is_warning: bool,
}

enum Verdict {
    Supported {
        /// By estimate, how much sooner the engine is done with it. `None` if its shapes are not known yet.
        saved_ms: Option<f64>,
    },
    Left {
        reason: String,
    },
    /// It is one of our parts already, or no output needs it.
    Ignored,
}

pub fn decide(graph: &Graph, settings: &Settings, target: &Target) -> Claims {
    // ONNX Runtime may yet inline any other op that has a graph, and cannot do so once a part of that is fused.
    if let Some(op) = graph.parent.as_deref().filter(|op| !["If", "Loop", "Scan"].contains(op)) {
        let text =
            format!("leaves the graph inside {} to ONNX Runtime, which may rewrite it", op.escape_debug());
        return Claims { parts: Vec::new(), remarks: vec![Remark { text, is_warning: false }] };
    }
    let chip = target.settings().chosen_chip();
    let verdict = |(node, is_needed): (&Node, bool)| {
        if !is_needed || node.provider.as_bytes() == crate::NAME.to_bytes() {
            return Verdict::Ignored;
        }
        match examine(node, graph, settings) {
            Ok(trial) => Verdict::Supported { saved_ms: saved_ms(&trial, chip) },
            Err(reason) => Verdict::Left { reason: reason.to_string() },
        }
    };
    let verdicts: Vec<_> = graph.nodes.iter().zip(needed(graph)).map(verdict).collect();

    let mut parts = Vec::new();
    let mut kept = Kept::default();
    for (index, verdict) in verdicts.iter().enumerate() {
        if let Verdict::Left { reason } = verdict {
            kept.add_unsupported(&graph.nodes[index], reason);
        }
    }
    for pieces in partition::parts(&links(graph, &verdicts)) {
        if target.settings().placement == Placement::Engine {
            parts.push(pieces.concat());
            continue;
        }
        let has_product =
            |piece: &Vec<usize>| piece.iter().any(|&index| onnx::has_product(&graph.nodes[index].outline));
        let (heavy, light): (Vec<_>, Vec<_>) = pieces.into_iter().partition(has_product);
        kept.without_products.extend(light.concat());
        let part = heavy.concat();
        if target.device() != Device::Cpu && is_too_small(&part, graph, &verdicts, chip) {
            kept.too_small.extend(part);
        } else if !part.is_empty() {
            parts.push(part);
        }
    }
    let remarks = kept.remarks(graph, &parts, target.device());
    Claims { parts, remarks }
}

/// For each node, whether an output depends on it.
fn needed(graph: &Graph) -> Vec<bool> {
    let mut wanted: HashSet<_> = graph.outputs.iter().collect();
    let mut needed = vec![false; graph.nodes.len()];
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        if node.makes.iter().any(|value| wanted.contains(&value.name)) {
            needed[index] = true;
            wanted.extend(node.reads.iter().map(|value| &value.name));
        }
    }
    needed
}

/// The error is the reason to leave the node.
fn examine(node: &Node, graph: &Graph, settings: &Settings) -> Result<Trial> {
    let names = [&node.outline.op_type, &onnx::full_name(&node.outline)];
    ensure!(node.provider.is_empty(), "{} has taken it", node.provider);
    ensure!(!names.iter().any(|name| settings.excluded_ops.contains(name)), "`{EXCLUDE_OPS}` names it");
    ensure!(!node.has_graphs, "it is control flow, whose inner graphs are considered one by one");
    ensure!(!onnx::is_for_host(&node.outline), "its result is random or has a size that depends on data");
    for value in node.reads.iter().chain(&node.makes) {
        let name = value.name.escape_debug();
        let Some(ty) = &value.ty else { bail!("`{name}` is not known to be a tensor") };
        ensure!(
            onnx::element_type(ty.elem_type.into())? != DType::Fp64,
            "`{name}` is a double, and we compute in fp32 at best"
        );
    }
    let alone = graph::extract(std::slice::from_ref(node), &node.outline.output)?;
    Ok(onnx::try_node(alone, &graph.opsets)?)
}

fn saved_ms(trial: &Trial, chip: Chip) -> Option<f64> {
    let Trial::Translated(function) = trial else { return None };
    let ops: Vec<_> = function.computations().collect();
    Some(estimate::host_ms(function, &ops) - estimate::engine_ms(function, &ops, chip))
}

fn links(graph: &Graph, verdicts: &[Verdict]) -> Vec<partition::Node> {
    let mut makers = HashMap::new();
    let mut links: Vec<partition::Node> = Vec::new();
    for (index, node) in graph.nodes.iter().enumerate() {
        let maker = |value: &graph::Value| makers.get(&value.name).copied();
        let is_constant =
            |value| maker(value).map_or(value.is_constant, |maker: usize| links[maker].is_constant);
        links.push(partition::Node {
            is_ours: matches!(verdicts[index], Verdict::Supported { .. }),
            makers: node.reads.iter().filter_map(maker).collect(),
            is_constant: node.reads.iter().all(is_constant),
        });
        makers.extend(node.makes.iter().map(|value| (&value.name, index)));
    }
    links
}

/// Whether the engine would save less than its dispatch costs. A product whose shapes are open may be of any size.
fn is_too_small(part: &[usize], graph: &Graph, verdicts: &[Verdict], chip: Chip) -> bool {
    let mut saved = 0.0;
    for &index in part {
        match verdicts[index] {
            Verdict::Supported { saved_ms: Some(ms) } => saved += ms,
            _ if onnx::has_product(&graph.nodes[index].outline) => return false,
            _ => {}
        }
    }
    saved < estimate::dispatch_ms(chip)
}

/// The nodes that stay with ONNX Runtime.
#[derive(Default)]
struct Kept {
    /// By op, the label and the reason of each.
    unsupported: BTreeMap<String, Vec<(String, String)>>,
    without_products: Vec<usize>,
    too_small: Vec<usize>,
}

impl Kept {
    fn add_unsupported(&mut self, node: &Node, reason: &str) {
        self.unsupported
            .entry(onnx::full_name(&node.outline))
            .or_default()
            .push((node.label(), reason.into()));
    }

    /// What may surprise a user is a warning: an op that we lack, or that nothing at all is taken.
    fn remarks(&self, graph: &Graph, parts: &[Vec<usize>], device: Device) -> Vec<Remark> {
        let taken: usize = parts.iter().map(Vec::len).sum();
        let unsupported: usize = self.unsupported.values().map(Vec::len).sum();
        let all = taken + unsupported + self.without_products.len() + self.too_small.len();
        // ONNX Runtime asks again about what is left, and about each small branch.
        let is_first_of_main = graph.parent.is_none()
            && graph.nodes.iter().all(|node| node.provider.as_bytes() != crate::NAME.to_bytes());
        let takes_nothing = parts.is_empty() && is_first_of_main;
        let mut remarks = Vec::new();
        if takes_nothing || !parts.is_empty() {
            let place =
                graph.parent.as_ref().map_or(String::new(), |op| format!(" inside {}", op.escape_debug()));
            let text = format!(
                "takes {taken} of {all} nodes{place} for {device}, in {}",
                counted(parts.len(), "part")
            );
            remarks.push(Remark { text, is_warning: takes_nothing || unsupported > 0 });
        }
        for (op, nodes) in &self.unsupported {
            for (index, (label, reason)) in nodes.iter().enumerate() {
                let others = if index == 0 && nodes.len() > 1 {
                    format!(" and {} more", nodes.len() - 1)
                } else {
                    String::new()
                };
                let text = format!("leaves {op} `{label}`{others} to ONNX Runtime: {reason}");
                remarks.push(Remark { text, is_warning: index == 0 });
            }
        }
        let without_gain = [
            (&self.without_products, "they hold no product or convolution"),
            (&self.too_small, "they are too little work to repay a dispatch"),
        ];
        for (nodes, reason) in without_gain {
            let Some(&first) = nodes.first() else { continue };
            let text = format!(
                "leaves {} from `{}` on to ONNX Runtime: {reason}; `placement=engine` takes them",
                counted(nodes.len(), "node"),
                graph.nodes[first].label()
            );
            remarks.push(Remark { text, is_warning: takes_nothing });
        }
        remarks
    }
}

fn counted(count: usize, thing: &str) -> String {
    if count == 1 { format!("1 {thing}") } else { format!("{count} {thing}s") }
}
