//! Finds the ops at fault when a plan parts from the CPU, and changes the plan until it does not.
//!
//! A chip shows only a program's outputs, so this is done on the simulator. An error is followed back from the outputs
//! to the ops where it jumps. Such an op may only magnify the rounding of its operands, so each remedy that fails is
//! followed by one that reaches further back.

use std::collections::{BTreeSet, HashSet};

use anekit_compiler::calibration::Tuning;
use anekit_compiler::plan::Entry;
use anekit_compiler::{Chip, Plan, estimate};
use anekit_mil::{OpKind, Result, ValueId};

use super::reach::{ancestors, cheap_sources, start};
use super::{AIM, LIMIT};
use crate::compare::{Comparison, Flow, Seen};
use crate::{Job, Placement, Settings};

/// Each costs a run on the simulator.
const MOST_ROUNDS: usize = 12;
/// The share of the multiply-adds that may go to the host to better an answer that is within the limit.
const SPARE_SHARE: f64 = 0.02;
/// The share that the cheaper remedies may take, for an answer that is past the limit.
const SMALL_SHARE: f64 = 0.08;
/// A model that takes the host less than this is not worth a close call that falls the other way.
const QUICK_MS: f64 = 1.0;
/// Their results are indices, which change wholly when two numbers are nearly equal.
const CHOICES: [OpKind; 5] =
    [OpKind::ReduceArgmax, OpKind::ReduceArgmin, OpKind::Argsort, OpKind::Topk, OpKind::NonZero];

/// What to do to the ops at fault, and to those up to so many steps before them.
#[derive(Clone, Copy)]
enum Remedy {
    ScaleAtRunTime(usize),
    /// The products stay on the engine.
    LightOpsToHost(usize),
    ToHost(usize),
    /// All that leads to a culprit goes to the host, if that is little. No later op can mend a phase that was summed
    /// from rounded frequencies.
    SourcesToHost,
    /// The host takes the first of the ops that lead to the culprits, up to this share of the multiply-adds. That is for
    /// a model that magnifies early errors bit by bit.
    StartToHost(f64),
}

const REMEDIES: [Remedy; 11] = [
    Remedy::ScaleAtRunTime(4),
    Remedy::SourcesToHost,
    Remedy::LightOpsToHost(1),
    Remedy::LightOpsToHost(4),
    Remedy::LightOpsToHost(32),
    Remedy::ScaleAtRunTime(usize::MAX),
    Remedy::StartToHost(SMALL_SHARE),
    Remedy::ToHost(2),
    Remedy::ToHost(8),
    Remedy::StartToHost(1.0 / 3.0),
    Remedy::ToHost(usize::MAX),
];

pub struct Repairer<'a> {
    pub job: &'a Job,
    pub comparison: &'a Comparison<'a>,
    pub chip: Chip,
    pub settings: &'a Settings,
}

/// One plan, and how it fared.
pub struct Diagnosis {
    pub tuning: Option<Tuning>,
    pub plan: Plan,
    /// How far the outputs are off, but for close calls.
    pub badness: f64,
    /// Outputs differ only because a choice between nearly equal numbers fell the other way.
    pub has_close_call: bool,
    /// What is wrong and where, as a sentence without its full stop.
    pub account: String,
    culprits: BTreeSet<ValueId>,
}

