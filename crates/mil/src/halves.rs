//! Bulk conversion between fp16 and fp32, which every copy to or from the engine goes through.

use half::f16;
use half::slice::HalfFloatSliceExt;

/// # Panics
/// If the lengths differ.
pub fn widen(source: &[f16], target: &mut [f32]) {
    let done = x86::widen(source, target);
    source[done..].convert_to_f32_slice(&mut target[done..]);
}

/// Rounds to nearest, ties to even.
pub fn narrow(source: &[f32], target: &mut [f16]) {
    let done = x86::narrow(source, target);
    target[done..].convert_from_f32_slice(&source[done..]);
}

/// On x86, `half` makes a call for every eight numbers. These loops take the whole eights, and say how many.
mod x86 {
    macro_rules! conversion {
        ($name:ident, $from:ty, $to:ty, $convert:expr) => {
            #[cfg(target_arch = "x86_64")]
            pub fn $name(source: &[$from], target: &mut [$to]) -> usize {
                use std::arch::x86_64::*;
                #[target_feature(enable = "avx,f16c")]
                fn eights(source: &[[$from; 8]], target: &mut [[$to; 8]]) -> usize {
                    target.iter_mut().zip(source).for_each(|(target, &source)| {
                        *target = bytemuck::cast($convert(bytemuck::cast(source)))
                    });
                    8 * source.len()
                }
                if !is_x86_feature_detected!("f16c") {
                    return 0;
                }
                // SAFETY: F16C is present, and it implies AVX.
                unsafe { eights(source.as_chunks().0, target.as_chunks_mut().0) }
            }

            #[cfg(not(target_arch = "x86_64"))]
            pub fn $name(_: &[$from], _: &mut [$to]) -> usize {
                0
            }
        };
    }

    conversion!(widen, half::f16, f32, _mm256_cvtph_ps);
    conversion!(narrow, f32, half::f16, _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>);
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
