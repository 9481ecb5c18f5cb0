//! MIL text does not say which layer an op is in, and plans are cut between layers.

use std::collections::HashSet;

use anekit_mil::{Function, Op, OpKind};

/// One follows the attention, and one the MLP.
const RESIDUAL_SUMS_PER_LAYER: usize = 2;

/// Gives the ops of a decoder's function that was read back from text their layers again.
pub fn number_layers(function: &mut Function) {
    let ops = &mut function.body.ops;
    let is_norm = |op: &Op| matches!(op.kind, OpKind::RmsNorm | OpKind::LayerNorm);
    let normalised: HashSet<_> = ops.iter().filter(|op| is_norm(op)).filter_map(|op| op.arg("x")).collect();
    let is_residual_sum =
        |op: &Op| op.kind == OpKind::Add && op.arg("x").is_some_and(|x| normalised.contains(&x));
    let Some(first) = ops.iter().position(is_norm) else { return };
    let Some(last) = ops.iter().rposition(is_residual_sum) else { return };
    let mut sums = 0;
    for op in ops.iter_mut().take(last + 1).skip(first) {
        op.origin.layer = Some(sums / RESIDUAL_SUMS_PER_LAYER);
        sums += usize::from(is_residual_sum(op));
    }
}
