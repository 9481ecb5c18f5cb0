//! AVX-512 with VNNI, and AVX2.

use std::arch::x86_64::*;

use super::{Codes, Lanes, cast, four_halves};

#[inline(always)]
unsafe fn doubled(bytes: u64) -> [u64; 2] {
    // SAFETY: every x86-64 processor has SSE2.
    unsafe {
        let bytes = _mm_cvtsi64_si128(bytes as i64);
        cast(_mm_unpacklo_epi8(bytes, bytes))
    }
}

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
