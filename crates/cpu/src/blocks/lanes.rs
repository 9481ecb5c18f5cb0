//! The register operations that products with blocks need, on each instruction set.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::array::from_fn;

use anekit_mil::f16;

/// The range of a form's codes, which decides the cheapest way to multiply them.
#[derive(Clone, Copy, PartialEq)]
pub enum Codes {
    /// From 0 to 15.
    Nibbles,
    /// From 0 to 63.
    Small,
    /// Any signed byte, plus [`Lanes::BIAS`].
    Bytes,
}

/// A register of `RUNS` runs of 16 bytes, which are codes, or four integers or floats.
///
/// Of an array with an item for each run, only the first `RUNS` count. Every method needs its instruction set.
pub trait Lanes: Copy {
    const RUNS: usize;
    const FLOATS: usize = 4 * Self::RUNS;
    /// What makes a signed code fit [`dot`](Self::dot).
    const BIAS: u8 = 0;

    unsafe fn load(source: *const u8) -> Self;
    unsafe fn store(self, target: *mut u8);
    unsafe fn splat(word: u32) -> Self;
    /// Each run from its own address.
    unsafe fn gather(sources: [*const u8; 4]) -> Self;
    /// The words of each run, by that run's count.
    unsafe fn shift_right(self, counts: [u32; 4]) -> Self;
    unsafe fn shift_left(self, count: u32) -> Self;
    unsafe fn and(self, other: Self) -> Self;
    unsafe fn xor(self, other: Self) -> Self;
    /// 16 in each byte whose bit is set.
    unsafe fn sixteens(bits: [u16; 4]) -> Self;
    /// The byte of `table`'s run that each code picks.
    unsafe fn look_up(self, table: Self) -> Self;
    /// Transposes the words of four registers, within each run.
    unsafe fn transpose(four: [Self; 4]) -> [Self; 4];

    /// Adds four products to each word, of codes and of integers from -127 to 127. At most eight calls may add up.
    unsafe fn dot(self, codes: Self, integers: Self, range: Codes) -> Self;
    /// The floats for what `dot` has added up.
    unsafe fn total(self, range: Codes) -> Self;
    unsafe fn multiply(self, other: Self) -> Self;
    /// `self + left * right`.
    unsafe fn add_product(self, left: Self, right: Self) -> Self;
    /// The sum of the floats.
    unsafe fn sum(self) -> f32;
    /// One fp16 number throughout.
    unsafe fn of_half(half: u16) -> Self;
    /// Part `part` of 16 floats, made of eight fp16 numbers that each stand twice. They lie `stride` bytes apart.
    unsafe fn of_halves(first: *const u8, stride: usize, part: usize) -> Self;
    /// Part `part` of 16 floats, made of as many signed bytes.
    unsafe fn of_bytes(bytes: [u64; 2], part: usize) -> Self;
    /// The same, of eight signed bytes that each stand twice.
    unsafe fn of_pairs(bytes: u64, part: usize) -> Self;
    /// Fills the runs with one float each, from the `quarter`-th quarter of this register.
    unsafe fn spread(self, quarter: usize) -> Self;
    /// Never faults, whatever the address.
    unsafe fn prefetch(_address: *const u8) {}
    /// Into the second-level cache only.
    unsafe fn prefetch_far(_address: *const u8) {}
}

