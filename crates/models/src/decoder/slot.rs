//! A parameter that enters the graph as an input, so that it can change without a compile.

use anekit_mil::{DType, TensorType};

use super::parameters::{Form, Part};

#[derive(Clone, PartialEq)]
pub struct Slot {
    /// The tensor's name in a checkpoint or an adapter.
    pub tensor: String,
    pub form: Form,
    pub part: Part,
}

impl Slot {
    /// The tensor's name, and after it the index of a part.
    pub fn name(&self) -> String {
        match self.part {
            Part::WHOLE => self.tensor.clone(),
            Part { index, .. } => format!("{}.{index}", self.tensor),
        }
    }

    pub fn input_name(&self) -> String {
        self.name().replace('.', "_")
    }

    pub fn ty(&self) -> TensorType {
        match self.form {
            Form::Vector { length } => TensorType::new(DType::Fp32, [length]),
            Form::Matrix { outputs, inputs, .. } => TensorType::new(DType::Fp32, [outputs, inputs]),
        }
    }
}
