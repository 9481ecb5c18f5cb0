//! A trained tensor's fp32 master copy and its optimiser moments.

use std::sync::Arc;

use anekit_cpu::{AdamW, Floats, Threads};
use anekit_mil::{Bytes, DType, Tensor, TensorType};

use super::gradient::Gradient;

/// Numbers that tensors can view without a copy, and that are updated in place once none does.
#[derive(Clone)]
struct Shared(Arc<Floats>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0[..])
    }
}

pub struct Parameter {
    pub name: String,
    pub ty: TensorType,
    /// In the order of [`Parameter::PARTS`].
    parts: [Shared; 3],
}

impl Parameter {
    pub const PARTS: [&str; 3] = ["weight", "first_moment", "second_moment"];

    pub fn new(name: String, value: &Tensor) -> Self {
        let mut parts = Self::PARTS.map(|_| Floats::zeros(value.count()));
        value.read_f32(0, &mut parts[0]);
        Self {
            name,
            ty: TensorType::new(DType::Fp32, value.shape()),
            parts: parts.map(|part| Shared(Arc::new(part))),
        }
    }

    pub fn part(&self, index: usize) -> Tensor {
        Tensor::from_bytes(self.ty.clone(), Bytes::new(self.parts[index].clone()))
            .expect("every part has the parameter's shape")
    }

    pub fn value(&self) -> Tensor {
        self.part(0)
    }

    pub fn set_part(&mut self, index: usize, value: &Tensor) {
        value.read_f32(0, &mut Arc::make_mut(&mut self.parts[index].0)[..]);
    }

    pub fn update(&mut self, threads: &Threads, mut step: AdamW, gradient: &Gradient) {
        if self.ty.rank() < 2 {
            step.weight_decay = 0.0;
        }
        let [weights, means, squares] = self.parts.each_mut().map(|part| &mut Arc::make_mut(&mut part.0)[..]);
        for (first, run) in gradient.runs() {
            let part = first..first + run.len();
            let moments = [&mut means[part.clone()], &mut squares[part.clone()]];
            step.apply(threads, &mut weights[part], moments, run);
        }
    }
}
