//! Brings each form's blocks into registers, as codes and as a scale and an offset for each run of 16.
//!
//! The form is a constant wherever these are inlined, so only its own arm remains. Their plain twin is
//! [`BlockForm::read`].

use anekit_mil::BlockForm::{self, *};
use anekit_mil::block::IQ4_LEVELS;

use super::SPAN;
use super::lanes::{Codes, Lanes};

/// The start of a span, and the index of a run in it.
pub type Place = (*const u8, usize);

pub const fn span_bytes(form: BlockForm) -> usize {
    SPAN / form.weights() * form.bytes()
}

pub const fn range(form: BlockForm) -> Codes {
    match form {
        Q4_0 | Q4_1 | Q2_K | Q3_K | Q4_K => Codes::Nibbles,
        Q5_0 | Q5_1 | Q5_K | Q6_K => Codes::Small,
        Q8_0 | Q8_OFFSET | IQ4_NL | IQ4_XS => Codes::Bytes,
    }
}

/// How many runs in a row share their scale.
pub const fn runs_per_scale(form: BlockForm) -> usize {
    if matches!(form, Q2_K | Q3_K | Q6_K) { 1 } else { 2 }
}

/// Some bits of each of 16 bytes. `find` gives their offset in the span and their shift, from the index of a run's
/// group of 32 weights and its side of that group.
#[inline(always)]
unsafe fn field<V: Lanes>(places: [Place; 4], bits: u32, find: impl Fn(usize, usize) -> (usize, usize)) -> V {
    let mut sources = [std::ptr::null(); 4];
    let mut shifts = [0; 4];
    for index in 0..V::RUNS {
        let (span, run) = places[index];
        let (offset, shift) = find(run / 2, run % 2);
        sources[index] = span.wrapping_add(offset);
        shifts[index] = shift as u32;
    }
    // SAFETY: every form's offsets lie within its span.
    unsafe { V::gather(sources).shift_right(shifts).and(V::splat(0x0101_0101 * ((1 << bits) - 1))) }
}

/// The codes of a run from each place.
///
/// # Safety
/// `V`'s instructions must be available, and each place must be in a whole span.
#[inline(always)]
pub unsafe fn codes<V: Lanes>(form: BlockForm, places: [Place; 4]) -> V {
    let size = form.bytes();
    // A small block ends with its codes.
    let nibbles = |group, side| ((group + 1) * size - 16, 4 * side);
    let bytes = |group, side| ((group + 1) * size - 32 + 16 * side, 0);
    let two_bits =
        |at: usize| move |group: usize, side: usize| (at + group / 4 * 32 + 16 * side, group % 4 * 2);
    let four_bits =
        |at: usize| move |group: usize, side: usize| (at + group / 2 * 32 + 16 * side, group % 2 * 4);
    let one_bit = |at: usize| move |group: usize, side: usize| (at + 16 * side, group);
    // SAFETY: the caller's promise is the same.
    unsafe {
        let bias = V::splat(0x0101_0101 * u32::from(V::BIAS));
        let levels = V::gather([IQ4_LEVELS.as_ptr().cast(); 4]).xor(bias);
        match form {
            Q4_0 | Q4_1 => field(places, 4, nibbles),
            Q5_0 | Q5_1 => {
                let mut bits = [0; 4];
                for index in 0..V::RUNS {
                    let (span, run) = places[index];
                    bits[index] = read(span, (run / 2 + 1) * size - 20 + run % 2 * 2);
                }
                field::<V>(places, 4, nibbles).xor(V::sixteens(bits))
            }
            Q8_0 => field::<V>(places, 8, bytes).xor(bias),
            Q8_OFFSET => field::<V>(places, 8, bytes).xor(V::splat(0x8080_8080)).xor(bias),
            Q2_K => field(places, 2, two_bits(16)),
            Q3_K => field::<V>(places, 2, two_bits(32)).xor(field::<V>(places, 1, one_bit(0)).shift_left(2)),
            Q4_K => field(places, 4, four_bits(16)),
            Q5_K => {
                field::<V>(places, 4, four_bits(48)).xor(field::<V>(places, 1, one_bit(16)).shift_left(4))
            }
            Q6_K => {
                let low = |group, side| (group / 4 * 64 + group % 2 * 32 + 16 * side, group % 4 / 2 * 4);
                field::<V>(places, 4, low).xor(field::<V>(places, 2, two_bits(128)).shift_left(4))
            }
            IQ4_NL => field::<V>(places, 4, nibbles).look_up(levels),
            IQ4_XS => field::<V>(places, 4, |group, side| (8 + 16 * group, 4 * side)).look_up(levels),
        }
    }
}

