//! The inputs that are neither data nor trained: noise, such as dropout's, and buffers, such as running statistics.

use anekit_formats::onnx::Noise;
use anekit_mil::{Function, Tensor, TensorType};

use crate::graph::NamedParameter;

/// A loss, and what a trainer must know of its inputs.
pub struct Objective {
    /// Its last inputs are the noise and then the buffers. It gives the loss, then the next value of each buffer,
    /// then any values that pass no gradient back.
    pub function: Function,
    pub parameters: Vec<NamedParameter>,
    pub noise: Vec<Noise>,
    /// Each with its first value.
    pub buffers: Vec<(String, Tensor)>,
    /// Tells this model's checkpoints from another's.
    pub fingerprint: u32,
}

impl Objective {
    pub fn plain(function: Function, parameters: Vec<NamedParameter>) -> Self {
        Self { function, parameters, noise: Vec::new(), buffers: Vec::new(), fingerprint: 0 }
    }
}

/// The kind and the type of each input of noise.
pub struct Draws(Vec<(Noise, TensorType)>);

impl Draws {
    /// Takes the last inputs off a function, one for each kind of noise.
    pub fn split_off(function: &mut Function, noise: &[Noise]) -> Self {
        let inputs = function.body.inputs.split_off(function.body.inputs.len() - noise.len());
        Self(noise.iter().zip(inputs).map(|(&noise, input)| (noise, function.ty(input).clone())).collect())
    }

    /// Nothing is carried from one step to the next, so a resumed run draws what an unbroken one would.
    pub fn for_step(&self, seed: u64, step: usize, batch: usize) -> Vec<Tensor> {
        let draw = |(place, (noise, ty)): (usize, &(Noise, TensorType))| {
            noise.draw([seed, step as u64, batch as u64, place as u64], &ty.shape).cast(ty.dtype)
        };
        self.0.iter().enumerate().map(draw).collect()
    }

    /// As [`Self::for_step`], but nothing is dropped.
    pub fn for_evaluation(&self, seed: u64, step: usize) -> Vec<Tensor> {
        let quiet = |(noise, ty): &(Noise, TensorType)| match noise {
            Noise::Dropout(_) => (Noise::Dropout(0.0), ty.clone()),
            _ => (*noise, ty.clone()),
        };
        Self(self.0.iter().map(quiet).collect()).for_step(seed, step, 0)
    }
}
