//! What an executable tells its listener of where and how calls run. Each thing is said once, and not for each call.

use std::mem::replace;

use anekit_mil::module::Purpose;
use anekit_mil::{Function, OpKind};

use super::Executable;
use crate::names::DEVICE_CPU;

#[derive(Default)]
pub struct Notes {
    /// How many ops on the host the last note told of.
    host_ops: Option<usize>,
    rare_shapes: bool,
    dropped_rounding: bool,
}

impl Executable {
    pub(super) fn note_rare_shapes(&mut self) {
        if !replace(&mut self.notes.rare_shapes, true) {
            self.target.settings().note(
                "using cpu for shapes that are rare, since each would cost a compile and padding is not known to be \
                 harmless; those that recur, or that the model is prepared for, go to the engine",
            );
        }
    }

    pub(super) fn note_dropped_rounding(&mut self, function: &Function) {
        let rounds = function.computations().any(|op| op.kind == OpKind::DynamicRound);
        if rounds && !replace(&mut self.notes.dropped_rounding, true) {
            self.target.settings().note(format_args!(
                "the engine keeps this model's int8 weights, but does not round its activations to 8 bits, so its \
                 answers are nearer those of the float model; {DEVICE_CPU} rounds them as the file says"
            ));
        }
    }

    /// Says so when a graph's plan has other ops on the host than the last one had.
    pub(super) fn note_host_ops(&mut self) {
        let entry = self.plan().and_then(|plan| plan.entries.first());
        let Some(ops) = entry.filter(|_| self.module.purpose == Purpose::Graph).map(|entry| &entry.host_ops)
        else {
            return;
        };
        let Some(first) = ops.first() else { return };
        if self.notes.host_ops != Some(ops.len()) {
            self.target.settings().note(format_args!(
                "ops on the host: {}, first {} `{}`, because {}; compile lists them all",
                ops.len(),
                first.op,
                first.name,
                first.reason
            ));
            self.notes.host_ops = Some(ops.len());
        }
    }
}
