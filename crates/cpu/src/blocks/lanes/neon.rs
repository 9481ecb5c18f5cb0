//! NEON with its dot product, which every Apple chip has.

use std::arch::aarch64::*;
use std::array::from_fn;

use super::{Codes, Lanes, cast, four_halves};

/// Two registers, so that loops have AVX2's shape: NEON has twice as many, of half the width.
pub type NeonPair = [uint32x4_t; 2];

/// An array of an expression for each of the two registers.
macro_rules! both {
    (|$run:ident| $body:expr) => {
        [
            {
                let $run = 0;
                cast($body)
            },
            {
                let $run = 1;
                cast($body)
            },
        ]
    };
}

/// Stable Rust has no intrinsic for this instruction.
#[inline]
#[target_feature(enable = "dotprod")]
pub fn sdot(mut sums: uint32x4_t, left: uint32x4_t, right: uint32x4_t) -> uint32x4_t {
    // SAFETY: it touches only its registers, and this function has the feature that it needs.
    unsafe {
        std::arch::asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums, in(vreg) left, in(vreg) right,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

lanes! {
    NeonPair,
    const RUNS: usize = 2;
    fn load(source: *const u8) -> Self = both!(|run| vld1q_u8(source.add(16 * run)));
    fn store(self, target: *mut u8) = target.cast::<Self>().write_unaligned(self);
    fn splat(word: u32) -> Self = [vdupq_n_u32(word); 2];
    fn gather(sources: [*const u8; 4]) -> Self = both!(|run| vld1q_u8(sources[run]));
    fn shift_right(self, counts: [u32; 4]) -> Self = both!(|run| vshlq_u32(self[run], vdupq_n_s32(-(counts[run] as i32))));
    fn shift_left(self, count: u32) -> Self = both!(|run| vshlq_u32(self[run], vdupq_n_s32(count as i32)));
    fn and(self, other: Self) -> Self = both!(|run| vandq_u32(self[run], other[run]));
    fn xor(self, other: Self) -> Self = both!(|run| veorq_u32(self[run], other[run]));
    fn sixteens(bits: [u16; 4]) -> Self = both!(|run| {
        let bytes = vcombine_u8(vdup_n_u8(bits[run] as u8), vdup_n_u8((bits[run] >> 8) as u8));
        vandq_u8(vtstq_u8(bytes, cast([[1u8, 2, 4, 8, 16, 32, 64, 128]; 2])), vdupq_n_u8(16))
    });
    fn look_up(self, table: Self) -> Self = both!(|run| vqtbl1q_u8(cast(table[run]), cast(self[run])));
    fn transpose(four: [Self; 4]) -> [Self; 4] = {
        let [a, b, c, d] = four;
        let first: [uint32x4_t; 4] = transposed!([a[0], b[0], c[0], d[0]], vzip1q_u32, vzip2q_u32, vzip1q_u64, vzip2q_u64);
        let second: [uint32x4_t; 4] = transposed!([a[1], b[1], c[1], d[1]], vzip1q_u32, vzip2q_u32, vzip1q_u64, vzip2q_u64);
        from_fn(|index| [first[index], second[index]])
    };
    fn dot(self, codes: Self, integers: Self, _range: Codes) -> Self = both!(|run| sdot(self[run], codes[run], integers[run]));
    fn total(self, _range: Codes) -> Self = both!(|run| vcvtq_f32_s32(cast(self[run])));
    fn multiply(self, other: Self) -> Self = both!(|run| vmulq_f32(cast(self[run]), cast(other[run])));
    fn add_product(self, left: Self, right: Self) -> Self =
        both!(|run| vfmaq_f32(cast(self[run]), cast(left[run]), cast(right[run])));
    fn sum(self) -> f32 = vaddvq_f32(vaddq_f32(cast(self[0]), cast(self[1])));
    fn of_half(half: u16) -> Self = [cast(vcvt_f32_f16(std::mem::transmute::<[u16; 4], float16x4_t>([half; 4]))); 2];
    fn of_halves(first: *const u8, stride: usize, part: usize) -> Self = {
        let four = vcvt_f32_f16(std::mem::transmute::<u64, float16x4_t>(four_halves(first, stride, part)));
        [cast(vzip1q_f32(four, four)), cast(vzip2q_f32(four, four))]
    };
    fn of_bytes(bytes: [u64; 2], part: usize) -> Self = {
        let wide = vmovl_s8(cast(bytes[part]));
        [cast(vcvtq_f32_s32(vmovl_s16(vget_low_s16(wide)))), cast(vcvtq_f32_s32(vmovl_high_s16(wide)))]
    };
    fn of_pairs(bytes: u64, part: usize) -> Self = Self::of_bytes(cast(vzip1q_u8(cast([bytes; 2]), cast([bytes; 2]))), part);
    fn spread(self, quarter: usize) -> Self = both!(|run| vdupq_n_u32(cast::<_, [u32; 8]>(self)[2 * quarter + run]));
}
