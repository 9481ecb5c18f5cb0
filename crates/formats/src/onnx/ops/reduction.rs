//! Ops that combine the elements along axes.

use anekit_mil::{DType, OpKind, Result, args, bail, ensure};

use super::{Definition, Node, Value, op, several};
use crate::onnx::value::{Operand, concat, stack};

/// A reduction by its result over no elements, and its work, which keeps the axes.
macro_rules! reduction {
    ($name:literal, $empty:expr, $run:expr) => {
        op($name, 2, "axes keepdims noop_with_empty_axes", |node| reduce(node, $empty, $run))
    };
}

const ARG: &str = "axis keepdims select_last_index";

pub const OPS: &[Definition] = &[
    reduction!("ReduceSum", 0.0, sum),
    reduction!("ReduceMean", f64::NAN, |x, axes| x.reduce(OpKind::ReduceMean, axes)),
    reduction!("ReduceProd", 1.0, |x, axes| x.reduce(OpKind::ReduceProd, axes)),
    reduction!("ReduceMax", f64::NEG_INFINITY, |x, axes| x.reduce(OpKind::ReduceMax, axes)),
    reduction!("ReduceMin", f64::INFINITY, |x, axes| x.reduce(OpKind::ReduceMin, axes)),
    reduction!("ReduceL1", 0.0, |x, axes| sum(x.abs()?, axes)),
    reduction!("ReduceL2", 0.0, |x, axes| if axes.is_empty() {
        x.abs()
    } else {
        floats(x)?.reduce(OpKind::ReduceL2Norm, axes)
    }),
    reduction!("ReduceSumSquare", 0.0, |x, axes| sum(x.square()?, axes)),
    reduction!("ReduceLogSum", f64::NEG_INFINITY, |x, axes| floats(sum(x, axes)?)?.log()),
    reduction!("ReduceLogSumExp", f64::NEG_INFINITY, |x, axes| floats(x)?
        .reduce(OpKind::ReduceLogSumExp, axes)),
    op("ArgMax", 1, ARG, |node| position_of(node, OpKind::ReduceArgmax)),
    op("ArgMin", 1, ARG, |node| position_of(node, OpKind::ReduceArgmin)),
    op("Softmax", 1, "axis", |node| along_axis(node, Value::softmax)),
    op("LogSoftmax", 1, "axis", |node| along_axis(node, Value::log_softmax)),
    op("Hardmax", 1, "axis", |node| {
        along_axis(node, |x, axis| {
            x.positions(axis, DType::Int32)?.equals(first(x, OpKind::ReduceArgmax, axis)?)?.cast(x.dtype())
        })
    }),
    op("CumSum", 2, "exclusive reverse", |node| {
        let (axis, exclusive, reverse) = running_settings(node)?;
        node.input(0)?.apply(OpKind::Cumsum, args![axis = axis, exclusive = exclusive, reverse = reverse])
    }),
    op("CumProd", 2, "exclusive reverse", running_product),
    op("LogCumSumExp", 1, "axis", |node| {
        let x = node.input(0)?;
        running(x, x.axis(node.int("axis", 0)?)?, |left, right| {
            stack(&[left, right], 0)?.reduce(OpKind::ReduceLogSumExp, &[0])?.pick(0, 0)
        })
    }),
    several("TopK", 2, "axis k largest sorted", top),
];

fn sum<'a>(x: Value<'a>, axes: &[usize]) -> Result<Value<'a>> {
    x.reduce(OpKind::ReduceSum, axes)
}

fn floats(x: Value) -> Result<Value> {
    if x.dtype().is_float() { Ok(x) } else { x.cast(DType::Fp32) }
}

fn reduce<'a>(
    node: Node<'a>,
    empty: f64,
    run: fn(Value<'a>, &[usize]) -> Result<Value<'a>>,
) -> Result<Value<'a>> {
    let x = node.input(0)?;
    let keep = node.flag("keepdims", true)?;
    let mut axes = x.distinct_axes(&node.list("axes", 1)?.unwrap_or_default())?;
    if axes.is_empty() && !node.flag("noop_with_empty_axes", false)? {
        axes.extend(0..x.rank());
    }
    let extent = |(axis, extent)| if axes.contains(&axis) { keep.then_some(1) } else { Some(extent) };
    let result: Vec<_> = x.shape().into_iter().enumerate().filter_map(extent).collect();
    let numbers = if x.dtype() == DType::Bool { x.cast(DType::Int32)? } else { x };
    match x.count() {
        0 if x.dtype() == DType::Bool => x.filled(&result, empty.max(0.0)),
        0 => x.filled(&result, empty),
        _ => run(numbers, &axes)?.cast(x.dtype())?.reshape(&result),
    }
}

