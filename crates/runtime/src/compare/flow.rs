//! A function's ops beside the errors that were seen in their results, for following an error back.

use std::collections::{HashMap, HashSet};

use anekit_mil::{Function, Op, ValueId};

use super::{Measure, Seen};

pub struct Flow<'a> {
    pub function: &'a Function,
    pub seen: &'a Seen,
    /// The op that makes each value, with its position.
    makers: HashMap<ValueId, (usize, &'a Op)>,
}

/// What a value is made from.
pub struct Sources {
    /// The nearest values that were measured.
    pub measured: Vec<ValueId>,
    /// The value itself, and the unmeasured ones on the way to those.
    pub between: Vec<ValueId>,
}

impl<'a> Flow<'a> {
    pub fn new(function: &'a Function, seen: &'a Seen) -> Self {
        let ops = function.computations().enumerate();
        let makers =
            ops.flat_map(|(at, op)| op.results.iter().map(move |&result| (result, (at, op)))).collect();
        Self { function, seen, makers }
    }

    pub fn maker(&self, value: ValueId) -> Option<&'a Op> {
        self.makers.get(&value).map(|&(_, op)| op)
    }

    /// `None` for an input, which comes before every op.
    pub fn position(&self, value: ValueId) -> Option<usize> {
        self.makers.get(&value).map(|&(at, _)| at)
    }

    /// The value's layer, or else its own name.
    pub fn name(&self, value: ValueId) -> &'a str {
        self.maker(value).and_then(|op| op.origin.scope.as_deref()).unwrap_or(&self.function[value].name)
    }

    pub fn kind(&self, value: ValueId) -> &'a str {
        self.maker(value).map_or("input", |op| op.kind.name())
    }

    pub fn measure(&self, value: ValueId) -> Option<&'a Measure> {
        let name = &self.function[value].name;
        self.seen.pass.outputs.get(name).or_else(|| self.seen.layers.get(name))
    }

    pub fn badness(&self, value: ValueId) -> f64 {
        self.measure(value).map_or(0.0, Measure::badness)
    }

    /// The largest magnitude on the CPU.
    pub fn peak(&self, value: ValueId) -> f64 {
        self.seen.peaks.get(&self.function[value].name).map_or(0.0, |&peak| peak.into())
    }

    pub fn operands(&self, value: ValueId) -> impl Iterator<Item = ValueId> + use<'a> {
        self.maker(value).into_iter().flat_map(Op::operands)
    }

    pub fn results(&self) -> impl Iterator<Item = ValueId> + use<'a> {
        self.function.computations().flat_map(|op| op.results.iter().copied())
    }

    pub fn sources(&self, value: ValueId) -> Sources {
        let mut sources = Sources { measured: Vec::new(), between: vec![value] };
        let mut visited = HashSet::new();
        let mut next = 0;
        while let Some(&value) = sources.between.get(next) {
            for operand in
                self.operands(value).filter(|&id| self.makers.contains_key(&id) && visited.insert(id))
            {
                let is_measured = self.measure(operand).is_some();
                if is_measured { &mut sources.measured } else { &mut sources.between }.push(operand);
            }
            next += 1;
        }
        sources
    }

    pub fn worst_of(&self, values: &[ValueId]) -> Option<ValueId> {
        values.iter().copied().max_by(|&one, &other| self.badness(one).total_cmp(&self.badness(other)))
    }

    /// The first value that is off by more than `tolerance` and whose error reaches an output. If a call was cut short,
    /// it may also be the first that fp16 cannot hold.
    pub fn first_wrong(&self, tolerance: f64) -> Option<ValueId> {
        let is_bad = |&value: &ValueId| self.badness(value) > tolerance;
        let worse_source = |&value: &ValueId| self.worst_of(&self.sources(value).measured).filter(is_bad);
        let origin = |output| std::iter::successors(Some(output), worse_source).last();
        let origins = self.function.body.outputs.iter().copied().filter(is_bad).filter_map(origin);
        origins.chain(self.first_unheld()).min_by_key(|&value| self.position(value))
    }

    fn first_unheld(&self) -> Option<ValueId> {
        if !self.seen.is_cut_short() {
            return None;
        }
        let is_too_large = |&value: &ValueId| {
            self.peak(value) > anekit_mil::f16::MAX.into()
                && !self.seen.masked.contains(&self.function[value].name)
        };
        let unheld = self.function.arguments().chain(self.results()).find(is_too_large);
        unheld.or(self.function.body.outputs.first().copied())
    }
}
