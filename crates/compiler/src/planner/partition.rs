//! Groups placed ops into as few steps as their order and the limits on a program allow.

use std::collections::HashSet;

use anekit_mil::{Function, Op, ValueId};

use super::placement::Placement;
use crate::lower::{Analysis, Reason};
use crate::rules::MAX_PROGRAM_BYTES;

/// With the output head, five programs of layers make six dispatches a token.
const LAYER_PROGRAMS: usize = 5;
/// Each layer has two cache ports, and a request takes at most 255 inputs.
const MOST_LAYERS: usize = 100;
/// In training, up to every second op has a port for a saved value, a weight or a gradient.
const MOST_TRAINING_OPS: usize = 500;
/// An unrolled recurrence can be any length, and Apple's compiler is slow on long programs.
const MOST_OPS: usize = 4000;

pub struct Part<'a> {
    pub ops: Vec<&'a Op>,
    /// The results that later parts, or the caller, need.
    pub outputs: Vec<ValueId>,
    /// For a host part, why each op is there.
    pub host_reasons: Option<Vec<Reason>>,
}

/// A program also starts at each op whose first result is in `cuts`.
pub fn partition<'a>(
    placement: &Placement<'a>,
    analysis: &Analysis<'a>,
    cuts: &HashSet<ValueId>,
) -> Vec<Part<'a>> {
    let Placement { function, options, ops, .. } = placement;
    let layers = ops.iter().filter_map(|op| op.origin.layer).collect::<HashSet<_>>().len();
    // Layers whose weights are all inputs have the same text, so one program can serve them all.
    let has_baked_weights =
        ops.iter().any(|op| op.arg("weight").is_some_and(|weight| analysis.is_baked(weight)));
    let usual =
        if has_baked_weights { layers.div_ceil(LAYER_PROGRAMS).max(options.fewest_layers) } else { 1 };
    let layers_per_program = options.layers_per_program.unwrap_or(usual).min(MOST_LAYERS);
    let most_ops = options.ops_per_program.unwrap_or(MOST_OPS).max(1);
    let mut parts = Vec::new();
    for members in placement.stages() {
        if let Some((ops, reasons)) = placement.host_ops(&members, analysis) {
            parts.push(Part { ops, outputs: Vec::new(), host_reasons: Some(reasons) });
            continue;
        }
        let members: Vec<_> = members.into_iter().map(|op| ops[op]).collect();
        for program in programs(analysis, &members, layers_per_program, options.training) {
            let pieces = program
                .chunks(most_ops)
                .flat_map(|ops| ops.chunk_by(|_, next| !cuts.contains(&next.results[0])));
            parts.extend(pieces.map(|ops| Part {
                ops: ops.to_vec(),
                outputs: Vec::new(),
                host_reasons: None,
            }));
        }
    }
    assign_outputs(function, analysis, &mut parts);
    parts
}

/// Cuts an engine stage between layers. What follows the last layer gets a program of its own, which
/// prefill and decode can share and which a prompt's early chunks can skip.
fn programs<'a>(
    analysis: &Analysis,
    ops: &[&'a Op],
    layers_per_program: usize,
    is_training: bool,
) -> Vec<Vec<&'a Op>> {
    let mut programs: Vec<Vec<_>> = Vec::new();
    let mut layers = 0;
    let mut bytes = 0;
    let mut baked = HashSet::new();
    for group in ops.chunk_by(|op, next| op.origin.layer.is_some() && op.origin.layer == next.origin.layer) {
        let is_layer = group[0].origin.layer.is_some();
        let add = |baked: &mut HashSet<_>| -> usize {
            let new = group.iter().flat_map(|op| op.operands()).filter(|&operand| baked.insert(operand));
            new.map(|operand| analysis.baked_bytes(operand)).sum()
        };
        let training_ops = group.len() * usize::from(is_training);
        let is_full = if is_layer {
            layers == layers_per_program
                || (is_training && layers == 0)
                || (layers + 1) * training_ops > MOST_TRAINING_OPS
        } else {
            layers > 0
        };
        let added = add(&mut baked);
        if programs.is_empty() || is_full || (bytes > 0 && added > 0 && bytes + added > MAX_PROGRAM_BYTES / 2)
        {
            programs.push(Vec::new());
            baked.clear();
            (layers, bytes) = (0, add(&mut baked));
        } else {
            bytes += added;
        }
        programs.last_mut().expect("one was just added").extend(group);
        layers += usize::from(is_layer);
    }
    programs
}

/// The values that each part reads. A program that shares an earlier one's cache finds the new rows stored in it.
fn reads(analysis: &Analysis, parts: &[Part]) -> Vec<Vec<ValueId>> {
    let mut stored = HashSet::new();
    let mut all = Vec::new();
    for part in parts {
        let mut reads = Vec::new();
        for operand in part.ops.iter().flat_map(|op| op.operands()) {
            let Some(write) = analysis.writes.get(operand) else {
                reads.push(operand);
                continue;
            };
            reads.extend([write.cache, write.slots]);
            if part.host_reasons.is_some() || stored.insert(operand) {
                reads.push(write.x);
            }
        }
        all.push(reads);
    }
    all
}

fn assign_outputs(function: &Function, analysis: &Analysis, parts: &mut Vec<Part>) {
    let mut needed: HashSet<_> = function.body.outputs.iter().copied().collect();
    let reads = reads(analysis, parts);
    for (part, reads) in parts.iter_mut().zip(reads).rev() {
        part.outputs = part
            .ops
            .iter()
            .flat_map(|op| &op.results)
            .copied()
            .filter(|result| needed.contains(result))
            .collect();
        needed.extend(reads);
    }
    let constants: Vec<_> =
        function.body.outputs.iter().copied().filter(|&output| function[output].constant.is_some()).collect();
    if !constants.is_empty() {
        parts.push(Part { ops: Vec::new(), outputs: constants, host_reasons: Some(Vec::new()) });
    }
}
