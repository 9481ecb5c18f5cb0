//! Activations and broadcasting arithmetic.

use anekit_mil::ops::Call;
use anekit_mil::{Result, Tensor, shape};

use super::TASK_ELEMENTS;
use crate::buffers::Buffer;
use crate::gemm::Machine;
use crate::pointwise::{Activation, Binary};

pub fn select(machine: &Machine, call: &Call) -> Result<Option<Buffer>> {
    let ty = call.result_type();
    if !ty.dtype.is_float() {
        return Ok(None);
    }
    let condition = call.tensor("cond")?;
    let chosen = call.tensor("a")?;
    let other = call.tensor("b")?;
    // A single number is not worth repeating.
    let spread = |operand: &Tensor| {
        if operand.count() == 1 { operand.clone() } else { operand.broadcast_to(&ty.shape) }
    };
    let condition = condition.broadcast_to(&ty.shape);
    let chosen = spread(chosen);
    let other = spread(other);
    let condition = &condition.bytes()[..];
    let chosen = chosen.to_f32();
    let other = other.to_f32();
    Ok(Some(machine.fill_rows(call, TASK_ELEMENTS, |index, part| {
        for (at, y) in (index * TASK_ELEMENTS..).zip(part) {
            let source = if condition[at] != 0 { &chosen } else { &other };
            *y = source[at.min(source.len() - 1)];
        }
    })))
}

pub fn run(machine: &Machine, call: &Call) -> Result<Option<Buffer>> {
    if let Some(activation) = Activation::of(call) {
        let x = call.tensor("x")?;
        return Ok(Some(machine.fill_rows(call, TASK_ELEMENTS, |index, part| {
            x.read_f32(index * TASK_ELEMENTS, part);
            activation.apply(part);
        })));
    }
    let Some(operation) = Binary::of(call) else { return Ok(None) };
    let x = call.tensor("x")?;
    let y = call.tensor("y")?;
    let count = call.result_type().count();
    if x.count() == count && [1, count].contains(&y.count()) {
        let y = y.to_f32();
        return Ok(Some(machine.fill_rows(call, TASK_ELEMENTS, |index, part| {
            x.read_f32(index * TASK_ELEMENTS, part);
            operation.apply(part, if y.len() == 1 { &y } else { &y[index * TASK_ELEMENTS..][..part.len()] });
        })));
    }
    let rows = shape::BroadcastRows::new(&call.result_type().shape, [x.shape(), y.shape()]);
    let x = x.to_f32();
    let y = y.to_f32();
    Ok(Some(machine.fill_rows(call, rows.width(), |index, row| {
        let [left, right] = rows.sources(index);
        match x[left] {
            [only] => row.fill(only),
            ref left => row.copy_from_slice(left),
        }
        operation.apply(row, &y[right]);
    })))
}
