//! LoRA: a linear layer gains the product of two thin matrices, which are inputs of the graph.

use std::collections::BTreeSet;

use anekit_mil::{OpKind, Result, ValueId, args};

use super::{Layers, Linear, ParameterInput, Part, Shape};

/// PEFT starts each tensor's name with this.
const PREFIX: &str = "base_model.model.";
/// The endings of the matrix that narrows a layer's input to the rank, and of the one that widens it.
pub const NARROW: &str = ".lora_A.weight";
pub const WIDEN: &str = ".lora_B.weight";

/// Which linear layers gain a product of low rank.
pub enum LowRank {
    /// All those in the blocks. The graph scales the product.
    New { rank: usize, scale: f32 },
    /// Those with these paths. The scale is in the values, so that the graph does not depend on it.
    Saved { rank: usize, layers: BTreeSet<String> },
}

pub fn tensor_name(layer: &str, ending: &str) -> String {
    format!("{PREFIX}{layer}{ending}")
}

pub fn layer_of(tensor: &str) -> Option<&str> {
    let name = tensor.strip_prefix(PREFIX)?;
    name.strip_suffix(NARROW).or(name.strip_suffix(WIDEN))
}

impl Layers<'_> {
    /// What an adapter adds to the linear layer at `path`, if it covers that layer.
    pub(super) fn low_rank_update(
        &mut self,
        path: &str,
        x: ValueId,
        linear: Linear,
    ) -> Result<Option<ValueId>> {
        let is_in_block = self.builder.origin.layer.is_some();
        let (path, rank, scale) = match &self.parameters.low_rank {
            Some(LowRank::New { rank, scale }) if is_in_block => (path.into(), *rank, Some(*scale)),
            Some(LowRank::Saved { rank, layers }) => {
                let mut spellings = std::iter::once(path.into()).chain(self.parameters.other_spellings(path));
                let Some(saved) = spellings.find(|spelling| layers.contains(spelling)) else {
                    return Ok(None);
                };
                (saved, *rank, None)
            }
            _ => return Ok(None),
        };
        let narrow = self.thin_product(tensor_name(&path, NARROW), x, rank, Part::WHOLE)?;
        let mut update = self.thin_product(tensor_name(&path, WIDEN), narrow, linear.outputs, linear.part)?;
        if let Some(scale) = scale {
            update = self.op(OpKind::Mul, args![x = update, y = scale])?;
        }
        Ok(Some(update))
    }

    fn thin_product(&mut self, tensor: String, x: ValueId, outputs: usize, part: Part) -> Result<ValueId> {
        let shape = Shape::matrix(outputs, self.builder.ty(x).width());
        let weight = self.input(ParameterInput { tensor, shape, part })?;
        self.op(OpKind::Linear, args![x = x, weight = weight])
    }
}
