//! A causal convolution of each channel by itself, over the last few tokens.

use super::recurrence::{self, rows_and_width};
use crate::ops::{Call, OpDef, Role, param, tensor};
use crate::{Result, Tensor, TensorType, bail};

/// `x` is `[1, rows, channels]`, and `kernel` is `[taps, channels]`, whose last tap is for a row's own token.
///
/// It is a [recurrence], whose state is the `taps - 1` rows before, the oldest first.
pub(in crate::ops) const SHORT_CONV: OpDef = OpDef::new(
    &[
        tensor("x"),
        tensor("kernel"),
        param("state", Role::WrittenState),
        tensor("positions").optional(),
        tensor("sources").optional(),
        tensor("slots").optional(),
    ],
    types,
    evaluate,
)
.with_macs(|call| Ok(call.ty("x")?.rows().saturating_mul(call.ty("kernel")?.count())));

fn types(call: &Call) -> Result<Vec<TensorType>> {
    let [rows, channels] = rows_and_width(call, "x")?;
    let taps = match call.float("kernel")?.shape[..] {
        [taps @ (2..), width] if width == channels => taps,
        ref shape => bail!("`kernel` must be [taps, {channels}] with at least 2 taps, not {shape:?}"),
    };
    recurrence::check(call, rows, (taps - 1) * channels)?;
    Ok(vec![call.ty("x")?.clone()])
}

fn evaluate(call: &Call) -> Result<Vec<Tensor>> {
    let channels = call.ty("x")?.width();
    let x = call.numbers("x")?;
    let kernel = call.numbers("kernel")?;
    recurrence::evaluate(call, |row, state| {
        let window = [state, &x[row * channels..][..channels]].concat();
        state.copy_from_slice(&window[channels..]);
        let sum = |channel| (channel..window.len()).step_by(channels).map(|at| window[at] * kernel[at]).sum();
        (0..channels).map(sum).collect()
    })
}