/// Part `part` of the scales and offsets of a span's 16 runs: a weight is its code times the one, plus the other.
///
/// # Safety
/// `V`'s instructions must be available, and `span` must start a whole span.
#[inline(always)]
pub unsafe fn scales_and_offsets<V: Lanes>(form: BlockForm, span: *const u8, part: usize) -> (V, V) {
    const NIBBLES: u64 = 0x0f0f_0f0f_0f0f_0f0f;
    let bias = f32::from(V::BIAS);
    // SAFETY: the caller's promise is the same, and every offset lies within the span.
    unsafe {
        let first = halves::<V>(form, span, 0, part);
        let second = halves::<V>(form, span, form.halves().len() - 1, part);
        // Each with the code that stands for zero.
        let (scales, zero) = match form {
            Q4_0 => (first, 8.0),
            Q5_0 => (first, 16.0),
            Q8_0 | IQ4_NL => (first, bias),
            Q4_1 | Q5_1 => return (first, second),
            Q8_OFFSET => return (first, second.add_product(first, float(128.0 - bias))),
            Q2_K => {
                let [a, b]: [u64; 2] = read(span, 0);
                let minima = V::of_bytes([a >> 4 & NIBBLES, b >> 4 & NIBBLES], part);
                let scales = V::of_bytes([a & NIBBLES, b & NIBBLES], part);
                return (first.multiply(scales), second.multiply(float(-1.0)).multiply(minima));
            }
            Q3_K => {
                let low: u64 = read(span, 96);
                let high = u64::from(read::<u32>(span, 104));
                let high = high | (high >> 2) << 32;
                let top = 0x3030_3030_3030_3030;
                let factors = [low & NIBBLES | high << 4 & top, low >> 4 & NIBBLES | high & top];
                (less_32(first, V::of_bytes(factors, part)), 4.0)
            }
            Q4_K | Q5_K => {
                let [factors, minima, last]: [u32; 3] = read(span, 4);
                let eight = |first: u32, last: u32| {
                    u64::from(first & 0x3f3f_3f3f)
                        | u64::from(last & 0x0f0f_0f0f | first >> 2 & 0x3030_3030) << 32
                };
                let minima = V::of_pairs(eight(minima, last >> 4), part);
                let scales = V::of_pairs(eight(factors, last), part);
                return (first.multiply(scales), second.multiply(float(-1.0)).multiply(minima));
            }
            Q6_K => (first.multiply(V::of_bytes(read(span, 192), part)), 32.0),
            IQ4_XS => {
                let high = u64::from(read::<u16>(span, 2));
                let low = u64::from(read::<u32>(span, 4));
                let factor =
                    |group: usize| (low >> (4 * group) & 15 | (high >> (2 * group) & 3) << 4) << (8 * group);
                (less_32(first, V::of_pairs((0..8).map(factor).sum(), part)), bias)
            }
        };
        (scales, scales.multiply(float(-zero)))
    }
}

/// For each run, the first or second fp16 number of its block.
#[inline(always)]
unsafe fn halves<V: Lanes>(form: BlockForm, span: *const u8, which: usize, part: usize) -> V {
    let at = form.halves()[which];
    // SAFETY: a span is one large block, or eight small ones.
    unsafe {
        if form.weights() == SPAN {
            V::of_half(read(span, at))
        } else {
            V::of_halves(span.add(at), form.bytes(), part)
        }
    }
}

/// `scale * (factors - 32)`.
#[inline(always)]
unsafe fn less_32<V: Lanes>(scale: V, factors: V) -> V {
    // SAFETY: the caller has the instructions.
    unsafe { scale.multiply(float(-32.0)).add_product(scale, factors) }
}

#[inline(always)]
pub unsafe fn float<V: Lanes>(number: f32) -> V {
    // SAFETY: the caller has the instructions.
    unsafe { V::splat(number.to_bits()) }
}

#[inline(always)]
unsafe fn read<T>(span: *const u8, offset: usize) -> T {
    // SAFETY: the caller keeps within the span.
    unsafe { span.add(offset).cast::<T>().read_unaligned() }
}
