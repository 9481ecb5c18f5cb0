//! One row times int8 weights in integer arithmetic, for AVX2.
//!
//! Converting each weight to a float takes these processors longer than fetching it. So the row is rounded
//! instead, to 16 bits with a scale for each chunk, and one instruction makes sixteen products.

use std::arch::x86_64::*;

use super::tile::PREFETCH_DISTANCE;
use super::{CHUNK, Line, PANEL};

/// What takes the place of a strip's chunk.
#[derive(Clone, Copy)]
struct Fixed {
    pairs: [i32; CHUNK / 2],
    scale: f32,
    /// Undoes the 128 that makes the weights unsigned.
    offset: i32,
}

/// Rounds a packed strip of one row, in place.
#[target_feature(enable = "avx2,fma")]
pub fn encode(strip: &mut [f32], depth: usize) {
    let strip = &mut strip[..depth.next_multiple_of(CHUNK)];
    strip[depth..].fill(0.0);
    for chunk in strip.as_chunks_mut::<CHUNK>().0 {
        // Magnitudes order as their bits do, so infinity or NaN becomes the scale and reaches the result.
        let largest = chunk.iter().fold(1e-33f32.to_bits(), |largest, x| largest.max(x.abs().to_bits()));
        let scale = f32::from_bits(largest) / f32::from(i16::MAX);
        let mut numbers = [0i16; CHUNK];
        let factor = scale.recip();
        for (number, x) in numbers.iter_mut().zip(&*chunk) {
            // Adding `3 << 22` leaves the nearest integer in the low bits.
            *number = (x * factor + (3 << 22) as f32).to_bits() as i16;
        }
        let offset = -128 * numbers.iter().map(|&number| i32::from(number)).sum::<i32>();
        // SAFETY: a chunk is larger than a `Fixed`, and as aligned.
        unsafe {
            chunk.as_mut_ptr().cast::<Fixed>().write(Fixed { pairs: bytemuck::cast(numbers), scale, offset })
        };
    }
}

/// Multiplies an [encoded](encode) row by a panel of an even depth.
#[target_feature(enable = "avx2,fma")]
pub fn multiply(strip: &[f32], panel: &[u8], line: &mut Line) {
    let zero = _mm256_setzero_si256();
    let bias = _mm256_set1_epi8(i8::MIN);
    let mut totals = [_mm256_setzero_ps(); 4];
    let pairs_of_steps = panel.as_chunks::<{ 2 * PANEL }>().0;
    for (chunk, weights) in strip.as_chunks::<CHUNK>().0.iter().zip(pairs_of_steps.chunks(CHUNK / 2)) {
        // SAFETY: as in `encode`, and any bits make a `Fixed`.
        let chunk = unsafe { &*chunk.as_ptr().cast::<Fixed>() };
        let mut sums = [_mm256_set1_epi32(chunk.offset); 4];
        for (&pair, weights) in chunk.pairs.iter().zip(weights) {
            _mm_prefetch::<_MM_HINT_T0>(weights.as_ptr().wrapping_add(PREFETCH_DISTANCE).cast());
            let [first, second]: [__m256i; 2] = bytemuck::cast(*weights);
            let first = _mm256_xor_si256(first, bias);
            let second = _mm256_xor_si256(second, bias);
            let low = _mm256_unpacklo_epi8(first, second);
            let high = _mm256_unpackhi_epi8(first, second);
            let words = [
                _mm256_unpacklo_epi8(low, zero),
                _mm256_unpackhi_epi8(low, zero),
                _mm256_unpacklo_epi8(high, zero),
                _mm256_unpackhi_epi8(high, zero),
            ];
            for (sum, words) in sums.iter_mut().zip(words) {
                *sum = _mm256_add_epi32(*sum, _mm256_madd_epi16(words, _mm256_set1_epi32(pair)));
            }
        }
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total = _mm256_fmadd_ps(_mm256_cvtepi32_ps(sum), _mm256_set1_ps(chunk.scale), *total);
        }
    }
    // Unpacking keeps to each half of a register, so a total has four columns from each half of the panel.
    let quarters = line.as_chunks_mut::<4>().0;
    for (index, total) in totals.into_iter().enumerate() {
        let halves: [[f32; 4]; 2] = bytemuck::cast(total);
        [quarters[index], quarters[4 + index]] = halves;
    }
}
