//! The few register operations that the tile loop and its kin need, on each instruction set.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use anekit_mil::f16;

/// The numbers that 4-bit codes stand for.
#[derive(Clone, Debug)]
pub struct Palette {
    numbers: [f32; 16],
    /// The first, second, third and fourth byte of each, for byte shuffles.
    planes: [[u8; 16]; 4],
}

impl Palette {
    pub const UNUSED: Self = Self { numbers: [0.0; 16], planes: [[0; 16]; 4] };

    pub fn new(numbers: [f32; 16]) -> Self {
        Self { numbers, planes: [0, 1, 2, 3].map(|byte| numbers.map(|number| number.to_le_bytes()[byte])) }
    }
}

/// The byte and the shift of a column's code within a step. This is the order in which unpacking bytes
/// leaves them in AVX2's registers.
pub const fn nibble_place(column: usize) -> (usize, usize) {
    (column / 8 * 4 + column % 4, column & 4)
}

pub const MOST_LANES: usize = 16;

/// A register of floats. Every method needs its instruction set, and `LANES` valid elements at a pointer.
pub trait Vector: Copy {
    const LANES: usize;
    const REGISTERS: usize;
    unsafe fn splat(value: f32) -> Self;
    unsafe fn load_f32(source: *const f32) -> Self;
    unsafe fn load_f16(source: *const u16) -> Self;
    unsafe fn load_bf16(source: *const u16) -> Self;
    unsafe fn load_i8(source: *const i8) -> Self;
    /// The columns from `column` on of a step of 16 bytes. Calls for one step share their common work once inlined.
    unsafe fn look_up(step: *const u8, column: usize, palette: &Palette) -> Self;
    /// The low 16 bits of each lane, as a bf16.
    unsafe fn low_halves(self) -> Self;
    unsafe fn and(self, mask: Self) -> Self;
    unsafe fn store(self, target: *mut f32);
    /// Only the first `count` lanes touch memory, and the others are zero. `count` is at most `LANES`.
    unsafe fn load_first(source: *const f32, count: usize) -> Self;
    unsafe fn store_first(self, target: *mut f32, count: usize);
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn subtract(self, other: Self) -> Self;
    unsafe fn multiply(self, other: Self) -> Self;
    unsafe fn divide(self, other: Self) -> Self;
    /// A NaN stays a NaN. The bound must not be one.
    unsafe fn at_least(self, bound: Self) -> Self;
    unsafe fn at_most(self, bound: Self) -> Self;
    /// Shifts each lane's low bits up to where a float has its exponent.
    unsafe fn low_bits_as_exponent(self) -> Self;
    /// A NaN if either is one.
    unsafe fn max(self, other: Self) -> Self;
    /// `self + left * right`.
    unsafe fn add_product(self, left: Self, right: Self) -> Self;
    /// Never faults, whatever the address.
    unsafe fn prefetch(_address: *const u8) {}
    /// Into the second-level cache only.
    unsafe fn prefetch_far(_address: *const u8) {}

    /// Combines the lanes in pairs, and those again, until one is left.
    #[inline(always)]
    unsafe fn fold(self, combine: impl Fn(f32, f32) -> f32) -> f32 {
        let mut lanes = [0.0; MOST_LANES];
        // SAFETY: the caller has the instructions, and the array holds any register.
        unsafe { self.store(lanes.as_mut_ptr()) };
        for half in [8, 4, 2, 1] {
            if half < Self::LANES {
                for lane in 0..half {
                    lanes[lane] = combine(lanes[lane], lanes[lane + half]);
                }
            }
        }
        lanes[0]
    }

    /// As [`load_first`](Self::load_first), but as quick as a plain load for a whole register.
    #[inline(always)]
    unsafe fn load_some(source: *const f32, count: usize) -> Self {
        // SAFETY: the caller's promise is the same.
        unsafe { if count == Self::LANES { Self::load_f32(source) } else { Self::load_first(source, count) } }
    }

    #[inline(always)]
    unsafe fn store_some(self, target: *mut f32, count: usize) {
        // SAFETY: the caller's promise is the same.
        unsafe { if count == Self::LANES { self.store(target) } else { self.store_first(target, count) } }
    }
}

/// Work that is written once for every kind of register. [`Isa::run`](super::Isa::run) picks the kind.
pub trait VectorLoop {
    /// It must be `#[inline(always)]`, to get the instruction set.
    ///
    /// # Safety
    /// `V`'s instructions must be available.
    unsafe fn run<V: Vector>(self);
}

