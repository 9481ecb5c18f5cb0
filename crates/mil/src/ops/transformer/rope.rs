//! Rotary position embedding.

use crate::ops::{Call, OpDef, tensor};
use crate::{Result, Tensor, TensorType, ensure};

/// Rotates the pairs (i, i + half) of each head. `cos` and `sin` are `[1, sequence, head size]`.
pub(in crate::ops) const ROPE: OpDef =
    OpDef::new(&[tensor("x"), tensor("cos"), tensor("sin")], types, evaluate);

fn types(call: &Call) -> Result<Vec<TensorType>> {
    let x = call.float("x")?;
    let cos = call.float("cos")?;
    let size = cos.width();
    ensure!(
        x.rank() == 3 && size > 0 && size.is_multiple_of(2) && x.width().is_multiple_of(size),
        "`x` {:?} must be [batch, sequence, heads * {size}], with an even head size",
        x.shape
    );
    call.check_optional("cos", &[1, x.shape[1], size])?;
    call.check_optional("sin", &cos.shape)?;
    Ok(vec![x.clone()])
}

fn evaluate(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.numbers("x")?;
    let cos = call.numbers("cos")?;
    let sin = call.numbers("sin")?;
    let ty = call.ty("x")?;
    let size = call.ty("cos")?.width();
    let half = size / 2;
    call.result((0..x.len()).map(|index| {
        let position = index / ty.width() % ty.shape[1];
        let channel = index % size;
        let angle = position * size + channel;
        let partner = if channel < half { -x[index + half] } else { x[index - half] };
        x[index] * cos[angle] + partner * sin[angle]
    }))
}
