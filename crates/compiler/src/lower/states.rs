//! States that one entry fills and another attends to, as an encoder's keys and values are.
//!
//! The program that fills one returns it into the session's own surface, and those that read it take that surface as
//! an input. So it never passes through the host.

use std::collections::HashSet;

use anekit_mil::ops::Call;
use anekit_mil::ops::transformer::Attention;
use anekit_mil::{Function, Op, OpKind, Result, ValueId, ensure};

use super::Lowerer;
use super::dispatch::no_such_op;
use super::matmul::Factor;
use super::storage::Storage;
use crate::plan::View;
use crate::rules::SUM_CEILING;

/// The states of one sequence that a function fills once or attends to, but not both: no surface is an input and an
/// output at the same time.
pub fn whole_states(function: &Function) -> HashSet<ValueId> {
    let is_whole = |&state: &ValueId| {
        let uses_it = |op: &&Op| op.operands().any(|operand| operand == state);
        let users: Vec<_> = function.computations().filter(uses_it).collect();
        let is_filled =
            matches!(users[..], [op] if op.kind == OpKind::CacheWrite && op.arg("slots").is_none());
        let is_read = users.iter().all(|op| op.kind == OpKind::Attention);
        matches!(function.ty(state).shape[..], [1, _, _]) && (is_filled || is_read)
    };
    function.states().filter(is_whole).collect()
}

impl Lowerer<'_, '_> {
    pub(super) fn fill_state(&mut self, call: &Call) -> Result<Storage> {
        if call.has("slots") {
            return Err(no_such_op(call.op.kind));
        }
        let slots = call.ty("x")?.rows();
        let columns = self.channels(call.id("x")?, slots)?;
        let unpadded = self.narrow(columns, 3, 0, slots)?;
        self.output(call.id("cache")?, View::State, unpadded)?;
        Ok(Storage::channels(slots, columns))
    }

    pub(super) fn attention_to_states(&mut self, call: &Call, attention: &Attention) -> Result<Storage> {
        let Attention { keys: slots, key_heads, head_size, .. } = *attention;
        let states = [call.id("key")?, call.id("value")?];
        ensure!(
            states.iter().all(|state| self.analysis.whole_states.contains(state)),
            "only one of its keys and its values is a state"
        );
        ensure!(attention.items() == 1, "several sequences attend to its states");
        ensure!(attention.value_size == head_size, "its states differ in width");
        ensure!(
            attention.window.is_none() && !call.has("mask") && !call.has("visible"),
            "it sees only a part of its states"
        );
        let [keys, values] = states.map(|state| {
            let port = self.input(state, View::State, [1, key_heads * head_size, 1, slots])?;
            self.reshape(port, [1, key_heads, head_size, slots])
        });
        let query = self.queries_by_key_head(call, attention)?;
        let scores = self.product(query, keys?, [false, false])?;
        let weights = self.softmax_along(scores, 3)?;

        // Spread over so many slots, unscaled weights would make products that the sum's step swallows.
        let Some(scale) = self.mixing_scale(states[1]) else {
            let (values, unscaling) =
                self.mixable(states[1], Factor { tensor: values?, is_transposed: true })?;
            let sums = self.product(weights, values.tensor, [false, true])?;
            let sums = unscaling.apply(self, sums, false)?;
            return self.join_heads(sums, 1.0, attention);
        };
        // With a fixed scale the weights can take it, and they are far fewer than the values.
        let scale = scale.max(0.5);
        self.note_ceiling(states[1], SUM_CEILING / scale.max(1.0));
        let weights = self.scale(weights, scale)?;
        let sums = self.product(weights, values?, [false, true])?;
        self.join_heads(sums, scale, attention)
    }
}