/// The position of the first extreme along an axis, which is kept.
pub fn first<'a>(x: Value<'a>, kind: OpKind, axis: usize) -> Result<Value<'a>> {
    x.apply(kind, args![axis = axis, keep_dims = true])
}

fn position_of<'a>(node: Node<'a>, kind: OpKind) -> Result<Value<'a>> {
    let x = node.input(0)?;
    let axis = x.axis(node.int("axis", 0)?)?;
    let position = if node.flag("select_last_index", false)? {
        first(x.reverse(axis)?, kind, axis)?.taken_from(x.shape()[axis] as f64 - 1.0)?
    } else {
        first(x, kind, axis)?
    };
    if node.flag("keepdims", true)? { position } else { position.pick(axis, 0)? }.cast(DType::Int64)
}

/// Before opset 13 these ops took all the axes from `axis` on as one.
fn along_axis<'a>(node: Node<'a>, run: fn(Value<'a>, usize) -> Result<Value<'a>>) -> Result<Value<'a>> {
    let x = node.input(0)?;
    let is_old = node.opset < 13;
    let axis = x.axis(node.int("axis", if is_old { 1 } else { -1 })?)?;
    let shape = x.shape();
    if x.count() == 0 {
        return Ok(x);
    }
    let merged = [&shape[..axis], &[shape[axis..].iter().product()]].concat();
    run(x.reshape(if is_old { &merged } else { &shape })?, axis)?.reshape(&shape)
}

fn running_settings(node: Node) -> Result<(usize, bool, bool)> {
    let axis = node.input(0)?.axis(node.input(1)?.known_integer()?)?;
    Ok((axis, node.flag("exclusive", false)?, node.flag("reverse", false)?))
}

/// Combines each element with all before it, in steps that double.
fn running<'a>(
    mut x: Value<'a>,
    axis: usize,
    combine: fn(Value<'a>, Value<'a>) -> Result<Value<'a>>,
) -> Result<Value<'a>> {
    let length = x.shape()[axis];
    for step in (0..usize::BITS).map(|power| 1 << power).take_while(|&step| step < length) {
        let later = combine(x.narrow(axis, 0, length - step)?, x.narrow(axis, step, length - step)?)?;
        x = concat(&[x.narrow(axis, 0, step)?, later], axis)?;
    }
    Ok(x)
}

fn running_product(node: Node) -> Result<Value> {
    let (axis, exclusive, reverse) = running_settings(node)?;
    let mut x = if reverse { node.input(0)?.reverse(axis)? } else { node.input(0)? };
    if exclusive {
        x = x.extend(axis, [1, 0], 1.0)?.narrow(axis, 0, x.shape()[axis])?;
    }
    let products = running(x, axis, Value::mul)?;
    if reverse { products.reverse(axis) } else { Ok(products) }
}

fn top(node: Node) -> Result<Vec<Value>> {
    let x = node.input(0)?;
    let axis = x.axis(node.int("axis", -1)?)?;
    let k = node.optional(1)?.map_or_else(|| node.required_int("k"), Value::known_integer)?;
    ensure!(
        (0..=x.shape()[axis] as i64).contains(&k),
        "cannot take {k} elements from axis {axis} of {:?}",
        x.shape()
    );
    if k == 0 {
        let none = x.narrow(axis, 0, 0)?;
        return Ok(vec![none, 0f64.beside(none).cast(DType::Int64)?.expand(&none.shape())?]);
    }
    // `sorted` = 0 allows any order, so it allows this one.
    let args = args![x = x, k = k as usize, axis = axis, ascending = !node.flag("largest", true)?];
    let [values, indices] = node.emitter.op_with_results(OpKind::Topk, args)?[..] else {
        bail!("topk must give two results")
    };
    Ok(vec![values, indices.cast(DType::Int64)?])
}
