//! Norms and softmax over the last axis.

use anekit_mil::Result;
use anekit_mil::ops::Call;
use anekit_mil::ops::reduction::{Norm, softmax_axis};
use rten_simd::SimdOp;
use rten_vecmath::{Normalize, NormalizeOptions, Softmax, Sum, SumSquareSub};

use super::optional_floats;
use crate::buffers::Buffer;
use crate::gemm::Machine;

pub fn norm(machine: &Machine, call: &Call) -> Result<Option<Buffer>> {
    let (norm, x) = (Norm::of(call)?, call.tensor("x")?);
    if norm.axes != [x.ty().rank().wrapping_sub(1)] {
        return Ok(None);
    }
    let (width, gamma, beta) =
        (x.ty().width(), optional_floats(call, "gamma")?, optional_floats(call, "beta")?);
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

pub fn softmax(machine: &Machine, call: &Call) -> Result<Option<Buffer>> {
    let x = call.tensor("x")?;
    let width = x.ty().width();
    Ok((softmax_axis(call)? + 1 == x.ty().rank()).then(|| {
        machine.fill_rows(call, width, |index, row| {
            x.read_f32(index * width, row);
            Softmax::new_mut(row).dispatch();
        })
    }))
}
