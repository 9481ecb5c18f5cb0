//! The light ops of a language model that the engine could run, but that the host does better.

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::Call;
use anekit_mil::ops::transformer::recurrence::is_recurrence;
use anekit_mil::{Function, Op, OpKind, ValueId};

use crate::PlanOptions;

/// Left to the engine, these would round a decay near 1, and those between two recurrences would cost a dispatch.
const RECURRENCE: &str = "it prepares a recurrence, which the host runs in fp32";
/// A cap of 30 multiplies the error of the engine's table by as much.
const CAP: &str = "it caps the logits, for which the engine's tanh is too coarse";

/// The reason for each such op, by its result.
pub fn reasons(function: &Function, options: &PlanOptions) -> HashMap<ValueId, &'static str> {
    let mut reasons = HashMap::new();
    let operands = function.computations().filter(|op| is_recurrence(op)).flat_map(Op::operands);
    for op in since_last_product(function, operands) {
        reasons.insert(op.results[0], RECURRENCE);
    }
    if options.outputs_are_logits {
        let tail = since_last_product(function, function.body.outputs.iter().copied());
        if tail.iter().any(|op| op.kind == OpKind::Tanh) {
            reasons.extend(tail.iter().map(|op| (op.results[0], CAP)));
        }
    }
    reasons
}

/// The ops without multiply-adds that lead to `values` with no other op in between.
fn since_last_product(function: &Function, values: impl Iterator<Item = ValueId>) -> Vec<&Op> {
    let mut wanted: HashSet<_> = values.collect();
    let mut ops = Vec::new();
    for op in function.body.ops.iter().rev() {
        let is_wanted = op.results.first().is_some_and(|result| wanted.contains(result));
        if is_wanted && op.kind != OpKind::Const && Call::new(function, op).macs() == 0 {
            wanted.extend(op.operands());
            ops.push(op);
        }
    }
    ops
}
