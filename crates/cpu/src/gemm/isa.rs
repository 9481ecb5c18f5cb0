//! The instruction sets that have a tile kernel, chosen at run time.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use anekit_mil::{DType, bf16, f16};

use super::tile::{Vector, Weight, multiply};
use super::{PANEL, Panels, Strip, Tile};

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

impl Isa {
    /// Those of this processor, fastest first.
    pub fn available() -> Vec<Self> {
        let candidates = [
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx512, is_x86_feature_detected!("avx512f")),
            #[cfg(target_arch = "x86_64")]
            (
                Kind::Avx2,
                is_x86_feature_detected!("avx2")
                    && is_x86_feature_detected!("fma")
                    && is_x86_feature_detected!("f16c"),
            ),
            #[cfg(target_arch = "aarch64")]
            (Kind::Neon, std::arch::is_aarch64_feature_detected!("neon")),
            (Kind::Portable, true),
        ];
        candidates.into_iter().filter(|(_, present)| *present).map(|(kind, _)| Self(kind)).collect()
    }

    /// The most rows in a tile.
    pub(crate) fn rows(self) -> usize {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => 12,
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => 6,
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => 6,
            Kind::Portable => 4,
        }
    }

    /// Sets the first rows of `tile` to `strip` times the first steps of `panel`.
    pub(crate) fn tile(self, strip: Strip, panel: Panels, tile: &mut Tile) {
        match panel.dtype {
            DType::Fp32 => self.typed_tile::<f32>(strip, bytemuck::cast_slice(panel.bytes), tile),
            DType::Fp16 => self.typed_tile::<f16>(strip, bytemuck::cast_slice(panel.bytes), tile),
            DType::Bf16 => self.typed_tile::<bf16>(strip, bytemuck::cast_slice(panel.bytes), tile),
            other => unreachable!("{other} weights are converted before they are packed"),
        }
    }

    fn typed_tile<W: Weight>(self, strip: Strip, panel: &[W], tile: &mut Tile) {
        let panel = panel[..strip.depth() * PANEL].as_ptr();
        // SAFETY: an `Isa` is only made for instructions that are present, and both operands hold the depth.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Kind::Avx512 => avx512(strip, panel, tile),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx2 => avx2(strip, panel, tile),
                #[cfg(target_arch = "aarch64")]
                Kind::Neon => neon(strip, panel, tile),
                Kind::Portable => portable(strip, panel, tile),
            }
        }
    }
}

/// Declares a kernel, with the registers of columns that it takes at once for each number of rows.
macro_rules! kernel {
    ($(#[$attribute:meta])* $name:ident, $vector:ty, $($($rows:literal)+ => $width:literal),+) => {
        $(#[$attribute])*
        unsafe fn $name<W: Weight>(strip: Strip, panel: *const W, tile: &mut Tile) {
            // SAFETY: the caller's promise is the same.
            unsafe {
                match strip.rows() {
                    $($($rows => multiply::<$vector, W, $rows, $width>(strip.as_ptr(), panel, strip.depth(), tile),)+)+
                    rows => unreachable!("a strip of {rows} rows"),
                }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
kernel!(#[target_feature(enable = "avx512f")] avx512, __m512, 1 2 3 4 5 6 7 8 9 10 11 12 => 2);
#[cfg(target_arch = "x86_64")]
kernel!(#[target_feature(enable = "avx2,fma,f16c")] avx2, __m256, 1 2 => 4, 3 4 5 6 => 2);
#[cfg(target_arch = "aarch64")]
kernel!(neon, float32x4_t, 1 2 => 8, 3 4 5 6 => 4);
kernel!(portable, [f32; 4], 1 => 8, 2 => 4, 3 4 => 2);

/// Implements [`Vector`] with one expression for each method.
macro_rules! vector {
    ($ty:ty, $lanes:literal, $(fn $name:ident($($parameters:tt)*) $(-> $result:ty)? = $body:expr;)+) => {
        impl Vector for $ty {
            const LANES: usize = $lanes;
            $(
                #[inline(always)]
                #[allow(unused_unsafe)]
                unsafe fn $name($($parameters)*) $(-> $result)? {
                    // SAFETY: the trait's callers provide the instruction set and valid pointers.
                    unsafe { $body }
                }
            )+
        }
    };
}

#[cfg(target_arch = "x86_64")]
vector! {
    __m512, 16,
    fn splat(value: f32) -> Self = _mm512_set1_ps(value);
    fn load_f32(source: *const f32) -> Self = _mm512_loadu_ps(source);
    fn load_f16(source: *const u16) -> Self = _mm512_cvtph_ps(_mm256_loadu_si256(source.cast()));
    fn load_bf16(source: *const u16) -> Self =
        _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(source.cast()))));
    fn store(self, target: *mut f32) = _mm512_storeu_ps(target, self);
    fn add_product(self, left: Self, right: Self) -> Self = _mm512_fmadd_ps(left, right, self);
    fn prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T0>(address.cast());
}

#[cfg(target_arch = "x86_64")]
vector! {
    __m256, 8,
    fn splat(value: f32) -> Self = _mm256_set1_ps(value);
    fn load_f32(source: *const f32) -> Self = _mm256_loadu_ps(source);
    fn load_f16(source: *const u16) -> Self = _mm256_cvtph_ps(_mm_loadu_si128(source.cast()));
    fn load_bf16(source: *const u16) -> Self =
        _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(source.cast()))));
    fn store(self, target: *mut f32) = _mm256_storeu_ps(target, self);
    fn add_product(self, left: Self, right: Self) -> Self = _mm256_fmadd_ps(left, right, self);
    fn prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T0>(address.cast());
}

#[cfg(target_arch = "aarch64")]
vector! {
    float32x4_t, 4,
    fn splat(value: f32) -> Self = vdupq_n_f32(value);
    fn load_f32(source: *const f32) -> Self = vld1q_f32(source);
    fn load_f16(source: *const u16) -> Self = vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source)));
    fn load_bf16(source: *const u16) -> Self = vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(source)));
    fn store(self, target: *mut f32) = vst1q_f32(target, self);
    fn add_product(self, left: Self, right: Self) -> Self = vfmaq_f32(self, left, right);
}

vector! {
    [f32; 4], 4,
    fn splat(value: f32) -> Self = [value; 4];
    fn load_f32(source: *const f32) -> Self = source.cast::<Self>().read();
    fn load_f16(source: *const u16) -> Self = source.cast::<[f16; 4]>().read().map(f16::to_f32);
    fn load_bf16(source: *const u16) -> Self =
        source.cast::<[u16; 4]>().read().map(|bits| f32::from_bits(u32::from(bits) << 16));
    fn store(self, target: *mut f32) = target.cast::<Self>().write(self);
    fn add_product(self, left: Self, right: Self) -> Self =
        std::array::from_fn(|lane| self[lane] + left[lane] * right[lane]);
}
