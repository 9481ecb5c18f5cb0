//! Ops that read or write at positions given by a tensor.

use anekit_mil::{DType, OpKind, Result, args, ensure};

use super::{Definition, Node, Value, op};
use crate::onnx::value::{concat, stack};

pub const OPS: &[Definition] = &[
    op("Gather", 2, "axis", gather),
    op("GatherElements", 2, "axis", |node| {
        let [x, indices] = node.inputs()?;
        let axis = x.axis(node.int("axis", 0)?)?;
        corner(x, indices, axis)?.gather_along(axis, indices)
    }),
    op("GatherND", 2, "batch_dims", gather_nd),
    op("Scatter", 3, "axis", scatter_elements),
    op("ScatterElements", 3, "axis reduction", scatter_elements),
    op("ScatterND", 3, "reduction", |node| {
        let [data, indices, updates] = node.inputs()?;
        if updates.count() == 0 {
            return Ok(data);
        }
        node.emitter.op(
            OpKind::ScatterNd,
            args![data = data, indices = indices, updates = updates, mode = scatter_mode(node)?],
        )
    }),
    op("TensorScatter", 3, "axis mode", write_to_cache),
    op("ReverseSequence", 2, "batch_axis time_axis", |node| {
        let [x, lengths] = node.inputs()?;
        reverse_prefixes(x, lengths, x.axis(node.int("batch_axis", 1)?)?, x.axis(node.int("time_axis", 0)?)?)
    }),
];

fn gather(node: Node) -> Result<Value> {
    let [x, indices] = node.inputs()?;
    let axis = x.axis(node.int("axis", 0)?)?;
    let extent = x.shape()[axis] as f64;
    match indices.constant_number() {
        // One fixed index is a slice, which the engine can do.
        Some(index) if (-extent..extent).contains(&index) && indices.dtype().is_integer() => {
            let shape = [&x.shape()[..axis], &indices.shape(), &x.shape()[axis + 1..]].concat();
            x.narrow(axis, index.rem_euclid(extent) as usize, 1)?.reshape(&shape)
        }
        _ => super::lookup::pick(x, axis, indices),
    }
}

/// The part of `x` that `indices` covers on the other axes.
fn corner<'a>(x: Value<'a>, indices: Value<'a>, axis: usize) -> Result<Value<'a>> {
    ensure!(
        x.rank() == indices.rank(),
        "the data {:?} and the indices {:?} differ in rank",
        x.shape(),
        indices.shape()
    );
    let others = indices.shape().into_iter().enumerate().filter(|&(other, _)| other != axis);
    others.into_iter().try_fold(x, |part, (other, extent)| part.narrow(other, 0, extent))
}

fn gather_nd(node: Node) -> Result<Value> {
    let [x, indices] = node.inputs()?;
    let shape = indices.shape_from_rank(1)?;
    let batches = node.int("batch_dims", 0)?;
    let last = shape.len() - 1;
    ensure!((0..=last as i64).contains(&batches), "`batch_dims` is {batches}, but the indices are {shape:?}");
    // A batch axis is one more coordinate, which counts up.
    let coordinate =
        |axis| indices.positions(axis, indices.dtype())?.expand(&[&shape[..last], &[1]].concat());
    let mut coordinates = (0..batches as usize).map(coordinate).collect::<Result<Vec<_>>>()?;
    coordinates.push(indices);
    x.apply(OpKind::GatherNd, args![indices = concat(&coordinates, last)?])
}

fn scatter_mode(node: Node) -> Result<&'static str> {
    let reduction = node.choice("reduction", &["none", "add", "mul", "max", "min"])?;
    Ok(if reduction == "none" { "update" } else { reduction })
}

fn scatter_elements(node: Node) -> Result<Value> {
    let [data, indices, updates] = node.inputs()?;
    let axis = data.axis(node.int("axis", 0)?)?;
    let mode = scatter_mode(node)?;
    if corner(data, indices, axis)?.shape() == data.shape() {
        return scatter_along(data, axis, indices, updates, mode);
    }
    let coordinate = |other| {
        if other == axis {
            Ok(indices)
        } else {
            indices.positions(other, indices.dtype())?.expand(&indices.shape())
        }
    };
    let coordinates = (0..data.rank()).map(coordinate).collect::<Result<Vec<_>>>()?;
    let indices = stack(&coordinates, data.rank())?;
    node.emitter.op(OpKind::ScatterNd, args![data = data, indices = indices, updates = updates, mode = mode])
}

pub fn scatter_along<'a>(
    data: Value<'a>,
    axis: usize,
    indices: Value<'a>,
    updates: Value<'a>,
    mode: &str,
) -> Result<Value<'a>> {
    let indices = indices.expand(&updates.shape())?;
    data.emitter.op(
        OpKind::ScatterAlongAxis,
        args![data = data, indices = indices, updates = updates, axis = axis, mode = mode],
    )
}

fn write_to_cache(node: Node) -> Result<Value> {
    let [cache, update] = node.inputs()?;
    let axis = cache.axis(node.int("axis", -2)?)?;
    let starts = node.optional(2)?.map(|starts| starts.along(0, cache.rank())).transpose()?;
    let mut slots = update.positions(axis, DType::Int64)?.add_optional(starts)?;
    if node.choice("mode", &["linear", "circular"])? == "circular" {
        slots = slots.modulo(cache.shape()[axis] as f64)?;
    }
    scatter_along(cache, axis, slots, update, "update")
}

/// Reverses the first `lengths[item]` steps of each batch item.
pub fn reverse_prefixes<'a>(
    x: Value<'a>,
    lengths: Value<'a>,
    batch_axis: usize,
    time_axis: usize,
) -> Result<Value<'a>> {
    let steps = x.positions(time_axis, DType::Int64)?;
    let lengths = lengths.cast(DType::Int64)?.along(batch_axis, x.rank())?;
    let sources = lengths.sub(1.0)?.sub(steps)?.only_where(steps.below(lengths)?, steps)?;
    x.gather_along(time_axis, sources.expand(&x.shape())?)
}
