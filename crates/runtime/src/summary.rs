//! A plan as its user sees it.

use anekit_compiler::Plan;
use anekit_compiler::plan::Entry;

use crate::folder::program_folder;
use crate::{Chip, Wrapper};

/// What a model was compiled to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlanSummary {
    /// The chip that the plan is for.
    pub chip: Chip,
    /// Each engine program's folder, relative to the compiled folder.
    pub programs: Vec<String>,
    /// The ways to call the plan: `main`, or `prefill` and `decode` for a language model. A speech model has `encode` too, and
    /// a graph that was compiled for several shapes has `main_2` and so on.
    pub entries: Vec<EntrySummary>,
    /// The bytes of weights that the engine holds while the programs are loaded.
    pub resident_weight_bytes: u64,
}

/// One way to call a plan.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EntrySummary {
    /// The entry's name.
    pub name: String,
    /// How many programs the engine runs in one call.
    pub dispatches: usize,
    /// The share of the multiply-adds that the engine does.
    pub engine_mac_fraction: f64,
    /// The ops that run on the host.
    pub host_ops: Vec<HostOp>,
}

/// An op that runs on the host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HostOp {
    /// Its layer, or its result's name.
    pub name: String,
    /// Its kind, such as `gather`.
    pub op: String,
    /// Why the engine does not run it.
    pub reason: String,
}

pub fn summarise(plan: &Plan) -> PlanSummary {
    PlanSummary {
        chip: Chip::wrap(plan.chip),
        programs: (0..plan.programs.len()).map(program_folder).collect(),
        entries: plan.calls().map(|(name, stages)| summarise_call(name, stages)).collect(),
        resident_weight_bytes: plan.resident_weight_bytes(),
    }
}

fn summarise_call(name: &str, stages: &[Entry]) -> EntrySummary {
    let summaries = stages
        .iter()
        .map(|stage| (summarise_entry(stage), stage.engine_macs.saturating_add(stage.host_macs)));
    joined(name, summaries.collect())
}

fn summarise_entry(entry: &Entry) -> EntrySummary {
    let mut host_ops = Vec::new();
    for op in entry.host_ops() {
        host_ops.push(HostOp { name: op.name.clone(), op: op.op.to_string(), reason: op.reason.to_string() });
    }
    EntrySummary {
        name: entry.name.clone(),
        dispatches: entry.dispatches(),
        engine_mac_fraction: entry.engine_mac_fraction(),
        host_ops,
    }
}

/// Of stages that run in turn, each with its multiply-adds.
fn joined(name: &str, stages: Vec<(EntrySummary, u64)>) -> EntrySummary {
    let macs: f64 = stages.iter().map(|(_, macs)| *macs as f64).sum();
    let dispatches = stages.iter().map(|(stage, _)| stage.dispatches).sum();
    let share = |(stage, own): &(EntrySummary, u64)| stage.engine_mac_fraction * *own as f64;
    let engine_mac_fraction = match &stages[..] {
        [(only, _)] => only.engine_mac_fraction,
        _ if macs == 0.0 => f64::from(dispatches > 0),
        _ => stages.iter().map(share).sum::<f64>() / macs,
    };
    let host_ops = stages.into_iter().flat_map(|(stage, _)| stage.host_ops).collect();
    EntrySummary { name: name.into(), dispatches, engine_mac_fraction, host_ops }
}

/// One plan for the stages of a call, given each one's multiply-adds and its plan unless it ran on the CPU.
pub(crate) fn in_turn(stages: &[(Option<PlanSummary>, u64)]) -> Option<PlanSummary> {
    let plans: Vec<_> = stages.iter().flat_map(|(plan, _)| plan).collect();
    let on_cpu =
        EntrySummary { name: String::new(), dispatches: 0, engine_mac_fraction: 0.0, host_ops: Vec::new() };
    let entry = |(plan, macs): &(Option<PlanSummary>, u64)| {
        (plan.as_ref().map_or(&on_cpu, |plan| &plan.entries[0]).clone(), *macs)
    };
    Some(PlanSummary {
        chip: plans.first()?.chip,
        programs: (0..plans.iter().map(|plan| plan.programs.len()).sum()).map(program_folder).collect(),
        entries: vec![joined("main", stages.iter().map(entry).collect())],
        resident_weight_bytes: plans.iter().map(|plan| plan.resident_weight_bytes).sum(),
    })
}

/// A plan with just one of its entries, and the programs that this calls.
pub(crate) fn summarise_one(plan: &Plan, entry: usize) -> PlanSummary {
    let mut called: Vec<_> = plan.entries[entry].programs().collect();
    called.sort_unstable();
    called.dedup();
    PlanSummary {
        chip: Chip::wrap(plan.chip),
        entries: vec![summarise_entry(&plan.entries[entry])],
        resident_weight_bytes: called
            .iter()
            .map(|&program| plan.programs[program].weights.len() as u64)
            .sum(),
        programs: called.into_iter().map(program_folder).collect(),
    }
}