/// For the instruction sets that cannot mask a load.
#[inline(always)]
unsafe fn first_of_four(source: *const f32, count: usize) -> [f32; 4] {
    // SAFETY: the caller has `count` floats.
    std::array::from_fn(|lane| if lane < count { unsafe { *source.add(lane) } } else { 0.0 })
}

#[inline(always)]
unsafe fn store_first_of_four(lanes: [f32; 4], target: *mut f32, count: usize) {
    for (lane, number) in lanes.into_iter().enumerate() {
        if lane < count {
            // SAFETY: the caller has room for `count` floats.
            unsafe { *target.add(lane) = number };
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn first_of_eight(count: usize) -> __m256i {
    // SAFETY: the caller has AVX2.
    unsafe { _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)) }
}

/// Implements [`Vector`] with one expression for each method.
macro_rules! vector {
    ($ty:ty, $registers:literal of $lanes:literal, $(fn $name:ident($($parameters:tt)*) $(-> $result:ty)? = $body:expr;)+) => {
        impl Vector for $ty {
            const LANES: usize = $lanes;
            const REGISTERS: usize = $registers;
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
    __m512, 32 of 16,
    fn splat(value: f32) -> Self = _mm512_set1_ps(value);
    fn load_f32(source: *const f32) -> Self = _mm512_loadu_ps(source);
    fn load_f16(source: *const u16) -> Self = _mm512_cvtph_ps(_mm256_loadu_si256(source.cast()));
    fn load_bf16(source: *const u16) -> Self =
        _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(source.cast()))));
    fn load_i8(source: *const i8) -> Self = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(source.cast())));
    fn look_up(step: *const u8, column: usize, palette: &Palette) -> Self = {
        let word = step.add(column / 2).cast::<i32>();
        let words = _mm512_mask_set1_epi32(_mm512_set1_epi32(word.read_unaligned()), 0xff00, word.add(1).read_unaligned());
        let shifts = _mm512_setr_epi32(0, 8, 16, 24, 4, 12, 20, 28, 0, 8, 16, 24, 4, 12, 20, 28);
        // The permutation reads only the low four bits of each index.
        _mm512_permutexvar_ps(_mm512_srlv_epi32(words, shifts), _mm512_loadu_ps(palette.numbers.as_ptr()))
    };
    fn low_halves(self) -> Self = _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_castps_si512(self)));
    fn and(self, mask: Self) -> Self = _mm512_castsi512_ps(_mm512_and_si512(_mm512_castps_si512(self), _mm512_castps_si512(mask)));
    fn store(self, target: *mut f32) = _mm512_storeu_ps(target, self);
    fn load_first(source: *const f32, count: usize) -> Self = _mm512_maskz_loadu_ps(((1u32 << count) - 1) as u16, source);
    fn store_first(self, target: *mut f32, count: usize) = _mm512_mask_storeu_ps(target, ((1u32 << count) - 1) as u16, self);
    fn add(self, other: Self) -> Self = _mm512_add_ps(self, other);
    fn subtract(self, other: Self) -> Self = _mm512_sub_ps(self, other);
    fn multiply(self, other: Self) -> Self = _mm512_mul_ps(self, other);
    fn divide(self, other: Self) -> Self = _mm512_div_ps(self, other);
    fn at_least(self, bound: Self) -> Self = _mm512_max_ps(bound, self);
    fn at_most(self, bound: Self) -> Self = _mm512_min_ps(bound, self);
    fn low_bits_as_exponent(self) -> Self = _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self)));
    // The instruction gives its second operand if either is a NaN.
    fn max(self, other: Self) -> Self = _mm512_mask_max_ps(other, _mm512_cmp_ps_mask::<_CMP_ORD_Q>(other, other), other, self);
    fn add_product(self, left: Self, right: Self) -> Self = _mm512_fmadd_ps(left, right, self);
    fn prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T0>(address.cast());
    fn prefetch_far(address: *const u8) = _mm_prefetch::<_MM_HINT_T1>(address.cast());
}

