//! The weights of a plan, each known once however many functions read it.

use std::collections::{HashMap, HashSet};

use anekit_mil::blob::{self, MODEL_PATH, WEIGHT_FILE};
use anekit_mil::{BlobRef, Bytes, DType, Literal, Program, Result, Tensor, TensorType, spool};

use crate::lower::{Kernels, Recipe};

/// Only attributes have been seen as tensors in a program's text.
pub fn belongs_in_file(tensor: &Tensor) -> bool {
    tensor.count() >= 64 || (tensor.ty().rank() > 0 && !matches!(tensor.dtype(), DType::Int32 | DType::Bool))
}

#[derive(Clone)]
enum Weight {
    Made(Tensor),
    ToMake(Box<Recipe>),
}

impl Weight {
    fn of(literal: &Literal, kernels: &Kernels) -> Option<Self> {
        match literal {
            Literal::Tensor(tensor) if belongs_in_file(tensor) && blob::can_hold(tensor.dtype()) => {
                Some(Self::Made(tensor.clone()))
            }
            _ => Some(Self::ToMake(Box::new(kernels.recipe(literal)?.clone()))),
        }
    }

    fn ty(&self) -> TensorType {
        match self {
            Self::Made(tensor) => tensor.ty().clone(),
            Self::ToMake(recipe) => recipe.ty(),
        }
    }

    fn make(&self) -> Tensor {
        match self {
            Self::Made(tensor) => tensor.clone(),
            Self::ToMake(recipe) => recipe.make(),
        }
    }

    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Made(one), Self::Made(other)) => one.identity() == other.identity(),
            (Self::ToMake(one), Self::ToMake(other)) => one.is(other),
            _ => false,
        }
    }

    /// Unequal weights part within a few bytes, so this is cheap. An outline's kernels may not be read at all.
    fn equals(&self, other: &Self, is_outline: bool) -> bool {
        match (self, other) {
            (Self::Made(one), Self::Made(other)) => one == other,
            (Self::ToMake(one), Self::ToMake(other)) => !is_outline && one.equals(other),
            _ => false,
        }
    }
}

/// A weight's place among a plan's.
pub type WeightId = u64;

pub struct Weights {
    all: Vec<Weight>,
    by_type: HashMap<TensorType, Vec<WeightId>>,
    is_outline: bool,
}

impl Weights {
    pub fn new(is_outline: bool) -> Self {
        Self { all: Vec::new(), by_type: HashMap::new(), is_outline }
    }

    fn get(&self, id: WeightId) -> &Weight {
        &self.all[id as usize]
    }

    /// Takes the weights out of a lowered function, and leaves blobs whose offsets are their ids. Gives those ids.
    ///
    /// A weight is one that is known already if it is equal to it, but two of one function stay two.
    pub fn adopt(&mut self, lowered: &mut Program, kernels: &Kernels) -> HashSet<WeightId> {
        let mut adopted: Vec<(Weight, WeightId)> = Vec::new();
        let mut ids = HashSet::new();
        for literal in blob::literals(lowered) {
            let Some(weight) = Weight::of(literal, kernels) else { continue };
            let ty = weight.ty();
            let repeated = adopted.iter().find(|(earlier, _)| earlier.is(&weight));
            let id = match repeated {
                Some(&(_, id)) => id,
                None => self.find(&weight, &ids).unwrap_or_else(|| self.add(weight.clone())),
            };
            if ids.insert(id) {
                adopted.push((weight, id));
            }
            *literal = Literal::Blob(BlobRef { ty, path: format!("{MODEL_PATH}{WEIGHT_FILE}"), offset: id });
        }
        ids
    }

    fn find(&self, weight: &Weight, taken: &HashSet<WeightId>) -> Option<WeightId> {
        let mut free = self.by_type.get(&weight.ty())?.iter().copied().filter(|id| !taken.contains(id));
        free.find(|&id| self.get(id).is(weight) || self.get(id).equals(weight, self.is_outline))
    }

    fn add(&mut self, weight: Weight) -> WeightId {
        let id = self.all.len() as WeightId;
        self.by_type.entry(weight.ty()).or_default().push(id);
        self.all.push(weight);
        id
    }

    pub fn bytes<'a>(&self, ids: impl Iterator<Item = &'a WeightId>) -> usize {
        ids.map(|&id| self.get(id).ty()).map(|ty| ty.dtype.bytes(ty.count())).sum()
    }

    /// Turns a program's ids into offsets in its weight file. Gives the weights in the order of that file.
    pub fn lay_out(&self, program: &mut Program) -> Vec<WeightId> {
        let mut layout = blob::Layout::default();
        let mut offsets = HashMap::new();
        let mut order = Vec::new();
        for literal in blob::literals(program) {
            let Literal::Blob(blob) = literal else { continue };
            let id = blob.offset;
            blob.offset = *offsets.entry(id).or_insert_with(|| {
                order.push(id);
                layout.place(&blob.ty)
            });
        }
        order
    }

    /// Makes the weights, one at a time. An outline has none.
    pub fn file(&self, order: &[WeightId]) -> Result<Bytes> {
        if self.is_outline {
            return Ok(Bytes::new([]));
        }
        let tensors = order.iter().map(|&id| self.get(id).make());
        spool(self.bytes(order.iter()), |file| blob::write(tensors, file))
    }
}
