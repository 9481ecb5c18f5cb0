//! Activations that are rounded to eight bits over their own range.

/// The numbers `(code - zero) * scale`, for the codes from 0 to 255, as ONNX's `DynamicQuantizeLinear` has them.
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

/// Rounds each run of 32 numbers to 127ths of its largest magnitude.
pub fn round_blocks(numbers: &mut [f32]) {
    for block in numbers.chunks_mut(32) {
        let step = block.iter().fold(0f32, |largest, number| largest.max(number.abs())) / 127.0;
        if step.is_normal() {
            block.iter_mut().for_each(|number| *number = (*number / step).round_ties_even() * step);
        }
    }
}
