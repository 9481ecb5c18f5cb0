//! Seeded errors of the size that has been published for healthy chips, where we have no exact model.

use anekit_mil::f16;

use crate::mac::round_ties_away;

/// What an M5 adds to a convolution's relative error: 5.2e-4 against 3.7e-4, in quadrature (N-CONV-M5).
const CONVOLUTION_ERROR: f64 = 3.7e-4;
/// A table's error is correlated over about the distance between its knots.
const KNOTS_PER_UNIT: f64 = 4.0;

#[derive(Clone, Copy, Debug)]
pub struct Noise(pub u64);

impl Noise {
    /// A number from -1 to 1 that depends on the seed and `key` alone: SplitMix64.
    fn draw(self, key: u64) -> f64 {
        let mix = |mut z: u64| {
            z = z.wrapping_add(0x9E37_79B9_7F4A_7C15);
            z = (z ^ z >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
            z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
            z ^ z >> 31
        };
        mix(mix(self.0) ^ key) as i64 as f64 / i64::MAX as f64
    }

    /// A continuous curve between -1 and 1.
    pub fn curve(self, x: f64) -> f64 {
        let position = x * KNOTS_PER_UNIT;
        let [left, right] = [0.0, 1.0].map(|step| self.draw((position.floor() + step).to_bits()));
        left + (right - left) * (position - position.floor())
    }

    pub fn disturb_sums(self, sums: &mut [f16]) {
        // A uniform draw from -1 to 1 has a variance of a third.
        let reach = CONVOLUTION_ERROR * 3f64.sqrt();
        for sum in sums {
            *sum = round_ties_away(sum.to_f64() * (1.0 + reach * self.draw(sum.to_bits().into())));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_move_by_the_published_amount() {
        let clean: Vec<_> = (0x3000..0x4400).map(f16::from_bits).collect();
        let mut noisy = clean.clone();
        Noise(1).disturb_sums(&mut noisy);
        let squares = clean.iter().zip(&noisy).map(|(x, y)| (y.to_f64() / x.to_f64() - 1.0).powi(2));
        let error = (squares.sum::<f64>() / clean.len() as f64).sqrt();
        assert!((3.3e-4..4.6e-4).contains(&error), "{error}");
    }
}
