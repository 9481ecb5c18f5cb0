//! Decides where each op runs.
//!
//! An op is on the engine unless there is a reason against it. A cache lies either in a surface or in the host's
//! memory, so all the ops that use it are on one side, in every entry of a plan.

use std::collections::{BTreeMap, HashMap, HashSet};

use anekit_mil::ops::Call;
use anekit_mil::ops::transformer::recurrence::is_recurrence;
use anekit_mil::{Function, Op, OpKind, ValueId};

use super::{PlanOptions, in_fp32};
use crate::lower::{self, Analysis, Reason};
use crate::{estimate, rules};

const TOO_LITTLE: &str = "too little work to repay a dispatch";
/// An op is light if it takes the host less than this share of a dispatch.
const LIGHT: f64 = 0.1;

/// The states that the host keeps, by name, each with the reason.
pub type HostStates = HashMap<String, Reason>;

pub struct Placement<'a> {
    pub function: &'a Function,
    pub options: &'a PlanOptions,
    /// Every computation but the compressed weights and the writes to caches that an attention does in place.
    /// Those go wherever they are read.
    pub ops: Vec<&'a Op>,
    /// For each op, why it is on the host, if it is.
    pub reasons: Vec<Option<Reason>>,
    /// For each op, what it and its writes read.
    operands: Vec<Vec<ValueId>>,
}

impl<'a> Placement<'a> {
    /// `host_states` are those that other entries keep on the host.
    pub fn new(
        function: &'a Function,
        analysis: &mut Analysis<'a>,
        options: &'a PlanOptions,
        host_states: &HostStates,
    ) -> Self {
        let is_weight = |op: &Op| op.results.first().is_some_and(|&result| analysis.is_baked(result));
        let ops: Vec<_> =
            function.computations().filter(|op| !is_weight(op) && !analysis.writes.contains(op)).collect();
        let operands = ops.iter().map(|op| analysis.writes.operands(op)).collect();
        let mut placement = Self { function, options, ops, reasons: Vec::new(), operands };

        let mut counts = HashSet::new();
        let in_fp32 = in_fp32::reasons(function, options);
        for (index, &op) in placement.ops.iter().enumerate() {
            let mut reason = placement
                .veto(op, analysis)
                .or_else(|| placement.state_obstacle(index, analysis, host_states))
                .or_else(|| lower::obstacle(analysis, op))
                .or_else(|| Some((*in_fp32.get(op.results.first()?)?).into()));
            if !options.force_engine && is_on_counts(&Call::new(function, op), analysis, &counts) {
                counts.extend(&op.results);
                reason.get_or_insert_with(|| {
                    "it works on integers, which fp16 holds exactly only up to 2048".into()
                });
            }
            placement.reasons.push(reason);
        }
        placement
    }

    /// A veto on a write is one on the attention that does it.
    fn veto(&self, op: &Op, analysis: &Analysis) -> Option<Reason> {
        let mut ops = std::iter::once(op).chain(writes_of(op, analysis));
        let by_data =
            |op: &Op| self.options.scales.as_ref()?.host_reason(&self.function[*op.results.first()?].name);
        let by_caller = |op: &Op| self.options.vetoes.iter().find_map(|veto| veto(self.function, op));
        ops.find_map(|op| by_data(op).cloned().or_else(|| by_caller(op))).map(Reason::from)
    }

    fn state_obstacle(&self, index: usize, analysis: &Analysis, host_states: &HostStates) -> Option<Reason> {
        let op = self.ops[index];
        let is_unkept = |operand: ValueId| {
            self.function[operand].ty.is_state() && !analysis.whole_states.contains(&operand)
        };
        if !is_recurrence(op) && op.operands().any(is_unkept) {
            return Some(
                rules::broken("R-STATE", "the engine only keeps a cache that one attention writes and reads")
                    .into(),
            );
        }
        self.host_state_reason(index, host_states)
    }

    fn host_state_reason(&self, index: usize, host_states: &HostStates) -> Option<Reason> {
        self.states(index).find_map(|state| host_states.get(state)).cloned()
    }

