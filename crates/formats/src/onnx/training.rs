//! Translating a file that was exported to be trained. Its random numbers become inputs, which a trainer fills, so
//! that one function serves every step.

use std::cell::Cell;
use std::path::Path;

use anekit_mil::{Function, Result, Tensor, bail};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::{StandardNormal, StandardUniform};

use super::{File, Model, Port, ops};

/// A kind of random numbers.
#[derive(Clone, Copy, Debug)]
pub enum Noise {
    /// From 0 to 1.
    Uniform,
    Normal,
    /// 0 at this rate, and otherwise the factor that makes up for it.
    Dropout(f32),
}

impl Noise {
    /// The numbers depend on nothing but `key`.
    pub fn draw(self, key: [u64; 4], shape: &[usize]) -> Tensor {
        let key = key.map(u64::to_le_bytes);
        let mut generator =
            ChaCha8Rng::from_seed(key.as_flattened().try_into().expect("four words are 32 bytes"));
        let mut number = || match self {
            Self::Uniform => generator.sample(StandardUniform),
            Self::Normal => generator.sample(StandardNormal),
            Self::Dropout(rate) if generator.random::<f32>() < rate => 0.0,
            Self::Dropout(rate) => (1.0 - rate).recip(),
        };
        Tensor::new(shape, (0..shape.iter().product()).map(|_| number()).collect::<Vec<f32>>())
    }
}

pub struct Trainable {
    /// It takes the file's inputs and then the noise. It gives the file's outputs and then the values that
    /// `anekit.Detach` has cut off from gradients.
    pub function: Function,
    pub inputs: Vec<Port>,
    pub noise: Vec<Noise>,
}

impl Trainable {
    /// The file must have fixed shapes.
    pub fn open(path: &Path) -> Result<Self> {
        let model = Model::new(File { draws: false, ..File::open(path)? })?;
        let shapes = model.complete_shapes(&vec![None; model.inputs.len()])?;
        let emitter = model.whole.emitter().for_training();
        let position = Cell::new(0);
        let walked = model.whole.walk(&emitter, &shapes, &[], &position);
        if walked.is_err() && (emitter.needs_stages() || emitter.lacked_data()) {
            bail!(
                "a size or a branch depends on the data at the op {}, and training needs fixed shapes; \
                 instead of `x[mask]`, multiply by the mask or use `where`",
                model.whole.all_nodes().nth(position.get()).map(ops::full_name).unwrap_or_default()
            );
        }
        walked?;
        let (function, noise) = emitter.finish_training();
        Ok(Self { function, inputs: model.inputs, noise })
    }
}
