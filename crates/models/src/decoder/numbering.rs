//! MIL text does not say which layer an op is in, and plans are cut between layers.

use std::collections::HashSet;

use anekit_mil::ops::transformer::recurrence::is_recurrence;
use anekit_mil::{Function, Op, OpKind};

/// Gives the ops of a decoder's function that was read back from text their layers again.
///
/// A layer starts at the norm of the residual stream that comes before its attention or its recurrences.
pub fn number_layers(function: &mut Function) {
    let ops = &mut function.body.ops;
    let sums = ops.iter().filter(|op| op.kind == OpKind::Add);
    let added_to: HashSet<_> = sums.filter_map(|op| op.arg("x")).collect();
    let mut starts = Vec::new();
    let mut last_norm = None;
    for (index, op) in ops.iter().enumerate() {
        if is_norm(op) && op.arg("x").is_some_and(|x| added_to.contains(&x)) {
            last_norm = Some(index);
        }
        if op.kind == OpKind::Attention || is_recurrence(op) {
            starts.extend(last_norm.take());
        }
    }
    // The head starts at the last norm, or at the slice that gives that the last row.
    let Some(final_norm) = ops.iter().rposition(is_norm) else { return };
    let is_before_head = |op: &Op| !matches!(op.kind, OpKind::SliceByIndex | OpKind::Const);
    let Some(last) = ops[..final_norm].iter().rposition(is_before_head) else { return };
    for (index, op) in ops[..=last].iter_mut().enumerate() {
        op.origin.layer = starts.partition_point(|&start| start <= index).checked_sub(1);
    }
}

fn is_norm(op: &Op) -> bool {
    matches!(op.kind, OpKind::RmsNorm | OpKind::LayerNorm)
}
