//! Ops that depend on the order of the elements along one axis: running sums, sorting and extremes.

use std::cmp::Ordering;

use super::reduction::groups;
use super::{Call, OpDef, Param, option, tensor};
use crate::{DType, Result, Tensor, TensorType, ensure, invalid, shape};

const EXTREME: &[Param] = &[tensor("x"), option("axis"), option("keep_dims"), option("output_dtype")];

pub(super) const CUMSUM: OpDef = OpDef::new(
    &[tensor("x"), option("axis"), option("exclusive"), option("reverse")],
    |call| call.axis_or("axis", 0, "x").and(Ok(vec![call.ty("x")?.clone()])),
    |call| match call.tensor("x")? {
        x if x.dtype().is_float() => call.result(cumulate(call, x.to_f64())?),
        x => call.exact_result(cumulate(call, x.integers().collect())?),
    },
);

pub(super) const REDUCE_ARGMAX: OpDef = OpDef::new(EXTREME, extreme_type, |call| extreme(call, false));
pub(super) const REDUCE_ARGMIN: OpDef = OpDef::new(EXTREME, extreme_type, |call| extreme(call, true));

pub(super) const ARGSORT: OpDef = OpDef::new(
    &[tensor("x"), option("axis"), option("ascending")],
    |call| {
        call.axis_or("axis", -1, "x")
            .and(Ok(vec![TensorType::new(DType::Int32, call.ty("x")?.shape.clone())]))
    },
    |call| Ok(vec![ranked(call, call.result_type())?.1]),
);

/// Results are always sorted, which `sort = false` allows. Equal elements keep their order.
pub(super) const TOPK: OpDef = OpDef::new(
    &[
        tensor("x"),
        option("k"),
        option("axis"),
        option("ascending"),
        option("sort"),
        option("return_indices"),
        option("output_indices_dtype"),
    ],
    top_type,
    |call| {
        let types = top_type(call)?;
        let index_type = TensorType::new(index_dtype(call, "output_indices_dtype")?, types[0].shape.clone());
        let (values, indices) = ranked(call, &index_type)?;
        Ok([values, indices].into_iter().take(types.len()).collect())
    },
);

fn cumulate<T: Copy + Default + std::ops::Add<Output = T>>(call: &Call, mut x: Vec<T>) -> Result<Vec<T>> {
    let exclusive = call.flag("exclusive")?;
    let reverse = call.flag("reverse")?;
    for mut line in groups(call.ty("x")?, &[call.axis_or("axis", 0, "x")?]) {
        if reverse {
            line.reverse();
        }
        let mut before = T::default();
        for at in line {
            let through = before + x[at];
            x[at] = if exclusive { before } else { through };
            before = through;
        }
    }
    Ok(x)
}

/// Orders two elements by their indices. A NaN is larger than any number, as in numpy and PyTorch.
fn comparator(x: &Tensor, ascending: bool) -> impl Fn(&usize, &usize) -> Ordering {
    let floats = x.dtype().is_float().then(|| x.to_f64());
    move |&left, &right| {
        let (left, right) = if ascending { (left, right) } else { (right, left) };
        match &floats {
            Some(x) => x[left].partial_cmp(&x[right]).unwrap_or(x[left].is_nan().cmp(&x[right].is_nan())),
            None => x.integer(left).cmp(&x.integer(right)),
        }
    }
}

fn index_dtype(call: &Call, name: &str) -> Result<DType> {
    let text = call.text_or(name, "int32")?;
    let extent = call.ty("x")?.shape[call.axis_or("axis", -1, "x")?];
    let holds = |dtype: &DType| {
        dtype.is_integer()
            && dtype.bits() >= 8
            && dtype.integer_range().contains(&(extent as i128 - 1).max(0))
    };
    DType::from_name(text)
        .filter(holds)
        .ok_or_else(|| invalid!("{text:?} cannot index an axis of {extent} elements"))
}

fn extreme_type(call: &Call) -> Result<Vec<TensorType>> {
    let mut shape = call.ty("x")?.shape.clone();
    let axis = call.axis_or("axis", -1, "x")?;
    ensure!(shape[axis] > 0, "axis {axis} of {shape:?} is empty, so it has no extreme");
    shape.splice(axis..=axis, call.flag("keep_dims")?.then_some(1));
    Ok(vec![TensorType::new(index_dtype(call, "output_dtype")?, shape)])
}

fn extreme(call: &Call, smallest: bool) -> Result<Vec<Tensor>> {
    let order = comparator(call.tensor("x")?, smallest);
    let first =
        |line: Vec<usize>| (0..line.len()).min_by(|&a, &b| order(&line[a], &line[b])).unwrap_or(0) as i128;
    call.exact_result(groups(call.ty("x")?, &[call.axis_or("axis", -1, "x")?]).into_iter().map(first))
}

fn top_type(call: &Call) -> Result<Vec<TensorType>> {
    let mut values = call.ty("x")?.clone();
    let axis = call.axis_or("axis", -1, "x")?;
    let k = call.integer_or("k", 1)?;
    ensure!(
        (0..=values.shape[axis] as i64).contains(&k),
        "cannot take {k} elements from axis {axis} of {values}"
    );
    values.shape[axis] = k as usize;
    let indices = TensorType::new(index_dtype(call, "output_indices_dtype")?, values.shape.clone());
    Ok(if call.integer_or("return_indices", 1)? != 0 { vec![values, indices] } else { vec![values] })
}

/// The first elements in order along the axis, and their positions, as many as `indices` has room for.
fn ranked(call: &Call, indices: &TensorType) -> Result<(Tensor, Tensor)> {
    let x = call.tensor("x")?;
    let axis = call.axis_or("axis", -1, "x")?;
    let order = comparator(x, call.flag("ascending")?);
    let mut sources = vec![0; indices.count()];
    for (mut line, targets) in groups(x.ty(), &[axis]).into_iter().zip(groups(indices, &[axis])) {
        line.sort_by(&order);
        for (target, source) in targets.into_iter().zip(line) {
            sources[target] = source;
        }
    }
    let (_, extent, after) = shape::around(x.shape(), axis);
    let positions = sources.iter().map(|source| (source / after % extent) as i128);
    Ok((x.take(&indices.shape, sources.iter().copied()), Tensor::from_integers(indices.clone(), positions)))
}
