//! LoRA: a linear layer gains the product of two thin matrices, which are inputs of the graph.

use std::collections::BTreeSet;

use anekit_mil::{OpKind, Result, ValueId, args};

use super::{Layers, Linear, ParameterInput, Part, Shape};

/// PEFT starts each tensor's name with this.
pub const PREFIX: &str = "base_model.model.";
/// The endings of the matrix that narrows a layer's input to the rank, and of the one that widens it.
pub const NARROW: &str = ".lora_A.weight";
pub const WIDEN: &str = ".lora_B.weight";

/// A new adapter on every linear layer inside the blocks. Its product is scaled by `alpha / rank`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lora {
    pub rank: usize,
    pub alpha: f32,
}

/// The same, with the further choices that PEFT has.
#[derive(Clone, Debug, PartialEq)]
pub struct LoraConfig {
    pub rank: usize,
    pub alpha: f32,
    /// The product is scaled by alpha over the square root of the rank, and not over the rank.
    pub is_rank_stabilised: bool,
    /// The ends of the layers' paths, unless it covers all.
    pub modules: Option<BTreeSet<String>>,
    /// The numbers of the blocks, unless it covers all.
    pub layers: Option<BTreeSet<usize>>,
}

impl From<Lora> for LoraConfig {
    fn from(Lora { rank, alpha }: Lora) -> Self {
        Self { rank, alpha, is_rank_stabilised: false, modules: None, layers: None }
    }
}

impl LoraConfig {
    pub fn scale(&self) -> f32 {
        let rank = self.rank as f32;
        self.alpha / if self.is_rank_stabilised { rank.sqrt() } else { rank }
    }

    fn covers(&self, block: usize, path: &str) -> bool {
        let is_named = |modules: &BTreeSet<String>| modules.iter().any(|module| is_module(path, module));
        self.layers.as_ref().is_none_or(|layers| layers.contains(&block))
            && self.modules.as_ref().is_none_or(is_named)
    }
}

/// Whether `module` names the layer at `path`, as one of PEFT's `target_modules` would.
pub fn is_module(path: &str, module: &str) -> bool {
    path.strip_suffix(module).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

/// Which linear layers gain a product of low rank.
pub enum LowRank {
    /// Those that it covers. The graph scales the product.
    New(LoraConfig),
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
        let block = self.builder.origin.layer;
        let (path, rank, scale) = match &self.parameters.low_rank {
            Some(LowRank::New(lora)) if block.is_some_and(|block| lora.covers(block, path)) => {
                (path.into(), lora.rank, Some(lora.scale()))
            }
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
