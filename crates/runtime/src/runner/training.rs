//! A call that is one batch of a training step.

use anekit_compiler::plan::View;
use anekit_compiler::training::is_kept;
use anekit_mil::device::{Engine, Surface};
use anekit_mil::{Result, Tensor};

use super::Runner;
use super::scales::{self, MOST_ATTEMPTS, Magnitudes, Scales};
use super::schedule::{Dispatch, Port, Schedule};
use super::slot::Slot;
use super::transfers::Transfers;
use crate::{Outcome, Session, Want};

/// What a call needs to know of its step, and what it finds out for the next.
#[derive(Default)]
pub struct Batch<'a> {
    /// Those of the products that are still to run.
    scales: &'a [f32],
    /// Those of the products that have run.
    seen: Vec<Magnitudes>,
    /// Its place in the step. After the first, the parameters are in their surfaces.
    pub place: usize,
    /// More batches follow, so the sums stay on the engine.
    pub leaves_sums: bool,
}

impl Batch<'_> {
    /// Whether an input's surface has its content without any copy.
    pub fn finds_ready<S>(&self, slot: &Slot<S>) -> bool {
        matches!(slot.binding.view, View::Sum { .. }) || (self.place > 0 && is_kept(&slot.binding.value.name))
    }

    /// For the program that is about to run.
    pub fn write_scales<S: Surface>(&self, slot: &mut Slot<S>) -> Result<()> {
        let rows = slot.layout.rows();
        let scales = &self.scales[self.seen.len()..];
        let mut column: Vec<_> = scales.iter().flat_map(|scale| [*scale, scale.recip()]).take(rows).collect();
        column.resize(rows, 1.0);
        slot.write(&Tensor::new([rows, 1], column))
    }

    pub fn read_magnitudes<S: Surface>(&mut self, slot: &Slot<S>) -> Result<()> {
        let column = slot.read_lanes(0, 1)?;
        // A chip that did make a NaN has overflowed too.
        let size = |number: f32| if number.is_nan() { f32::INFINITY } else { number.abs() };
        for pair in column.to_f32().chunks_exact(2) {
            self.seen.push(Magnitudes { operand: size(pair[0]), result: size(pair[1]) });
        }
        Ok(())
    }
}

impl<E: Engine> Runner<E> {
    /// Repeats the call until the scale of every product suits it.
    pub(super) fn run_batch(
        &mut self,
        entry: usize,
        inputs: &[Tensor],
        want: Want,
        session: &mut Session<E::Surface>,
    ) -> Result<Outcome> {
        let (place, leaves_sums) = match want {
            Want::Batch { place, is_last } => (place, !is_last),
            _ => (0, false),
        };
        // Taking the loss alone must not change the steps that follow.
        let is_remembered = want != Want::FirstOutput;
        let products = self.schedules[entry].scaled_products();
        let mut scales = Scales::new(&session.recent_magnitudes, products, is_remembered);
        let mut attempts = 0;
        loop {
            let mut batch = Batch { scales: &scales.values, seen: Vec::new(), place, leaves_sums };
            let mut outcome = self.run_once(entry, inputs, want, session, &mut batch)?;
            let seen = batch.seen;
            attempts += 1;
            if attempts < MOST_ATTEMPTS && scales.adjust(&seen) {
                continue;
            }
            outcome.overflowed |= !scales.all_fit(&seen);
            if is_remembered && !outcome.overflowed {
                scales::remember(&mut session.recent_magnitudes, &seen);
            }
            return Ok(outcome);
        }
    }
}

/// The copies that can be made while a dispatch runs: the next one's parameters in, and the last one's sums out.
pub struct Errands<'a> {
    to_fill: Vec<&'a Port>,
    to_read: Vec<usize>,
}

impl<'a> Errands<'a> {
    pub fn beside<S: Surface>(running: &Dispatch, schedule: &'a Schedule, call: &Transfers<S>) -> Self {
        let is_at = |offset: isize| {
            move |dispatch: &&Dispatch| running.function.checked_add_signed(offset) == Some(dispatch.function)
        };
        let is_parameter = |port: &&Port| is_kept(&schedule.values[port.value]);
        let next_inputs = schedule.dispatches().find(is_at(1)).into_iter().flat_map(|next| &next.inputs);
        let to_fill = next_inputs.filter(is_parameter).filter(|port| call.must_fill(port)).collect();

        let is_in_use = |value: usize| running.inputs.iter().any(|port| port.value == value);
        let last_outputs = schedule.dispatches().find(is_at(-1)).into_iter().flat_map(|last| &last.outputs);
        let mut to_read: Vec<_> = last_outputs.map(|port| port.value).collect();
        to_read.retain(|&value| call.will_return(value) && !is_in_use(value));
        Self { to_fill, to_read }
    }

    /// Runs a request, and sees to the errands meanwhile.
    pub fn run_with<E: Engine>(
        self,
        engine: &E,
        request: &mut E::Request,
        call: &mut Transfers<E::Surface>,
        session: &mut Session<E::Surface>,
    ) -> Result<()> {
        if self.to_fill.is_empty() && self.to_read.is_empty() {
            return engine.evaluate(request);
        }
        // A thread that waits for the engine is what a queue comes to on the in-memory route.
        std::thread::scope(|scope| {
            let running = scope.spawn(|| engine.evaluate(request));
            self.to_fill.into_iter().try_for_each(|port| call.fill(port, session))?;
            self.to_read.into_iter().try_for_each(|value| call.read_ahead(value))?;
            running.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}
