//! The price of [`Work`] on one chip.

use super::Work;
use super::constants::{Constants, PerChip, Shared};
use crate::features::{
    BATCHED_HEADS, FAST_3X3, FAST_EXPANSION, INT8_ACTIVATIONS, INTEGER_STREAM, STREAMING_NOTCH, TWO_ENGINES,
};
use crate::{Chip, Tier};

/// Attention's two products take three more tasks for each further head, where heads are not batched.
const TASKS_PER_HEAD: f64 = 1.5;
/// The M6 was seen to keep 128 positions on one engine, and to share 256.
const MOST_UNSHARED_POSITIONS: f64 = 128.0;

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
    floor_ms: f64,
    /// Of one engine.
    macs_per_ms: f64,
    pub bytes_per_ms: f64,
    copy_bytes_per_ms: f64,
    energy_scale: f64,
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
        let own = |quantity| constants.per_chip(quantity, chip.generation(), chip.tier() == Tier::Base);
        Self {
            constants,
            chip,
            floor_ms: own(PerChip::DispatchMs),
            macs_per_ms: own(PerChip::Tflops) * 0.5e9,
            bytes_per_ms: own(PerChip::StreamGbPerS) * 1e6,
            copy_bytes_per_ms: own(PerChip::CopyGbPerS) * 1e6,
            energy_scale: own(PerChip::EnergyScale),
        }
    }

    /// How many engines one program can use.
    fn engines(&self) -> f64 {
        if TWO_ENGINES.applies_to(self.chip) { 2.0 } else { 1.0 }
    }

    /// The peak of all the engines that one program can use.
    pub fn tflops(&self) -> f64 {
        2.0 * self.macs_per_ms * self.engines() / 1e9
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

    /// The hardware tasks that `work` takes on this chip.
    pub fn tasks(&self, work: &Work) -> f64 {
        let by_head = if BATCHED_HEADS.applies_to(self.chip) { 0.0 } else { TASKS_PER_HEAD };
        work.tasks as f64 + by_head * work.further_heads as f64
    }

    /// The size of the weights as this chip reads them.
    pub fn weight_bytes(&self, work: &Work) -> f64 {
        let is_expanded_first = work.has_integer_weights && !INTEGER_STREAM.applies_to(self.chip);
        if is_expanded_first { 2.0 * work.weights } else { work.weight_bytes() }
    }

    pub fn time(&self, work: &Work) -> Time {
        let alone = self.time_on(work, 1.0);
        if self.engines() == 1.0 || work.positions <= MOST_UNSHARED_POSITIONS {
            return alone;
        }
        // Apple's compiler shares the work only if it expects a gain.
        let shared = self.time_on(work, self.engines());
        if shared.ms < alone.ms { shared } else { alone }
    }

    fn time_on(&self, work: &Work, engines: f64) -> Time {
        let shared = |constant| self.constants.shared(constant);
        let task =
            if work.elements > 0.0 { Shared::OtherTaskMicroseconds } else { Shared::ProductTaskMicroseconds };
        let arithmetic_ms = self.arithmetic_ms(work) / engines + self.tasks(work) * shared(task) / 1e3;

        // Each engine reads all the weights, through the one memory.
        let reads = engines * self.weight_reads(work);
        let weight_ms = reads * self.weight_read_ms(work);
        let activation_ms = work.activation_bytes / self.bytes_per_ms;

        // Arithmetic and traffic overlap, but not fully: a norm between their sum and their maximum.
        let power = 1.0 + shared(Shared::Overlap);
        let ms = (arithmetic_ms.powf(power) + (weight_ms + activation_ms).powf(power)).powf(power.recip());
        let bytes = reads * self.weight_bytes(work) + work.activation_bytes;
        Time { ms, arithmetic_ms, weight_ms, activation_ms, bytes }
    }

    /// On one engine.
    fn arithmetic_ms(&self, work: &Work) -> f64 {
        let shared = |constant| self.constants.shared(constant);
        let is_int8 = work.has_int8_activations && INT8_ACTIVATIONS.applies_to(self.chip);
        let is_fast_3x3 = work.is_dense_3x3 && FAST_3X3.applies_to(self.chip);
        let gain =
            self.factor_if(is_int8, Shared::Int8Gain) * self.factor_if(is_fast_3x3, Shared::Conv3x3Gain);
        let macs = work.macs * (1.0 + shared(Shared::WeightLoadPositions) / work.positions.max(1.0));
        let elements = work.elements + work.reductions * shared(Shared::ReductionElements);
        (macs / gain + elements * shared(Shared::ElementMacs)) / self.macs_per_ms
    }

    /// Weights that do not fit on the chip are read again for each tile of the input.
    fn weight_reads(&self, work: &Work) -> f64 {
        let tile_bytes = self.constants.shared(Shared::TileMb) * 1e6;
        if self.weight_bytes(work) > tile_bytes {
            (work.input_bytes / tile_bytes).max(1.0)
        } else {
            f64::from(!work.repeats_weights)
        }
    }

    fn weight_read_ms(&self, work: &Work) -> f64 {
        let bytes = self.weight_bytes(work);
        let stream_ms = bytes / self.bytes_per_ms;
        let is_compressed = bytes < 2.0 * work.weights;
        if !is_compressed {
            let is_slowed = work.is_in_notch && STREAMING_NOTCH.applies_to(self.chip);
            stream_ms * self.factor_if(is_slowed, Shared::Notch)
        } else if FAST_EXPANSION.applies_to(self.chip) {
            stream_ms
        } else {
            stream_ms.max(work.weights * self.constants.shared(Shared::ExpansionMacs) / self.macs_per_ms)
        }
    }

    /// The energy on the engine's own rail, for `ms` of being awake.
    pub fn millijoules(&self, ms: f64, macs: f64, bytes: f64) -> f64 {
        let shared = |constant| self.constants.shared(constant);
        let picojoules =
            2.0 * macs * shared(Shared::PicojoulesPerFlop) + bytes * shared(Shared::PicojoulesPerByte);
        self.energy_scale * (shared(Shared::AwakeWatts) * ms + picojoules / 1e9)
    }
}
