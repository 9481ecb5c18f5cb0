//! Indices into look-up tables: one table or one for each block, of numbers or of short vectors.

use super::{codes, single};
use crate::ops::Call;
use crate::{DType, Result, Tensor, TensorType, bail, ensure, shape};

pub struct Table {
    /// The type of the indices, unpacked.
    pub indices: TensorType,
    /// How many tables there are along each axis.
    pub blocks: Vec<usize>,
    entries: usize,
    /// The numbers in an entry, and the axis that they go along.
    pub vector: usize,
    vector_axis: usize,
}

impl Table {
    /// `typed` gives the indices' type from the element type that the table calls for.
    pub fn of(call: &Call, typed: impl FnOnce(DType) -> Result<TensorType>) -> Result<Self> {
        let (blocks, entries, vector) = match call.ty("lut")?.shape[..] {
            [entries] if call.has("shape") => (None, entries, 1),
            [ref blocks @ .., entries, vector] if vector > 0 && !call.has("shape") => {
                (Some(blocks), entries, vector)
            }
            ref other => bail!("`lut` cannot have the shape {other:?}"),
        };
        let name = format!("uint{}", entries.trailing_zeros());
        let Some(dtype) =
            DType::from_name(&name).filter(|dtype| dtype.bits() <= 8 && entries.is_power_of_two())
        else {
            bail!("`lut` must have 2, 4, 8, 16, 64 or 256 entries, not {entries}")
        };
        let indices = typed(dtype)?;
        let blocks = blocks.map_or(vec![1; indices.rank()], <[usize]>::to_vec);
        codes::check_blocks("lut", &blocks, &indices.shape)?;
        ensure!(
            vector == 1 || call.has("vector_axis"),
            "`lut` holds vectors, so `vector_axis` must be given"
        );
        let vector_axis = shape::axis(call.integer_or("vector_axis", 0)?, indices.rank())?;
        Ok(Self { indices, blocks, entries, vector, vector_axis })
    }

    pub fn of_dense(call: &Call) -> Result<Self> {
        Self::of(call, |dtype| codes::unpacked_type(call, "indices", dtype))
    }

    pub fn result_shape(&self) -> Vec<usize> {
        let mut shape = self.indices.shape.clone();
        shape[self.vector_axis] *= self.vector;
        shape
    }

    /// Where the first number of an index's entry goes in the result, and the step to each next one.
    pub fn places(&self) -> impl Fn(usize) -> (usize, usize) + use<> {
        let (_, _, after) = shape::around(&self.indices.shape, self.vector_axis);
        let vector = self.vector;
        move |index| (if vector == 1 { index } else { index / after * after * vector + index % after }, after)
    }

    pub fn look_up(&self, lut: &Tensor, indices: &[u8]) -> Vec<f32> {
        let lut = codes::numbers(lut);
        let place = self.places();
        let mut result = vec![0.0; indices.len() * self.vector];
        for (run, block) in codes::runs(&self.blocks, &self.indices.shape) {
            for index in run {
                let entry = block * self.entries + usize::from(indices[index]);
                let (first, step) = place(index);
                for part in 0..self.vector {
                    result[first + part * step] = lut[entry * self.vector + part];
                }
            }
        }
        result
    }
}

pub fn dense_type(call: &Call) -> Result<Vec<TensorType>> {
    Ok(vec![call.ty("lut")?.with_shape(Table::of_dense(call)?.result_shape())])
}

pub fn dense(call: &Call) -> Result<Vec<Tensor>> {
    let table = Table::of_dense(call)?;
    let bits = table.indices.dtype.bits();
    let count = table.indices.count();
    let indices: Vec<_> = codes::fields(call.tensor("indices")?.bytes(), bits, 0..count).collect();
    single(call, table.look_up(call.tensor("lut")?, &indices))
}
