//! Constants as the engine holds them.

use anekit_mil::{DType, Result, Tensor, ensure, f16};

/// Below this, fp16 keeps fewer than five bits of a number.
const SMALLEST_USABLE: f32 = 1.0 / (1 << 20) as f32;

const PIECE: usize = 1 << 16;

/// Converts a constant to fp16, unless its values would not survive.
pub fn to_fp16(tensor: &Tensor) -> Result<Tensor> {
    // A piece at a time, since a whole matrix in fp32 may be very large.
    let mut piece = vec![0.0; PIECE.min(tensor.count())];
    let mut largest = 0f32;
    for start in (0..tensor.count()).step_by(PIECE) {
        piece.truncate(tensor.count() - start);
        tensor.read_f32(start, &mut piece);
        largest = piece.iter().filter(|x| x.is_finite()).fold(largest, |largest, x| largest.max(x.abs()));
    }
    ensure!(
        largest <= f16::MAX.to_f32() && (largest == 0.0 || largest >= SMALLEST_USABLE),
        "a constant of magnitude {largest:e} is outside the range of fp16"
    );
    Ok(tensor.cast(DType::Fp16))
}
