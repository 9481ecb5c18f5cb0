//! Follows an error back from the outputs to the op that makes it.
//!
//! An inner value can be far off, or overflow, and do no harm: a small difference of large numbers is, and the
//! exponential inside a sigmoid does. So an error counts only if it reaches an output.

use std::collections::HashMap;

use anekit_mil::{DType, Function, OpKind, Result, ValueId, f16};
use anekit_runtime::compare::{Flow, Measure, Measures, Seen, percent};
use anekit_tasks::internal::{ReadOptions, Source};

use super::cause::{Cause, Fault, ROUNDING, is_product};
use super::watch::Findings;
use super::{Divergence, LayerAccuracy};
use crate::{Options, Weights};

/// Each suspect is computed again exactly, which is slow.
const MOST_SUSPECTS: usize = 12;
/// An op explains an error if it makes at least this share of it by itself.
const EXPLAINED: f64 = 0.25;

pub struct Search<'a> {
    source: &'a Source,
    flow: Flow<'a>,
    findings: &'a Findings,
    options: &'a Options,
}

impl<'a> Search<'a> {
    pub fn new(
        source: &'a Source,
        function: &'a Function,
        pass: &'a (Seen, Findings),
        options: &'a Options,
    ) -> Self {
        Self { source, flow: Flow::new(function, &pass.0), findings: &pass.1, options }
    }