    /// Moves to the host the attentions that share a cache with one that is there.
    pub fn keep_caches_whole(&mut self) {
        let mut host_states = HostStates::new();
        loop {
            let known = host_states.len();
            self.note_host_states(&mut host_states);
            if host_states.len() == known {
                return;
            }
            for index in 0..self.ops.len() {
                if self.reasons[index].is_none() {
                    self.reasons[index] = self.host_state_reason(index, &host_states);
                }
            }
        }
    }

    /// The names of the states that an op uses.
    fn states(&self, index: usize) -> impl Iterator<Item = &'a String> {
        let function = self.function;
        let values = self.operands[index].iter().map(move |&operand| &function[operand]);
        values.filter(|value| value.ty.is_state()).map(|value| &value.name)
    }

    /// Adds the states of the ops that are on the host.
    pub fn note_host_states(&self, host_states: &mut HostStates) {
        for (index, reason) in self.reasons.iter().enumerate() {
            let Some(reason) = reason else { continue };
            for state in self.states(index) {
                host_states.entry(state.clone()).or_insert_with(|| reason.clone());
            }
        }
    }

    /// Moves to the host the ops whose first results have these names.
    pub fn refuse(&mut self, mut reasons: HashMap<String, Reason>) {
        for (op, known) in self.ops.iter().zip(&mut self.reasons) {
            if let Some(&result) = op.results.first()
                && let Some(reason) = reasons.remove(&self.function[result].name)
            {
                known.get_or_insert(reason);
            }
        }
    }

    /// Puts each op in the earliest stage that has its operands. The even stages are the host's, and the odd ones
    /// the engine's.
    pub fn stages(&self) -> Vec<Vec<usize>> {
        let mut ready = vec![0; self.function.values.len()];
        let mut stages: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for (index, op) in self.ops.iter().enumerate() {
            let operands = &self.operands[index];
            let mut stage = operands.iter().map(|operand| ready[operand.0]).max().unwrap_or(0);
            // Hoisting part of the backward pass would tear its layers apart, and they could share no program.
            if self.options.training
                && let Some((&latest, _)) = stages.last_key_value()
            {
                stage = stage.max(latest);
            }
            let is_host_stage = stage.is_multiple_of(2);
            if is_host_stage != self.reasons[index].is_some() {
                stage += 1;
            }
            // The ops that use one state keep their order.
            let states = operands.iter().filter(|&&operand| self.function[operand].ty.is_state());
            for value in op.results.iter().chain(states) {
                ready[value.0] = stage;
            }
            stages.entry(stage).or_default().push(index);
        }
        stages.into_values().collect()
    }

    /// The ops of a stage with the reason for each, if it is the host's. The writes to caches are among them.
    pub fn host_ops(&self, stage: &[usize], analysis: &Analysis<'a>) -> Option<(Vec<&'a Op>, Vec<Reason>)> {
        let mut ops = Vec::new();
        let mut reasons = Vec::new();
        let mut written = HashSet::new();
        for &index in stage {
            let reason = self.reasons[index].as_ref()?;
            let writes = writes_of(self.ops[index], analysis);
            ops.extend(writes.into_iter().filter(|write| written.insert(write.results[0])));
            ops.push(self.ops[index]);
            reasons.resize(ops.len(), reason.clone());
        }
        Some((ops, reasons))
    }

    /// Moves to the host the light ops between the inputs and its own, such as the making of a mask. On the engine they
    /// would cut a program in two.
    pub fn drop_preludes(&mut self) {
        let function = self.function;
        let mut late: HashSet<ValueId> = HashSet::new();
        for (op, operands) in self.ops.iter().zip(&self.operands) {
            let is_light = Call::new(function, op).macs() == 0
                && estimate::host_ms(function, &[op]) < LIGHT * estimate::dispatch_ms(self.options.chip);
            if !is_light || operands.iter().any(|id| late.contains(id) || function[*id].ty.is_state()) {
                late.extend(&op.results);
            }
        }
        let mut feeds_host = HashSet::new();
        for (index, op) in self.ops.iter().enumerate().rev() {
            if op.results.iter().any(|result| late.contains(result)) {
                continue;
            }
            if op.results.iter().any(|result| feeds_host.contains(result)) {
                self.reasons[index].get_or_insert_with(|| TOO_LITTLE.into());
            }
            if self.reasons[index].is_some() {
                feeds_host.extend(op.operands());
            }
        }
    }

    /// Moves to the host each stage of the engine's that costs more to dispatch than it saves.
    pub fn drop_islands(&mut self, analysis: &Analysis) {
        let stages = self.stages();
        if stages.len() <= 1 {
            return;
        }
        let all_macs = super::macs(self.function, self.ops.iter().copied());
        let last_readers = self.last_readers(&stages);
        // The layers of a trainer or of a language model stay where they are, however small.
        let keeps_products = self.options.training || self.function.states().next().is_some();
        for (place, members) in stages.iter().enumerate() {
            let ops: Vec<_> = members.iter().map(|&index| self.ops[index]).collect();
            let macs = super::macs(self.function, ops.iter().copied());
            // So does a model's main work, unless the host has work on both sides of it.
            let is_main = 2 * macs > all_macs && (place == 0 || place + 1 == stages.len());
            if self.reasons[members[0]].is_some() || is_main || (keeps_products && macs > 0) {
                continue;
            }
            let is_read_later = |value: &ValueId| last_readers.get(value).is_some_and(|&last| last > place);
            let chip = self.options.chip;
            let on_engine = estimate::dispatch_ms(chip)
                + estimate::copy_ms(self.port_bytes(&ops, analysis, is_read_later), chip)
                + estimate::engine_ms(self.function, &ops, chip);
            if on_engine > estimate::host_ms(self.function, &ops) {
                for &index in members {
                    self.reasons[index] = Some(TOO_LITTLE.into());
                }
            }
        }
    }

    /// The last stage that reads each value. The caller reads the outputs after them all.
    fn last_readers(&self, stages: &[Vec<usize>]) -> HashMap<ValueId, usize> {
        let mut last_readers = HashMap::new();
        for (place, members) in stages.iter().enumerate() {
            let read = members.iter().flat_map(|&index| &self.operands[index]);
            last_readers.extend(read.map(|&value| (value, place)));
        }
        last_readers.extend(self.function.body.outputs.iter().map(|&output| (output, stages.len())));
        last_readers
    }

    /// The bytes that would enter and leave a program of these ops.
    fn port_bytes(
        &self,
        ops: &[&Op],
        analysis: &Analysis,
        is_read_later: impl Fn(&ValueId) -> bool,
    ) -> usize {
        let made: HashSet<_> = ops.iter().flat_map(|op| &op.results).copied().collect();
        let read = ops.iter().flat_map(|op| op.operands());
        let inputs = read.filter(|&value| !made.contains(&value) && !analysis.is_baked(value));
        let outputs = made.iter().copied().filter(is_read_later);
        let ports: HashSet<_> = inputs.chain(outputs).collect();
        ports.iter().map(|&port| 2 * self.function.ty(port).count()).sum()
    }
}

/// The writes to caches that an op does in place.
fn writes_of<'a>(op: &Op, analysis: &Analysis<'a>) -> Vec<&'a Op> {
    let written = op.operands().filter(|&operand| analysis.writes.get(operand).is_some());
    written.filter_map(|operand| analysis.producer(operand)).collect()
}

/// Whether an op makes floats from integers, or does light work on nothing but such floats: positions, lengths, masks.
fn is_on_counts(call: &Call, analysis: &Analysis, counts: &HashSet<ValueId>) -> bool {
    let function = call.function;
    let varying: Vec<_> =
        call.op.operands().filter(|&operand| function[operand].constant.is_none()).collect();
    if call.op.kind == OpKind::Cast {
        let is_wide_integer = |value: ValueId| {
            function[value].ty.tensor().is_some_and(|ty| ty.dtype.is_integer() && ty.dtype.bits() > 8)
        };
        return varying.iter().all(|&value| is_wide_integer(value) || counts.contains(&value));
    }
    let reads_only_counts = !varying.is_empty()
        && varying.iter().all(|&value| counts.contains(&value) || analysis.is_baked(value));
    reads_only_counts
        && call.op.results.first().is_some_and(|&result| call.macs() <= function.ty(result).count())
}
