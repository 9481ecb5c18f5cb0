//! Fast forms of ops. A kernel that returns `None` leaves the case to the op's plain definition.

pub mod attention;
pub mod elementwise;
pub mod images;
pub mod movement;
pub mod norm;
pub mod products;
pub mod recurrences;
pub mod reductions;
pub mod rope;
pub mod training;

use std::borrow::Cow;

use anekit_mil::Result;
use anekit_mil::ops::Call;

use crate::buffers::Buffer;
use crate::gemm::Machine;

/// A task over fewer elements costs more to hand out than to do.
const TASK_ELEMENTS: usize = 8192;

impl Machine {
    /// Makes an op's result by calling `fill` with the index and the memory of each run of `width` elements.
    fn fill_rows(&self, call: &Call, width: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Buffer {
        let mut result = self.buffers.take(call.result_type().count());
        self.threads.for_chunks(&mut result, TASK_ELEMENTS.next_multiple_of(width), |start, rows| {
            (start / width..).zip(rows.chunks_mut(width)).for_each(|(index, row)| fill(index, row));
        });
        result
    }
}

pub fn optional_floats<'a>(call: &Call<'a>, name: &str) -> Result<Option<Cow<'a, [f32]>>> {
    call.has(name).then(|| Ok(call.tensor(name)?.to_f32())).transpose()
}