    fn identifier(&self, value: ValueId) -> &'a String {
        &self.flow.function[value].name
    }

    /// Whether a value is infinite on the CPU too, only because the model holds it, or a weight, in fp16.
    fn overflows_on_both(&self, value: ValueId) -> bool {
        let Some(op) = self.flow.maker(value) else { return false };
        let is_too_large = |value| self.flow.peak(value) > f16::MAX.into();
        // An infinity that a division or a logarithm makes is not for want of range.
        let grows =
            is_product(op.kind) || matches!(op.kind, OpKind::Cast | OpKind::Mul | OpKind::Add | OpKind::Sub);
        self.flow.function.ty(value).dtype == DType::Fp16
            && !self.flow.seen.masked.contains(self.identifier(value))
            && is_too_large(value)
            && (grows || self.flow.peak(value).is_finite())
            && !op.operands().any(is_too_large)
    }

    pub fn diverged_output(&self, outputs: &Measures, tolerance: f64) -> Option<ValueId> {
        let has_diverged = |&output: &ValueId| {
            outputs.get(self.identifier(output)).is_some_and(|measure| measure.badness() > tolerance)
        };
        self.flow.function.body.outputs.iter().copied().find(has_diverged)
    }

    /// The first value that goes wrong in the simulator.
    pub fn culprit(&self, tolerance: f64) -> Option<ValueId> {
        let reaches_an_output = self.flow.seen.pass.outputs.values().any(|output| output.skipped > 0);
        let on_both = self.flow.results().find(|&value| reaches_an_output && self.overflows_on_both(value));
        self.flow
            .first_wrong(tolerance)
            .into_iter()
            .chain(on_both)
            .min_by_key(|&value| self.flow.position(value))
    }

    /// Where an output stops being finite on the CPU, if that leaves nothing of it to compare.
    pub fn unjudged(&self, outputs: &Measures) -> Option<(ValueId, Fault)> {
        let function = self.flow.function;
        let is_empty = function.body.outputs.iter().all(|&output| function.ty(output).count() == 0);
        let is_unjudged = |&&output: &&ValueId| {
            is_empty || outputs.get(self.identifier(output)).is_some_and(Measure::is_unjudged)
        };
        let output = *function.body.outputs.iter().find(is_unjudged)?;
        let source = |&value: &ValueId| {
            self.flow.operands(value).find(|&operand| self.flow.peak(operand).is_infinite())
        };
        let first = std::iter::successors(Some(output), source).last()?;
        let name = self.source.port_name(self.identifier(output));
        Some((
            first,
            Fault::total(Cause::NothingCompared, format!("output `{name}` has no finite number on the CPU")),
        ))
    }

    /// Finds the culprit's fault, or that of an op shortly before it whose error it magnifies.
    pub fn explain(
        &self,
        culprit: ValueId,
        examine: impl FnOnce(&[String]) -> Result<HashMap<String, Fault>>,
    ) -> Result<(ValueId, Fault)> {
        let flow = &self.flow;
        if flow.measure(culprit).is_none() || self.overflows_on_both(culprit) {
            return Ok((culprit, self.plain_fault(culprit)));
        }
        let mut suspects = Vec::new();
        let mut next = Some(culprit);
        while suspects.len() < MOST_SUSPECTS
            && let Some(value) = next
        {
            let sources = flow.sources(value);
            next = flow.worst_of(&sources.measured).filter(|&source| flow.badness(source) > ROUNDING);
            suspects
                .extend(sources.between.into_iter().map(|suspect| (suspect, flow.badness(value).min(1.0))));
        }
        suspects.truncate(MOST_SUSPECTS);
        let name = |&(suspect, _): &(ValueId, f64)| self.identifier(suspect).clone();
        let mut faults = examine(&suspects.iter().map(name).collect::<Vec<_>>())?;
        let explains = |suspect: &(ValueId, f64)| {
            let fault = faults.remove(&name(suspect))?;
            // Lowering spells these with an exponential, whose overflow gives the right result.
            let is_gate = |kind| matches!(kind, OpKind::Sigmoid | OpKind::Silu | OpKind::Gelu);
            let saturates =
                !self.options.is_as_is() && flow.maker(suspect.0).is_some_and(|op| is_gate(op.kind));
            if saturates && fault.cause == Cause::Overflow {
                return None;
            }
            let measured = flow.measure(suspect.0).map_or(suspect.1, |measure| measure.error().min(1.0));
            (fault.error >= EXPLAINED * measured).then_some((suspect.0, fault))
        };
        let found = suspects.iter().find_map(explains);
        let compressed = || suspects.iter().find_map(|&(suspect, _)| self.compression(suspect));
        Ok(found.or_else(compressed).unwrap_or_else(|| (culprit, self.plain_fault(culprit))))
    }

    /// A product that the engine computes well from its weights, where those are not the model's own.
    fn compression(&self, value: ValueId) -> Option<(ValueId, Fault)> {
        let weights = self.options.chosen_weights();
        self.flow.function.constant(self.flow.maker(value)?.arg("weight")?)?;
        let detail = format!("its weights have been rounded to {weights}");
        [Weights::Int8, Weights::Int4]
            .contains(&weights)
            .then_some((value, Fault { cause: Cause::Compression, error: 0.0, detail }))
    }

    /// What the CPU's values alone say of an op that the simulator computes well enough.
    fn plain_fault(&self, value: ValueId) -> Fault {
        let flow = &self.flow;
        let is_infinite = |id| {
            flow.function.constant(id).is_some_and(|weight| weight.to_f32().iter().any(|x| x.is_infinite()))
        };
        let on_engine = |id| flow.peak(id) * flow.seen.scales.get(self.identifier(id)).unwrap_or(&1.0);
        let is_tiny = |id| on_engine(id) > 0.0 && on_engine(id) < f16::MIN_POSITIVE.into();
        let infinite_weight =
            flow.operands(value).find(|&operand| flow.peak(value).is_infinite() && is_infinite(operand));
        if let Some(weight) = infinite_weight {
            let name = self.identifier(weight);
            Fault::total(
                Cause::Overflow,
                format!("its constant `{name}` is infinite, as fp16 ends at {}", f16::MAX),
            )
        } else if on_engine(value) > f16::MAX.into()
            || flow.badness(value).is_infinite()
            || flow.seen.is_cut_short()
        {
            Fault::overflow(flow.peak(value))
        } else if flow.operands(value).chain([value]).any(is_tiny) {
            Fault::total(
                Cause::Underflow,
                format!("it has values below {:.1e}, where fp16 loses digits", f16::MIN_POSITIVE),
            )
        } else {
            let detail = match flow.worst_of(&flow.sources(value).measured) {
                Some(source) => {
                    format!(
                        "it takes over an error of {} from `{}`",
                        percent(flow.badness(source)),
                        self.name(source)
                    )
                }
                None => "it magnifies the rounding of its operands to fp16".into(),
            };
            Fault { cause: Cause::Rounding, error: 0.0, detail }
        }
    }

    fn name(&self, value: ValueId) -> String {
        self.source.port_name(self.flow.name(value)).into()
    }

    pub fn divergence(
        &self,
        value: ValueId,
        Fault { cause, detail, .. }: Fault,
        is_stored: bool,
    ) -> Divergence {
        let measure = self.flow.measure(value).filter(|measure| measure.error().is_finite());
        let message = match measure {
            Some(measure)
                if !matches!(cause, Cause::Overflow | Cause::Unexplained | Cause::NothingCompared) =>
            {
                format!("it {}: {detail}", measure.describe())
            }
            _ => detail,
        };
        Divergence {
            name: self.name(value),
            op: self.flow.kind(value).into(),
            line: self.flow.maker(value).and_then(|op| op.origin.line),
            cause,
            message,
            fix: self.options.settings().spelt(cause.fix(self.options, is_stored)),
        }
    }

    fn accuracy(&self, value: ValueId, measure: &Measure) -> LayerAccuracy {
        let load = self.findings.loads.get(self.identifier(value)).copied().unwrap_or(0.0);
        let scale = self.flow.seen.scales.get(self.identifier(value)).copied().unwrap_or(1.0);
        LayerAccuracy {
            name: self.name(value),
            op: self.flow.kind(value).into(),
            error: measure.error(),
            largest: measure.largest(),
            headroom: load.max(scale * measure.largest() / f64::from(f16::MAX)).recip(),
            cause: None,
        }
    }

    pub fn layers(&self, culprit: Option<&(ValueId, Fault)>) -> Vec<LayerAccuracy> {
        let layer = |value| {
            let cause = culprit.filter(|(culprit, _)| *culprit == value).map(|(_, fault)| fault.cause);
            Some(LayerAccuracy {
                cause,
                ..self.accuracy(value, self.flow.seen.layers.get(self.identifier(value))?)
            })
        };
        self.flow.results().filter_map(layer).collect()
    }

    pub fn outputs(&self, outputs: &Measures) -> Vec<LayerAccuracy> {
        let output = |&value: &ValueId| {
            let name = self.identifier(value);
            Some(LayerAccuracy {
                name: self.source.port_name(name).into(),
                ..self.accuracy(value, outputs.get(name)?)
            })
        };
        self.flow.function.body.outputs.iter().filter_map(output).collect()
    }
}
