//! Rotary position embedding.

use crate::ops::{Call, OpDef, option, tensor};
use crate::{Result, Tensor, TensorType, ensure};

/// Rotates the pairs (i, i + half) of each head. `cos` and `sin` are `[1, sequence, head size]`.
///
/// With `channels`, only so many at the start of each head make up the pairs, and the others have no partner.
pub(in crate::ops) const ROPE: OpDef =
    OpDef::new(&[tensor("x"), tensor("cos"), tensor("sin"), option("channels")], types, evaluate);

/// How many channels of each head have a partner.
pub fn rotated_channels(call: &Call) -> Result<usize> {
    let size = call.ty("cos")?.width();
    let channels = call.positive_or("channels", size)?;
    ensure!(
        channels <= size && channels.is_multiple_of(2),
        "`channels` must be even and at most the head size, {size}, not {channels}"
    );
    Ok(channels)
}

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
    rotated_channels(call)?;
    Ok(vec![x.clone()])
}

fn evaluate(call: &Call) -> Result<Vec<Tensor>> {
    let x = call.numbers("x")?;
    let cos = call.numbers("cos")?;
    let sin = call.numbers("sin")?;
    let ty = call.ty("x")?;
    let size = call.ty("cos")?.width();
    let half = rotated_channels(call)? / 2;
    call.result((0..x.len()).map(|index| {
        let position = index / ty.width() % ty.shape[1];
        let channel = index % size;
        let angle = position * size + channel;
        let partner = match channel / half {
            0 => -x[index + half],
            1 => x[index - half],
            _ => 0.0,
        };
        x[index] * cos[angle] + partner * sin[angle]
    }))
}
