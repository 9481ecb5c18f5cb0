//! Gathers and scatters. A negative index counts from the end, and one outside its axis is an error.

use super::decomposition::Decomposer;
use super::{Call, OpDef, Param, option, tensor, training};
use crate::{DType, OpKind, Result, Tensor, TensorType, ValueId, args, bail, ensure, shape};

const SCATTER_PARAMS: &[Param] = &[
    tensor("data"),
    tensor("indices"),
    tensor("updates"),
    option("axis"),
    option("mode"),
    option("validate_indices"),
];

pub(super) const GATHER: OpDef = OpDef::new(
    &[tensor("x"), tensor("indices"), option("axis"), option("batch_dims"), option("validate_indices")],
    gather_type,
    gather,
)
.decomposed_when(|call| call.integer_or("batch_dims", 0).is_ok_and(|dims| dims != 0), batched_gather);

pub(super) const GATHER_ALONG_AXIS: OpDef = OpDef::new(
    &[tensor("x"), tensor("indices"), option("axis"), option("validate_indices")],
    |call| along_axis_type(call, "x").map(|ty| vec![ty]),
    |call| Ok(vec![call.tensor("x")?.take(&call.result_type().shape, along_axis(call, "x")?)]),
);

pub(super) const GATHER_ND: OpDef = OpDef::new(
    &[tensor("x"), tensor("indices"), option("batch_dims"), option("validate_indices")],
    |call| by_coordinates_type(call, "x").map(|ty| vec![ty]),
    |call| Ok(vec![call.tensor("x")?.take(&call.result_type().shape, by_coordinates(call, "x")?)]),
);

/// Adding floats is the gradient of `gather`, which devices have kernels for.
pub(super) const SCATTER: OpDef =
    OpDef::new(SCATTER_PARAMS, |call| scatter_type(call, rows_type(call)?), training::scatter_add)
        .decomposed_when(
            |call| !(Mode::of(call).is_ok_and(|mode| mode == Mode::Add) && call.float("data").is_ok()),
            scatter_by_element,
        );

pub(super) const SCATTER_ALONG_AXIS: OpDef = OpDef::new(
    SCATTER_PARAMS,
    |call| scatter_type(call, along_axis_type(call, "data")?),
    |call| scatter(call, along_axis(call, "data")?),
);

pub(super) const SCATTER_ND: OpDef = OpDef::new(
    &[tensor("data"), tensor("indices"), tensor("updates"), option("mode"), option("validate_indices")],
    |call| scatter_type(call, by_coordinates_type(call, "data")?),
    |call| scatter(call, by_coordinates(call, "data")?),
);

pub(super) fn indices_shape<'a>(call: &Call<'a>) -> Result<&'a [usize]> {
    let indices = call.ty("indices")?;
    ensure!(indices.dtype.is_integer(), "`indices` must hold integers, not {}", indices.dtype);
    Ok(&indices.shape)
}

fn resolve(index: i128, extent: usize) -> Result<usize> {
    let extent = extent as i128;
    ensure!((-extent..extent).contains(&index), "the index {index} is outside an axis of {extent} elements");
    Ok(index.rem_euclid(extent) as usize)
}

/// How many leading axes `indices` shares with the data, which can be at most `limit`.
fn batch_dims(call: &Call, data: &[usize], limit: usize) -> Result<usize> {
    let dims = call.integer_or("batch_dims", 0)?;
    let indices = indices_shape(call)?;
    let is_shared =
        |&dims: &usize| dims <= limit && indices.get(..dims).is_some_and(|shared| data.starts_with(shared));
    match usize::try_from(dims).ok().filter(is_shared) {
        Some(dims) => Ok(dims),
        None => bail!("`batch_dims` cannot be {dims} for the shapes {data:?} and {indices:?}"),
    }
}