impl Repairer<'_> {
    pub fn diagnose(&self, tuning: Option<Tuning>) -> Result<Diagnosis> {
        let plan = self.job.tuned(tuning.clone()).plan_by_tuning(self.chip, self.settings)?;
        self.diagnose_plan(tuning, plan)
    }

    fn diagnose_plan(&self, tuning: Option<Tuning>, plan: Plan) -> Result<Diagnosis> {
        let seen = self.comparison.simulate_layers(&plan, self.job.purpose, None)?;
        let flow = Flow::new(self.comparison.function(), &seen);
        let outputs = &flow.function.body.outputs;
        let (close_calls, wrong): (Vec<_>, Vec<_>) =
            outputs.iter().partition(|&&output| is_close_call(&flow, output));
        let worst = flow.worst_of(&wrong);
        let badness =
            if seen.is_cut_short() { f64::INFINITY } else { worst.map_or(0.0, |worst| flow.badness(worst)) };
        let mut culprits = culprits(&flow, &wrong);
        culprits.extend(flow.first_wrong(AIM).filter(|_| seen.is_cut_short()));
        let account =
            account(&flow, &seen, worst, culprits.iter().copied().min_by_key(|&value| flow.position(value)));
        Ok(Diagnosis { tuning, plan, badness, has_close_call: !close_calls.is_empty(), account, culprits })
    }

    /// The best plan that the remedies reach from this tuning.
    pub fn repair(&self, tuning: Tuning) -> Result<Diagnosis> {
        let mut best = self.diagnose(Some(tuning))?;
        // Mending one fault can leave the outputs as wrong as before, because of the next.
        let mut latest: Option<Diagnosis> = None;
        let mut remedies = &REMEDIES[..];
        let mut rounds = 0;
        while best.badness > AIM
            && let [remedy, later @ ..] = remedies
        {
            let present = latest.as_ref().unwrap_or(&best);
            let is_last_resort = matches!(remedy, Remedy::StartToHost(_) | Remedy::ToHost(usize::MAX));
            let Some(next) =
                self.attempt(*remedy, present, best.badness, rounds < MOST_ROUNDS || is_last_resort)?
            else {
                remedies = later;
                continue;
            };
            rounds += 1;
            let has_moved_on = !present.culprits.is_subset(&next.culprits);
            // The engine is not given up for an answer that is good enough.
            let is_too_dear = best.badness <= LIMIT && share(&next.plan) < share(&best.plan) - SPARE_SHARE;
            if !is_too_dear && (next.badness < 0.75 * best.badness || next.badness <= AIM) {
                (best, latest) = (next, None);
            } else if has_moved_on && best.badness > LIMIT {
                latest = Some(next);
            }
            if !has_moved_on || (latest.is_none() && best.badness <= LIMIT) || rounds > 2 * MOST_ROUNDS {
                remedies = later;
            }
        }
        Ok(best)
    }

    /// `None` if the remedy is not allowed, or changes nothing.
    fn attempt(
        &self,
        remedy: Remedy,
        present: &Diagnosis,
        badness: f64,
        has_time: bool,
    ) -> Result<Option<Diagnosis>> {
        let function = self.comparison.function();
        let may_use_host = self.settings.placement != Placement::Engine;
        let mut tuning = present.tuning.clone().unwrap_or_default();
        let reach = |steps, takes_products| ancestors(function, &present.culprits, steps, takes_products);
        match remedy {
            _ if !has_time => return Ok(None),
            Remedy::ScaleAtRunTime(steps) => tuning.careful.extend(reach(steps, true)),
            Remedy::LightOpsToHost(steps) if may_use_host => tuning.on_host.extend(reach(steps, false)),
            Remedy::ToHost(steps) if may_use_host && badness > LIMIT => {
                tuning.on_host.extend(reach(steps, true))
            }
            Remedy::SourcesToHost if may_use_host && badness > LIMIT => {
                tuning.on_host.extend(cheap_sources(function, &present.culprits, SMALL_SHARE))
            }
            Remedy::StartToHost(share) if may_use_host && badness > LIMIT => {
                tuning.on_host.extend(start(function, &present.culprits, share))
            }
            _ => return Ok(None),
        }
        if Some(&tuning) == present.tuning.as_ref() {
            return Ok(None);
        }
        let plan = self.job.tuned(Some(tuning.clone())).plan_by_tuning(self.chip, self.settings)?;
        let texts =
            |plan: &Plan| plan.programs.iter().map(|program| program.text.clone()).collect::<Vec<_>>();
        if texts(&plan) == texts(&present.plan) {
            return Ok(None);
        }
        self.diagnose_plan(Some(tuning), plan).map(Some)
    }
}

