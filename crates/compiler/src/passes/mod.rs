//! Rewrites of portable graphs that hold for every device. Each takes time and memory in proportion to the
//! graph, and hands on the names of values and the origins of ops.

mod activations;
mod attention;
mod extract;
mod finish;
mod fold;
mod layout;
mod long_axes;
mod norms;
mod peephole;
mod pools;
mod products;
mod rounding;
mod specialize;
mod states;
#[cfg(test)]
mod tests;

use anekit_mil::ops::Call;
use anekit_mil::{
    Context, DType, Function, OpKind, Result, Setting, TensorType, Type, ValueId, bail, ensure, shape,
};
pub use attention::fuse_attention;
pub use extract::{extract, prune, side_by_side};
pub use finish::finished;
pub use long_axes::fold_long_axes;
pub use pools::{CachePool, cache_pools, pool_caches, state_slots};
pub use rounding::without_dynamic_rounding;
pub use specialize::{shape_inputs, specialize};
pub use states::{LiftedState, lift_states};

/// Gives the named inputs new shapes, infers every other type from them, and simplifies. After this every
/// op is one that we know and is not a composite, and every value has a fixed shape.
pub fn fix_shapes(function: &Function, shapes: &[(&str, &[usize])]) -> Result<Function> {
    let fixed = fix_shapes_of_any_size(function, shapes)?;
    check_memory(&fixed)?;
    Ok(fixed)
}

/// As [`fix_shapes`], for a function that will only be planned, and so need not fit in this machine's memory.
pub fn fix_shapes_of_any_size(function: &Function, shapes: &[(&str, &[usize])]) -> Result<Function> {
    let mut function = prune(function);
    fix_inputs(&mut function, shapes)?;
    let folded = prune(&fold::fold(&function)?);
    check_outputs(&folded)?;
    Ok(fuse_attention(&peephole::simplify(folded)))
}

/// Refuses a function whose values this machine could not hold.
pub fn check_memory(function: &Function) -> Result<()> {
    shape::check_memory(peak_bytes(function))
}

/// The most memory that a function's inputs and computed values take at one time, as fp32 or wider.
fn peak_bytes(function: &Function) -> usize {
    let bytes = |value: ValueId| function.ty(value).count() * function.ty(value).dtype.bytes(1).max(4);
    let mut is_live = vec![false; function.values.len()];
    let mut revive = |value: ValueId| {
        let is_new = function[value].constant.is_none() && !std::mem::replace(&mut is_live[value.0], true);
        if is_new { bytes(value) } else { 0 }
    };
    let mut live: usize = function.body.outputs.iter().map(|&output| revive(output)).sum();
    let mut peak = live;
    for op in function.body.ops.iter().rev().filter(|op| op.kind != OpKind::Const) {
        live += op.operands().chain(op.results.iter().copied()).map(&mut revive).sum::<usize>();
        peak = peak.max(live);
        live -= op.results.iter().map(|&result| bytes(result)).sum::<usize>();
    }
    peak
}

/// Gives the named inputs new shapes and infers every other type from them. The ops stay as they are.
pub fn infer_shapes(function: &Function, shapes: &[(&str, &[usize])]) -> Result<Function> {
    let mut fixed = function.clone();
    fixed.attributes.retain(|(name, _)| name != "FlexibleShapeInformation");
    fix_inputs(&mut fixed, shapes)?;
    for op in function.computations() {
        let types = Call::new(&fixed, op).infer().in_op(function, op)?;
        check_result_count(types.len(), op.results.len()).in_op(function, op)?;
        for (&result, ty) in op.results.iter().zip(types) {
            fixed[result].ty = ty.into();
        }
    }
    check_outputs(&fixed)?;
    check_memory(&fixed)?;
    Ok(fixed)
}

fn fix_inputs(function: &mut Function, shapes: &[(&str, &[usize])]) -> Result<()> {
    let shapes: std::collections::HashMap<_, _> = shapes.iter().rev().copied().collect();
    for input in function.body.inputs.clone() {
        let value = &mut function[input];
        if let Some((shape, (dtype, _))) = shapes.get(value.name.as_str()).zip(value.ty.dims()) {
            shape::checked_count(shape).at(|| format!("input `{}`", value.name))?;
            value.ty = TensorType::new(dtype, *shape).into();
        }
        match &value.ty {
            ty if ty.tensor().is_some_and(|ty| ty.dtype != DType::String) => {}
            ty @ Type::Flexible(..) => {
                let shape = Setting::new("shape").to(format!("{}=...", value.name));
                bail!("input `{}` is {ty}; fix its shape with {shape}", value.name)
            }
            ty => bail!("input `{}` is {ty}, which is not supported", value.name),
        }
    }
    Ok(())
}

fn check_outputs(function: &Function) -> Result<()> {
    for output in function.body.outputs.iter().map(|&output| &function[output]) {
        let is_numeric = matches!(&output.ty, Type::Tensor(ty) if ty.dtype != DType::String);
        ensure!(is_numeric, "output `{}` is {}, which is not supported", output.name, output.ty);
    }
    Ok(())
}

fn check_result_count(made: usize, declared: usize) -> Result<()> {
    ensure!(made == declared, "gives {made} results, not {declared}");
    Ok(())
}
