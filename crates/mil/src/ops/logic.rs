//! Comparisons, Boolean ops and choice.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use super::elementwise::{broadcast_operand, broadcast_type};
use super::{Call, OpDef, tensor};
use crate::{DType, Result, Tensor, TensorType, ensure, shape};

macro_rules! comparison {
    ($holds:pat) => {
        OpDef::new(&[tensor("x"), tensor("y")], comparison_type, |call| {
            compare(call, |order| matches!(order, $holds))
        })
    };
}

macro_rules! logical {
    ($operator:tt) => {
        OpDef::new(&[tensor("x"), tensor("y")],
            |call| bools(call, "x").and(broadcast_type(call)),
            |call| {
                let (x, y) = (broadcast_operand(call, "x")?, broadcast_operand(call, "y")?);
                call.exact_result(x.integers().zip(y.integers()).map(|(x, y)| ((x != 0) $operator (y != 0)).into()))
            },
        )
    };
}

pub(super) const EQUAL: OpDef = comparison!(Some(Equal));
pub(super) const NOT_EQUAL: OpDef = comparison!(None | Some(Less | Greater));
pub(super) const LESS: OpDef = comparison!(Some(Less));
pub(super) const LESS_EQUAL: OpDef = comparison!(Some(Less | Equal));
pub(super) const GREATER: OpDef = comparison!(Some(Greater));
pub(super) const GREATER_EQUAL: OpDef = comparison!(Some(Greater | Equal));
pub(super) const LOGICAL_AND: OpDef = logical!(&);
pub(super) const LOGICAL_OR: OpDef = logical!(|);
pub(super) const LOGICAL_XOR: OpDef = logical!(^);

pub(super) const LOGICAL_NOT: OpDef = OpDef::new(
    &[tensor("x")],
    |call| Ok(vec![bools(call, "x")?.clone()]),
    |call| call.exact_result(call.tensor("x")?.integers().map(|x| (x == 0).into())),
);

pub(super) const SELECT: OpDef = OpDef::new(&[tensor("cond"), tensor("a"), tensor("b")], select_type, select);

fn bools<'a>(call: &Call<'a>, name: &str) -> Result<&'a TensorType> {
    let ty = call.ty(name)?;
    ensure!(ty.dtype == DType::Bool, "`{name}` must hold bools, not {}", ty.dtype);
    Ok(ty)
}

fn comparison_type(call: &Call) -> Result<Vec<TensorType>> {
    Ok(vec![TensorType::new(DType::Bool, broadcast_type(call)?.remove(0).shape)])
}

fn compare(call: &Call, holds: fn(Option<Ordering>) -> bool) -> Result<Vec<Tensor>> {
    let x = broadcast_operand(call, "x")?;
    let y = broadcast_operand(call, "y")?;
    if x.dtype().is_float() {
        call.exact_result(x.to_f64().iter().zip(y.to_f64()).map(|(x, y)| holds(x.partial_cmp(&y)).into()))
    } else {
        call.exact_result(x.integers().zip(y.integers()).map(|(x, y)| holds(x.partial_cmp(&y)).into()))
    }
}

fn select_type(call: &Call) -> Result<Vec<TensorType>> {
    let condition = bools(call, "cond")?;
    let a = call.ty("a")?;
    let b = call.ty("b")?;
    ensure!(a.dtype == b.dtype, "`a` is {a} and `b` is {b}; cast one to the other's type");
    Ok(vec![a.with_shape(shape::broadcast(&condition.shape, &shape::broadcast(&a.shape, &b.shape)?)?)])
}

fn select(call: &Call) -> Result<Vec<Tensor>> {
    let condition = broadcast_operand(call, "cond")?;
    let result = call.result_type();
    let both = Tensor::end_to_end(&broadcast_operand(call, "a")?, &broadcast_operand(call, "b")?);
    let count = result.count();
    let chosen =
        condition.bytes().iter().enumerate().map(|(at, &holds)| if holds != 0 { at } else { count + at });
    Ok(vec![both.take(&result.shape, chosen)])
}