/// Implements [`Lanes`] with one expression for each method.
macro_rules! lanes {
    ($ty:ty, $(const $constant:ident: $constant_ty:ty = $value:expr;)+
     $(fn $name:ident($($parameters:tt)*) $(-> $result:ty)? = $body:expr;)+) => {
        impl Lanes for $ty {
            $(const $constant: $constant_ty = $value;)+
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

/// The same bits as another type.
#[inline(always)]
fn cast<A: bytemuck::Pod, B: bytemuck::Pod>(bits: A) -> B {
    bytemuck::must_cast(bits)
}

/// The first or the last four of eight numbers that lie `stride` bytes apart.
#[inline(always)]
unsafe fn four_halves(first: *const u8, stride: usize, part: usize) -> u64 {
    // SAFETY: the caller has all eight.
    let half =
        |index: usize| unsafe { first.add((4 * part + index) * stride).cast::<u16>().read_unaligned() };
    u64::from(half(0)) | u64::from(half(1)) << 16 | u64::from(half(2)) << 32 | u64::from(half(3)) << 48
}

/// The two rounds of interleaving that transpose four words by four.
macro_rules! transposed {
    ($four:expr, $low_32:ident, $high_32:ident, $low_64:ident, $high_64:ident) => {{
        let [a, b, c, d] = $four;
        let [ab_low, cd_low] = [cast($low_32(a, b)), cast($low_32(c, d))];
        let [ab_high, cd_high] = [cast($high_32(a, b)), cast($high_32(c, d))];
        [
            cast($low_64(ab_low, cd_low)),
            cast($high_64(ab_low, cd_low)),
            cast($low_64(ab_high, cd_high)),
            cast($high_64(ab_high, cd_high)),
        ]
    }};
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn doubled(bytes: u64) -> [u64; 2] {
    // SAFETY: every x86-64 processor has SSE2.
    unsafe {
        let bytes = _mm_cvtsi64_si128(bytes as i64);
        cast(_mm_unpacklo_epi8(bytes, bytes))
    }
}

#[cfg(target_arch = "x86_64")]
lanes! {
    __m512i,
    const RUNS: usize = 4;
    const BIAS: u8 = 128;
    fn load(source: *const u8) -> Self = _mm512_loadu_si512(source.cast());
    fn store(self, target: *mut u8) = _mm512_storeu_si512(target.cast(), self);
    fn splat(word: u32) -> Self = _mm512_set1_epi32(word as i32);
    fn gather(sources: [*const u8; 4]) -> Self = {
        let [a, b, c, d] = sources;
        _mm512_inserti64x4::<1>(_mm512_castsi256_si512(__m256i::gather([a, b, a, b])), __m256i::gather([c, d, c, d]))
    };
    fn shift_right(self, counts: [u32; 4]) -> Self =
        _mm512_srlv_epi32(self, cast([[counts[0]; 4], [counts[1]; 4], [counts[2]; 4], [counts[3]; 4]]));
    fn shift_left(self, count: u32) -> Self = _mm512_sllv_epi32(self, Self::splat(count));
    fn and(self, other: Self) -> Self = _mm512_and_si512(self, other);
    fn xor(self, other: Self) -> Self = _mm512_xor_si512(self, other);
    fn sixteens(bits: [u16; 4]) -> Self = {
        let [a, b, c, d] = bits;
        _mm512_maskz_set1_epi8(u64::from(a) | u64::from(b) << 16 | u64::from(c) << 32 | u64::from(d) << 48, 16)
    };
    fn look_up(self, table: Self) -> Self = _mm512_shuffle_epi8(table, self);
    fn transpose(four: [Self; 4]) -> [Self; 4] =
        transposed!(four, _mm512_unpacklo_epi32, _mm512_unpackhi_epi32, _mm512_unpacklo_epi64, _mm512_unpackhi_epi64);
    fn dot(self, codes: Self, integers: Self, _range: Codes) -> Self = _mm512_dpbusd_epi32(self, codes, integers);
    fn total(self, _range: Codes) -> Self = cast(_mm512_cvtepi32_ps(self));
    fn multiply(self, other: Self) -> Self = cast(_mm512_mul_ps(cast(self), cast(other)));
    fn add_product(self, left: Self, right: Self) -> Self = cast(_mm512_fmadd_ps(cast(left), cast(right), cast(self)));
    fn sum(self) -> f32 = _mm512_reduce_add_ps(cast(self));
    fn of_half(half: u16) -> Self = cast(_mm512_cvtph_ps(_mm256_set1_epi16(half as i16)));
    fn of_halves(first: *const u8, stride: usize, _part: usize) -> Self = {
        let eight = _mm256_cvtph_ps(cast([four_halves(first, stride, 0), four_halves(first, stride, 1)]));
        let pairs = _mm512_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7);
        cast(_mm512_permutexvar_ps(pairs, _mm512_castps256_ps512(eight)))
    };
    fn of_bytes(bytes: [u64; 2], _part: usize) -> Self = cast(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(cast(bytes))));
    fn of_pairs(bytes: u64, part: usize) -> Self = Self::of_bytes(doubled(bytes), part);
    fn spread(self, quarter: usize) -> Self = {
        let first = 4 * quarter as u32;
        _mm512_permutexvar_epi32(cast([[first; 4], [first + 1; 4], [first + 2; 4], [first + 3; 4]]), self)
    };
    fn prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T0>(address.cast());
    fn prefetch_far(address: *const u8) = _mm_prefetch::<_MM_HINT_T1>(address.cast());
}

#[cfg(target_arch = "x86_64")]
lanes! {
    __m256i,
    const RUNS: usize = 2;
    fn load(source: *const u8) -> Self = _mm256_loadu_si256(source.cast());
    fn store(self, target: *mut u8) = _mm256_storeu_si256(target.cast(), self);
    fn splat(word: u32) -> Self = _mm256_set1_epi32(word as i32);
    fn gather(sources: [*const u8; 4]) -> Self = _mm256_loadu2_m128i(sources[1].cast(), sources[0].cast());
    fn shift_right(self, counts: [u32; 4]) -> Self = _mm256_srlv_epi32(self, cast([[counts[0]; 4], [counts[1]; 4]]));
    fn shift_left(self, count: u32) -> Self = _mm256_sllv_epi32(self, Self::splat(count));
    fn and(self, other: Self) -> Self = _mm256_and_si256(self, other);
    fn xor(self, other: Self) -> Self = _mm256_xor_si256(self, other);
    fn sixteens(bits: [u16; 4]) -> Self = {
        let word = Self::splat(u32::from(bits[0]) | u32::from(bits[1]) << 16);
        let bytes = _mm256_shuffle_epi8(word, cast([[0u8; 8], [1; 8], [2; 8], [3; 8]]));
        let places = _mm256_set1_epi64x(i64::from_le_bytes([1, 2, 4, 8, 16, 32, 64, 128]));
        _mm256_cmpeq_epi8(bytes.and(places), places).and(_mm256_set1_epi8(16))
    };
    fn look_up(self, table: Self) -> Self = _mm256_shuffle_epi8(table, self);
    fn transpose(four: [Self; 4]) -> [Self; 4] =
        transposed!(four, _mm256_unpacklo_epi32, _mm256_unpackhi_epi32, _mm256_unpacklo_epi64, _mm256_unpackhi_epi64);
    fn dot(self, codes: Self, integers: Self, range: Codes) -> Self = {
        let pairs = match range {
            // Eight pairs of such products still fit 16 bits.
            Codes::Nibbles => return _mm256_add_epi16(self, _mm256_maddubs_epi16(codes, integers)),
            Codes::Small => _mm256_maddubs_epi16(codes, integers),
            // The instruction wants one side unsigned, and a bias would make its pairs overflow.
            Codes::Bytes => _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(integers, codes)),
        };
        _mm256_add_epi32(self, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
    };
    fn total(self, range: Codes) -> Self =
        cast(_mm256_cvtepi32_ps(if range == Codes::Nibbles { _mm256_madd_epi16(self, _mm256_set1_epi16(1)) } else { self }));
    fn multiply(self, other: Self) -> Self = cast(_mm256_mul_ps(cast(self), cast(other)));
    fn add_product(self, left: Self, right: Self) -> Self = cast(_mm256_fmadd_ps(cast(left), cast(right), cast(self)));
    fn sum(self) -> f32 = {
        let four = _mm_add_ps(_mm256_castps256_ps128(cast(self)), _mm256_extractf128_ps::<1>(cast(self)));
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
    };
    fn of_half(half: u16) -> Self = cast(_mm256_cvtph_ps(_mm_set1_epi16(half as i16)));
    fn of_halves(first: *const u8, stride: usize, part: usize) -> Self = {
        let four = _mm_cvtsi64_si128(four_halves(first, stride, part) as i64);
        cast(_mm256_cvtph_ps(_mm_unpacklo_epi16(four, four)))
    };
    fn of_bytes(bytes: [u64; 2], part: usize) -> Self =
        cast(_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes[part] as i64))));
    fn of_pairs(bytes: u64, part: usize) -> Self = Self::of_bytes(doubled(bytes), part);
    fn spread(self, quarter: usize) -> Self =
        _mm256_permutevar8x32_epi32(self, cast([[2 * quarter as u32; 4], [2 * quarter as u32 + 1; 4]]));
    fn prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T0>(address.cast());
    fn prefetch_far(address: *const u8) = _mm_prefetch::<_MM_HINT_T1>(address.cast());
}

