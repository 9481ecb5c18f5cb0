//! What is kept of kernels from one function of a plan to the next, so that no weight is scanned or converted twice.
//!
//! Lowering only names a kernel's numbers, as a blob in a file called [`RECIPES`]. They are made when the program is
//! written, one at a time.

use std::collections::HashMap;

use anekit_mil::{BlobRef, Literal, Result, Tensor, TensorType};

use super::kernel::{Kernel, Scaling};
use super::range::Range;

const RECIPES: &str = "recipes";

/// How to make a kernel's blob.
#[derive(Clone)]
pub struct Recipe {
    pub(super) kernel: Kernel,
    pub(super) scale: f64,
}

impl Recipe {
    pub fn ty(&self) -> TensorType {
        self.kernel.stored_type()
    }

    pub fn make(&self) -> Tensor {
        self.kernel.stored(self.scale)
    }

    /// Whether both do the same to the same memory.
    pub fn is(&self, other: &Self) -> bool {
        self.has_steps_of(other) && self.kernel.data().identity() == other.kernel.data().identity()
    }

    /// Whether both do the same to equal numbers.
    pub fn equals(&self, other: &Self) -> bool {
        self.has_steps_of(other) && self.kernel.data() == other.kernel.data()
    }

    fn has_steps_of(&self, other: &Self) -> bool {
        self.scale == other.scale && self.kernel.is_cut_like(&other.kernel)
    }
}

/// Kernels go by their names, which hold as long as the functions that they come from live.
#[derive(Default)]
pub struct Kernels {
    /// Several entries read them.
    pub(super) are_shared: bool,
    recipes: Vec<Recipe>,
    scalings: HashMap<String, Vec<(Range, Result<Scaling>)>>,
    mean_rows: HashMap<String, Vec<f32>>,
}

impl Kernels {
    pub fn for_entries(count: usize) -> Self {
        Self { are_shared: count > 1, ..Self::default() }
    }

    /// The recipe that a constant of a lowered function stands for, if it stands for one.
    pub fn recipe(&self, literal: &Literal) -> Option<&Recipe> {
        match literal {
            Literal::Blob(blob) if blob.path == RECIPES => self.recipes.get(blob.offset as usize),
            _ => None,
        }
    }

    pub(super) fn refer_to(&mut self, recipe: Recipe) -> Literal {
        let blob = BlobRef { ty: recipe.ty(), path: RECIPES.into(), offset: self.recipes.len() as u64 };
        self.recipes.push(recipe);
        Literal::Blob(blob)
    }

    pub(super) fn scaling(&mut self, kernel: &Kernel, input: &Range) -> Result<Scaling> {
        let known = self.scalings.entry(kernel.name().into()).or_default();
        if let Some((_, scaling)) = known.iter().find(|(range, _)| range == input) {
            return scaling.clone();
        }
        let scaling = kernel.scaling(input);
        known.push((input.clone(), scaling.clone()));
        scaling
    }

    pub(super) fn mean_row(&mut self, kernel: &Kernel) -> Vec<f32> {
        self.mean_rows.entry(kernel.name().into()).or_insert_with(|| kernel.mean_row()).clone()
    }
}
