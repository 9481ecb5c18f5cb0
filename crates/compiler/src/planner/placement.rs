//! Decides where each op runs.

use std::collections::{BTreeMap, HashMap, HashSet};

use anekit_mil::ops::Call;
use anekit_mil::{Function, Op, OpKind, Result, ValueId, bail};

use super::PlanOptions;
use crate::estimate;
use crate::lower::{self, Analysis};

pub struct Placement<'a> {
    pub function: &'a Function,
    pub options: &'a PlanOptions,
    /// Every computation but the compressed weights, which go wherever they are read.
    pub ops: Vec<&'a Op>,
    /// For each op, why it is on the host, if it is.
    pub reasons: Vec<Option<String>>,
}

impl<'a> Placement<'a> {
    pub fn new(
        function: &'a Function,
        analysis: &mut Analysis<'a>,
        options: &'a PlanOptions,
    ) -> Result<Self> {
        let is_weight = |op: &Op| op.results.first().is_some_and(|&result| analysis.is_baked(result));
        let ops: Vec<_> = function.computations().filter(|op| !is_weight(op)).collect();
        let mut placement = Self { function, options, reasons: vec![None; ops.len()], ops };
        let mut counts = HashSet::new();
        for (index, op) in placement.ops.clone().into_iter().enumerate() {
            let vetoed = options.vetoes.iter().find_map(|veto| veto(function, op));
            let mut reason = vetoed.or_else(|| lower::obstacle(analysis, op));
            if !options.force_engine && is_on_counts(&Call::new(function, op), analysis, &counts) {
                counts.extend(&op.results);
                reason.get_or_insert_with(|| {
                    "it works on integers, which fp16 holds exactly only up to 2048".into()
                });
            }
            reason.map_or(Ok(()), |reason| placement.keep_on_host(index, reason))?;
        }
        Ok(placement)
    }

    fn keep_on_host(&mut self, index: usize, reason: String) -> Result<()> {
        let op = self.ops[index];
        if self.uses_state(op) {
            bail!(
                "{} cannot run on an {}: {reason}; use a smaller --context or --device cpu",
                self.function.describe(op),
                self.options.chip
            );
        }
        self.reasons[index].get_or_insert(reason);
        Ok(())
    }

    /// Moves to the host the ops whose first results have these names.
    pub fn refuse(&mut self, mut reasons: HashMap<String, String>) -> Result<()> {
        for index in 0..self.ops.len() {
            let name = self.ops[index].results.first().map(|&result| &self.function[result].name);
            name.and_then(|name| reasons.remove(name))
                .map_or(Ok(()), |reason| self.keep_on_host(index, reason))?;
        }
        Ok(())
    }

    fn uses_state(&self, op: &Op) -> bool {
        op.operands().any(|operand| self.function[operand].ty.is_state())
    }

    /// Puts each op in the earliest stage that has its operands. Stages alternate between host and engine.
    pub fn stages(&self) -> Vec<Vec<usize>> {
        let mut ready = vec![0; self.function.values.len()];
        let mut stages: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for (index, op) in self.ops.iter().enumerate() {
            let earliest = op.operands().map(|operand| ready[operand.0]).max().unwrap_or(0);
            // Hoisting part of the backward pass would tear its layers apart, and they could share no program.
            let latest = stages.keys().copied().next_back().filter(|_| self.options.training);
            let earliest = earliest.max(latest.unwrap_or(0));
            let stage = earliest + usize::from((earliest % 2 == 0) != self.reasons[index].is_some());
            op.results.iter().for_each(|result| ready[result.0] = stage);
            stages.entry(stage).or_default().push(index);
        }
        stages.into_values().collect()
    }

    /// Moves to the host each stage of the engine's that costs more to dispatch than it saves. A model's main work
    /// stays however small it is, unless the host has work on both sides of it.
    pub fn drop_islands(&mut self, analysis: &Analysis) {
        let (stages, function) = (self.stages(), self.function);
        let all_macs = super::macs(function, self.ops.iter().copied());
        let mut last_readers: HashMap<_, _> = HashMap::new();
        for (place, members) in stages.iter().enumerate() {
            last_readers.extend(
                members.iter().flat_map(|&index| self.ops[index].operands()).map(|value| (value, place)),
            );
        }
        last_readers.extend(function.body.outputs.iter().map(|&output| (output, stages.len())));
        for (place, members) in stages.iter().enumerate().filter(|_| stages.len() > 1) {
            let ops: Vec<_> = members.iter().map(|&index| self.ops[index]).collect();
            let macs = super::macs(function, ops.iter().copied());
            let is_main = 2 * macs > all_macs && (place == 0 || place + 1 == stages.len());
            let is_needed = (self.options.training && macs > 0) || ops.iter().any(|op| self.uses_state(op));
            if self.reasons[members[0]].is_some() || is_main || is_needed {
                continue;
            }
            let made: HashSet<_> = ops.iter().flat_map(|op| &op.results).copied().collect();
            let read = ops
                .iter()
                .flat_map(|op| op.operands())
                .filter(|value| !made.contains(value) && !analysis.is_baked(*value));
            let returned = made
                .iter()
                .copied()
                .filter(|value| last_readers.get(value).is_some_and(|&last| last > place));
            let ports: HashSet<_> = read.chain(returned).collect();
            let (chip, bytes) =
                (self.options.chip, ports.iter().map(|&port| 2 * function.ty(port).count()).sum::<usize>());
            let on_engine = estimate::dispatch_ms(chip)
                + estimate::copy_ms(bytes, chip)
                + estimate::engine_ms(function, &ops, chip);
            if on_engine > estimate::host_ms(function, &ops) {
                members.iter().for_each(|&index| {
                    self.reasons[index] = Some("too little work to repay a dispatch".into())
                });
            }
        }
    }
}

/// Whether an op makes floats from integers, or does light work on nothing but such floats: positions, lengths, masks.
fn is_on_counts(call: &Call, analysis: &Analysis, counts: &HashSet<ValueId>) -> bool {
    let is_wide_integer = |value| {
        call.function[value].ty.tensor().is_some_and(|ty| ty.dtype.is_integer() && ty.dtype.bits() > 8)
    };
    let mut varying =
        call.op.operands().filter(|&operand| call.function[operand].constant.is_none()).peekable();
    match call.op.kind {
        OpKind::Cast => varying.all(|value| is_wide_integer(value) || counts.contains(&value)),
        _ => {
            varying.peek().is_some()
                && varying.all(|value| counts.contains(&value) || analysis.is_baked(value))
                && call
                    .op
                    .results
                    .first()
                    .is_some_and(|&result| call.macs() <= call.function.ty(result).count())
        }
    }
}
