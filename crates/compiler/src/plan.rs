//! A compiled model: programs for the engine, graphs for the host, and how data passes between them.
//!
//! The serialised form of [`Entry`] is part of `plan.json`, which users keep: extend it, never change it.

use std::collections::BTreeMap;

use anekit_mil::device::Source;
use anekit_mil::{Function, Origin, TensorType};
use serde::{Deserialize, Serialize};

use crate::Chip;

#[derive(Clone, Debug)]
pub struct Plan {
    pub chip: Chip,
    pub programs: Vec<Source>,
    pub host_functions: Vec<Function>,
    /// The ways to call the plan. They share states of the same name.
    pub entries: Vec<Entry>,
    /// For each program, every run of portable ops that was lowered to it. Empty in a plan that was loaded
    /// or taken as it is.
    pub sources: Vec<Vec<Run>>,
    /// Its one program is its author's, and was not lowered.
    pub is_as_written: bool,
}

/// The portable ops that one engine step came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub entry: usize,
    /// Indices in `body.ops` of the entry's function, in order.
    pub ops: Vec<usize>,
    /// How many numbered layers the ops belong to.
    pub layers: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub inputs: Vec<Named>,
    pub outputs: Vec<Named>,
    pub steps: Vec<Step>,
    pub engine_macs: u64,
    pub host_macs: u64,
    #[serde(skip)]
    pub repairs: Vec<Repair>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Named {
    pub name: String,
    #[serde(flatten)]
    pub ty: TensorType,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "on", rename_all = "snake_case")]
pub enum Step {
    /// Runs a host function, whose inputs and outputs are named as the entry's values are.
    Host { function: usize, ops: Vec<HostOp> },
    Engine {
        program: usize,
        /// Which of the program's functions, if it has several.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        function: Option<String>,
        inputs: Vec<Binding>,
        outputs: Vec<Binding>,
        #[serde(skip)]
        trace: Trace,
    },
}

/// One function of a program, as a step calls it.
pub struct Callee<'a> {
    pub name: &'a str,
    pub inputs: &'a [Binding],
    pub trace: &'a Trace,
}

/// How an engine step answers to the model's graph, by the names of its values. Older compiled folders have none.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Trace {
    /// One for each of the program's computations, in order.
    pub ops: Vec<SourceOp>,
    pub taps: Vec<Tap>,
    /// In a plan with fixed scales, the magnitude at which each value overflows.
    pub ceilings: BTreeMap<String, f64>,
}

/// The portable op that one of the engine's was made for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SourceOp {
    /// The name of its first result.
    pub value: String,
    pub op: String,
    pub origin: Origin,
}

/// Where a portable value can be read inside a program.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tap {
    pub value: Named,
    /// The names of the engine's values that hold it.
    pub tiles: Vec<String>,
    pub order: Order,
    /// What the value has been multiplied by.
    pub scale: f64,
    /// It is a mask, or masked scores, so numbers below the range of fp16 are clamped on purpose.
    pub saturates: bool,
}

/// The order in which a [`Tap`]'s tiles hold its value.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Plain,
    /// As in [`View::Channels`].
    Channels {
        rows: usize,
    },
    /// The value in this shape, with its axes in this order.
    Permuted {
        shape: Vec<usize>,
        axes: Vec<usize>,
    },
}

/// A change to an op that the chip would have rejected or got wrong as it was written.
#[derive(Clone, Debug)]
pub struct Repair {
    pub value: String,
    pub op: String,
    pub origin: Origin,
    pub rule: &'static str,
    pub action: &'static str,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "StoredHostOp")]
pub struct HostOp {
    pub name: String,
    pub op: String,
    pub reason: String,
    /// The id of the rule that keeps it there, if one does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
}

#[derive(Deserialize)]
struct StoredHostOp {
    name: String,
    op: String,
    reason: String,
    rule: Option<String>,
}

/// A `plan.json` without the `rule` field has the id only in brackets at the end of the reason.
impl From<StoredHostOp> for HostOp {
    fn from(StoredHostOp { name, op, reason, rule }: StoredHostOp) -> Self {
        let in_reason = || {
            let (_, id) = reason.strip_suffix(')')?.rsplit_once(" (")?;
            id.starts_with("R-").then(|| id.to_string())
        };
        let rule = rule.or_else(in_reason);
        Self { name, op, reason, rule }
    }
}

/// What a program's port holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Binding {
    pub port: Named,
    /// A value or a state of the entry.
    pub value: Named,
    pub view: View,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum View {
    /// The value's elements in their own order.
    Plain,
    /// As `Plain`, for a mask that is added to scores: whatever is below the range of fp16 becomes its least number.
    Saturated,
    /// The value as a matrix of `rows` rows, transposed: the port is `[1, channels, 1, lanes]` and holds the
    /// columns from `first_channel` on. Lanes past `rows` are padding.
    Channels { rows: usize, first_channel: usize },
    /// From positions: row `s` is 1 at slot `positions[s]` and 0 elsewhere.
    Placement,
    /// From positions: row `s` is 0 at the slots that it attends to and hugely negative elsewhere.
    Mask { window: usize },
    /// From an attention's `visible`: row `s` is 0 at the slots that it names and hugely negative elsewhere.
    Visible,
    /// A cache, `[1, channels, 1, slots]`. It must be zero at the slots that `positions` names.
    Cache { positions: String },
    /// New columns for a cache, which the host stores at the slots that `positions` names.
    CacheUpdate { positions: String },
    /// A state, `[1, channels, 1, slots]`, that one program fills and others read where it lies.
    State,
    /// The largest magnitude that the program met, whatever the value named: infinite after an overflow.
    Peak,
    /// One row, whose element `i` holds the largest magnitude of `values[i]`, under whatever scale the program has it.
    Peaks { values: Vec<String> },
    /// Two rows for each product of a training program: its scale, and the inverse. Further rows are not read.
    Scales,
    /// Two rows for each of those products: the largest magnitude of the operand that is scaled, and of the result.
    Magnitudes,
    /// What the program's port `output` held after the step's last batch, or zeros before the first.
    Sum { output: String },
}

/// What stands between the name of a call and a number, in the name of an entry that is one of its stages.
const STAGE: &str = "_stage_";

/// The name of the entry for a stage of a call, counted from 1.
pub fn stage_name(call: &str, stage: usize) -> String {
    format!("{call}{STAGE}{stage}")
}

impl Plan {
    /// The ways to call the plan, by name. Each is one entry, or the [stages](stage_name) that run in turn.
    pub fn calls(&self) -> impl Iterator<Item = (&str, &[Entry])> {
        fn call(entry: &Entry) -> &str {
            entry.name.split_once(STAGE).map_or(&entry.name, |(call, _)| call)
        }
        self.entries.chunk_by(|one, next| call(one) == call(next)).map(|stages| (call(&stages[0]), stages))
    }