#[cfg(target_arch = "x86_64")]
vector! {
    __m256, 16 of 8,
    fn splat(value: f32) -> Self = _mm256_set1_ps(value);
    fn load_f32(source: *const f32) -> Self = _mm256_loadu_ps(source);
    fn load_f16(source: *const u16) -> Self = _mm256_cvtph_ps(_mm_loadu_si128(source.cast()));
    fn load_bf16(source: *const u16) -> Self =
        {
        // One shuffle, where widening and shifting would be two.
        let to_top = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706, -1, 0x908, -1, 0xb0a, -1, 0xd0c, -1, 0xf0e);
        _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(source.cast())), to_top))
    };
    fn load_i8(source: *const i8) -> Self = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(source.cast())));
    fn look_up(step: *const u8, column: usize, palette: &Palette) -> Self = {
        let bytes = _mm_loadu_si128(step.cast());
        let codes = _mm256_and_si256(_mm256_set_m128i(_mm_srli_epi16::<4>(bytes), bytes), _mm256_set1_epi8(15));
        let mut planes = [codes; 4];
        for (plane, table) in planes.iter_mut().zip(&palette.planes) {
            *plane = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), codes);
        }
        let [a, b, c, d] = planes;
        let (low, high) = if column < 16 {
            (_mm256_unpacklo_epi8(a, b), _mm256_unpacklo_epi8(c, d))
        } else {
            (_mm256_unpackhi_epi8(a, b), _mm256_unpackhi_epi8(c, d))
        };
        _mm256_castsi256_ps(if column & 8 == 0 { _mm256_unpacklo_epi16(low, high) } else { _mm256_unpackhi_epi16(low, high) })
    };
    fn low_halves(self) -> Self = _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_castps_si256(self)));
    fn and(self, mask: Self) -> Self = _mm256_and_ps(self, mask);
    fn store(self, target: *mut f32) = _mm256_storeu_ps(target, self);
    fn load_first(source: *const f32, count: usize) -> Self = _mm256_maskload_ps(source, first_of_eight(count));
    fn store_first(self, target: *mut f32, count: usize) = _mm256_maskstore_ps(target, first_of_eight(count), self);
    fn add(self, other: Self) -> Self = _mm256_add_ps(self, other);
    fn subtract(self, other: Self) -> Self = _mm256_sub_ps(self, other);
    fn multiply(self, other: Self) -> Self = _mm256_mul_ps(self, other);
    fn divide(self, other: Self) -> Self = _mm256_div_ps(self, other);
    fn at_least(self, bound: Self) -> Self = _mm256_max_ps(bound, self);
    fn at_most(self, bound: Self) -> Self = _mm256_min_ps(bound, self);
    fn low_bits_as_exponent(self) -> Self = _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self)));
    // The instruction gives its second operand if either is a NaN, and all ones are a NaN too.
    fn max(self, other: Self) -> Self = _mm256_or_ps(_mm256_max_ps(other, self), _mm256_cmp_ps::<_CMP_UNORD_Q>(other, other));
    fn add_product(self, left: Self, right: Self) -> Self = _mm256_fmadd_ps(left, right, self);
    fn prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T0>(address.cast());
}

