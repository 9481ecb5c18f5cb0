//! Chooses the scale of each product in a training call, from the magnitudes that recent calls returned.
//!
//! A wrong scale costs time and never accuracy: the call is made again with a better one.

use anekit_compiler::rules::SUM_CEILING;
use anekit_mil::f16;

/// What a product's largest result is scaled to at most, which leaves room for it to grow sixteenfold.
const TARGET: f32 = SUM_CEILING as f32 / 16.0;
/// Under this, the step of the engine's sums would disturb a product's ordinary results.
const QUIETEST: f32 = 2.0;
/// The first call is repeated for less, as it would otherwise be the least exact of all.
const QUIETEST_AT_FIRST: f32 = TARGET / 16.0;
/// A scale and its inverse are both normal fp16 numbers.
const LARGEST_SCALE: f32 = 16384.0;
/// A sum that overflows under this scale would not fit fp16 without it.
const SAFE_SCALE: f32 = 0.25;
/// An infinity does not say by how much it overflowed.
const RETREAT: f32 = 128.0;
/// How much of a product's recent magnitude is left after a call that stays below it.
const DECAY: f32 = 0.9;
/// Enough to retreat from the largest scale, and then to come back part of the way.
pub const MOST_ATTEMPTS: usize = 8;

/// The largest magnitudes of the operand that is scaled and of the result, both without the scale.
#[derive(Clone, Copy)]
pub struct Magnitudes {
    pub operand: f32,
    pub result: f32,
}

impl Magnitudes {
    /// An operand has twice the room that a sum has.
    fn size(self) -> f32 {
        self.result.max(self.operand / 2.0)
    }

    fn fit_under(self, scale: f32) -> bool {
        self.result.is_finite() && self.operand * scale <= f16::MAX.to_f32()
    }
}

/// One for each product of an entry, in order.
pub struct Scales {
    pub values: Vec<f32>,
    quietest: f32,
}

impl Scales {
    /// `recent` is as [`remember`] left it. One from another plan counts for nothing.
    pub fn new(recent: &[f32], products: usize, will_be_remembered: bool) -> Self {
        if recent.len() == products {
            return Self { values: recent.iter().map(|&size| scale_for(size)).collect(), quietest: QUIETEST };
        }
        Self {
            values: vec![1.0; products],
            quietest: if will_be_remembered { QUIETEST_AT_FIRST } else { QUIETEST },
        }
    }

    /// Changes those that did not suit a call, and says whether there were any.
    pub fn adjust(&mut self, seen: &[Magnitudes]) -> bool {
        let before = self.values.clone();
        let all_fit = self.all_fit(seen);
        for (scale, seen) in self.values.iter_mut().zip(seen) {
            let size = seen.size();
            if !size.is_finite() {
                *scale = (*scale / RETREAT).max(SAFE_SCALE).min(*scale);
            } else if !seen.fit_under(*scale) {
                *scale = scale_for(size);
            } else if all_fit && size > 0.0 && size * *scale < self.quietest {
                // After an overflow, a small magnitude may only be its consequence.
                *scale = scale_for(size);
            }
        }
        self.values != before
    }

    pub fn all_fit(&self, seen: &[Magnitudes]) -> bool {
        seen.iter().zip(&self.values).all(|(seen, &scale)| seen.fit_under(scale))
    }
}

fn scale_for(size: f32) -> f32 {
    (TARGET / size).log2().floor().exp2().clamp(LARGEST_SCALE.recip(), LARGEST_SCALE)
}

/// Takes note of a call in which nothing overflowed.
pub fn remember(recent: &mut Vec<f32>, seen: &[Magnitudes]) {
    if recent.len() != seen.len() {
        *recent = vec![0.0; seen.len()];
    }
    for (recent, seen) in recent.iter_mut().zip(seen) {
        let size = seen.size();
        *recent = (*recent * DECAY).max(size);
        // A lasting fall must not have every call made twice.
        if size > 0.0 {
            *recent = recent.min(size * TARGET / QUIETEST / 4.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many attempts a call takes on an engine with one product, and whether it ends without an overflow.
    fn call(recent: &mut Vec<f32>, size: f32) -> (usize, bool) {
        let mut scales = Scales::new(recent, 1, true);
        for attempt in 1..=MOST_ATTEMPTS {
            let overflows = size * scales.values[0] >= SUM_CEILING as f32 || size > f16::MAX.to_f32();
            let seen = [Magnitudes { operand: 0.0, result: if overflows { f32::INFINITY } else { size } }];
            if scales.adjust(&seen) {
                continue;
            }
            if !overflows {
                assert!(size * scales.values[0] >= QUIETEST, "{size}");
                remember(recent, &seen);
            }
            return (attempt, !overflows);
        }
        panic!("no scale was found for {size}");
    }

    #[test]
    fn only_a_sudden_change_repeats_a_call() {
        let mut recent = Vec::new();
        assert_eq!(call(&mut recent, 0.01), (2, true));
        for size in [0.1, 0.02, 0.9, 8.0, 0.1, 0.05] {
            assert_eq!(call(&mut recent, size), (1, true), "{size}");
        }
        assert_eq!(call(&mut recent, 0.001), (2, true));
        assert_eq!(call(&mut recent, 0.001), (1, true));
        assert_eq!(call(&mut recent, 60000.0), (3, true));
    }

    #[test]
    fn a_result_beyond_fp16_is_an_overflow_and_is_forgotten() {
        let mut recent = vec![1e-4];
        assert_eq!(call(&mut recent, 1e5), (4, false));
        assert_eq!(recent, [1e-4]);
    }
}
