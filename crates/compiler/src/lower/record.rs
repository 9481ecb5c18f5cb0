//! What a program was made from: the op that each of its own serves, where values can be read, and repairs.

use std::collections::{HashMap, HashSet};

use anekit_mil::{Function, Op, ValueId};

use super::Lowerer;
use super::storage::Storage;
use crate::plan::{Named, Repair, SourceOp, Tap, Trace};

/// The ops that have been lowered, each with the number of engine values that there were before it.
#[derive(Default)]
pub struct Record<'a> {
    starts: Vec<(usize, &'a Op)>,
    pub repairs: Vec<Repair>,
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
        let SourceOp { value, op, origin } = SourceOp::of(self.source(), op);
        let mut its_own = self.record.repairs.iter().rev().take_while(|repair| repair.value == value);
        if !its_own.any(|repair| repair.rule == rule) {
            self.record.repairs.push(Repair { value, op, origin, rule, action });
        }
    }

    /// Where a value can be read, if it is stored in a way that can be described and pruning kept all its tiles.
    fn tap(&self, value: ValueId, storage: &Storage, kept: &HashSet<&String>) -> Option<Tap> {
        let (tiles, rows) = match storage {
            Storage::Plain(tensor) => (vec![*tensor], None),
            Storage::Channels { rows, tiles } => (tiles.clone(), Some(*rows)),
            Storage::Permuted(..) => return None,
        };
        let tiles: Vec<_> = tiles.iter().map(|&tile| self.builder.function()[tile].name.clone()).collect();
        if !tiles.iter().all(|tile| kept.contains(tile)) {
            return None;
        }
        let saturates = self.analysis.scores.all.contains(&value);
        Some(Tap { value: Named::of(self.source(), value), tiles, rows, saturates })
    }

    /// `finished` is the builder's function after pruning, which keeps names.
    pub(super) fn trace(&self, finished: &Function) -> Trace {
        let built = self.builder.function();
        let source = self.source();
        let positions: HashMap<_, _> = built
            .values
            .iter()
            .enumerate()
            .map(|(position, value)| (value.name.as_str(), position))
            .collect();
        let served = |op: &Op| {
            let position = positions[finished[op.results[0]].name.as_str()];
            let turn = self.record.starts.partition_point(|&(first, _)| first <= position);
            SourceOp::of(source, self.record.starts[turn - 1].1)
        };
        let computed: HashSet<_> = finished.computations().map(|op| &finished[op.results[0]].name).collect();
        let tap = |&value: &ValueId| {
            let copies = self.copies.get(&value)?;
            copies.iter().find_map(|storage| self.tap(value, storage, &computed))
        };
        let mut seen = HashSet::new();
        let results =
            self.record.starts.iter().flat_map(|(_, op)| &op.results).filter(|&&value| seen.insert(value));
        Trace { ops: finished.computations().map(served).collect(), taps: results.filter_map(tap).collect() }
    }
}
