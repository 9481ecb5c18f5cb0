//! The optimiser's settings and the learning-rate schedule.

use anekit_mil::{Result, ensure};

/// Settings for a [`Trainer`](super::Trainer). The optimiser is AdamW, with PyTorch's betas and epsilon.
#[derive(Clone, Debug)]
pub struct TrainOptions {
    learning_rate: f32,
    pub(super) weight_decay: f32,
    pub(super) clip: f32,
    pub(super) seed: u64,
    pub(super) batches: usize,
    warmup: usize,
    decay_steps: Option<usize>,
}

impl Default for TrainOptions {
    fn default() -> Self {
        Self {
            learning_rate: 1e-3,
            weight_decay: 0.01,
            clip: 1.0,
            seed: 0,
            batches: 1,
            warmup: 0,
            decay_steps: None,
        }
    }
}

impl TrainOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The peak learning rate; 0.001 by default.
    pub fn learning_rate(self, learning_rate: f32) -> Self {
        Self { learning_rate, ..self }
    }

    /// The decay of parameters that have two axes or more; 0.01 by default.
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay, ..self }
    }

    /// The largest norm of all gradients together; 1 by default, and 0 for no limit.
    pub fn clip(self, clip: f32) -> Self {
        Self { clip, ..self }
    }

    /// How many steps the learning rate takes to rise to its peak; none by default.
    pub fn warmup(self, steps: usize) -> Self {
        Self { warmup: steps, ..self }
    }

    /// After the warm-up, lowers the learning rate along a cosine, to a tenth of its peak at this step.
    pub fn decay_steps(self, steps: usize) -> Self {
        Self { decay_steps: Some(steps), ..self }
    }

    /// Where the random numbers of [dropout](crate::Graph::dropout) begin; 0 by default.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// How many batches [`step_over`](super::Trainer::step_over) will usually get; 1 by default. With more, gradients
    /// add up on the engine, which takes a second surface for each. Any number of batches works with any value here.
    pub fn accumulate(self, batches: usize) -> Self {
        Self { batches, ..self }
    }

    pub(super) fn validate(&self) -> Result<()> {
        for (name, value) in [
            ("learning rate", self.learning_rate),
            ("weight decay", self.weight_decay),
            ("clipping norm", self.clip),
        ] {
            ensure!((0.0..=f32::MAX).contains(&value), "the {name} must be 0 or more, not {value}");
        }
        Ok(())
    }

    /// The learning rate when `done` steps have been taken.
    pub(super) fn rate(&self, done: usize) -> f32 {
        let share = match self.decay_steps {
            _ if done < self.warmup => (done + 1) as f64 / self.warmup as f64,
            None => 1.0,
            Some(last) => {
                let progress = (done - self.warmup) as f64 / last.saturating_sub(self.warmup).max(1) as f64;
                0.55 + 0.45 * (std::f64::consts::PI * progress.min(1.0)).cos()
            }
        };
        self.learning_rate * share as f32
    }
}
