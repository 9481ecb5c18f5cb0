//! Rounds a product's left operand to 8-bit integers, with a scale for each 32.

use bytemuck::{Pod, Zeroable};

use super::{RUNS, SPAN};

const LARGEST: f32 = 127.0;

/// One span of one row.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Rounded {
    pub integers: [i8; SPAN],
    /// For each run.
    pub scales: [f32; RUNS],
    /// What a run's offset multiplies. Of runs that share an offset, the first has the sum of all.
    pub sums: [f32; RUNS],
}

// SAFETY: it is numbers alone, and its size is a multiple of its alignment.
unsafe impl Zeroable for Rounded {}
// SAFETY: as above.
unsafe impl Pod for Rounded {}

impl Rounded {
    /// Zeros follow `floats`, if they do not fill the span.
    #[inline(always)]
    pub fn set(&mut self, floats: &[f32], runs_per_scale: usize) {
        if floats.len() < SPAN {
            *self = Self::zeroed();
        }
        for (group, floats) in floats.as_chunks::<32>().0.iter().enumerate() {
            // Magnitudes order as their bits do, so infinity or NaN becomes the scale and reaches the result.
            let largest = floats.iter().fold(1e-33f32.to_bits(), |largest, x| largest.max(x.abs().to_bits()));
            let scale = f32::from_bits(largest) / LARGEST;
            let factor = LARGEST / f32::from_bits(largest);
            let mut integers = [0i32; 32];
            for (integer, x) in integers.iter_mut().zip(floats) {
                // Adding `3 << 22` leaves the nearest integer in the low bits.
                *integer = i32::from((x * factor + (3 << 22) as f32).to_bits() as i8);
            }
            for (target, &integer) in self.integers[32 * group..][..32].iter_mut().zip(&integers) {
                *target = integer as i8;
            }
            let first: i32 = integers[..16].iter().sum();
            let second: i32 = integers[16..].iter().sum();
            let sums = if runs_per_scale == 2 { [first + second, 0] } else { [first, second] };
            self.scales[2 * group..][..2].fill(scale);
            self.sums[2 * group..][..2].copy_from_slice(&sums.map(|sum| scale * sum as f32));
        }
    }
}
