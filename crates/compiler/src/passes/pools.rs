//! Lets the caller of a decoder say where each token's keys and values go, and which of them it sees.
//!
//! As a model is written, a token's slot is its position. That allows one conversation, and a slot for every position
//! even in a layer that only looks back over a window. So the caches of the layers that have the same window become a
//! *pool*, with two inputs of its own: `slots` for `cache_write`, and `visible` for `attention`.
//!
//! Recurrent states likewise have one slot as they are written. They get several, and all share two inputs: `sources` and
//! `slots`.

use std::collections::{HashMap, HashSet};

use anekit_mil::ops::Call;
use anekit_mil::ops::transformer::recurrence::{self, is_recurrence};
use anekit_mil::ops::transformer::visible::WORD;
use anekit_mil::ops::transformer::{Attention, InPlaceWrites};
use anekit_mil::{DType, Function, Op, OpKind, Result, TensorType, Type, ValueId, invalid};

#[derive(Clone)]
pub struct CachePool {
    /// How many positions a token sees, its own included, if not the whole context.
    pub window: Option<usize>,
    /// The names of its states.
    pub caches: Vec<String>,
}

/// In order of first use. The function's shapes must be fixed.
pub fn cache_pools(function: &Function) -> Result<Vec<CachePool>> {
    let mut pools: Vec<CachePool> = Vec::new();
    let writes = InPlaceWrites::of(function);
    let mut seen = HashSet::new();
    for op in function.computations().filter(|op| is_positioned(op)) {
        let window = window(function, op)?;
        let is_new_state = |&operand: &ValueId| function[operand].ty.is_state() && seen.insert(operand);
        let states = writes.operands(op).into_iter().filter(is_new_state);
        let caches: Vec<_> = states.map(|state| function[state].name.clone()).collect();
        match pools.iter_mut().find(|pool| pool.window == window) {
            Some(pool) => pool.caches.extend(caches),
            None => pools.push(CachePool { window, caches }),
        }
    }
    Ok(pools)
}

/// How many slots [`pool_caches`] gives to each recurrent state, if the function has any.
pub fn state_slots(function: &Function) -> Option<usize> {
    let widths = recurrent_states(function).map(|state| function.ty(state).width());
    widths.reduce(usize::saturating_add).map(recurrence::slots_for)
}

fn recurrent_states(function: &Function) -> impl Iterator<Item = ValueId> {
    function.computations().filter(|op| is_recurrence(op)).filter_map(|op| op.arg("state"))
}

/// Gives each pool so many `slots`, a multiple of 32, and its inputs, which follow `positions`. Those of the recurrent
/// states come next. The function's shapes must be fixed.
pub fn pool_caches(source: &Function, slots: &[usize]) -> Result<Function> {
    let windows: Vec<_> = cache_pools(source)?.into_iter().map(|pool| pool.window).collect();
    let writes = InPlaceWrites::of(source);
    let place = source.body.inputs.iter().position(|&input| source[input].name == "positions");
    let place = place.ok_or_else(|| invalid!("the model has no input `positions`"))?;
    let rows = source.ty(source.body.inputs[place]).count();

    let mut function = source.clone();
    let mut inputs = Vec::new();
    for (pool, slots) in slots.iter().enumerate() {
        let mut input = |name: &str, shape: &[usize]| {
            function.add_value(format!("{name}_{pool}"), TensorType::new(DType::Int32, shape).into(), None)
        };
        inputs.push([input("slots", &[1, rows]), input("visible", &[1, rows, slots / WORD])]);
    }
    let of_states = pool_states(&mut function, rows);
    function.body.inputs.splice(place + 1..place + 1, [inputs.concat(), of_states].concat());

    // The pool of each attention and of each of its writes, by their results.
    let mut pools = HashMap::new();
    for op in source.computations().filter(|op| is_positioned(op)) {
        let window = window(source, op)?;
        let pool = windows.iter().position(|&known| known == window).filter(|&pool| pool < slots.len());
        let pool = pool.ok_or_else(|| invalid!("the plan does not suit the model's windows"))?;
        pools.insert(op.results[0], pool);
        for written in ["key", "value"].into_iter().filter_map(|name| op.arg(name)) {
            let write = writes.get(written).ok_or_else(|| invalid!("a layer's caches are not its own"))?;
            let ty = source.ty(written).with_shape([1, slots[pool], source.ty(written).width()]);
            function[write.cache].ty = Type::State(Box::new(ty.clone().into()));
            function[written].ty = ty.into();
            pools.insert(written, pool);
        }
    }
    for op in &mut function.body.ops {
        let Some(&pool) = op.results.first().and_then(|result| pools.get(result)) else { continue };
        let [slots, visible] = inputs[pool];
        match op.kind {
            OpKind::CacheWrite => replace(op, &["slots"], "slots", slots),
            _ => replace(op, &["positions", "causal", "window"], "visible", visible),
        }
    }
    Ok(function)
}

/// Gives the recurrent states their slots, and returns their new inputs.
fn pool_states(function: &mut Function, rows: usize) -> Vec<ValueId> {
    let Some(count) = state_slots(function) else { return Vec::new() };
    for state in Vec::from_iter(recurrent_states(function)) {
        let ty = function.ty(state).with_shape([1, count, function.ty(state).width()]);
        function[state].ty = Type::State(Box::new(ty.into()));
    }
    let [sources, slots] = ["state_sources", "state_slots"].map(|name| {
        function.add_value(name.to_string(), TensorType::new(DType::Int32, [1, rows]).into(), None)
    });
    for op in function.body.ops.iter_mut().filter(|op| is_recurrence(op)) {
        replace(op, &["positions", "sources"], "sources", sources);
        replace(op, &["slots"], "slots", slots);
    }
    vec![sources, slots]
}

fn is_positioned(op: &Op) -> bool {
    op.kind == OpKind::Attention && op.arg("positions").is_some()
}

fn window(function: &Function, op: &Op) -> Result<Option<usize>> {
    let attention = Attention::of(&Call::new(function, op))?;
    Ok(attention.window.filter(|&window| window < attention.keys))
}

fn replace(op: &mut Op, old: &[&str], name: &str, value: ValueId) {
    op.args.retain(|(known, _)| !old.contains(&known.as_str()));
    op.args.push((name.into(), vec![value]));
}
