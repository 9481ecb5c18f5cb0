//! Softmax, and norms over axes that lie together.

use anekit_mil::ops::Call;
use anekit_mil::ops::reduction::{Norm, softmax_axis};
use anekit_mil::{Result, Tensor, shape};
use rten_simd::SimdOp;
use rten_vecmath::{Normalize, NormalizeOptions, Softmax, Sum, SumSquareSub};

use super::optional_floats;
use super::reductions::{Fold, along_and_after, fold_columns};
use crate::buffers::Buffer;
use crate::gemm::Machine;
use crate::pointwise::Binary;
use crate::stages::{self, Stage};
use crate::view::Operand;

pub fn norm(machine: &Machine, call: &Call, stages: &[Stage]) -> Result<Option<Buffer>> {
    let norm = Norm::of(call)?;
    let x = call.tensor("x")?;
    let Some((width, after)) = along_and_after(x.ty(), &norm.axes) else { return Ok(None) };
    if after > 1 {
        return of_columns(machine, call, &norm, [x.count() / (width * after), width, after], stages)
            .map(Some);
    }
    let gamma = optional_floats(call, "gamma")?;
    let beta = optional_floats(call, "beta")?;
    Ok(Some(machine.fill(x.count(), width, stages, |start, rows| {
        x.read_f32(start, rows);
        for row in rows.chunks_mut(width) {
            let mean = if norm.centred { Sum::new(row).dispatch() / width as f32 } else { 0.0 };
            let variance = SumSquareSub::new(row, mean).dispatch() / width as f32;
            let options = NormalizeOptions {
                pre_scale_bias: mean,
                scale: (variance + norm.epsilon as f32).sqrt().recip(),
                element_scale: gamma.as_deref(),
                bias: 0.0,
                element_bias: beta.as_deref(),
            };
            Normalize::new_mut(row, options).dispatch();
        }
    })))
}

/// A norm along the middle axis of `shape`, as an instance norm of channel-last images is.
fn of_columns(
    machine: &Machine,
    call: &Call,
    norm: &Norm,
    shape: [usize; 3],
    stages: &[Stage],
) -> Result<Buffer> {
    let [before, along, after] = shape;
    let x = call.tensor("x")?.to_f32();
    let mut means = vec![0.0; before * after];
    if norm.centred {
        means.copy_from_slice(&fold_columns(machine, &x, along, after, Fold::Sum));
        Binary::Div.apply(&mut means, &[along as f32]);
    }
    let mut scales = fold_columns(machine, &x, along, after, Fold::SquaresAbout(&means));
    for scale in scales.iter_mut() {
        *scale = (*scale / along as f32 + norm.epsilon as f32).sqrt().recip();
    }
    let mut own = Vec::new();
    for (operation, numbers) in [(Binary::Sub, &means[..]), (Binary::Mul, &scales)] {
        own.push(Stage::Combine(operation, Operand::new(numbers.into(), &[before, 1, after], &shape)));
    }
    for (operation, name) in [(Binary::Mul, "gamma"), (Binary::Add, "beta")] {
        if let Some(numbers) = optional_floats(call, name)? {
            own.push(Stage::Combine(operation, Operand::new(numbers, &[along, 1], &shape)));
        }
    }
    Ok(machine.fill(x.len(), 1, stages, |start, part| {
        part.copy_from_slice(&x[start..][..part.len()]);
        stages::apply(machine.isa, &own, start, part);
    }))
}

/// Along any other axis than the last, it is moved there and back.
pub fn softmax(machine: &Machine, call: &Call) -> Result<Tensor> {
    let x = call.tensor("x")?;
    let (before, width, after) = shape::around(x.shape(), softmax_axis(call)?);
    let rows = machine.permute(&x.reshape([before, width, after]), &[0, 2, 1]);
    let shares = machine.fill_rows(call, width, |index, row| {
        rows.read_f32(index * width, row);
        Softmax::new_mut(row).dispatch();
    });
    Ok(machine.permute(&shares.into_tensor(rows.shape()), &[0, 2, 1]).reshape(x.shape()))
}
