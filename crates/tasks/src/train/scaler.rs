//! The loss scale, which keeps gradients inside fp16 on the engine.

/// Sums are scaled op by op, so a wide band of scales works and the start need not be exact.
const FIRST: f32 = 2048.0;
/// The gradient of a logit is at most the scale, and must fit fp16.
const LARGEST: f32 = 32768.0;
/// If a step overflows at this scale, the gradients are not to blame.
const SMALLEST: f32 = 1.0 / 16.0;
const CLEAN_STEPS_TO_GROW: u64 = 200;

#[derive(Clone, Copy)]
pub struct Scaler {
    pub scale: f32,
    /// Steps since the scale last changed.
    pub clean_steps: u64,
}

impl Scaler {
    pub const START: Self = Self { scale: FIRST, clean_steps: 0 };

    pub fn is_valid(&self) -> bool {
        (SMALLEST..=LARGEST).contains(&self.scale)
    }

    pub fn after_clean_step(self) -> Self {
        match self.clean_steps + 1 {
            CLEAN_STEPS_TO_GROW.. => Self { scale: LARGEST.min(2.0 * self.scale), clean_steps: 0 },
            clean_steps => Self { clean_steps, ..self },
        }
    }

    /// `None` if the scale can go no lower.
    pub fn after_overflow(self) -> Option<Self> {
        Some(Self { scale: self.scale / 2.0, clean_steps: 0 }).filter(Self::is_valid)
    }
}
