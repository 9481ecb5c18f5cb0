//! What the log says of our claims on a graph.
//!
//! ONNX Runtime shows only warnings by default. Those are what may surprise a user: that we cannot run an op, or that we
//! take nothing at all.

use std::collections::BTreeMap;

use anekit_formats::onnx;
use anekit_runtime::Device;

use crate::claims::{Claims, Left};
use crate::graph::Graph;

pub struct Remark {
    pub text: String,
    pub is_warning: bool,
}

pub fn on(claims: &Claims, graph: &Graph, device: Device) -> Vec<Remark> {
    // The work may also be in the graphs of control flow, or in nodes that are taken already.
    let may_work_elsewhere =
        graph.parent.is_some() || graph.nodes.iter().any(|node| node.has_graphs || node.is_taken);
    let takes_nothing = claims.parts.is_empty() && !may_work_elsewhere;
    let mut remarks = Vec::new();
    if takes_nothing || !claims.parts.is_empty() {
        let is_warning = takes_nothing || claims.left.iter().any(|left| left.is_unsupported);
        remarks.push(Remark { text: summary(claims, graph, device), is_warning });
    }

    let mut by_op: BTreeMap<_, Vec<&Left>> = BTreeMap::new();
    for left in &claims.left {
        let op = onnx::full_name(&graph.nodes[left.node].outline);
        by_op.entry((op, left.is_unsupported)).or_default().push(left);
    }
    for ((op, is_unsupported), nodes) in by_op {
        for (index, Left { node, reason, .. }) in nodes.iter().enumerate() {
            let label = graph.nodes[*node].label();
            let count =
                if nodes.len() > 1 { format!(", {} of {},", index + 1, nodes.len()) } else { String::new() };
            let text = format!("leaves {op} `{label}`{count} to ONNX Runtime: {reason}");
            remarks.push(Remark { text, is_warning: index == 0 && (is_unsupported || takes_nothing) });
        }
    }

    let without_gain = [
        (&claims.without_products, "no product or convolution is among them"),
        (&claims.too_small, "they are too little work to repay a dispatch"),
    ];
    for (nodes, reason) in without_gain {
        let Some(&first) = nodes.first() else { continue };
        let text = format!(
            "leaves {} to ONNX Runtime, first `{}`: {reason}; `placement=engine` takes them",
            counted(nodes.len(), "node"),
            graph.nodes[first].label()
        );
        remarks.push(Remark { text, is_warning: takes_nothing });
    }
    remarks
}

fn summary(claims: &Claims, graph: &Graph, device: Device) -> String {
    let taken: usize = claims.parts.iter().map(Vec::len).sum();
    let all = taken + claims.left.len() + claims.without_products.len() + claims.too_small.len();
    let place = graph.parent.as_ref().map_or(String::new(), |op| format!(" inside {}", op.escape_debug()));
    format!(
        "takes {taken} of {}{place} for {device}, in {}",
        counted(all, "node"),
        counted(claims.parts.len(), "part")
    )
}

fn counted(count: usize, thing: &str) -> String {
    if count == 1 { format!("1 {thing}") } else { format!("{count} {thing}s") }
}
