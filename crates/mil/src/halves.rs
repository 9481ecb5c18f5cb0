//! Bulk conversion between fp16 and fp32, which every copy to or from the engine goes through.

use std::mem::MaybeUninit;

use half::f16;
use rten_simd::SimdOp;
use rten_vecmath::{F16ToF32, F32ToF16};

pub fn widen(source: &[f16], target: &mut [f32]) {
    // SAFETY: both half types are a bare `u16`, and the conversion only writes numbers to its target.
    let (source, target) = unsafe {
        (
            &*(std::ptr::from_ref(source) as *const [rten_simd::f16]),
            &mut *(std::ptr::from_mut(target) as *mut [MaybeUninit<f32>]),
        )
    };
    F16ToF32::new(source, target).dispatch();
}

/// Rounds to nearest, ties to even.
pub fn narrow(source: &[f32], target: &mut [f16]) {
    // SAFETY: as in `widen`.
    let target = unsafe { &mut *(std::ptr::from_mut(target) as *mut [MaybeUninit<rten_simd::f16>]) };
    F32ToF16::new(source, target).dispatch();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_scalar_conversion_on_every_half_and_every_tie() {
        let halves: Vec<_> = (0..=u16::MAX).map(f16::from_bits).filter(|half| !half.is_nan()).collect();
        let mut floats = vec![0.0; halves.len()];
        widen(&halves, &mut floats);
        assert!(floats.iter().zip(&halves).all(|(float, half)| float.to_bits() == half.to_f32().to_bits()));
        let ties = floats.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0).filter(|tie| !tie.is_nan());
        let floats: Vec<_> =
            ties.flat_map(|tie| [tie.next_down(), tie, tie.next_up()]).chain([65520.0]).collect();
        let mut rounded = vec![f16::ZERO; floats.len()];
        narrow(&floats, &mut rounded);
        assert!(
            floats.iter().zip(rounded).all(|(&float, half)| f16::from_f32(float).to_bits() == half.to_bits())
        );
    }
}
