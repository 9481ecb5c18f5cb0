//! Follows an error back from the outputs to the op that makes it.
//!
//! An inner value can be far off, relative to its size, and do no harm: a small difference of large numbers
//! is. So only an overflow counts wherever it is; any other error must reach an output.

use std::collections::{HashMap, HashSet};

use anekit_mil::{Function, Op, OpKind, Result, ValueId, f16};
use anekit_report::significant;
use anekit_tasks::internal::{ReadOptions, Source};

use super::cause::{Cause, Fault, ROUNDING, is_product};
use super::measure::{Measure, Measures};
use super::watch::Seen;
use super::{Divergence, LayerAccuracy};
use crate::Options;

/// Each suspect is computed again exactly, which is slow.
const MOST_SUSPECTS: usize = 12;
/// An op explains an error if it makes at least this share of it by itself.
const EXPLAINED: f64 = 0.25;

pub struct Search<'a> {
    source: &'a Source,
    function: &'a Function,
    seen: &'a Seen,
    tolerance: f64,
    options: &'a Options,
    /// The op that makes each value, with its position.
    makers: HashMap<ValueId, (usize, &'a Op)>,
}

impl<'a> Search<'a> {
    pub fn new(
        source: &'a Source,
        function: &'a Function,
        seen: &'a Seen,
        tolerance: f64,
        options: &'a Options,
    ) -> Self {
        let ops = function.computations().enumerate();
        let makers =
            ops.flat_map(|(at, op)| op.results.iter().map(move |&result| (result, (at, op)))).collect();
        Self { source, function, seen, tolerance, options, makers }
    }

