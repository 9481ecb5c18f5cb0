//! Ops that depend on the order of the floats along one axis. The first of equals wins, and a NaN is larger than any
//! number.

use std::cmp::Ordering;

use anekit_mil::ops::Call;
use anekit_mil::{DType, OpKind, Result, Tensor, TensorType, shape};

use super::TASK_ELEMENTS;
use crate::buffers::Buffer;
use crate::gemm::Machine;

fn compare(x: f32, y: f32) -> Ordering {
    x.partial_cmp(&y).unwrap_or(x.is_nan().cmp(&y.is_nan()))
}

/// The `index`-th line along the middle axis of `[before, along, after]`.
fn line(floats: &[f32], along: usize, after: usize, index: usize) -> impl Iterator<Item = f32> {
    floats[index / after * along * after + index % after..].iter().copied().step_by(after).take(along)
}

/// `reduce_argmax` and `reduce_argmin`.
pub fn position_of_extreme(machine: &Machine, call: &Call) -> Result<Option<Tensor>> {
    let ty = call.result_type();
    let x = call.tensor("x")?;
    let (Some(floats), DType::Int32) = (x.as_slice::<f32>(), ty.dtype) else { return Ok(None) };
    let (_, along, after) = shape::around(x.shape(), call.axis_or("axis", -1, "x")?);
    let better = if call.op.kind == OpKind::ReduceArgmax { Ordering::Greater } else { Ordering::Less };
    let mut result = machine.buffers.take_for(ty);
    let positions = result.elements::<i32>(ty.count());
    machine.threads.for_chunks(positions, TASK_ELEMENTS.div_ceil(along), |start, positions| {
        for (index, position) in (start..).zip(positions) {
            let numbered = (0..).zip(line(floats, along, after, index));
            let best =
                numbered.reduce(|best, next| if compare(next.1, best.1) == better { next } else { best });
            *position = best.map_or(0, |(at, _)| at);
        }
    });
    Ok(Some(result.into_typed(ty)))
}

/// Sorts only the elements that are kept.
pub fn topk(call: &Call) -> Result<Option<Vec<Tensor>>> {
    let x = call.tensor("x")?;
    let Some(floats) = x.as_slice::<f32>() else { return Ok(None) };
    let ty = call.result_type();
    let axis = call.axis_or("axis", -1, "x")?;
    let (before, along, after) = shape::around(x.shape(), axis);
    let kept = ty.shape[axis];
    let is_ascending = call.flag("ascending")?;
    let order = |&(first, x): &(i32, f32), &(second, y): &(i32, f32)| {
        let by_value = if is_ascending { compare(x, y) } else { compare(y, x) };
        by_value.then(first.cmp(&second))
    };
    let mut values = vec![0.0; ty.count()];
    let mut positions = vec![0; ty.count()];
    let mut ranked = Vec::with_capacity(along);
    for index in 0..before * after {
        ranked.clear();
        ranked.extend((0..).zip(line(floats, along, after, index)));
        ranked.select_nth_unstable_by(kept - 1, order);
        ranked[..kept].sort_unstable_by(order);
        for (rank, &(position, value)) in ranked[..kept].iter().enumerate() {
            let place = (index / after * kept + rank) * after + index % after;
            positions[place] = position;
            values[place] = value;
        }
    }
    let mut results = vec![Tensor::new(&ty.shape[..], values)];
    if let Some(&indices) = call.op.results.get(1) {
        let TensorType { dtype, shape } = call.function.ty(indices);
        results.push(Tensor::new(&shape[..], positions).cast(*dtype));
    }
    Ok(Some(results))
}

/// The running sums are fp64, since a phase may be summed over a whole sound.
pub fn cumsum(machine: &Machine, call: &Call) -> Result<Option<Buffer>> {
    let x = call.tensor("x")?;
    let Some(floats) = x.as_slice::<f32>() else { return Ok(None) };
    if call.flag("exclusive")? || call.flag("reverse")? {
        return Ok(None);
    }
    let (_, along, after) = shape::around(x.shape(), call.axis_or("axis", 0, "x")?);
    Ok(Some(machine.fill(floats.len(), along * after, &[], |start, blocks| {
        let mut sums = vec![0f64; after];
        for (block, source) in blocks.chunks_mut(along * after).zip(floats[start..].chunks(along * after)) {
            sums.fill(0.0);
            for (row, source) in block.chunks_mut(after).zip(source.chunks(after)) {
                for ((y, sum), &x) in row.iter_mut().zip(&mut sums).zip(source) {
                    *sum += f64::from(x);
                    *y = *sum as f32;
                }
            }
        }
    })))
}
