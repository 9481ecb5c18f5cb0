//! Decides where each op runs, and groups the ops into as few steps as their order allows.

use std::collections::{BTreeMap, HashSet};

use anekit_mil::ops::Call;
use anekit_mil::{Function, Op, Result, ValueId, bail};

use super::PlanOptions;
use crate::lower::{self, Knowledge};
use crate::rules::MAX_PROGRAM_BYTES;

/// With the output head, five programs of layers make six dispatches a token.
const LAYER_PROGRAMS: usize = 5;
/// Espresso runs three fused layers on hardware; fewer would only add dispatches.
const FEWEST_LAYERS: usize = 3;
/// Each layer has two cache ports, and a request takes at most 255 inputs.
const MOST_LAYERS: usize = 100;
/// In training, up to every second op has a port for a saved value, a weight or a gradient.
const MOST_TRAINING_OPS: usize = 500;

pub struct Part<'a> {
    pub ops: Vec<&'a Op>,
    /// The results that later parts, or the caller, need.
    pub outputs: Vec<ValueId>,
    /// For a host part, why each op is there.
    pub host_reasons: Option<Vec<String>>,
}

pub fn partition<'a>(
    function: &'a Function,
    knowledge: &mut Knowledge<'a>,
    options: &PlanOptions,
) -> Result<Vec<Part<'a>>> {
    let ops: Vec<_> = function.computations().collect();
    let mut reasons = Vec::new();
    for op in &ops {
        let vetoed = options.vetoes.iter().find_map(|veto| veto(function, op));
        let reason = vetoed.or_else(|| lower::obstacle(knowledge, op));
        if let Some(reason) =
            reason.as_ref().filter(|_| op.operands().any(|operand| function[operand].ty.is_state()))
        {
            bail!(
                "{} cannot run on an {}: {reason}; use a smaller --context or --device cpu",
                function.describe(op),
                options.chip
            );
        }
        reasons.push(reason);
    }
    let mut stages = stages(function, &ops, &reasons, options);
    if !options.force_engine && stages.len() > 1 {
        for members in
            stages.iter().filter(|members| members.iter().all(|&op| Call::new(function, ops[op]).macs() == 0))
        {
            for &op in members {
                reasons[op].get_or_insert_with(|| "too little work to repay a dispatch".into());
            }
        }
        stages = self::stages(function, &ops, &reasons, options);
    }
    let layers = ops.iter().filter_map(|op| op.origin.layer).collect::<HashSet<_>>().len();
    // Layers whose weights are all inputs have the same text, so one program can serve them all.
    let has_baked_weights =
        ops.iter().any(|op| op.arg("weight").is_some_and(|weight| function[weight].constant.is_some()));
    let usual = if has_baked_weights { layers.div_ceil(LAYER_PROGRAMS).max(FEWEST_LAYERS) } else { 1 };
    let layers_per_program = options.layers_per_program.unwrap_or(usual).min(MOST_LAYERS);
    let mut parts = Vec::new();
    for members in stages {
        let host_reasons: Option<Vec<_>> = members.iter().map(|&op| reasons[op].clone()).collect();
        let members: Vec<_> = members.into_iter().map(|op| ops[op]).collect();
        match host_reasons {
            Some(_) => parts.push(Part { ops: members, outputs: Vec::new(), host_reasons }),
            None => parts.extend(programs(function, &members, layers_per_program, options)),
        }
    }
    assign_outputs(function, &mut parts);
    Ok(parts)
}

/// Puts each op in the earliest stage that has its operands. Stages alternate between host and engine.
fn stages(
    function: &Function,
    ops: &[&Op],
    host_reasons: &[Option<String>],
    options: &PlanOptions,
) -> Vec<Vec<usize>> {
    let mut ready = vec![0; function.values.len()];
    let mut stages: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    for (index, op) in ops.iter().enumerate() {
        let earliest = op.operands().map(|operand| ready[operand.0]).max().unwrap_or(0);
        // Hoisting part of the backward pass would tear its layers apart, and they could share no program.
        let earliest =
            earliest.max(stages.keys().copied().next_back().filter(|_| options.training).unwrap_or(0));
        let stage = earliest + usize::from((earliest % 2 == 0) != host_reasons[index].is_some());
        op.results.iter().for_each(|result| ready[result.0] = stage);
        stages.entry(stage).or_default().push(index);
    }
    stages.into_values().collect()
}

/// Cuts an engine stage between layers. What follows the last layer gets a program of its own, which
/// prefill and decode can share and which a prompt's early chunks can skip.
fn programs<'a>(
    function: &Function,
    ops: &[&'a Op],
    layers_per_program: usize,
    options: &PlanOptions,
) -> Vec<Part<'a>> {
    let mut parts: Vec<Part> = Vec::new();
    let (mut layers, mut bytes) = (0, 0);
    for group in ops.chunk_by(|op, next| op.origin.layer.is_some() && op.origin.layer == next.origin.layer) {
        let is_layer = group[0].origin.layer.is_some();
        let constants =
            group.iter().flat_map(|op| op.operands()).filter_map(|operand| function.constant(operand));
        let group_bytes: usize = constants.map(|tensor| 2 * tensor.count()).sum();
        let training_ops = group.len() * usize::from(options.training);
        let is_full = match is_layer {
            true => {
                layers == layers_per_program
                    || (options.training && layers == 0)
                    || (layers + 1) * training_ops > MOST_TRAINING_OPS
            }
            false => layers > 0,
        };
        if parts.is_empty() || is_full || (bytes > 0 && bytes + group_bytes > MAX_PROGRAM_BYTES / 2) {
            parts.push(Part { ops: Vec::new(), outputs: Vec::new(), host_reasons: None });
            (layers, bytes) = (0, 0);
        }
        parts.last_mut().expect("one was just added").ops.extend(group);
        (layers, bytes) = (layers + usize::from(is_layer), bytes + group_bytes);
    }
    let most_ops = options.ops_per_program.unwrap_or(usize::MAX).max(1);
    let capped = parts.iter().flat_map(|part| part.ops.chunks(most_ops));
    capped.map(|ops| Part { ops: ops.to_vec(), outputs: Vec::new(), host_reasons: None }).collect()
}

fn assign_outputs(function: &Function, parts: &mut Vec<Part>) {
    let mut needed: HashSet<_> = function.body.outputs.iter().copied().collect();
    for part in parts.iter_mut().rev() {
        part.outputs = part
            .ops
            .iter()
            .flat_map(|op| &op.results)
            .copied()
            .filter(|result| needed.contains(result))
            .collect();
        needed.extend(part.ops.iter().flat_map(|op| op.operands()));
    }
    let constants: Vec<_> =
        function.body.outputs.iter().copied().filter(|&output| function[output].constant.is_some()).collect();
    if !constants.is_empty() {
        parts.push(Part { ops: Vec::new(), outputs: constants, host_reasons: Some(Vec::new()) });
    }
}
