//! Turns Core ML's states into inputs and outputs, so that no device needs to know of them.

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::transformer::recurrence::is_recurrence;
use anekit_mil::{Block, Function, Op, OpKind, Result, Type, ValueId, ensure, invalid};

/// A state that the caller keeps: it starts as zeros, and each call's `output` is the next call's `input`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LiftedState {
    pub input: String,
    pub output: String,
}

/// Makes each state a plain input of the same name, and appends its next value to the outputs. The caches
/// of `attention` stay states, as do those of recurrences.
pub fn lift_states(function: &Function) -> Result<(Function, Vec<LiftedState>)> {
    let takes_caches =
        |op: &&Op| matches!(op.kind, OpKind::CacheWrite | OpKind::Attention) || is_recurrence(op);
    let caches: HashSet<_> = function.computations().filter(takes_caches).flat_map(Op::operands).collect();
    let states: Vec<_> = function.states().filter(|state| !caches.contains(state)).collect();
    let mut lifted = function.clone();
    let mut contents: HashMap<_, _> = states.iter().map(|&state| (state, state)).collect();
    follow(function, &mut lifted.body, &mut contents, true)?;
    let mut names: HashSet<_> = function.values.iter().map(|value| value.name.clone()).collect();
    let mut list = Vec::new();
    for state in states {
        let Type::State(content) = function[state].ty.clone() else { continue };
        let input = function[state].name.clone();
        let mut output = format!("{}_next", function[state].name);
        while !names.insert(output.clone()) {
            output.push('_');
        }
        lifted[state].ty = (*content).clone();
        let next = lifted.add_value(output.clone(), *content, None);
        lifted.body.ops.push(Op::new(
            OpKind::Identity,
            vec![("x".into(), vec![contents[&state]])],
            vec![next],
            Default::default(),
        ));
        lifted.body.outputs.push(next);
        list.push(LiftedState { input, output });
    }
    Ok((lifted, list))
}

/// Replaces each read by what was last written, and drops the writes.
fn follow(
    function: &Function,
    block: &mut Block,
    contents: &mut HashMap<ValueId, ValueId>,
    may_write: bool,
) -> Result<()> {
    for op in &mut block.ops {
        op.blocks.iter_mut().try_for_each(|inner| follow(function, inner, contents, false))?;
        if !matches!(op.kind, OpKind::ReadState | OpKind::WriteState) {
            continue;
        }
        let fault = |what: &str| invalid!("{what}").in_op(function, op);
        let content = op
            .arg("input")
            .and_then(|state| contents.get_mut(&state))
            .ok_or_else(|| fault("`input` must be a state"))?;
        if op.kind == OpKind::WriteState {
            ensure!(may_write, "{}", fault("a state cannot be written in a branch or a loop"));
            *content = op.arg("data").ok_or_else(|| fault("the argument `data` is missing"))?;
        } else {
            *op = Op::new(
                OpKind::Identity,
                vec![("x".into(), vec![*content])],
                op.results.clone(),
                op.origin.clone(),
            );
        }
    }
    block.ops.retain(|op| op.kind != OpKind::WriteState);
    Ok(())
}
