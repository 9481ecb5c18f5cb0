//! What only a translation for training needs: inputs of noise, and values that pass no gradient back.

use anekit_mil::{DType, Function, OpKind, Result, TensorType, ValueId};

use super::Emitter;
use crate::onnx::Noise;
use crate::onnx::value::Value;

#[derive(Default)]
pub struct Training {
    noise: Vec<Noise>,
    detached: Vec<ValueId>,
}

impl Emitter {
    pub fn for_training(self) -> Self {
        self.state.borrow_mut().training = Some(Training::default());
        self
    }

    pub fn is_training(&self) -> bool {
        self.state.borrow().training.is_some()
    }

    /// Declares one more input, of fp32.
    pub fn noise(&self, noise: Noise, shape: &[usize]) -> Result<Value<'_>> {
        let input = {
            let state = &mut *self.state.borrow_mut();
            let input = state.add("noise", TensorType::new(DType::Fp32, shape));
            state.function.body.inputs.push(input);
            state.training.get_or_insert_default().noise.push(noise);
            input
        };
        // The rest of the emitter takes a late value to be an op's result.
        self.value(input).unary(OpKind::Identity)
    }

    pub fn detach<'a>(&self, x: Value<'a>) -> Result<Value<'a>> {
        if !self.is_training() || x.is_constant() {
            return Ok(x);
        }
        // Simplification would look through an `identity`, and so join the two sides again.
        let copy = x.max(x)?;
        self.state.borrow_mut().training.get_or_insert_default().detached.push(copy.id);
        Ok(copy)
    }

    pub fn finish_training(self) -> (Function, Vec<Noise>) {
        let mut state = self.state.into_inner();
        let Training { noise, detached } = state.training.unwrap_or_default();
        state.function.body.outputs.extend(detached);
        (state.function, noise)
    }
}
