//! The surfaces in which gradients add up over the batches of a step.
//!
//! No request writes a surface that it also reads, since that has only been seen to work on another route. So each sum
//! has two, which take turns, and the first batch reads a third that is always zero.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anekit_mil::Result;
use anekit_mil::device::Engine;

use super::schedule::Schedule;
use super::slot::Slot;

/// How many ways there are to bind the surfaces.
pub const TURNS: usize = 3;

/// The turn for a batch, by its place in the step.
pub fn turn(place: usize) -> usize {
    if place == 0 { 0 } else { 2 - place % 2 }
}

pub struct Sum<S> {
    /// The slots of the earlier batches' sum and of the new one.
    slots: [usize; 2],
    /// Their surfaces in each turn.
    surfaces: [[S; 2]; TURNS],
}

impl<S: Clone> Sum<S> {
    /// Each takes over the surfaces that its slots have.
    pub fn all<E: Engine<Surface = S>>(
        engine: &E,
        schedule: &Schedule,
        slots: &[Slot<S>],
    ) -> Result<Vec<Self>> {
        let mut sums = Vec::new();
        // Dispatches can share these, but the ports of one cannot.
        let mut all_zeros = HashMap::new();
        for dispatch in schedule.dispatches() {
            for (position, &[earlier, new]) in dispatch.sums.iter().enumerate() {
                let bytes = schedule.places[earlier].bytes;
                let zeros = match all_zeros.entry((position, bytes)) {
                    Entry::Occupied(known) => S::clone(known.get()),
                    Entry::Vacant(vacant) => vacant.insert(engine.surface(bytes)?).clone(),
                };
                let [one, other] = [new, earlier].map(|slot| slots[slot].surface.clone());
                let surfaces = [[zeros, one.clone()], [one.clone(), other.clone()], [other, one]];
                sums.push(Self { slots: [earlier, new], surfaces });
            }
        }
        Ok(sums)
    }

    pub fn take_turn(&self, turn: usize, slots: &mut [Slot<S>]) {
        for (&slot, surface) in self.slots.iter().zip(&self.surfaces[turn]) {
            slots[slot].surface = surface.clone();
        }
    }
}
