//! A register of 32-bit sums, and how each instruction set adds products of small integers to it.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use crate::gemm::Vector;

/// Every method needs its instruction set, and enough valid elements at a pointer.
pub trait Sums: Copy {
    /// A register with as many floats.
    type Floats: Vector;
    /// The codes in a word of the left operand, and so the weights of a column that one step takes.
    const WORD_DEPTH: usize = 4;
    /// What is taken from each code, to make it the signed byte that the instruction wants.
    const CODE_OFFSET: u8 = 0;

    unsafe fn load(source: *const i32) -> Self;
    unsafe fn splat(word: i32) -> Self;
    /// `WORD_DEPTH` weights for each lane.
    unsafe fn load_weights(source: *const u8) -> Self;
    /// Adds the products of a word of codes with each lane's weights. Nothing saturates.
    unsafe fn add_products(self, codes: Self, weights: Self) -> Self;
    unsafe fn to_floats(self) -> Self::Floats;
}

/// Implements [`Sums`] with one expression for each method.
macro_rules! sums {
    ($ty:ty => $floats:ty, $(const $constant:ident: $constant_ty:ty = $value:expr;)*
     $(fn $name:ident($($parameters:tt)*) -> $result:ty = $body:expr;)+) => {
        impl Sums for $ty {
            type Floats = $floats;
            $(const $constant: $constant_ty = $value;)*
            $(
                #[inline(always)]
                #[allow(unused_unsafe)]
                unsafe fn $name($($parameters)*) -> $result {
                    // SAFETY: the trait's callers provide the instruction set and valid pointers.
                    unsafe { $body }
                }
            )+
        }
    };
}

#[cfg(target_arch = "x86_64")]
sums! {
    __m512i => __m512,
    fn load(source: *const i32) -> Self = _mm512_loadu_si512(source.cast());
    fn splat(word: i32) -> Self = _mm512_set1_epi32(word);
    fn load_weights(source: *const u8) -> Self = _mm512_loadu_si512(source.cast());
    fn add_products(self, codes: Self, weights: Self) -> Self = _mm512_dpbusd_epi32(self, codes, weights);
    fn to_floats(self) -> __m512 = _mm512_cvtepi32_ps(self);
}

#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub struct AvxVnni(__m256i);

#[cfg(target_arch = "x86_64")]
sums! {
    AvxVnni => __m256,
    fn load(source: *const i32) -> Self = Self(_mm256_loadu_si256(source.cast()));
    fn splat(word: i32) -> Self = Self(_mm256_set1_epi32(word));
    fn load_weights(source: *const u8) -> Self = Self::load(source.cast());
    fn add_products(self, codes: Self, weights: Self) -> Self = Self(_mm256_dpbusd_avx_epi32(self.0, codes.0, weights.0));
    fn to_floats(self) -> __m256 = _mm256_cvtepi32_ps(self.0);
}

// AVX2's own product of bytes saturates, so both sides are widened to 16 bits.
#[cfg(target_arch = "x86_64")]
sums! {
    __m256i => __m256,
    const WORD_DEPTH: usize = 2;
    fn load(source: *const i32) -> Self = _mm256_loadu_si256(source.cast());
    fn splat(word: i32) -> Self = _mm256_set1_epi32(word);
    fn load_weights(source: *const u8) -> Self = _mm256_cvtepi8_epi16(_mm_loadu_si128(source.cast()));
    fn add_products(self, codes: Self, weights: Self) -> Self = _mm256_add_epi32(self, _mm256_madd_epi16(codes, weights));
    fn to_floats(self) -> __m256 = _mm256_cvtepi32_ps(self);
}

#[cfg(target_arch = "aarch64")]
sums! {
    uint32x4_t => float32x4_t,
    const CODE_OFFSET: u8 = 128;
    fn load(source: *const i32) -> Self = vld1q_u32(source.cast());
    fn splat(word: i32) -> Self = vdupq_n_u32(word as u32);
    fn load_weights(source: *const u8) -> Self = vreinterpretq_u32_u8(vld1q_u8(source));
    fn add_products(self, codes: Self, weights: Self) -> Self = crate::blocks::sdot(self, codes, weights);
    fn to_floats(self) -> float32x4_t = vcvtq_f32_s32(vreinterpretq_s32_u32(self));
}

sums! {
    [i32; 4] => [f32; 4],
    fn load(source: *const i32) -> Self = source.cast::<Self>().read();
    fn splat(word: i32) -> Self = [word; 4];
    fn load_weights(source: *const u8) -> Self = source.cast::<Self>().read_unaligned();
    fn add_products(self, codes: Self, weights: Self) -> Self = std::array::from_fn(|lane| {
        let pairs = codes[lane].to_ne_bytes().into_iter().zip(weights[lane].to_ne_bytes());
        self[lane].wrapping_add(pairs.map(|(code, weight)| i32::from(code) * i32::from(weight as i8)).sum())
    });
    fn to_floats(self) -> [f32; 4] = self.map(|sum| sum as f32);
}
