//! Fast forms of ops. A kernel that returns `None` leaves the case to the op's plain definition.

pub mod attention;
pub mod casts;
pub mod elementwise;
pub mod images;
pub mod logic;
pub mod movement;
pub mod norm;
pub mod ordering;
pub mod products;
pub mod recurrences;
pub mod reductions;
pub mod resample;
pub mod resize;
pub mod rope;
pub mod rounding;
pub mod softmax;
pub mod training;

use std::borrow::Cow;

use anekit_mil::ops::Call;
use anekit_mil::{Result, Tensor, TensorType};

use crate::buffers::Buffer;
use crate::gemm::Machine;
use crate::stages::{self, Stage};

/// A task over fewer elements costs more to hand out than to do.
const TASK_ELEMENTS: usize = 8192;

impl Machine {
    /// Makes an op's result by calling `fill` with the index and the memory of each run of `width` elements.
    fn fill_rows(&self, call: &Call, width: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Buffer {
        self.fill(call.result_type().count(), width, &[], |start, rows| {
            (start / width..).zip(rows.chunks_mut(width)).for_each(|(index, row)| fill(index, row));
        })
    }

    /// Makes `count` floats by calling `fill` with the position and the memory of each part, which is a whole number
    /// of `unit`s. The part then goes through the stages.
    fn fill(
        &self,
        count: usize,
        unit: usize,
        stages: &[Stage],
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Buffer {
        let mut result = self.buffers.take(count);
        self.threads.for_chunks(&mut result, TASK_ELEMENTS.next_multiple_of(unit), |start, part| {
            fill(start, part);
            stages::apply(self.isa, stages, start, part);
        });
        result
    }

    /// The same for a tensor whose elements are stored as `T`.
    fn fill_typed<T: bytemuck::Pod + Send>(
        &self,
        ty: &TensorType,
        fill: impl Fn(usize, &mut [T]) + Sync,
    ) -> Tensor {
        let mut result = self.buffers.take_for(ty);
        self.threads.for_chunks(result.elements(ty.count()), TASK_ELEMENTS, fill);
        result.into_typed(ty)
    }
}

pub fn optional_floats<'a>(call: &Call<'a>, name: &str) -> Result<Option<Cow<'a, [f32]>>> {
    call.has(name).then(|| Ok(call.tensor(name)?.to_f32())).transpose()
}
