//! The embedding and the output head, which PEFT saves whole beside an adapter that covers either.
//!
//! When it loads such an adapter, the saved matrix takes the place of the model's own. Mostly the two are equal.

use anekit_mil::{Result, Setting, Tensor, ensure};

use super::config::Config;
use super::families::HEAD;
use crate::checkpoint::Checkpoint;
use crate::layers::lora::tensor_name;
use crate::layers::{Parameters, Part, Shape, read};

/// What follows a layer's path in an adapter, if the layer has LoRA matrices and if it has none.
const ENDINGS: [&str; 2] = [".base_layer.weight", ".weight"];

/// The matrices that a model has of its own, by their layers' paths.
#[derive(Clone)]
pub struct Tables {
    shape: Shape,
    own: Vec<(&'static str, Tensor)>,
}

/// The matrices of an adapter that differ from the model's own, by their layers' paths.
pub type Replacements = Vec<(&'static str, Tensor)>;

impl Tables {
    pub fn of(parameters: &mut Parameters, config: &Config) -> Result<Self> {
        let shape = Shape::matrix(config.vocabulary, config.hidden);
        let own = |layer| Ok((layer, parameters.get(&format!("{layer}.weight"), shape, Part::WHOLE)?));
        Ok(Self { shape, own: [config.names.embedding, HEAD].into_iter().map(own).collect::<Result<_>>()? })
    }

    pub fn replacements(&self, adapter: &mut Checkpoint) -> Result<Replacements> {
        let mut replacements = Vec::new();
        for (layer, own) in &self.own {
            let mut names = ENDINGS.iter().map(|ending| tensor_name(layer, ending));
            let Some(name) = names.find(|name| adapter.contains(name)) else { continue };
            let shape = adapter.shape(&name).unwrap_or_default();
            ensure!(
                shape == own.shape(),
                "the tensor `{name}` is {shape:?}, but the model's is {:?}; if the vocabulary was resized, merge \
                 the adapter with PEFT's `merge_and_unload` and give the result as {}",
                own.shape(),
                Setting::new("model")
            );
            let saved = read(adapter, &name, self.shape, Part::WHOLE)?;
            if !have_equal_values(&saved, own) {
                replacements.push((*layer, saved));
            }
        }
        Ok(replacements)
    }

    pub fn install(&self, replacements: &Replacements, parameters: &mut Parameters) {
        for (layer, matrix) in replacements {
            parameters.substitute(&format!("{layer}.weight"), self.shape, matrix.clone());
        }
    }
}

/// A model is often trained in a wider type than it is stored in. A row at a time, this takes no memory.
fn have_equal_values(first: &Tensor, second: &Tensor) -> bool {
    (0..first.shape()[0]).all(|row| first.narrow(0, row, 1).to_f32() == second.narrow(0, row, 1).to_f32())
}