/// The type of the whole slices of `data` that `indices` picks.
fn picked_type(call: &Call, data: &str) -> Result<TensorType> {
    let x = call.ty(data)?;
    let axis = call.axis_or("axis", 0, data)?;
    let picks = &indices_shape(call)?[batch_dims(call, &x.shape, axis)?..];
    Ok(x.with_shape([&x.shape[..axis], picks, &x.shape[axis + 1..]].concat()))
}

fn rows_type(call: &Call) -> Result<TensorType> {
    picked_type(call, "data")
}

fn gather_type(call: &Call) -> Result<Vec<TensorType>> {
    Ok(vec![picked_type(call, "x")?])
}

fn gather(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.tensor("x")?;
    let axis = call.axis_or("axis", 0, "x")?;
    let (before, extent, after) = shape::around(x.shape(), axis);
    let rows =
        call.tensor("indices")?.integers().map(|index| resolve(index, extent)).collect::<Result<Vec<_>>>()?;
    let starts = (0..before).flat_map(|outer| rows.iter().map(move |row| (outer * extent + row) * after));
    Ok(vec![x.take_runs(&call.result_type().shape, starts, after)])
}

fn batched_gather(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let call = s.call;
    let x = s.get("x")?;
    let indices = s.get("indices")?;
    let shape = s.shape(x);
    let axis = call.axis_or("axis", 0, "x")?;
    let shared = batch_dims(&call, &shape, axis)?;
    let (batch, between, picks): (usize, usize, usize) = (
        shape[..shared].iter().product(),
        shape[shared..axis].iter().product(),
        s.shape(indices)[shared..].iter().product(),
    );
    let after = shape::around(&shape, axis).2;
    let x = s.reshape(x, &[batch, between, shape[axis], after])?;
    let indices = s.reshape(indices, &[batch, 1, picks, 1])?;
    let indices = s.broadcast(indices, &[batch, between, picks, after])?;
    let picked = s.op(OpKind::GatherAlongAxis, args![x = x, indices = indices, axis = 2])?;
    Ok(vec![s.reshape(picked, &picked_type(&call, "x")?.shape)?])
}

fn scatter_by_element(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    let data = s.get("data")?;
    let indices = s.get("indices")?;
    let updates = s.get("updates")?;
    let shape = s.shape(data);
    let picks = s.shape(indices).iter().product();
    let (before, extent, after) = shape::around(&shape, s.call.axis_or("axis", 0, "data")?);
    let data = s.reshape(data, &[before, extent, after])?;
    let updates = s.reshape(updates, &[before, picks, after])?;
    let indices = s.reshape(indices, &[1, picks, 1])?;
    let indices = s.broadcast(indices, &[before, picks, after])?;
    let mode = s.optional("mode")?;
    let updated = s.op(
        OpKind::ScatterAlongAxis,
        args![data = data, indices = indices, updates = updates, axis = 1, mode = mode],
    )?;
    Ok(vec![s.reshape(updated, &shape)?])
}

fn along_axis_type(call: &Call, data: &str) -> Result<TensorType> {
    let x = call.ty(data)?;
    let indices = indices_shape(call)?;
    let axis = call.axis_or("axis", 0, data)?;
    ensure!(
        indices.len() == x.rank()
            && (0..x.rank()).all(|other| other == axis || indices[other] <= x.shape[other]),
        "`indices` {indices:?} must have the rank of `{data}` {:?}, and be no larger but on axis {axis}",
        x.shape
    );
    Ok(x.with_shape(indices))
}

/// The place in the data that each index names, its other coordinates being the index's own.
fn along_axis(call: &Call, data: &str) -> Result<Vec<usize>> {
    let shape = &call.ty(data)?.shape;
    let indices = call.tensor("indices")?;
    let axis = call.axis_or("axis", 0, data)?;
    let mut strides = shape::strides(shape);
    let step = std::mem::take(&mut strides[axis]) as usize;
    let place = |(at, index)| {
        Ok(shape::offset(at, indices.shape(), &strides) as usize + resolve(index, shape[axis])? * step)
    };
    indices.integers().enumerate().map(place).collect()
}

