//! The few vector operations that the sums need, for each instruction set.

use anekit_mil::f16;

/// Operations on a line of `COLUMNS` numbers. A value of this type is proof that the processor has them.
pub trait Lanes<const COLUMNS: usize>: Copy {
    type Line: Copy;

    fn load(self, numbers: &[f64; COLUMNS]) -> Self::Line;
    fn store(self, line: Self::Line) -> [f64; COLUMNS];
    /// `sums + x * ys`, fused or not.
    fn add_products(self, sums: Self::Line, x: f64, ys: Self::Line) -> Self::Line;
    /// The same, without the `ys` whose magnitude is below `least`.
    fn add_counted(self, sums: Self::Line, x: f64, ys: Self::Line, least: f64) -> Self::Line;
    fn widen(self, halves: &[u16; COLUMNS]) -> [f32; COLUMNS];
}

/// Plain loops, which on Arm compile to NEON.
#[derive(Clone, Copy, Debug)]
pub struct Portable;

impl Lanes<8> for Portable {
    type Line = [f64; 8];

    #[inline(always)]
    fn load(self, numbers: &[f64; 8]) -> Self::Line {
        *numbers
    }

    #[inline(always)]
    fn store(self, line: Self::Line) -> [f64; 8] {
        line
    }

    #[inline(always)]
    fn add_products(self, sums: Self::Line, x: f64, ys: Self::Line) -> Self::Line {
        let step = |sum, y| if cfg!(target_arch = "aarch64") { x.mul_add(y, sum) } else { sum + x * y };
        std::array::from_fn(|lane| step(sums[lane], ys[lane]))
    }

    #[inline(always)]
    fn add_counted(self, sums: Self::Line, x: f64, ys: Self::Line, least: f64) -> Self::Line {
        self.add_products(sums, x, ys.map(|y| if y.abs() >= least { y } else { 0.0 }))
    }

    #[inline(always)]
    fn widen(self, halves: &[u16; 8]) -> [f32; 8] {
        halves.map(|bits| f16::from_bits(bits).to_f32())
    }
}

#[cfg(target_arch = "x86_64")]
pub use x86::{Avx2, Avx512};

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::Lanes;

    #[derive(Clone, Copy, Debug)]
    pub struct Avx2(());

    impl Avx2 {
        pub fn detect() -> Option<Self> {
            let has_conversions = is_x86_feature_detected!("f16c");
            (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && has_conversions)
                .then_some(Self(()))
        }
    }

    impl Lanes<8> for Avx2 {
        type Line = [__m256d; 2];

        #[inline(always)]
        fn load(self, numbers: &[f64; 8]) -> Self::Line {
            cast(*numbers)
        }

        #[inline(always)]
        fn store(self, line: Self::Line) -> [f64; 8] {
            cast(line)
        }

        #[inline(always)]
        fn add_products(self, mut sums: Self::Line, x: f64, ys: Self::Line) -> Self::Line {
            for (sum, y) in sums.iter_mut().zip(ys) {
                // SAFETY: `self` proves that the instructions are present.
                *sum = unsafe { _mm256_fmadd_pd(_mm256_set1_pd(x), y, *sum) };
            }
            sums
        }

        #[inline(always)]
        fn add_counted(self, sums: Self::Line, x: f64, mut ys: Self::Line, least: f64) -> Self::Line {
            for y in &mut ys {
                // SAFETY: as above.
                *y = unsafe {
                    let magnitudes = _mm256_andnot_pd(_mm256_set1_pd(-0.0), *y);
                    _mm256_and_pd(*y, _mm256_cmp_pd::<_CMP_GE_OQ>(magnitudes, _mm256_set1_pd(least)))
                };
            }
            self.add_products(sums, x, ys)
        }

        #[inline(always)]
        fn widen(self, halves: &[u16; 8]) -> [f32; 8] {
            // SAFETY: as above.
            cast(unsafe { _mm256_cvtph_ps(cast(*halves)) })
        }
    }

    #[derive(Clone, Copy, Debug)]
    pub struct Avx512(pub Avx2);

    impl Avx512 {
        pub fn detect() -> Option<Self> {
            let has_short_lanes =
                is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl");
            if !is_x86_feature_detected!("avx512f") || !has_short_lanes {
                return None;
            }
            Avx2::detect().map(Self)
        }
    }

    impl Lanes<16> for Avx512 {
        type Line = [__m512d; 2];

        #[inline(always)]
        fn load(self, numbers: &[f64; 16]) -> Self::Line {
            cast(*numbers)
        }

        #[inline(always)]
        fn store(self, line: Self::Line) -> [f64; 16] {
            cast(line)
        }

        #[inline(always)]
        fn add_products(self, mut sums: Self::Line, x: f64, ys: Self::Line) -> Self::Line {
            for (sum, y) in sums.iter_mut().zip(ys) {
                // SAFETY: `self` proves that the instructions are present.
                *sum = unsafe { _mm512_fmadd_pd(_mm512_set1_pd(x), y, *sum) };
            }
            sums
        }

        #[inline(always)]
        fn add_counted(self, mut sums: Self::Line, x: f64, ys: Self::Line, least: f64) -> Self::Line {
            for (sum, y) in sums.iter_mut().zip(ys) {
                // SAFETY: as above.
                *sum = unsafe {
                    let counted = _mm512_cmp_pd_mask::<_CMP_GE_OQ>(_mm512_abs_pd(y), _mm512_set1_pd(least));
                    _mm512_mask3_fmadd_pd(_mm512_set1_pd(x), y, *sum, counted)
                };
            }
            sums
        }

        #[inline(always)]
        fn widen(self, halves: &[u16; 16]) -> [f32; 16] {
            // SAFETY: as above.
            cast(unsafe { _mm512_cvtph_ps(cast(*halves)) })
        }
    }
}
