//! Which ops a remedy reaches, going back from those at fault. An op goes by the name of its result.

use std::collections::{BTreeSet, HashSet};

use anekit_mil::ops::Call;
use anekit_mil::{Function, Op, OpKind, ValueId};

/// The names of the results of `culprits`, and of the ops up to `steps` before them. Moving elements is no step.
pub fn ancestors(
    function: &Function,
    culprits: &BTreeSet<ValueId>,
    steps: usize,
    takes_products: bool,
) -> Vec<String> {
    let mut steps_left = vec![None; function.values.len()];
    for &value in
        if steps == usize::MAX { function.body.outputs.iter().collect() } else { Vec::from_iter(culprits) }
    {
        steps_left[value.0] = Some(steps);
    }
    let mut names = Vec::new();
    for op in function.body.ops.iter().rev().filter(|op| op.kind != OpKind::Const) {
        let Some(left) = op.results.iter().filter_map(|result| steps_left[result.0]).max() else { continue };
        if !takes_products && Call::new(function, op).macs() > 0 {
            continue;
        }
        names.push(function[op.results[0]].name.clone());
        let is_move = op.kind.magnitude() == anekit_mil::ops::Magnitude::Bounded;
        for operand in op.operands() {
            steps_left[operand.0] = steps_left[operand.0].max(left.checked_sub(usize::from(!is_move)));
        }
    }
    names
}

/// The culprits that little work leads to, each with all that work. Together they have at most `share` of the
/// multiply-adds. A model without any has no such distinction.
pub fn cheap_sources(function: &Function, culprits: &BTreeSet<ValueId>, share: f64) -> Vec<String> {
    let mut spare = share * macs(function, function.computations());
    let mut taken: HashSet<ValueId> = HashSet::new();
    for op in function.computations().filter(|op| op.results.iter().any(|result| culprits.contains(result))) {
        let mut sources = leading_to(function, op.results.iter().copied());
        sources.retain(|source| !taken.contains(&source.results[0]));
        let cost = macs(function, sources.iter().copied());
        if cost < spare {
            spare -= cost;
            taken.extend(sources.iter().map(|source| source.results[0]));
        }
    }
    // The light ops that follow come along. A quotient on its way to an arctangent has no bound for the engine to take.
    for op in function.computations().filter(|op| Call::new(function, op).macs() == 0) {
        let mut computed = op.operands().filter(|&operand| function[operand].constant.is_none()).peekable();
        if computed.peek().is_some() && computed.all(|operand| taken.contains(&operand)) {
            taken.extend(op.results.first());
        }
    }
    taken.into_iter().map(|value| function[value].name.clone()).collect()
}

/// The first of the ops that lead to the culprits, as far as they have less than `share` of the multiply-adds.
pub fn start(function: &Function, culprits: &BTreeSet<ValueId>, share: f64) -> Vec<String> {
    let mut spare = share * macs(function, function.computations());
    let is_affordable = |op: &&Op| {
        spare -= macs(function, [*op].into_iter());
        spare > 0.0
    };
    let first = leading_to(function, culprits.iter().copied()).into_iter().take_while(is_affordable);
    first.map(|op| function[op.results[0]].name.clone()).collect()
}

/// The ops that make these values or anything that they depend on, in order.
fn leading_to(function: &Function, values: impl Iterator<Item = ValueId>) -> Vec<&Op> {
    let mut is_needed = vec![false; function.values.len()];
    values.for_each(|value| is_needed[value.0] = true);
    let mut ops = Vec::new();
    for op in function.body.ops.iter().rev().filter(|op| op.kind != OpKind::Const) {
        if op.results.iter().any(|result| is_needed[result.0]) {
            op.operands().for_each(|operand| is_needed[operand.0] = true);
            ops.push(op);
        }
    }
    ops.reverse();
    ops
}

fn macs<'a>(function: &Function, ops: impl Iterator<Item = &'a Op>) -> f64 {
    ops.map(|op| Call::new(function, op).macs() as f64).sum()
}
