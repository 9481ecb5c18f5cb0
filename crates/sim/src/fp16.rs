//! How numbers enter the engine's fp16, and how results are stored in it.

use anekit_mil::halves::narrow;
use anekit_mil::ops::Call;
use anekit_mil::{DType, Result, Tensor, f16};
use half::slice::HalfFloatSliceExt;

pub fn halves(tensor: &Tensor) -> &[f16] {
    tensor.as_slice().expect("the simulator holds every float as fp16")
}

/// A tensor as the engine reads it: a NaN is positive infinity (N-NAN), and zero has no sign (N-ZERO).
pub fn admit(tensor: &Tensor) -> Tensor {
    if !tensor.dtype().is_float() {
        return tensor.clone();
    }
    let tensor = tensor.cast(DType::Fp16);
    let entered = |half: f16| match half.to_bits() {
        0x8000 => f16::ZERO,
        bits if bits & 0x7FFF > 0x7C00 => f16::INFINITY,
        _ => half,
    };
    if halves(&tensor).iter().fold(true, |same, &half| same & (entered(half).to_bits() == half.to_bits())) {
        return tensor;
    }
    Tensor::new(tensor.shape(), halves(&tensor).iter().copied().map(entered).collect())
}

/// An operand in fp16, even if it is a constant of another type.
pub fn operand(call: &Call, name: &str) -> Result<Tensor> {
    let tensor = call.tensor(name)?;
    Ok(if tensor.dtype() == DType::Fp16 { tensor.clone() } else { admit(&tensor.cast(DType::Fp16)) })
}

/// Rounds results to fp16. What IEEE 754 calls invalid gives zero (N-INVALID), and zero has no sign.
pub fn store(floats: &mut [f32], target: &mut [f16]) {
    // Setting the last bit moves a tie outward, and no other number across one.
    for float in &mut *floats {
        *float = f32::from_bits(float.to_bits() | u32::from(float.is_finite()));
    }
    narrow(floats, target);
    for bits in target.reinterpret_cast_mut() {
        *bits = if (1..=0x7C00).contains(&(*bits & 0x7FFF)) { *bits } else { 0 };
    }
}

/// An exact result as the engine stores it.
pub fn rounded(tensor: &Tensor) -> Tensor {
    match tensor.dtype() {
        // An op that gives fp16 has only moved its operands' elements.
        dtype if dtype == DType::Fp16 || !dtype.is_float() => tensor.clone(),
        _ => {
            let mut result = vec![f16::ZERO; tensor.count()];
            store(&mut tensor.to_f32().into_owned(), &mut result);
            Tensor::new(tensor.shape(), result)
        }
    }
}