    /// A plan that was stored, or one to be filled.
    pub fn new(
        chip: Chip,
        programs: Vec<Source>,
        host_functions: Vec<Function>,
        entries: Vec<Entry>,
    ) -> Self {
        Self { chip, programs, host_functions, entries, sources: Vec::new(), is_as_written: false }
    }

    /// The bytes of weights that the engine holds while all the programs are loaded.
    pub fn resident_weight_bytes(&self) -> u64 {
        self.programs.iter().map(|program| program.weights.len() as u64).sum()
    }

    /// The functions of a program that the entries call, each with the first step that does.
    pub fn functions(&self, index: usize) -> Vec<Callee<'_>> {
        let mut callees: Vec<Callee> = Vec::new();
        for step in self.entries.iter().flat_map(|entry| &entry.steps) {
            let Step::Engine { program, function, inputs, trace, .. } = step else { continue };
            let name = function.as_deref().unwrap_or("main");
            if *program == index && callees.iter().all(|known| known.name != name) {
                callees.push(Callee { name, inputs, trace });
            }
        }
        callees
    }

    pub fn has_several_functions(&self, program: usize) -> bool {
        self.functions(program).len() > 1
    }

    /// Whether any program has several functions.
    pub fn shares_programs(&self) -> bool {
        (0..self.programs.len()).any(|program| self.has_several_functions(program))
    }

    /// Those of all the engine's steps, entry by entry. They are stored apart from the entries.
    pub fn traces(&self) -> impl Iterator<Item = &Trace> {
        self.entries.iter().flat_map(Entry::traces)
    }

    pub fn restore_traces(&mut self, traces: Vec<Trace>) {
        let mut traces = traces.into_iter();
        for step in self.entries.iter_mut().flat_map(|entry| &mut entry.steps) {
            if let Step::Engine { trace, .. } = step {
                *trace = traces.next().unwrap_or_default();
            }
        }
    }
}

impl Entry {
    pub fn traces(&self) -> impl Iterator<Item = &Trace> {
        self.steps.iter().filter_map(|step| match step {
            Step::Engine { trace, .. } => Some(trace),
            Step::Host { .. } => None,
        })
    }

    pub fn dispatches(&self) -> usize {
        self.programs().count()
    }

    /// The program of each of the engine's steps.
    pub fn programs(&self) -> impl Iterator<Item = usize> {
        self.steps.iter().filter_map(|step| match step {
            Step::Engine { program, .. } => Some(*program),
            Step::Host { .. } => None,
        })
    }

    /// The share of multiply-adds that the engine does. With none to do, whether it does anything.
    pub fn engine_mac_fraction(&self) -> f64 {
        match self.engine_macs.saturating_add(self.host_macs) {
            0 => f64::from(self.dispatches() > 0),
            total => self.engine_macs as f64 / total as f64,
        }
    }

    pub fn host_ops(&self) -> impl Iterator<Item = &HostOp> {
        self.steps.iter().flat_map(|step| match step {
            Step::Host { ops, .. } => &ops[..],
            Step::Engine { .. } => &[],
        })
    }
}

impl View {
    /// Whether the port's surface belongs to a session.
    pub fn is_state(&self) -> bool {
        matches!(self, Self::Cache { .. } | Self::State)
    }

    /// Whether the port holds magnitudes, and not a value.
    pub fn is_peak(&self) -> bool {
        matches!(self, Self::Peak | Self::Peaks { .. } | Self::Magnitudes)
    }
}

impl Named {
    pub fn of(function: &Function, value: anekit_mil::ValueId) -> Self {
        Self { name: function[value].name.clone(), ty: function.ty(value).clone() }
    }
}

impl SourceOp {
    pub fn of(function: &Function, op: &anekit_mil::Op) -> Self {
        let value = op.results.first().map(|&result| function[result].name.clone()).unwrap_or_default();
        Self { value, op: op.kind.to_string(), origin: op.origin.clone() }
    }
}
