//! An adapter whose matrices are inputs of a decoder's graph, so that another can take its place without a compile.

use std::collections::BTreeSet;
use std::path::Path;

use anekit_mil::{Context, Result, Tensor, ensure};

use super::tables::{Replacements, Tables};
use crate::layers::lora::{LowRank, WIDEN, layer_of};
use crate::layers::{ParameterInput, Parameters};
use crate::peft::{Peft, Tasks};

pub const TASKS: Tasks = Tasks { types: &["CAUSAL_LM"], saves_modules: false };

/// The values of an adapter's matrices, for the inputs that a graph has for them.
#[derive(Clone)]
pub struct Adapter {
    inputs: Vec<ParameterInput>,
    values: Vec<Tensor>,
    tables: Tables,
    /// These are constants of the graph, so every later adapter must have the same.
    replacements: Replacements,
}

impl Adapter {
    /// In the order of the inputs that follow `tokens` and `positions`.
    pub fn values(&self) -> &[Tensor] {
        &self.values
    }

    /// Takes the values of another adapter of the same shape. After an error, it keeps its own.
    pub fn replace(&mut self, folder: &Path) -> Result<()> {
        let mut saved = Saved::open(folder)?;
        let ours: BTreeSet<_> = self.inputs.iter().filter_map(|input| layer_of(&input.tensor)).collect();
        let rank = self.values.first().map_or(0, |narrow| narrow.shape()[0]);
        ensure!(
            saved.peft.rank == rank && saved.peft.layers().iter().eq(&ours),
            "{} has rank {} on {} layers, but the model was loaded for rank {rank} on {}; to change the rank \
             or the layers, load the model again with this adapter",
            folder.display(),
            saved.peft.rank,
            saved.peft.layers().len(),
            ours.len()
        );
        saved.replacements = self.tables.replacements(&mut saved.peft.tensors).at(|| folder.display())?;
        ensure!(
            saved.replacements == self.replacements,
            "{} has another embedding or output head than the model was loaded with; load the model again with \
             this adapter",
            folder.display()
        );
        *self = saved.fill(self.inputs.clone(), self.tables.clone()).at(|| folder.display())?;
        Ok(())
    }
}

impl std::fmt::Debug for Adapter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Adapter").field("matrices", &self.values.len()).finish_non_exhaustive()
    }
}

/// An adapter on its way into a graph.
pub struct Saved {
    peft: Peft,
    replacements: Replacements,
}

impl Saved {
    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self { peft: Peft::open(folder, TASKS)?, replacements: Vec::new() })
    }

    /// Has a graph that is built from `parameters` take this adapter.
    pub fn apply(&mut self, parameters: &mut Parameters, tables: &Tables) -> Result<()> {
        parameters.low_rank = Some(LowRank::Saved { rank: self.peft.rank, layers: self.peft.layers() });
        self.replacements = tables.replacements(&mut self.peft.tensors)?;
        tables.install(&self.replacements, parameters);
        Ok(())
    }

    pub fn fill(mut self, inputs: Vec<ParameterInput>, tables: Tables) -> Result<Adapter> {
        let values = inputs.iter().map(|input| self.value(input)).collect::<Result<Vec<_>>>()?;
        self.peft.refuse_unused()?;
        ensure!(!values.is_empty(), "the adapter has no LoRA matrices; save it again");
        Ok(Adapter { inputs, values, tables, replacements: self.replacements })
    }

    fn value(&mut self, input: &ParameterInput) -> Result<Tensor> {
        let name = &input.tensor;
        let shape = input.ty().shape;
        let whole = self.peft.matrix(name, &input.shape.stored(input.part))?;
        let matrix = whole.narrow(0, input.part.index * shape[0], shape[0]);
        let scale = if name.ends_with(WIDEN) { self.peft.scale } else { 1.0 };
        let values: Vec<_> = matrix.to_f32().iter().map(|value| value * scale).collect();
        ensure!(
            values.iter().all(|value| value.is_finite()),
            "the tensor `{name}` is not finite; use an adapter saved before its training diverged"
        );
        Ok(Tensor::new(shape, values))
    }
}
