//! Sums, means and maxima over axes that lie together.

use anekit_mil::ops::{Call, reduction};
use anekit_mil::{OpKind, Result, TensorType};
use rten_simd::SimdOp;
use rten_vecmath::Sum;

use super::TASK_ELEMENTS;
use crate::buffers::Buffer;
use crate::gemm::Machine;
use crate::pointwise::Binary;

/// Rows are summed in runs of this many, so that rounding errors grow slowly.
const RUN: usize = 256;

/// The elements along and after some ascending axes, unless another axis comes between them.
pub fn along_and_after(ty: &TensorType, axes: &[usize]) -> Option<(usize, usize)> {
    let &first = axes.first()?;
    let &last = axes.last()?;
    let is_joined = (first..last).all(|axis| axes.contains(&axis) || ty.shape[axis] == 1);
    is_joined.then(|| (ty.shape[first..=last].iter().product(), ty.shape[last + 1..].iter().product()))
}

pub fn reduce(machine: &Machine, call: &Call) -> Result<Option<Buffer>> {
    let ty = call.ty("x")?;
    if !ty.dtype.is_float() {
        return Ok(None);
    }
    let Some((along, after)) = along_and_after(ty, &reduction::axes(call)?) else { return Ok(None) };
    let x = call.tensor("x")?.to_f32();
    let mut result = machine.buffers.take(call.result_type().count());
    let takes_largest = call.op.kind == OpKind::ReduceMax;
    let operation = if takes_largest { Binary::Max } else { Binary::Add };
    let fold = |target: &mut [f32], rows: &[f32]| {
        let (first, rest) = rows.split_at(after);
        target.copy_from_slice(first);
        rest.chunks_exact(after).for_each(|row| operation.apply(target, row));
    };
    machine.threads.for_chunks(
        &mut result,
        TASK_ELEMENTS.div_ceil(along).next_multiple_of(after),
        |start, results| {
            let mut partial = Vec::new();
            for (target, group) in
                results.chunks_exact_mut(after).zip(x[start * along..].chunks_exact(along * after))
            {
                if after == 1 && !takes_largest {
                    target[0] =
                        group.chunks(64 * RUN).map(|run| f64::from(Sum::new(run).dispatch())).sum::<f64>()
                            as f32;
                } else {
                    partial.resize(along.div_ceil(RUN) * after, 0.0);
                    partial
                        .chunks_exact_mut(after)
                        .zip(group.chunks(RUN * after))
                        .for_each(|(part, run)| fold(part, run));
                    fold(target, &partial);
                }
            }
            if call.op.kind == OpKind::ReduceMean {
                Binary::Div.apply(results, &[along as f32]);
            }
        },
    );
    Ok(Some(result))
}
