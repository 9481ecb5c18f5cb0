//! What only some chips do quickly, one row to a feature.
//!
//! A [rule](crate::rules) says what a chip refuses or gets wrong. A feature changes only its speed, so lowering asks it
//! which form is worth emitting, and the estimator what that form costs.

use crate::{Chip, Tier};

pub struct Feature {
    /// The [generations](Chip::generation) whose base chips have it.
    base: &'static [u8],
    /// The generations whose Pro and larger chips have it.
    larger: &'static [u8],
}

impl Feature {
    const fn on(generations: &'static [u8]) -> Self {
        Self { base: generations, larger: generations }
    }

    pub fn applies_to(&self, chip: Chip) -> bool {
        let generations = if chip.tier() == Tier::Base { self.base } else { self.larger };
        generations.contains(&chip.generation())
    }
}

const _: () = assert!(Chip::LATEST_GENERATION == 6, "each feature needs a verdict on the new chip");

/// Products of int8 weights are faster when their activations are int8 too.
pub const INT8_ACTIVATIONS: Feature = Feature::on(&[4, 5, 6]);

/// A dense 3x3 convolution with a stride of 1 runs above the rate of other products.
pub const FAST_3X3: Feature = Feature::on(&[5, 6]);

/// Weights stream slowly if each core's share is near a multiple of 1 MiB. The base M2 and the M5 did not show it.
pub const STREAMING_NOTCH: Feature = Feature { base: &[1, 3, 4], larger: &[1, 2, 3, 4] };

/// Int8 and int4 weights are read from memory as they are stored. The M1's compiler expands them to fp16.
pub const INTEGER_STREAM: Feature = Feature::on(&[2, 3, 4, 5, 6]);

/// Compressed weights are expanded as fast as they arrive. On the M5, 4 bits are hardly faster than 8.
pub const FAST_EXPANSION: Feature = Feature::on(&[6]);

/// One task multiplies the matrices of all heads. The M1 takes them one by one.
pub const BATCHED_HEADS: Feature = Feature::on(&[2, 3, 4, 5, 6]);

/// Apple's compiler shares the positions of one program between two engines. An Ultra's two run separate programs.
pub const TWO_ENGINES: Feature = Feature::on(&[6]);
