//! What a program was made from: the op that each of its own serves, where values can be read, and repairs.

use std::collections::{BTreeMap, HashMap, HashSet};

use anekit_mil::{Function, Op, ValueId};

use super::Lowerer;
use super::storage::Storage;
use crate::plan::{Named, Order, Repair, SourceOp, Tap, Trace};

/// The ops that have been lowered, each with the number of engine values that there were before it.
#[derive(Default)]
pub struct Record<'a> {
    starts: Vec<(usize, &'a Op)>,
    pub repairs: Vec<Repair>,
    ceilings: BTreeMap<String, f64>,
}

impl<'a> Lowerer<'a, '_> {
    /// Charges what is emitted from now on to `op`.
    pub(super) fn attribute_to(&mut self, op: &'a Op) {
        self.builder.origin = op.origin.clone();
        self.record.starts.push((self.builder.function().values.len(), op));
    }

    /// The op that is being lowered.
    pub(super) fn source_op(&self) -> Option<&'a Op> {
        self.record.starts.last().map(|&(_, op)| op)
    }

    /// Notes that the op being lowered would have fallen foul of `rule` as it was written.
    pub(super) fn repaired(&mut self, rule: &'static str, action: &'static str) {
        let Some(op) = self.source_op() else { return };
        let SourceOp { value, op, origin } = self.describe(op);
        let mut its_own = self.record.repairs.iter().rev().take_while(|repair| repair.value == value);
        if !its_own.any(|repair| repair.rule == rule) {
            self.record.repairs.push(Repair { value, op, origin, rule, action });
        }
    }

    /// Notes the magnitude at which a value overflows, if the plan has fixed scales.
    pub(super) fn note_ceiling(&mut self, value: ValueId, ceiling: f64) {
        let is_exempt = self.analysis.is_baked(value) || self.analysis.scores.all.contains(&value);
        if self.analysis.options.scales.is_some() && !is_exempt {
            let (name, scale) = self.analysis.original(value);
            let known = self.record.ceilings.entry(name.into()).or_insert(f64::MAX);
            *known = known.min(ceiling / scale);
        }
    }

    fn describe(&self, op: &Op) -> SourceOp {
        SourceOp { value: self.analysis.original(op.results[0]).0.into(), ..SourceOp::of(self.source(), op) }
    }

    /// Where a value can be read, if pruning kept all its tiles.
    fn tap(&self, value: ValueId, storage: &Storage, kept: &HashSet<&String>) -> Option<Tap> {
        let tiles = storage.tensors().iter().map(|&tile| self.builder.function()[tile].name.clone());
        let tiles: Vec<_> = tiles.collect();
        if !tiles.iter().all(|tile| kept.contains(tile)) {
            return None;
        }
        let order = match storage {
            Storage::Plain(_) => Order::Plain,
            Storage::Channels { rows, .. } => Order::Channels { rows: *rows },
            Storage::Permuted(_, layout) => {
                let (shape, axes) = layout.as_transpose();
                Order::Permuted { shape, axes }
            }
        };
        let saturates = self.analysis.scores.all.contains(&value);
        let (name, scale) = self.analysis.original(value);
        let value = Named { name: name.into(), ty: self.source().ty(value).clone() };
        Some(Tap { value, tiles, order, scale, saturates })
    }

    /// The op that each of the program's computations was made for. `finished` is the builder's function after
    /// pruning, which keeps names.
    pub(super) fn served(&self, finished: &Function) -> Vec<&'a Op> {
        let values = self.builder.function().values.iter().enumerate();
        let positions: HashMap<_, _> =
            values.map(|(position, value)| (value.name.as_str(), position)).collect();
        let served = |op: &Op| {
            let position = positions[finished[op.results[0]].name.as_str()];
            let turn = self.record.starts.partition_point(|&(first, _)| first <= position);
            self.record.starts[turn - 1].1
        };
        finished.computations().map(served).collect()
    }

    pub(super) fn trace(&self, finished: &Function) -> Trace {
        let computed: HashSet<_> = finished.computations().map(|op| &finished[op.results[0]].name).collect();
        let tap = |&value: &ValueId| {
            let copies = self.copies.get(&value)?;
            copies.iter().find_map(|storage| self.tap(value, storage, &computed))
        };
        let mut seen = HashSet::new();
        let results =
            self.record.starts.iter().flat_map(|(_, op)| &op.results).filter(|&&value| seen.insert(value));
        Trace {
            ops: self.served(finished).into_iter().map(|op| self.describe(op)).collect(),
            taps: results.filter_map(tap).collect(),
            ceilings: self.record.ceilings.clone(),
        }
    }
}
