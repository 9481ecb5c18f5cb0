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
    /// The ways to call the plan: `main`, or `prefill` and `decode` for a language model. A speech model has `encode` too.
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
        entries: plan.entries.iter().map(summarise_entry).collect(),
        resident_weight_bytes: plan.resident_weight_bytes(),
    }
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
