//! Activations that are rounded to 256 levels over their own range, as ONNX's `DynamicQuantizeLinear` does.

/// The numbers `(code - zero) * scale`, for the codes from 0 to 255.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Levels {
    pub scale: f32,
    /// The code of 0, a whole number.
    pub zero: f32,
}

impl Levels {
    /// The levels that cover a range, once that is widened to hold 0. The arithmetic is ONNX Runtime's, in fp32.
    pub fn covering(least: f32, most: f32) -> Self {
        let low = least.min(0.0);
        let high = most.max(0.0);
        let scale = if high == low { 1.0 } else { (high - low) / 255.0 };
        Self { scale, zero: (0.0 - low / scale).clamp(0.0, 255.0).round_ties_even() }
    }

    pub fn of(numbers: &[f32]) -> Self {
        let least = numbers.iter().copied().fold(0.0, f32::min);
        let most = numbers.iter().copied().fold(0.0, f32::max);
        Self::covering(least, most)
    }

    pub fn code(self, number: f32) -> f32 {
        ((number / self.scale).round_ties_even() + self.zero).clamp(0.0, 255.0)
    }

    pub fn round(self, number: f32) -> f32 {
        (self.code(number) - self.zero) * self.scale
    }
}
