//! A compiled model: programs for the engine, graphs for the host, and how data passes between them.
//!
//! The serialised form of [`Entry`] is part of `plan.json`, which users keep: extend it, never change it.

use anekit_mil::device::Source;
use anekit_mil::{Function, TensorType};
use serde::{Deserialize, Serialize};

use crate::Chip;

#[derive(Clone, Debug)]
pub struct Plan {
    pub chip: Chip,
    pub programs: Vec<Source>,
    pub host_functions: Vec<Function>,
    /// The ways to call the plan. They share states of the same name.
    pub entries: Vec<Entry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub inputs: Vec<Named>,
    pub outputs: Vec<Named>,
    pub steps: Vec<Step>,
    pub engine_macs: u64,
    pub host_macs: u64,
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
    Host {
        function: usize,
        ops: Vec<HostOp>,
    },
    Engine {
        program: usize,
        inputs: Vec<Binding>,
        outputs: Vec<Binding>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostOp {
    pub name: String,
    pub op: String,
    pub reason: String,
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
    /// The value as a matrix of `rows` rows, transposed: the port is `[1, channels, 1, lanes]` and holds the
    /// columns from `first_channel` on. Lanes past `rows` are padding.
    Channels { rows: usize, first_channel: usize },
    /// From positions: row `s` is 1 at slot `positions[s]` and 0 elsewhere.
    Placement,
    /// From positions: row `s` is 0 at the slots that it attends to and hugely negative elsewhere.
    Mask { window: usize },
    /// A cache, `[1, channels, 1, slots]`. It must be zero at the slots that `positions` names.
    Cache { positions: String },
    /// New columns for a cache, which the host stores at the slots that `positions` names.
    CacheUpdate { positions: String },
    /// The largest magnitude that the program met, whatever the value named: infinite after an overflow.
    Peak,
}

impl Entry {
    pub fn dispatches(&self) -> usize {
        self.steps.iter().filter(|step| matches!(step, Step::Engine { .. })).count()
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

impl Named {
    pub fn of(function: &Function, value: anekit_mil::ValueId) -> Self {
        Self { name: function[value].name.clone(), ty: function.ty(value).clone() }
    }
}
