//! One plan of a guarded variant, with the ranges in which it was found right or wrong.

use std::collections::HashMap;

use anekit_compiler::calibration::{Calibration, Tuning};
use anekit_mil::Result;
use serde::{Deserialize, Serialize};

use super::ranges::{Gauge, Ranges, Verdict};
use super::{AIM, LIMIT};
use crate::any::AnyEngine;
use crate::loader::MakeRoom;
use crate::{Job, PlanSummary, Runner, Target, plan_entry, summarise};

/// A check vouches for inputs at most this many times larger or smaller than its own, ...
const MOST_SLACK: f64 = 4.0;
/// ... and for these at least, or a model near the limit would be checked on every call.
const LEAST_SLACK: f64 = 1.5;
/// The error that the calls at the edge of the slack are to stay within.
const ERROR_AT_EDGE: f64 = 0.035;
/// A wrong answer is expected of inputs within this factor of one that gave it.
const SLACK_OF_FAULT: f32 = 2.0;
/// Each call is compared with them all.
const MOST_FAULTS: usize = 64;

/// All but the loaded plan is kept in the cache.
#[derive(Default, Serialize, Deserialize)]
pub struct Band {
    /// `None` for a plan that data has not shaped, such as a compiled folder's.
    pub tuning: Option<Tuning>,
    pub checked: Ranges,
    faults: Vec<Fault>,
    /// The error that was last accepted, which a new plan would not better.
    error: f64,
    #[serde(skip)]
    pub loaded: Option<Loaded>,
}

#[derive(Serialize, Deserialize)]
struct Fault {
    ranges: Ranges,
    account: String,
}

pub struct Loaded {
    pub runner: Runner<AnyEngine>,
    pub summary: PlanSummary,
    /// The plan's entry for each of the job's functions.
    pub entries: Vec<usize>,
    ceilings: HashMap<String, f64>,
}

impl Band {
    pub fn new(tuning: Option<Tuning>) -> Self {
        Self { tuning, ..Self::default() }
    }

    /// `None` if the target has turned to the CPU.
    pub fn load(
        &mut self,
        job: &Job,
        target: &mut Target,
        make_room: MakeRoom,
    ) -> Result<Option<&mut Loaded>> {
        if self.loaded.is_none() {
            let Some((plan, mut runner)) = target.load(job.tuned(self.tuning.clone()), make_room)? else {
                return Ok(None);
            };
            runner.keep_watch();
            let entries = job.functions.iter().map(|function| plan_entry(&plan, &function.name));
            let mut ceilings = HashMap::new();
            for (name, &ceiling) in plan.traces().flat_map(|trace| &trace.ceilings) {
                let known = ceilings.entry(name.clone()).or_insert(ceiling);
                *known = ceiling.min(*known);
            }
            let entries = entries.collect::<Result<_>>()?;
            self.loaded = Some(Loaded { runner, summary: summarise(&plan), entries, ceilings });
        }
        Ok(self.loaded.as_mut())
    }

    /// Whether any check has been made of inputs like these.
    pub fn knows(&self, inputs: &[Gauge]) -> bool {
        (self.has_been_right() && self.checked.covers(inputs)) || self.fault(inputs).is_some()
    }

    pub fn has_been_right(&self) -> bool {
        self.error > 0.0
    }

    /// What went wrong with a call like this one, if anything did.
    pub fn fault(&self, gauges: &[Gauge]) -> Option<&str> {
        self.faults.iter().find(|fault| fault.ranges.covers(gauges)).map(|fault| fault.account.as_str())
    }

    /// Whether this plan will do for values of these sizes, on which it was `badness` off.
    pub fn will_do(&self, badness: f64, seen: &Calibration) -> bool {
        badness <= (2.0 * self.error).clamp(AIM, LIMIT) && self.headroom(seen) >= MOST_SLACK
    }

    /// How many times larger the values could be, of those that have outgrown what the plan was made for.
    fn headroom(&self, seen: &Calibration) -> f64 {
        let Some(loaded) = &self.loaded else { return f64::INFINITY };
        let planned = |name| self.tuning.as_ref()?.calibration.get(name);
        let grown =
            seen.iter().filter(|(name, now)| planned(name).is_none_or(|then| now.peak > 2.0 * then.peak));
        grown
            .filter_map(|(name, now)| Some(loaded.ceilings.get(name)? / now.peak))
            .fold(f64::INFINITY, f64::min)
    }

    /// Vouches for calls like these. An error can grow with the square of the input, so a large one leaves little slack.
    pub fn accept(&mut self, calls: &[Vec<Gauge>], badness: f64, seen: &Calibration) {
        let slack = (ERROR_AT_EDGE / badness).min(self.headroom(seen)).sqrt().clamp(LEAST_SLACK, MOST_SLACK);
        for gauges in calls {
            self.checked.widen(gauges, slack as f32, Verdict::Right);
        }
        self.error = self.error.max(badness).max(f64::MIN_POSITIVE);
    }

    pub fn reject(&mut self, calls: &[Vec<Gauge>], account: String) {
        let mut ranges = Ranges::default();
        for gauges in calls {
            ranges.widen(gauges, SLACK_OF_FAULT, Verdict::Wrong);
        }
        self.faults.truncate(MOST_FAULTS - 1);
        self.faults.insert(0, Fault { ranges, account });
    }
}