/// Two registers, so that loops have AVX2's shape: NEON has twice as many, of half the width.
#[cfg(target_arch = "aarch64")]
pub type NeonPair = [uint32x4_t; 2];

/// An array of an expression for each of the two registers.
#[cfg(target_arch = "aarch64")]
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
#[cfg(target_arch = "aarch64")]
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: uint32x4_t, left: uint32x4_t, right: uint32x4_t) -> uint32x4_t {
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

#[cfg(target_arch = "aarch64")]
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

pub type Portable = [u32; 8];

#[inline(always)]
fn bytes_of(words: Portable) -> [u8; 32] {
    cast(words)
}

#[inline(always)]
fn floats_of(words: Portable) -> [f32; 8] {
    cast(words)
}

lanes! {
    Portable,
    const RUNS: usize = 2;
    fn load(source: *const u8) -> Self = source.cast::<Self>().read_unaligned();
    fn store(self, target: *mut u8) = target.cast::<Self>().write_unaligned(self);
    fn splat(word: u32) -> Self = [word; 8];
    fn gather(sources: [*const u8; 4]) -> Self = cast([0, 1].map(|run| sources[run].cast::<[u8; 16]>().read()));
    fn shift_right(self, counts: [u32; 4]) -> Self = from_fn(|word| self[word] >> counts[word / 4]);
    fn shift_left(self, count: u32) -> Self = self.map(|word| word << count);
    fn and(self, other: Self) -> Self = from_fn(|word| self[word] & other[word]);
    fn xor(self, other: Self) -> Self = from_fn(|word| self[word] ^ other[word]);
    fn sixteens(bits: [u16; 4]) -> Self = cast::<[u8; 32], _>(from_fn(|byte| (bits[byte / 16] >> (byte % 16) & 1) as u8 * 16));
    fn look_up(self, table: Self) -> Self = cast(bytes_of(self).map(|code| bytes_of(table)[usize::from(code & 15)]));
    fn transpose(four: [Self; 4]) -> [Self; 4] = from_fn(|index| from_fn(|word| four[word % 4][word / 4 * 4 + index]));
    fn dot(self, codes: Self, integers: Self, _range: Codes) -> Self = from_fn(|word| {
        let pairs = codes[word].to_le_bytes().into_iter().zip(integers[word].to_le_bytes());
        self[word].wrapping_add_signed(pairs.map(|(left, right)| i32::from(left as i8) * i32::from(right as i8)).sum())
    });
    fn total(self, _range: Codes) -> Self = self.map(|word| (word as i32 as f32).to_bits());
    fn multiply(self, other: Self) -> Self = from_fn(|word| (floats_of(self)[word] * floats_of(other)[word]).to_bits());
    fn add_product(self, left: Self, right: Self) -> Self =
        from_fn(|word| (floats_of(self)[word] + floats_of(left)[word] * floats_of(right)[word]).to_bits());
    fn sum(self) -> f32 = floats_of(self).iter().sum();
    fn of_half(half: u16) -> Self = [f16::from_bits(half).to_f32().to_bits(); 8];
    fn of_halves(first: *const u8, stride: usize, part: usize) -> Self =
        from_fn(|word| Self::of_half((four_halves(first, stride, part) >> (word / 2 * 16)) as u16)[0]);
    fn of_bytes(bytes: [u64; 2], part: usize) -> Self = bytes[part].to_le_bytes().map(|byte| f32::from(byte as i8).to_bits());
    fn of_pairs(bytes: u64, part: usize) -> Self = from_fn(|word| f32::from(bytes.to_le_bytes()[4 * part + word / 2] as i8).to_bits());
    fn spread(self, quarter: usize) -> Self = from_fn(|word| self[2 * quarter + word / 4]);
}
