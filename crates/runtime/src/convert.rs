//! Changing a tensor's type without changing what it says.

use anekit_mil::{DType, Result, Tensor, bail, f16};

/// Converts data to the type that a model declares, refusing any value that would be more than rounded.
pub fn convert_faithfully(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    let converted = tensor.cast(dtype);
    if dtype == tensor.dtype() || converted.as_slice().is_some_and(all_finite) {
        return Ok(converted);
    }
    for (before, after) in tensor.to_f64().into_iter().zip(converted.to_f64()) {
        let is_lost =
            if dtype.is_float() { before.is_finite() != after.is_finite() } else { before != after };
        if is_lost {
            bail!("it holds {before}, which {dtype} cannot represent");
        }
    }
    Ok(converted)
}

/// Without an early exit, the loop is vectorised.
fn all_finite(halves: &[f16]) -> bool {
    halves.iter().fold(true, |finite, half| finite & half.is_finite())
}
