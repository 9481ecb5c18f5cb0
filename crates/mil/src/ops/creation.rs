//! Ops that make tensors from shapes, counts and indices.

use super::indexing::indices_shape;
use super::{Call, OpDef, attribute, option, packed, tensor};
use crate::{DType, OpKind, Result, Tensor, TensorType, args, bail, ensure, shape};

pub(super) const SHAPE: OpDef = OpDef::new(
    &[packed("x")],
    |call| Ok(vec![TensorType::new(DType::Int32, [call.ty("x")?.rank()])]),
    |call| call.exact_result(call.ty("x")?.shape.iter().map(|&extent| extent as i128)),
);

pub(super) const FILL: OpDef =
    OpDef::new(&[attribute("shape"), tensor("value").optional()], fill_type, |call| {
        Ok(vec![scalar_or(call, "value", Tensor::scalar(0f32))?.broadcast_to(&call.result_type().shape)])
    });

pub(super) const FILL_LIKE: OpDef =
    OpDef::composite(&[tensor("ref_tensor"), tensor("value").optional()], |s| {
        let shape = &s.call.ty("ref_tensor")?.shape;
        let value = s.optional("value")?;
        Ok(vec![s.op(OpKind::Fill, args![shape = &shape[..], value = value])?])
    });

pub(super) const RANGE_1D: OpDef =
    OpDef::new(&[attribute("start"), attribute("end"), attribute("step")], range_type, range);

pub(super) const ONE_HOT: OpDef = OpDef::new(
    &[
        tensor("indices"),
        attribute("one_hot_vector_size"),
        option("axis"),
        option("on_value"),
        option("off_value"),
    ],
    one_hot_type,
    one_hot,
);

/// The result's shape depends on the values, so they must be known when shapes are fixed.
pub(super) const NON_ZERO: OpDef = OpDef::new(
    &[attribute("x")],
    |call| Ok(vec![TensorType::new(DType::Int32, [non_zero(call)?.len(), call.ty("x")?.rank()])]),
    |call| {
        let shape = &call.ty("x")?.shape;
        let strides = shape::strides(shape);
        let mut coordinates = Vec::new();
        for at in non_zero(call)? {
            for (extent, &stride) in shape.iter().zip(&strides) {
                coordinates.push((at / stride as usize % extent) as i128);
            }
        }
        call.exact_result(coordinates)
    },
);

fn scalar_or(call: &Call, name: &str, default: Tensor) -> Result<Tensor> {
    let value = if call.has(name) { call.tensor(name)? } else { &default };
    ensure!(
        value.count() == 1 && value.dtype().bits() >= 8,
        "`{name}` must be one number, not {}",
        value.ty()
    );
    Ok(value.reshape([]))
}

fn fill_type(call: &Call) -> Result<Vec<TensorType>> {
    let value = if call.has("value") { call.ty("value")? } else { &TensorType::new(DType::Fp32, []) };
    ensure!(value.count() == 1, "`value` must be one number, not {value}");
    let dims = call.integers("shape")?;
    ensure!(dims.iter().all(|&dim| dim >= 0), "the shape {dims:?} has a negative dimension");
    Ok(vec![value.with_shape(dims.into_iter().map(|dim| dim as usize).collect::<Vec<_>>())])
}

fn range_operands(call: &Call) -> Result<[Tensor; 3]> {
    let operand = |name| scalar_or(call, name, Tensor::scalar(0));
    let operands = [operand("start")?, operand("end")?, operand("step")?];
    ensure!(
        operands.iter().all(|operand| operand.dtype() == operands[0].dtype()),
        "`start`, `end` and `step` must have one type"
    );
    Ok(operands)
}

fn range_type(call: &Call) -> Result<Vec<TensorType>> {
    let operands = range_operands(call)?;
    let [start, end, step] = operands.each_ref().map(|operand| operand.to_f64()[0]);
    let span = if operands[0].dtype().is_float() {
        end - start
    } else {
        (operands[1].integer(0) - operands[0].integer(0)) as f64
    };
    let count = (span / step).ceil();
    ensure!(count.is_finite(), "there is no range from {start} to {end} in steps of {step}");
    Ok(vec![operands[0].ty().with_shape([count.max(0.0) as usize])])
}

fn range(call: &Call) -> Result<Vec<Tensor>> {
    let [start, _, step] = range_operands(call)?;
    let positions = 0..call.result_type().count();
    if start.dtype().is_float() {
        let start = start.to_f64()[0];
        let step = step.to_f64()[0];
        return call.result(positions.map(|at| start + at as f64 * step));
    }
    call.exact_result(positions.map(|at| start.integer(0) + at as i128 * step.integer(0)))
}

/// The values for "off" and "on", side by side.
fn hot_values(call: &Call) -> Result<Tensor> {
    let dtype = call.ty("on_value").or(call.ty("off_value")).map_or(DType::Int32, |ty| ty.dtype);
    let off = scalar_or(call, "off_value", Tensor::scalar(0).cast(dtype))?;
    let on = scalar_or(call, "on_value", Tensor::scalar(1).cast(dtype))?;
    if on.dtype() != off.dtype() {
        bail!("`on_value` is {} and `off_value` is {}; they must have one type", on.dtype(), off.dtype());
    }
    Ok(Tensor::end_to_end(&off, &on))
}

fn hot_axis(call: &Call) -> Result<usize> {
    shape::axis(call.integer_or("axis", -1)?, indices_shape(call)?.len() + 1)
}

fn one_hot_type(call: &Call) -> Result<Vec<TensorType>> {
    let mut shape = indices_shape(call)?.to_vec();
    shape.insert(hot_axis(call)?, call.positive_or("one_hot_vector_size", 1)?);
    Ok(vec![hot_values(call)?.ty().with_shape(shape)])
}

fn one_hot(call: &Call) -> Result<Vec<Tensor>> {
    let indices = call.integers("indices")?;
    let result = call.result_type();
    let (_, size, after) = shape::around(&result.shape, hot_axis(call)?);
    let is_on = |at: usize| indices[at / (size * after) * after + at % after] == (at / after % size) as i64;
    Ok(vec![hot_values(call)?.take(&result.shape, (0..result.count()).map(|at| is_on(at).into()))])
}

fn non_zero(call: &Call) -> Result<Vec<usize>> {
    Ok(call.numbers("x")?.into_iter().enumerate().filter(|(_, x)| *x != 0.0).map(|(at, _)| at).collect())
}