    fn measure(&self, value: ValueId) -> Option<&'a Measure> {
        let name = &self.function[value].name;
        self.seen.layers.get(name).or_else(|| self.seen.outputs.get(name))
    }

    fn badness(&self, value: ValueId) -> f64 {
        self.measure(value).map_or(0.0, Measure::badness)
    }

    fn peak(&self, value: ValueId) -> f64 {
        self.seen.peaks.get(&self.function[value].name).map_or(0.0, |&peak| peak.into())
    }

    fn operands(&self, value: ValueId) -> impl Iterator<Item = ValueId> + 'a {
        self.makers.get(&value).map(|&(_, op)| op).into_iter().flat_map(Op::operands)
    }

    fn results(&self) -> impl Iterator<Item = ValueId> + 'a {
        self.function.computations().flat_map(|op| op.results.iter().copied())
    }

    /// The worst of the measured values that `value` is made from, and the unmeasured ones on the way to them.
    fn worst_source(&self, value: ValueId) -> (Option<ValueId>, Vec<ValueId>) {
        let mut between = vec![value];
        let mut sources = Vec::new();
        let mut visited = HashSet::new();
        let mut next = 0;
        while let Some(&value) = between.get(next) {
            for operand in
                self.operands(value).filter(|&id| self.makers.contains_key(&id) && visited.insert(id))
            {
                if self.measure(operand).is_some() { &mut sources } else { &mut between }.push(operand);
            }
            next += 1;
        }
        (
            sources.into_iter().max_by(|&one, &other| self.badness(one).total_cmp(&self.badness(other))),
            between,
        )
    }

    /// Whether a value is infinite on the CPU too, only because the model holds it, or a weight, in fp16.
    fn overflows_on_both(&self, value: ValueId) -> bool {
        let kind = self.makers[&value].1.kind;
        (is_product(kind) || matches!(kind, OpKind::Cast | OpKind::Mul | OpKind::Add | OpKind::Sub))
            && self.seen.layers.contains_key(&self.function[value].name)
            && !self.seen.masked.contains(&self.function[value].name)
            && self.peak(value).is_infinite()
            && self.operands(value).all(|operand| self.peak(operand).is_finite())
    }

    pub fn diverged_output(&self, outputs: &Measures, tolerance: f64) -> Option<ValueId> {
        let has_diverged = |&output: &ValueId| {
            outputs.get(&self.function[output].name).is_some_and(|measure| measure.badness() > tolerance)
        };
        self.function.body.outputs.iter().copied().find(has_diverged)
    }

    /// The first value that goes wrong in the simulator.
    pub fn culprit(&self) -> Option<ValueId> {
        let is_too_large = |&value: &ValueId| {
            let is_exempt = self.seen.masked.contains(&self.function[value].name);
            self.seen.is_cut_short && self.peak(value) > f16::MAX.into() && !is_exempt
        };
        let mut values = self.function.arguments().chain(self.results());
        let mut unheld = values.find(is_too_large);
        if unheld.is_none() && self.seen.is_cut_short {
            unheld = self.function.body.outputs.first().copied();
        }
        let overflowed =
            self.results().find(|&value| self.badness(value).is_infinite() || self.overflows_on_both(value));
        let is_bad = |&value: &ValueId| self.badness(value) > self.tolerance;
        let origin = |output| {
            std::iter::successors(Some(output), |&value| self.worst_source(value).0.filter(is_bad)).last()
        };
        let origins = self.function.body.outputs.iter().copied().filter(is_bad).filter_map(origin);
        origins.chain(overflowed).chain(unheld).min_by_key(|value| self.makers.get(value).map(|&(at, _)| at))
    }

    /// Finds the culprit's fault, or that of an op shortly before it whose error it magnifies.
    pub fn explain(
        &self,
        culprit: ValueId,
        examine: impl FnOnce(&[String]) -> Result<HashMap<String, Fault>>,
    ) -> Result<(ValueId, Fault)> {
        if self.measure(culprit).is_none() || self.overflows_on_both(culprit) {
            return Ok((culprit, self.plain_fault(culprit)));
        }
        let mut suspects = Vec::new();
        let mut next = Some(culprit);
        while suspects.len() < MOST_SUSPECTS
            && let Some(value) = next
        {
            let (source, between) = self.worst_source(value);
            suspects.extend(between.into_iter().map(|suspect| (suspect, self.badness(value).min(1.0))));
            next = source.filter(|&source| self.badness(source) > ROUNDING);
        }
        suspects.truncate(MOST_SUSPECTS);
        let name = |&(suspect, _): &(ValueId, f64)| self.function[suspect].name.clone();
        let mut faults = examine(&suspects.iter().map(name).collect::<Vec<_>>())?;
        let explains = |suspect: &(ValueId, f64)| {
            let fault = faults.remove(&name(suspect))?;
            // Lowering spells these with an exponential, whose overflow gives the right result.
            let saturates = !self.options.is_as_is()
                && matches!(
                    self.makers.get(&suspect.0).map(|(_, op)| op.kind),
                    Some(OpKind::Sigmoid | OpKind::Silu | OpKind::Gelu)
                );
            if saturates && fault.cause == Cause::Overflow {
                return None;
            }
            let measured = self.measure(suspect.0).map_or(suspect.1, |measure| measure.error().min(1.0));
            (fault.error >= EXPLAINED * measured).then_some((suspect.0, fault))
        };
        Ok(suspects.iter().find_map(explains).unwrap_or_else(|| (culprit, self.plain_fault(culprit))))
    }

    /// What the CPU's values alone say of an op that the simulator computes well enough.
    fn plain_fault(&self, value: ValueId) -> Fault {
        let is_infinite = |id| {
            self.function.constant(id).is_some_and(|weight| weight.to_f32().iter().any(|x| x.is_infinite()))
        };
        let is_tiny = |id| self.peak(id) > 0.0 && self.peak(id) < f16::MIN_POSITIVE.into();
        if let Some(weight) =
            self.operands(value).find(|&operand| self.peak(value).is_infinite() && is_infinite(operand))
        {
            let name = &self.function[weight].name;
            Fault::total(
                Cause::Overflow,
                format!("its constant `{name}` is infinite, as fp16 ends at {}", f16::MAX),
            )
        } else if self.peak(value) > f16::MAX.into()
            || self.badness(value).is_infinite()
            || self.seen.is_cut_short
        {
            Fault::overflow(self.peak(value))
        } else if self.operands(value).chain([value]).any(is_tiny) {
            Fault::total(
                Cause::Underflow,
                format!("it has values below {:.1e}, where fp16 loses digits", f16::MIN_POSITIVE),
            )
        } else {
            let detail = match self.worst_source(value).0 {
                Some(source) => format!(
                    "it takes over an error of {} from `{}`",
                    percent(self.badness(source)),
                    self.name(source)
                ),
                None => "it magnifies the rounding of its operands to fp16".into(),
            };
            Fault { cause: Cause::Rounding, error: 0.0, detail }
        }
    }

    fn name(&self, value: ValueId) -> String {
        let scope = self.makers.get(&value).and_then(|(_, op)| op.origin.scope.as_deref());
        scope.map_or_else(|| self.source.port_name(&self.function[value].name).to_string(), String::from)
    }

    fn kind(&self, value: ValueId) -> String {
        self.makers.get(&value).map_or("input", |(_, op)| op.kind.name()).into()
    }

    pub fn divergence(&self, value: ValueId, Fault { cause, detail, .. }: Fault) -> Divergence {
        let error = self.measure(value).map(Measure::error).filter(|error| error.is_finite());
        let message = match error {
            Some(error) if !matches!(cause, Cause::Overflow | Cause::Unexplained) => {
                format!("it is {} off: {detail}", percent(error))
            }
            _ => detail,
        };
        let line = self.makers.get(&value).and_then(|(_, op)| op.origin.line);
        Divergence {
            name: self.name(value),
            op: self.kind(value),
            line,
            cause,
            message,
            fix: self.options.settings().spelt(cause.fix(self.options.is_as_is())),
        }
    }

    fn accuracy(&self, value: ValueId, measure: &Measure) -> LayerAccuracy {
        let load = self.seen.loads.get(&self.function[value].name).copied().unwrap_or(0.0);
        let headroom = load.max(measure.largest / f64::from(f16::MAX)).recip();
        let name = self.name(value);
        let op = self.kind(value);
        LayerAccuracy { name, op, error: measure.error(), largest: measure.largest, headroom, cause: None }
    }

    pub fn layers(&self, culprit: Option<&(ValueId, Fault)>) -> Vec<LayerAccuracy> {
        let layer = |value| {
            let cause = culprit.filter(|(culprit, _)| *culprit == value).map(|(_, fault)| fault.cause);
            Some(LayerAccuracy {
                cause,
                ..self.accuracy(value, self.seen.layers.get(&self.function[value].name)?)
            })
        };
        self.results().filter_map(layer).collect()
    }

    pub fn outputs(&self, outputs: &Measures) -> Vec<LayerAccuracy> {
        let output = |&value: &ValueId| {
            let name = &self.function[value].name;
            Some(LayerAccuracy {
                name: self.source.port_name(name).to_string(),
                ..self.accuracy(value, outputs.get(name)?)
            })
        };
        self.function.body.outputs.iter().filter_map(output).collect()
    }
}

pub fn percent(share: f64) -> String {
    if share.is_finite() { format!("{}%", significant(100.0 * share)) } else { "overflow".into() }
}