/// Of the multiply-adds, in the entry where the engine does least.
fn share(plan: &Plan) -> f64 {
    plan.entries.iter().map(Entry::engine_mac_fraction).fold(1.0, f64::min)
}

/// Whether an output is off only through a choice among numbers that are themselves right. Making that exact would
/// take the whole model to the host.
fn is_close_call(flow: &Flow, output: ValueId) -> bool {
    let function = flow.function;
    if flow.badness(output) <= AIM
        || estimate::host_ms(function, &function.computations().collect::<Vec<_>>()) < QUICK_MS
    {
        return false;
    }
    let is_choice = |value: ValueId| {
        let is_discrete_output = value == output && !function.ty(value).dtype.is_float();
        is_discrete_output || flow.maker(value).is_some_and(|op| CHOICES.contains(&op.kind))
    };
    let origins = jumps(flow, &[output]);
    let is_explained = |&origin: &ValueId| {
        let sources = flow.sources(origin);
        let are_right = flow.worst_of(&sources.measured).is_some_and(|worst| flow.badness(worst) <= AIM);
        are_right && (sources.between.into_iter().any(is_choice) || !function.ty(origin).dtype.is_float())
    };
    !origins.is_empty() && origins.iter().all(is_explained)
}

/// The wrong values from which an error reaches `outputs` by way of wrong values alone, each with its sources' error.
fn wrong_values(flow: &Flow, outputs: &[ValueId]) -> Vec<(ValueId, f64)> {
    let mut waiting: Vec<_> = outputs.iter().copied().filter(|&output| flow.badness(output) > AIM).collect();
    let mut visited: HashSet<_> = waiting.iter().copied().collect();
    let mut found = Vec::new();
    while let Some(value) = waiting.pop() {
        let sources = flow.sources(value).measured;
        found.push((value, flow.worst_of(&sources).map_or(0.0, |worst| flow.badness(worst))));
        waiting.extend(
            sources.into_iter().filter(|&source| flow.badness(source) > AIM / 2.0 && visited.insert(source)),
        );
    }
    found
}

/// Those of them that at least double the error. Past 100%, one error is as bad as another.
fn jumps(flow: &Flow, outputs: &[ValueId]) -> BTreeSet<ValueId> {
    let has_jumped = |&(value, inherited): &(ValueId, f64)| flow.badness(value).min(1.0) > 2.0 * inherited;
    wrong_values(flow, outputs).into_iter().filter(has_jumped).map(|(value, _)| value).collect()
}

fn culprits(flow: &Flow, outputs: &[ValueId]) -> BTreeSet<ValueId> {
    let jumps = jumps(flow, outputs);
    if !jumps.is_empty() {
        return jumps;
    }
    let growth = |&(value, inherited): &(ValueId, f64)| flow.badness(value).min(1.0) - inherited.min(1.0);
    let steepest =
        wrong_values(flow, outputs).into_iter().max_by(|one, other| growth(one).total_cmp(&growth(other)));
    steepest.into_iter().map(|(value, _)| value).collect()
}

fn account(flow: &Flow, seen: &Seen, output: Option<ValueId>, culprit: Option<ValueId>) -> String {
    let place = |value| format!("{} `{}`", flow.kind(value), flow.name(value));
    match (output.and_then(|output| Some((output, flow.measure(output)?))), culprit) {
        (_, Some(culprit)) if seen.is_cut_short() => format!("fp16 cannot hold {}", place(culprit)),
        (Some((output, measure)), Some(culprit)) => {
            let is_alone = flow.function.body.outputs.len() == 1;
            let name = if is_alone {
                "the output".into()
            } else {
                format!("output `{}`", flow.function[output].name)
            };
            format!("{name} {}, and it goes wrong at {}", measure.describe(), place(culprit))
        }
        _ => "the simulator gets the same call right, so no layer can be named".into(),
    }
}
