//! The values that decide a shape or a branch, worked out from the inputs' data.

use std::collections::BTreeSet;

use anekit_mil::ops::{Call, Class};
use anekit_mil::{Context, Result, Setting, Tensor, ValueId, bail, invalid};

use super::{Emitter, MOST_STEPS, State};
use crate::onnx::part::DRAW;

/// The most elements of an input whose values may decide a shape or a branch.
const MOST_DECIDING_ELEMENTS: usize = 4096;

impl State {
    /// The positions of the ops, not yet evaluated, that a value is computed by, and the inputs that they read.
    fn ancestry(&self, value: ValueId) -> (BTreeSet<usize>, BTreeSet<usize>) {
        let mut ops = BTreeSet::new();
        let mut inputs = BTreeSet::new();
        let mut pending = vec![value];
        while let Some(value) = pending.pop() {
            match self.makers.get(&value) {
                None if value.0 < self.input_names.len() => _ = inputs.insert(value.0),
                Some(&maker) if self.known.get(value.0).is_none_or(Option::is_none) && ops.insert(maker) => {
                    pending.extend(self.function.body.ops[maker].operands());
                }
                _ => {}
            }
        }
        (ops, inputs)
    }

    fn large_input(&self, inputs: &BTreeSet<usize>) -> Option<usize> {
        inputs
            .iter()
            .copied()
            .find(|&input| self.function.ty(ValueId(input)).count() > MOST_DECIDING_ELEMENTS)
    }
}

impl Emitter {
    pub fn lacked_data(&self) -> bool {
        self.lacked_data.get()
    }

    pub fn needs_stages(&self) -> bool {
        self.needs_stages.get()
    }

    /// The data of an input, for which alone the translation then holds.
    pub fn deciding_input(&self, id: ValueId) -> Tensor {
        let state = &mut *self.state.borrow_mut();
        state.deciding.insert(id.0);
        state.known[id.0].clone().expect("a stage is translated with its data")
    }

    /// The seed, the number of the call, and a number that no other draw of this call has.
    pub fn next_draw(&self) -> Result<[u64; 3]> {
        let input = self.state.borrow().input_names.iter().position(|name| name == DRAW);
        let draw = self.known(ValueId(input.ok_or_else(|| invalid!("there is no seed to draw from"))?))?;
        let place = self.state.borrow().stage.unwrap_or(0) * MOST_STEPS + self.steps.get();
        Ok([draw.integer(0) as u64, draw.integer(1) as u64, place as u64])
    }

    /// Whether a value depends on no input that is too large to specialise on.
    pub fn is_knowable(&self, id: ValueId) -> bool {
        let state = self.state.borrow();
        self.works_out_anything || state.large_input(&state.ancestry(id).1).is_none()
    }

    /// The elements of a value that decides a shape or a branch. If they depend on inputs, they are worked out
    /// from the data, and the translation holds for that data only.
    pub fn known(&self, id: ValueId) -> Result<Tensor> {
        if let Some(constant) = self.constant_of(id) {
            return Ok(constant);
        }
        let state = &mut *self.state.borrow_mut();
        let (ops, inputs) = state.ancestry(id);
        let has_product = || ops.iter().any(|&op| state.function.body.ops[op].kind.is(Class::Product));
        let is_work = state.large_input(&inputs).is_some() || (!inputs.is_empty() && has_product());
        if is_work && !self.works_out_anything {
            self.needs_stages.set(true);
            bail!("a shape or a branch here depends on what the graph computes");
        }
        if let Some(&input) = inputs.iter().find(|&&input| state.known[input].is_none()) {
            self.lacked_data.set(true);
            bail!(
                "a shape or a branch here depends on the values of input `{}`; give them with {}",
                state.input_names[input],
                Setting::new("samples")
            );
        }
        state.deciding.extend(inputs);
        state.known.resize(state.function.values.len(), None);
        for op in ops.into_iter().map(|position| &state.function.body.ops[position]) {
            let call = Call::with_values(&state.function, op, &state.known);
            let results = call.evaluate().in_op(&state.function, op)?;
            for (result, tensor) in op.results.iter().zip(results) {
                state.known[result.0] = Some(tensor);
            }
        }
        Ok(state.known[id.0]
            .as_ref()
            .expect("its ops have just run")
            .cast(state.function.ty(id).dtype)
            .kept())
    }
}
