//! Predicts time and energy on the engine, from a small physical model that is fitted to published timings.
//!
//! A program costs one dispatch, and each pass in it the slower of its arithmetic and its memory traffic.
//! `fusion` finds the passes, [`work`] counts what they do, and `machine` prices it. No figure from here is a measurement.

mod constants;
#[cfg(test)]
mod fit;
mod fusion;
mod machine;
mod published;
#[cfg(test)]
mod tests;
mod work;

use anekit_mil::ops::transformer::recurrence::is_recurrence;
use anekit_mil::ops::{Call, Class};
use anekit_mil::{Function, Op, ValueId};
pub use machine::{Machine, Route, Time};
pub use published::{Published, rated_tops};
pub use work::{Work, is_in_notch, work};

use crate::Chip;

/// Nobody has timed our `cpu` engine on a Mac, so the host's speeds are round guesses for one fast core.
const HOST_MACS_PER_MS: f64 = 50e6;
const HOST_BYTES_PER_MS: f64 = 30e6;
const HOST_OP_MS: f64 = 0.001;

/// The fixed cost of running a program.
pub fn dispatch_ms(chip: Chip) -> f64 {
    Machine::of(chip).dispatch_ms(Route::InMemory)
}

/// The time that `ops` take inside one program, without its dispatch.
pub fn engine_ms(function: &Function, ops: &[&Op], chip: Chip) -> f64 {
    let machine = Machine::of(chip);
    work(function, ops, &function.body.outputs).iter().map(|work| machine.time(work).ms).sum()
}

/// The time that the host takes to copy bytes into or out of a surface.
pub fn copy_ms(bytes: usize, chip: Chip) -> f64 {
    Machine::of(chip).copy_ms(bytes as f64)
}

/// The time that `ops` take on the host.
pub fn host_ms(function: &Function, ops: &[&Op]) -> f64 {
    let op_ms = |op: &&Op| {
        // A lookup reads only the rows that it returns.
        let mut touched = op.results.clone();
        if !op.kind.is(Class::Gather) {
            touched.extend(op.operands());
        }
        let bytes_of = |&value: &ValueId| {
            let ty = function[value].ty.tensor()?;
            // For one conversation, a recurrence reads one slot of its state and writes another.
            let is_state = is_recurrence(op) && op.arg("state") == Some(value);
            Some(ty.dtype.bytes(if is_state { 2 * ty.width() } else { ty.count() }))
        };
        let bytes: usize = touched.iter().filter_map(bytes_of).sum();
        HOST_OP_MS
            + host_stream_ms(bytes as f64).max(Call::new(function, op).macs() as f64 / HOST_MACS_PER_MS)
    };
    ops.iter().filter(|op| !fusion::is_free(op.kind)).map(op_ms).sum()
}

/// The time that the host takes to pass once over this many bytes.
pub fn host_stream_ms(bytes: f64) -> f64 {
    bytes / HOST_BYTES_PER_MS
}

/// Nine in ten published times lie between these multiples of their cross-validated prediction.
pub fn interval() -> [f64; 2] {
    constants::fitted_interval()
}
