//! The price of [`Work`] on one chip.

use super::Work;
use super::constants::{Constants, GENERATIONS, PerChip, Shared};
use crate::features::{FAST_3X3, INT8_ACTIVATIONS, STREAMING_NOTCH};
use crate::{Chip, Tier};

/// How a program is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    InMemory,
    E5rt,
}

#[derive(Clone, Copy)]
pub struct Machine<'a> {
    constants: &'a Constants,
    chip: Chip,
    generation: u8,
    is_base: bool,
    floor_ms: f64,
    macs_per_ms: f64,
    pub bytes_per_ms: f64,
    copy_bytes_per_ms: f64,
}

/// An op's time, and what it would be if one resource alone bounded it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Time {
    pub ms: f64,
    pub arithmetic_ms: f64,
    pub weight_ms: f64,
    pub activation_ms: f64,
    /// All the bytes that cross to or from memory.
    pub bytes: f64,
}

impl Machine<'static> {
    pub fn of(chip: Chip) -> Self {
        Self::with(Constants::fitted(), chip)
    }
}

impl<'a> Machine<'a> {
    pub(super) fn with(constants: &'a Constants, chip: Chip) -> Self {
        // No timing of an A18 has been published. The base M4 is of its year, and has much the same memory.
        let chip = if chip.is_a_series() { Chip::base(4) } else { chip };
        let generation = chip.generation().min(GENERATIONS as u8);
        let is_base = chip.tier() == Tier::Base;
        let own = |quantity| match (chip.generation(), quantity) {
            // What 751K's study of the M6 measured, for one of its two engines. It has no rows for the fit.
            (6, PerChip::DispatchMs) => 0.16,
            (6, PerChip::Tflops) => 20.6,
            (6, PerChip::StreamGbPerS) => 150.0,
            _ => constants.per_chip(quantity, generation, is_base),
        };
        Self {
            constants,
            chip,
            generation,
            is_base,
            floor_ms: own(PerChip::DispatchMs),
            macs_per_ms: own(PerChip::Tflops) * 0.5e9,
            bytes_per_ms: own(PerChip::StreamGbPerS) * 1e6,
            copy_bytes_per_ms: own(PerChip::CopyGbPerS) * 1e6,
        }
    }

    pub fn tflops(&self) -> f64 {
        2.0 * self.macs_per_ms / 1e9
    }

    pub fn gb_per_s(&self) -> f64 {
        self.bytes_per_ms / 1e6
    }

    fn factor_if(&self, applies: bool, factor: Shared) -> f64 {
        if applies { self.constants.shared(factor) } else { 1.0 }
    }

    pub fn dispatch_ms(&self, route: Route) -> f64 {
        self.floor_ms * self.factor_if(route == Route::E5rt, Shared::E5rtDispatch)
    }

    pub fn copy_ms(&self, bytes: f64) -> f64 {
        bytes / self.copy_bytes_per_ms
    }

    pub fn time(&self, work: &Work) -> Time {
        let shared = |constant| self.constants.shared(constant);
        let rate = self.macs_per_ms
            * self.factor_if(
                work.has_int8_activations && INT8_ACTIVATIONS.applies_to(self.chip),
                Shared::Int8Gain,
            )
            * self.factor_if(work.is_dense_3x3 && FAST_3X3.applies_to(self.chip), Shared::Conv3x3Gain);
        let arithmetic_ms = work.macs * (1.0 + shared(Shared::WeightLoadPositions) / work.positions.max(1.0))
            / rate
            + work.elements * shared(Shared::ElementMacs) / self.macs_per_ms
            + f64::from(work.is_pass) * shared(Shared::PassMicroseconds) / 1e3;

        // Weights that do not fit on the chip are read again for each tile of the input.
        let tile_bytes = shared(Shared::TileMb) * 1e6;
        let reads = if work.weight_bytes() > tile_bytes {
            (work.input_bytes / tile_bytes).max(1.0)
        } else {
            f64::from(!work.repeats_weights)
        };
        let has_notch = STREAMING_NOTCH.applies_to(self.chip);
        let slowdown =
            self.factor_if(work.is_in_notch && has_notch && work.weight_bits == 16.0, Shared::Notch);
        let bits = work.weight_bits.max(shared(Shared::FewestBits).min(16.0));
        let weight_ms = reads * work.weights * bits / 8.0 * slowdown / self.bytes_per_ms;
        let activation_ms = work.activation_bytes / self.bytes_per_ms;

        // Arithmetic and traffic overlap, but not fully: a norm between their sum and their maximum.
        let power = 1.0 + shared(Shared::Overlap);
        let ms = (arithmetic_ms.powf(power) + (weight_ms + activation_ms).powf(power)).powf(power.recip());
        let bytes = reads * work.weight_bytes() + work.activation_bytes;
        Time { ms, arithmetic_ms, weight_ms, activation_ms, bytes }
    }

    /// The energy on the engine's own rail, for `ms` of being awake.
    pub fn millijoules(&self, ms: f64, macs: f64, bytes: f64) -> f64 {
        let shared = |constant| self.constants.shared(constant);
        let picojoules =
            2.0 * macs * shared(Shared::PicojoulesPerFlop) + bytes * shared(Shared::PicojoulesPerByte);
        let scale = self.constants.per_chip(PerChip::EnergyScale, self.generation, self.is_base);
        scale * (shared(Shared::AwakeWatts) * ms + picojoules / 1e9)
    }
}
