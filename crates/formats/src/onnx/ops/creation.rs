//! Ops that make a tensor from attributes, from a shape, or from values that decide its shape.

use anekit_mil::{DType, Result, Tensor, TensorType, bail, ensure, shape};

use super::{Definition, Node, Value, op};
use crate::onnx::tensors::extents;

pub const OPS: &[Definition] = &[
    op("Constant", 0, "value value_float value_floats value_int value_ints", constant),
    op("ConstantOfShape", 1, "value", |node| {
        let value = node.emitter.tensor(node.tensor("value")?.unwrap_or(Tensor::scalar(0f32)));
        value.reshape(&[])?.expand(&extents(&node.input(0)?.known_integers()?)?)
    }),
    op("Shape", 1, "end start", |node| {
        let shape = node.input(0)?.shape();
        let rank = shape.len() as i64;
        let resolve = |axis: i64| if axis < 0 { axis + rank } else { axis }.clamp(0, rank) as usize;
        let part =
            shape.get(resolve(node.int("start", 0)?)..resolve(node.int("end", rank)?)).unwrap_or_default();
        node.emitter.table(DType::Int64, &[part.len()], |axis| part[axis] as f64)
    }),
    op("Size", 1, "", |node| Ok(node.emitter.tensor(Tensor::scalar(node.input(0)?.count() as i64)))),
    op("Range", 3, "stash_type", range),
    op("EyeLike", 1, "dtype k", |node| {
        let x = node.input(0)?;
        let diagonal = node.int("k", 0)?;
        let [rows, columns] = x.dims()?;
        let is_one = |index: usize| (index % columns) as i64 - (index / columns) as i64 == diagonal;
        node.emitter
            .table(node.dtype("dtype")?.unwrap_or(x.dtype()), &[rows, columns], |index| is_one(index).into())
    }),
    op("OneHot", 3, "axis", one_hot),
];

fn constant(node: Node) -> Result<Value> {
    ensure!(node.attributes.len() == 1, "it must have one value, not {}", node.attributes.len());
    let tensor = if let Some(tensor) = node.tensor("value")? {
        tensor
    } else if let Some(integer) = node.exact_int("value_int")? {
        Tensor::scalar(integer)
    } else if let Some(integers) = node.exact_ints("value_ints")? {
        Tensor::new([integers.len()], integers.to_vec())
    } else if let Some(floats) = node.floats("value_floats")? {
        Tensor::new([floats.len()], floats.to_vec())
    } else if node.has("value_float") {
        Tensor::scalar(node.float("value_float", 0.0)? as f32)
    } else {
        bail!("its value is empty");
    };
    Ok(node.emitter.tensor(tensor))
}

fn range(node: Node) -> Result<Value> {
    let [start, limit, step] = node.inputs()?.map(Value::known_number);
    let start = start?;
    let limit = limit?;
    let step = step?;
    let dtype = node.input(0)?.dtype();
    // In the operands' own precision, so that 0 to 0.3 by 0.1 has as many elements as it does elsewhere.
    let steps = Tensor::from_numbers(
        TensorType::new(if dtype == DType::Fp32 { dtype } else { DType::Fp64 }, []),
        [(limit - start) / step],
    );
    let length = steps.to_f64()[0].ceil();
    ensure!(length.is_finite(), "there is no range from {start} to {limit} in steps of {step}");
    node.emitter.table(dtype, &[length as usize], |index| start + index as f64 * step)
}

fn one_hot(node: Node) -> Result<Value> {
    let [indices, depth, values] = node.inputs()?;
    let axis = shape::axis(node.int("axis", -1)?, indices.rank() + 1)?;
    let depth = extents(&[depth.known_integer()?])?[0];
    let indices = indices.cast(DType::Int64)?.insert_axis(axis)?;
    let classes =
        node.emitter.table(DType::Int64, &[depth], |class| class as f64)?.along(axis, indices.rank())?;
    let mut is_hot = indices.equals(classes)?;
    if node.opset >= 11 {
        is_hot = is_hot.or(indices.equals(classes.sub(depth as f64)?)?)?;
    }
    let values = values.reshape(&[2])?;
    values.pick(0, 1)?.only_where(is_hot, values.pick(0, 0)?)
}
