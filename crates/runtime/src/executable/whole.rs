//! Compares the last outputs of a graph that runs in stages with the CPU's.
//!
//! The guard checks each stage on the numbers that it is given. A later stage may still magnify the rounding of an earlier
//! one, as a vocoder does, and no plan of either can mend that. So it is only told.

use anekit_mil::{Result, Tensor, message};

use super::Executable;
use super::signature::Request;
use crate::compare::{Measure, percent};
use crate::guard::LIMIT;
use crate::names::DEVICE_CPU;
use crate::{Outcome, Session};

#[derive(Default)]
pub struct Whole {
    /// A stage has got a plan since the last comparison.
    pub is_due: bool,
    warning: Option<String>,
}

impl Executable {
    /// Adds the warning that the last comparison led to. There is a new one whenever a stage has been planned or checked.
    pub(super) fn judge_whole(&mut self, request: &Request, mut outcome: Outcome) -> Result<Outcome> {
        let is_due = std::mem::take(&mut self.whole.is_due) || outcome.was_checked;
        if is_due && self.is_guarded() {
            let mut on_cpu = Self::new(self.module.clone(), None, self.target.only_cpu());
            let expected = on_cpu.call(&mut Session::default(), request.entry, request.data, request.want)?;
            // After a close call that fell the other way, the outputs are of other things.
            let error = if outcome.choices == expected.choices {
                worst(&outcome.outputs, &expected.outputs)
            } else {
                0.0
            };
            let settings = self.target.settings();
            let had_warning = self.whole.warning.take().is_some();
            if error > LIMIT && outcome.warnings.is_empty() {
                let warning = settings.spelt(message!(
                    "the engine parts from the CPU on inputs like these: each stage is right, but the output is {} off, \
                     since this model magnifies rounding; {DEVICE_CPU} gives the CPU's numbers",
                    percent(error)
                ));
                if !had_warning {
                    settings.warn(&warning);
                }
                self.whole.warning = Some(warning);
            }
        }
        if outcome.engine_mac_fraction > 0.0 {
            outcome.warnings.extend(self.whole.warning.clone());
        }
        Ok(outcome)
    }
}

/// Of the float outputs that have the same shape in both.
fn worst(actual: &[Tensor], expected: &[Tensor]) -> f64 {
    let pairs =
        actual.iter().zip(expected).filter(|(one, other)| one.ty() == other.ty() && one.dtype().is_float());
    let error = |(actual, expected): (&Tensor, &Tensor)| {
        let are_probabilities = expected.to_f32().iter().all(|number| (0.0..=1.0).contains(number));
        let mut measure = if are_probabilities { Measure::of_probabilities() } else { Measure::default() };
        measure.add(actual, expected, false);
        measure.badness()
    };
    pairs.map(error).fold(0.0, f64::max)
}
