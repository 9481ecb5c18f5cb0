//! The few magnitudes that a program returns, so that the runtime can tell when a call leaves the checked range.
//!
//! An infinity survives sums, products by a number and moves, and then a convolution reads it as 65536, or a norm turns
//! it into 0. So the values worth watching are those that such an op reads. Each costs a pass over its elements, which
//! is why only some are taken.

use std::collections::HashSet;

use anekit_mil::ops::{Call, Magnitude};
use anekit_mil::{Function, Op, OpKind, Result, ValueId};

use super::storage::Storage;
use super::{LANES, Lowerer};
use crate::plan::{Named, View};
use crate::scores::Scores;
use crate::witness::MOST_BRANCHES;
use crate::{estimate, passes};

/// The share of a program's estimated time that its magnitudes may take. Their port takes a little more.
const BUDGET: f64 = 0.04;

/// How far a value is from one whose size does not depend on the input.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Growth {
    Bounded,
    /// A product of such a value, which lowering scales for its worst case or near it.
    OneProduct,
    Unbounded,
}

/// The values that could overflow, and whose overflow could then go unseen.
pub fn values_at_risk(function: &Function, scores: &Scores) -> HashSet<ValueId> {
    let mut growths = vec![Growth::Unbounded; function.values.len()];
    let mut at_risk = HashSet::new();
    for op in function.computations() {
        if op.kind.magnitude() == Magnitude::Other && op.kind != OpKind::Mul {
            at_risk.extend(op.operands());
        }
        if let [result] = op.results[..] {
            growths[result.0] = growth(&Call::new(function, op), &growths);
        }
    }
    let is_float = |value: ValueId| function[value].ty.tensor().is_some_and(|ty| ty.dtype.is_float());
    at_risk.retain(|&value| growths[value.0] == Growth::Unbounded && is_float(value));
    &at_risk - &scores.masks
}

fn growth(call: &Call, growths: &[Growth]) -> Growth {
    let of = |name| call.op.list(name).iter().filter(|&&value| call.function.constant(value).is_none());
    let most = |names: &[&'static str]| {
        names.iter().flat_map(|name| of(*name)).map(|value| growths[value.0]).max().unwrap_or(Growth::Bounded)
    };
    match (call.op.kind, call.op.kind.magnitude()) {
        (OpKind::LayerNorm | OpKind::RmsNorm | OpKind::Softmax | OpKind::Dequantize, _) => Growth::Bounded,
        (OpKind::Sigmoid | OpKind::Tanh | OpKind::Erf | OpKind::Sin | OpKind::Cos, _) => Growth::Bounded,
        (OpKind::Linear | OpKind::Conv, _) if most(&["x"]) == Growth::Bounded => Growth::OneProduct,
        (OpKind::Mul, _) if most(&["x"]).min(most(&["y"])) == Growth::Bounded => most(&["x", "y"]),
        (OpKind::Gelu | OpKind::Silu | OpKind::Rope | OpKind::CacheWrite | OpKind::Clip, _) => most(&["x"]),
        (OpKind::Attention, _) => most(&["value"]),
        (_, Magnitude::Bounded) => most(&["x"]),
        (_, Magnitude::Proportional(operands)) => most(operands),
        (_, Magnitude::Other) => Growth::Unbounded,
    }
}

struct Watched {
    value: ValueId,
    /// The engine's `[1, 1, 1, 1]` that holds its largest magnitude.
    peak: ValueId,
}

impl<'a> Lowerer<'a, '_> {
    /// Adds a port with the largest magnitude of some of the values that `ops` made.
    pub(super) fn export_peaks(&mut self, ops: &[&'a Op]) -> Result<()> {
        let candidates: Vec<_> =
            ops.iter().copied().filter(|op| self.analysis.at_risk.contains(&op.results[0])).collect();
        let mut watched = Vec::new();
        // One from each stretch of the program, so that none is far from a value that is watched.
        for stretch in candidates.chunks(candidates.len().div_ceil(MOST_BRANCHES).max(1)) {
            let price = |op: &&&Op| self.price(op.results[0]);
            let op = stretch.iter().min_by(|one, other| price(one).total_cmp(&price(other)));
            let op = *op.expect("no stretch is empty");
            self.attribute_to(op);
            watched.push(Watched { value: op.results[0], peak: self.peak_of(op.results[0])? });
        }
        watched.sort_by(|one, other| self.price(one.value).total_cmp(&self.price(other.value)));
        let allowed_ms = (1.0 + BUDGET) * self.estimated_ms(&[]);
        while !watched.is_empty() && self.estimated_ms(&watched) > allowed_ms {
            watched.pop();
        }
        let Some(first) = watched.first() else { return Ok(()) };
        // A port is a whole row wide, so the peaks come round again until they fill it.
        let round: Vec<_> = watched.iter().map(|watched| watched.peak).cycle().take(MOST_BRANCHES).collect();
        let round = self.join(&round, 1)?;
        let column = self.repeat(round, 1, LANES / MOST_BRANCHES)?;
        let peaks = self.reshape(column, [1, 1, 1, LANES])?;
        let name = |value: ValueId| self.analysis.original(value).0.to_string();
        let port =
            Named { name: format!("peaks from {}", name(first.value)), ty: self.builder.ty(peaks).clone() };
        let values = watched.iter().map(|watched| name(watched.value)).collect();
        self.return_as(port, View::Peaks { values }, peaks)
    }

    /// What watching a value costs for what it tells: a small one is cheap, and one near its ceiling tells most.
    fn price(&self, value: ValueId) -> f64 {
        let tiles = self.copies[&value][0].tensors().iter();
        let passes = |tile: &ValueId| if self.unsigned.contains(tile) { 1 } else { 2 };
        let elements: usize = tiles.map(|tile| passes(tile) * self.builder.ty(*tile).count()).sum();
        elements as f64 / self.analysis.observed(value).map_or(1.0, |observed| observed.peak)
    }

    fn peak_of(&mut self, value: ValueId) -> Result<ValueId> {
        let storage = self.copies[&value][0].clone();
        // Only the highest score counts, and the lowest may be masked.
        let is_score = self.analysis.scores.all.contains(&value);
        let mut peaks = Vec::new();
        for &tile in storage.tensors() {
            let sizes =
                if is_score || self.unsigned.contains(&tile) { tile } else { self.unary(OpKind::Abs, tile)? };
            peaks.push(self.reduce(OpKind::ReduceMax, sizes, 1)?);
        }
        let mut peak =
            peaks[1..].iter().try_fold(peaks[0], |peak, &next| self.binary(OpKind::Maximum, peak, next))?;
        if let Storage::Channels { rows, .. } = storage {
            peak = self.narrow(peak, 3, 0, rows)?;
        }
        [2, 3, 0].into_iter().try_fold(peak, |peak, axis| self.reduce(OpKind::ReduceMax, peak, axis))
    }

    /// The time of a dispatch of the program so far, if it returned these magnitudes too.
    fn estimated_ms(&self, watched: &[Watched]) -> f64 {
        let mut function = self.builder.function().clone();
        function.body.outputs = self.returned.iter().map(|&(result, _)| result).collect();
        function.body.outputs.extend(watched.iter().map(|watched| watched.peak));
        let function = passes::prune(&function);
        let ops: Vec<_> = function.computations().collect();
        estimate::dispatch_ms(self.chip()) + estimate::engine_ms(&function, &ops, self.chip())
    }
}
