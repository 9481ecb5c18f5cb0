//! A model's weights with an adapter added into them.
//!
//! A changed matrix becomes fp32, since bf16 would round most of a small update away. Each is only worked out when it
//! is needed, so the merged model need not fit in memory.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};

use anekit_mil::{DType, Result, Setting, Tensor, bail, ensure};
use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::Peft;
use crate::checkpoint::{Checkpoint, all_finite};
use crate::layers::lora::{NARROW, WIDEN, tensor_name};

pub struct Merged {
    pub(crate) base: Checkpoint,
    /// By the name of the matrix in `base`.
    updates: BTreeMap<String, Update>,
}

/// `matrix + scale * left . right`, all in the layout in which the matrix is stored.
struct Update {
    matrix: Tensor,
    left: Tensor,
    right: Tensor,
    scale: f32,
}

impl Update {
    fn result(&self) -> Tensor {
        let rank = self.left.shape()[1];
        let width = self.right.shape()[1];
        let left = self.left.to_f32();
        let right = self.right.to_f32();
        let mut sums = self.matrix.to_f32().into_owned();
        sums.par_chunks_mut(width).zip(left.par_chunks(rank)).for_each(|(row, factors)| {
            for (factor, terms) in factors.iter().zip(right.chunks(width)) {
                let factor = self.scale * factor;
                row.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
            }
        });
        self.matrix.bytes().release();
        Tensor::new(self.matrix.shape(), sums)
    }
}

impl Merged {
    pub(crate) fn new(base: Checkpoint) -> Self {
        Self { base, updates: BTreeMap::new() }
    }

    /// Adds the adapter's product for `layer` to the matrix `name`, which is `[inputs, outputs]` if `transposed`.
    pub(crate) fn add(
        &mut self,
        adapter: &mut Peft,
        layer: &str,
        name: &str,
        transposed: bool,
    ) -> Result<()> {
        let matrix = self.base.tensor(name)?;
        let (outputs, inputs) = match *matrix.shape() {
            [rows, columns] if transposed => (columns, rows),
            [rows, columns] => (rows, columns),
            _ => bail!("the adapter covers `{layer}`, which is not a linear layer"),
        };
        let narrow = adapter.matrix(&tensor_name(layer, NARROW), &[adapter.rank, inputs])?;
        let widen = adapter.matrix(&tensor_name(layer, WIDEN), &[outputs, adapter.rank])?;
        let (left, right) =
            if transposed { (narrow.transpose(), widen.transpose()) } else { (widen, narrow) };
        self.updates.insert(name.into(), Update { matrix, left, right, scale: adapter.scale });
        Ok(())
    }

    /// How many matrices the adapter changes.
    pub fn changed(&self) -> usize {
        self.updates.len()
    }

    pub(crate) fn into_checkpoint(mut self) -> Result<Checkpoint> {
        for (name, update) in self.updates {
            self.base.replace(&name, &update.result().spooled()?);
        }
        Ok(self.base)
    }

    /// Writes a safetensors file. Unless `as_fp16`, a tensor that the adapter leaves alone keeps its bytes.
    pub fn write(&self, file: &mut dyn Write, as_fp16: bool) -> io::Result<()> {
        let dtype_of = |name: &String, stored: Dtype| match stored {
            Dtype::F32 | Dtype::BF16 | Dtype::F16 if as_fp16 => Dtype::F16,
            _ if self.updates.contains_key(name) => Dtype::F32,
            _ => stored,
        };
        let mut tensors: Vec<_> = self.base.stored().collect();
        // The widest first, so that each is aligned.
        tensors.sort_by_key(|tensor| std::cmp::Reverse(dtype_of(tensor.name, tensor.dtype).bitsize()));
        let mut infos = Vec::new();
        let mut start = 0;
        for tensor in &tensors {
            let dtype = dtype_of(tensor.name, tensor.dtype);
            let end = start + tensor.shape.iter().product::<usize>() * dtype.bitsize() / 8;
            infos.push((
                tensor.name.clone(),
                TensorInfo { dtype, shape: tensor.shape.into(), data_offsets: (start, end) },
            ));
            start = end;
        }
        // transformers reads this mark to learn the layout.
        let mark = HashMap::from([("format".into(), "pt".into())]);
        let mut header = serde_json::to_vec(&Metadata::new(Some(mark), infos).map_err(io::Error::other)?)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;

        for tensor in tensors {
            if !self.updates.contains_key(tensor.name) && dtype_of(tensor.name, tensor.dtype) == tensor.dtype
            {
                tensor.bytes.stream(|bytes| file.write_all(bytes))?;
                continue;
            }
            let dtype = if as_fp16 { DType::Fp16 } else { DType::Fp32 };
            file.write_all(self.value(tensor.name, dtype).map_err(io::Error::other)?.bytes())?;
        }
        Ok(())
    }

    fn value(&self, name: &str, dtype: DType) -> Result<Tensor> {
        let value = match self.updates.get(name) {
            Some(update) => update.result().cast(dtype),
            None => self.base.tensor(name)?.cast(dtype),
        };
        ensure!(
            all_finite(dtype, value.bytes()),
            "the tensor `{name}` is past the range of {dtype}; use {}",
            Setting::with("weights", "stored")
        );
        Ok(value)
    }
}
