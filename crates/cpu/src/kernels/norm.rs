//! Softmax, and norms over the last axes.

use anekit_mil::ops::Call;
use anekit_mil::ops::reduction::{Norm, softmax_axis};
use anekit_mil::{Result, Tensor, shape};
use rten_simd::SimdOp;
use rten_vecmath::{Normalize, NormalizeOptions, Softmax, Sum, SumSquareSub};

use super::optional_floats;
use super::reductions::along_and_after;
use crate::buffers::Buffer;
use crate::gemm::Machine;

pub fn norm(machine: &Machine, call: &Call) -> Result<Option<Buffer>> {
    let norm = Norm::of(call)?;
    let x = call.tensor("x")?;
    let Some((width, 1)) = along_and_after(x.ty(), &norm.axes) else { return Ok(None) };
    let gamma = optional_floats(call, "gamma")?;
    let beta = optional_floats(call, "beta")?;
    Ok(Some(machine.fill_rows(call, width, |index, row| {
        x.read_f32(index * width, row);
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
    })))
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