fn by_coordinates_type(call: &Call, data: &str) -> Result<TensorType> {
    let x = call.ty(data)?;
    let indices = indices_shape(call)?;
    let Some((&depth, picks)) = indices.split_last() else { bail!("`indices` cannot be a scalar") };
    let named = batch_dims(call, &x.shape, picks.len())? + depth;
    ensure!(
        depth > 0 && named <= x.rank(),
        "`indices` {indices:?} names {named} axes, but `{data}` is {:?}",
        x.shape
    );
    Ok(x.with_shape([picks, &x.shape[named..]].concat()))
}

/// The places in the data of the slices that the last axis of `indices` gives the coordinates of.
fn by_coordinates(call: &Call, data: &str) -> Result<Vec<usize>> {
    let shape = &call.ty(data)?.shape;
    let indices = call.tensor("indices")?;
    let shared = batch_dims(call, shape, shape.len())?;
    let depth = indices.ty().width();
    let picks_in_batch: usize = indices.shape()[shared..indices.ty().rank() - 1].iter().product();
    let run: usize = shape[shared + depth..].iter().product();
    let mut places = Vec::new();
    for pick in 0..indices.ty().rows() {
        let mut slice = pick / picks_in_batch;
        for (coordinate, &extent) in shape[shared..shared + depth].iter().enumerate() {
            slice = slice * extent + resolve(indices.integer(pick * depth + coordinate), extent)?;
        }
        places.extend(slice * run..(slice + 1) * run);
    }
    Ok(places)
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Update,
    Add,
    Sub,
    Mul,
    Div,
    Max,
    Min,
}

impl Mode {
    fn of(call: &Call) -> Result<Self> {
        Ok(match call.text_or("mode", "add")? {
            "update" => Self::Update,
            "add" => Self::Add,
            "sub" => Self::Sub,
            "mul" => Self::Mul,
            "div" => Self::Div,
            "max" => Self::Max,
            "min" => Self::Min,
            other => bail!("the mode must be update, add, sub, mul, div, max or min, not {other:?}"),
        })
    }

    fn floats(self, old: f64, new: f64) -> f64 {
        match self {
            Self::Update => new,
            Self::Add => old + new,
            Self::Sub => old - new,
            Self::Mul => old * new,
            Self::Div => old / new,
            Self::Max => old.max(new),
            Self::Min => old.min(new),
        }
    }

    fn integers(self, old: i128, new: i128) -> Result<i128> {
        Ok(match self {
            Self::Update => new,
            Self::Add => old.wrapping_add(new),
            Self::Sub => old.wrapping_sub(new),
            Self::Mul => old.wrapping_mul(new),
            Self::Div => super::elementwise::quotient(old, new)?,
            Self::Max => old.max(new),
            Self::Min => old.min(new),
        })
    }
}

fn scatter_type(call: &Call, picked: TensorType) -> Result<Vec<TensorType>> {
    let data = call.ty("data")?;
    let updates = call.ty("updates")?;
    Mode::of(call)?;
    let kind = |dtype: DType| if dtype.is_float() { DType::Fp32 } else { dtype };
    ensure!(
        updates.shape == picked.shape && kind(updates.dtype) == kind(data.dtype),
        "`updates` must be {picked}, not {updates}"
    );
    Ok(vec![data.clone()])
}

fn scatter(call: &Call, places: Vec<usize>) -> Result<Vec<Tensor>> {
    let data = call.tensor("data")?;
    let updates = call.tensor("updates")?;
    let mode = Mode::of(call)?;
    if data.dtype().is_float() {
        let mut numbers = data.to_f64();
        for (at, new) in places.into_iter().zip(updates.to_f64()) {
            numbers[at] = mode.floats(numbers[at], new);
        }
        return call.result(numbers);
    }
    let mut integers: Vec<_> = data.integers().collect();
    for (at, new) in places.into_iter().zip(updates.integers()) {
        integers[at] = mode.integers(integers[at], new)?;
    }
    call.exact_result(integers)
}