#[cfg(target_arch = "aarch64")]
vector! {
    float32x4_t, 32 of 4,
    fn splat(value: f32) -> Self = vdupq_n_f32(value);
    fn load_f32(source: *const f32) -> Self = vld1q_f32(source);
    // `vreinterpret_f16_u16` would be a call wherever fp16 arithmetic is not in the baseline.
    fn load_f16(source: *const u16) -> Self = vcvt_f32_f16(source.cast::<float16x4_t>().read_unaligned());
    fn load_bf16(source: *const u16) -> Self = vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(source)));
    fn load_i8(source: *const i8) -> Self = {
        // One shuffle puts each byte at the top of its lane, and the conversion shifts it back.
        const TO_TOP: [u8; 16] = [255, 255, 255, 0, 255, 255, 255, 1, 255, 255, 255, 2, 255, 255, 255, 3];
        let word = vreinterpretq_u8_u32(vdupq_n_u32(source.cast::<u32>().read_unaligned()));
        vcvtq_n_f32_s32::<24>(vreinterpretq_s32_u8(vqtbl1q_u8(word, vld1q_u8(TO_TOP.as_ptr()))))
    };
    fn look_up(step: *const u8, column: usize, palette: &Palette) -> Self = {
        let bytes = vld1q_u8(step);
        let codes = if column & 4 == 0 { vandq_u8(bytes, vdupq_n_u8(15)) } else { vshrq_n_u8::<4>(bytes) };
        let [a, b, c, d] = palette.planes.each_ref().map(|plane| vqtbl1q_u8(vld1q_u8(plane.as_ptr()), codes));
        let halves = if column < 16 { [vzip1q_u8(a, b), vzip1q_u8(c, d)] } else { [vzip2q_u8(a, b), vzip2q_u8(c, d)] };
        let [low, high] = halves.map(|half| vreinterpretq_u16_u8(half));
        vreinterpretq_f32_u16(if column & 8 == 0 { vzip1q_u16(low, high) } else { vzip2q_u16(low, high) })
    };
    fn low_halves(self) -> Self = vreinterpretq_f32_u32(vshlq_n_u32::<16>(vreinterpretq_u32_f32(self)));
    fn and(self, mask: Self) -> Self = vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(self), vreinterpretq_u32_f32(mask)));
    fn store(self, target: *mut f32) = vst1q_f32(target, self);
    fn load_first(source: *const f32, count: usize) -> Self = bytemuck::cast(first_of_four(source, count));
    fn store_first(self, target: *mut f32, count: usize) = store_first_of_four(bytemuck::cast(self), target, count);
    fn add(self, other: Self) -> Self = vaddq_f32(self, other);
    fn subtract(self, other: Self) -> Self = vsubq_f32(self, other);
    fn multiply(self, other: Self) -> Self = vmulq_f32(self, other);
    fn divide(self, other: Self) -> Self = vdivq_f32(self, other);
    fn at_least(self, bound: Self) -> Self = vmaxq_f32(self, bound);
    fn at_most(self, bound: Self) -> Self = vminq_f32(self, bound);
    fn low_bits_as_exponent(self) -> Self = vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self)));
    fn max(self, other: Self) -> Self = vmaxq_f32(self, other);
    fn add_product(self, left: Self, right: Self) -> Self = vfmaq_f32(self, left, right);
}

vector! {
    [f32; 4], 16 of 4,
    fn splat(value: f32) -> Self = [value; 4];
    fn load_f32(source: *const f32) -> Self = source.cast::<Self>().read();
    fn load_f16(source: *const u16) -> Self = source.cast::<[f16; 4]>().read().map(f16::to_f32);
    fn load_bf16(source: *const u16) -> Self =
        source.cast::<[u16; 4]>().read().map(|bits| f32::from_bits(u32::from(bits) << 16));
    fn load_i8(source: *const i8) -> Self = source.cast::<[i8; 4]>().read().map(f32::from);
    fn look_up(step: *const u8, column: usize, palette: &Palette) -> Self = std::array::from_fn(|lane| {
        let (byte, shift) = nibble_place(column + lane);
        palette.numbers[usize::from(*step.add(byte) >> shift & 15)]
    });
    fn low_halves(self) -> Self = self.map(|word| f32::from_bits(word.to_bits() << 16));
    fn and(self, mask: Self) -> Self =
        std::array::from_fn(|lane| f32::from_bits(self[lane].to_bits() & mask[lane].to_bits()));
    fn store(self, target: *mut f32) = target.cast::<Self>().write(self);
    fn load_first(source: *const f32, count: usize) -> Self = first_of_four(source, count);
    fn store_first(self, target: *mut f32, count: usize) = store_first_of_four(self, target, count);
    fn add(self, other: Self) -> Self = std::array::from_fn(|lane| self[lane] + other[lane]);
    fn subtract(self, other: Self) -> Self = std::array::from_fn(|lane| self[lane] - other[lane]);
    fn multiply(self, other: Self) -> Self = std::array::from_fn(|lane| self[lane] * other[lane]);
    fn divide(self, other: Self) -> Self = std::array::from_fn(|lane| self[lane] / other[lane]);
    fn at_least(self, bound: Self) -> Self = std::array::from_fn(|lane| if self[lane] < bound[lane] { bound[lane] } else { self[lane] });
    fn at_most(self, bound: Self) -> Self = std::array::from_fn(|lane| if self[lane] > bound[lane] { bound[lane] } else { self[lane] });
    fn low_bits_as_exponent(self) -> Self = self.map(|word| f32::from_bits(word.to_bits() << 23));
    fn max(self, other: Self) -> Self =
        std::array::from_fn(|lane| if self[lane] > other[lane] || self[lane].is_nan() { self[lane] } else { other[lane] });
    fn add_product(self, left: Self, right: Self) -> Self =
        std::array::from_fn(|lane| self[lane] + left[lane] * right[lane]);
}
