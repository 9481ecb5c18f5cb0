//! The few vector operations that the sums need, for each instruction set.

use anekit_mil::f16;

pub const LANES: usize = 4;

/// A value of this type is proof that the processor has its instructions.
pub trait Lanes: Copy {
    type Vector: Copy;

    fn load(self, numbers: &[f64; LANES]) -> Self::Vector;
    fn store(self, vector: Self::Vector) -> [f64; LANES];
    /// `sum + x * y`, fused or not.
    fn add_product(self, sum: Self::Vector, x: f64, y: Self::Vector) -> Self::Vector;
    /// Zeroes the lanes whose magnitude is below `least`.
    fn at_least(self, vector: Self::Vector, least: f64) -> Self::Vector;
    fn widen(self, halves: &[u16; 8]) -> [f32; 8];
}

/// Plain loops, which on Arm compile to NEON.
#[derive(Clone, Copy, Debug)]
pub struct Portable;

impl Lanes for Portable {
    type Vector = [f64; LANES];

    #[inline(always)]
    fn load(self, numbers: &[f64; LANES]) -> Self::Vector {
        *numbers
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector) -> [f64; LANES] {
        vector
    }

    #[inline(always)]
    fn add_product(self, sum: Self::Vector, x: f64, y: Self::Vector) -> Self::Vector {
        let step = |sum, y| if cfg!(target_arch = "aarch64") { x.mul_add(y, sum) } else { sum + x * y };
        std::array::from_fn(|lane| step(sum[lane], y[lane]))
    }

    #[inline(always)]
    fn at_least(self, vector: Self::Vector, least: f64) -> Self::Vector {
        vector.map(|y| if y.abs() >= least { y } else { 0.0 })
    }

    #[inline(always)]
    fn widen(self, halves: &[u16; 8]) -> [f32; 8] {
        halves.map(|bits| f16::from_bits(bits).to_f32())
    }
}

#[cfg(target_arch = "x86_64")]
pub use x86::Avx2;

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{LANES, Lanes};

    #[derive(Clone, Copy, Debug)]
    pub struct Avx2(());

    impl Avx2 {
        pub fn detect() -> Option<Self> {
            let has_conversions = is_x86_feature_detected!("f16c");
            (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && has_conversions)
                .then_some(Self(()))
        }
    }

    impl Lanes for Avx2 {
        type Vector = __m256d;

        #[inline(always)]
        fn load(self, numbers: &[f64; LANES]) -> __m256d {
            // SAFETY: both types are four `f64`s.
            unsafe { transmute::<[f64; LANES], __m256d>(*numbers) }
        }

        #[inline(always)]
        fn store(self, vector: __m256d) -> [f64; LANES] {
            // SAFETY: as above.
            unsafe { transmute::<__m256d, [f64; LANES]>(vector) }
        }

        #[inline(always)]
        fn add_product(self, sum: __m256d, x: f64, y: __m256d) -> __m256d {
            // SAFETY: `self` proves that the instructions are present.
            unsafe { _mm256_fmadd_pd(_mm256_set1_pd(x), y, sum) }
        }

        #[inline(always)]
        fn at_least(self, vector: __m256d, least: f64) -> __m256d {
            // SAFETY: as above.
            unsafe {
                let magnitudes = _mm256_andnot_pd(_mm256_set1_pd(-0.0), vector);
                _mm256_and_pd(vector, _mm256_cmp_pd::<_CMP_GE_OQ>(magnitudes, _mm256_set1_pd(least)))
            }
        }

        #[inline(always)]
        fn widen(self, halves: &[u16; 8]) -> [f32; 8] {
            // SAFETY: as above, and any bits are valid in these types.
            unsafe { transmute::<__m256, [f32; 8]>(_mm256_cvtph_ps(transmute::<[u16; 8], __m128i>(*halves))) }
        }
    }
}
