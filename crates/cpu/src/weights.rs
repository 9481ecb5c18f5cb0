//! Constant weights, packed once and shared by every function that uses them.

use std::collections::{HashMap, HashSet};

use anekit_mil::{Bytes, DType, Error, Result, Tensor, TensorType};

use crate::Threads;
use crate::gemm::{PANEL, Panels, pack_panel, packed_length};

const HUGE_PAGE: usize = 2 << 20;

#[derive(Clone)]
pub struct Packed {
    dtype: DType,
    bytes: Bytes,
    /// Keeps the address by which the weight is known from being reused.
    _source: Tensor,
}

impl Packed {
    pub fn panels(&self) -> Panels<'_> {
        Panels { dtype: self.dtype, bytes: &self.bytes }
    }
}

#[derive(Default)]
pub struct Weights(HashMap<(usize, TensorType), Packed>);

impl Weights {
    /// The packed form of each `[outputs, inputs]` matrix.
    ///
    /// New ones go into one mapping, in order of use, so that huge pages back them and a prefetch that
    /// runs off the end of one fetches the next.
    pub fn pack(&mut self, matrices: &[&Tensor], threads: &Threads) -> Result<Vec<Packed>> {
        let mut seen = HashSet::new();
        let is_new =
            |matrix: &&Tensor| !self.0.contains_key(&matrix.identity()) && seen.insert(matrix.identity());
        let new: Vec<_> = matrices.iter().copied().filter(is_new).collect();
        let stored = |matrix: &Tensor| if matrix.dtype().bits() == 16 { matrix.dtype() } else { DType::Fp32 };
        let size =
            |matrix: &Tensor| stored(matrix).bytes(packed_length(matrix.ty().width(), matrix.ty().rows()));
        let total = new.iter().map(|matrix| size(matrix)).sum();
        if total > 0 {
            let mut arena = memmap2::MmapMut::map_anon(total).map_err(|error| {
                Error::system(format!("cannot get {} MB for the weights: {error}", total >> 20))
            })?;
            // Only advice: without huge pages everything still works.
            #[cfg(target_os = "linux")]
            let _ = arena.advise(memmap2::Advice::HugePage);
            // Threads that pack one matrix would queue for the same huge page, so each first clears its own.
            threads.for_chunks(&mut arena, HUGE_PAGE, |_, page| page[0] = 0);
            let mut start = 0;
            for matrix in &new {
                let (source, target) = (matrix.cast(stored(matrix)), &mut arena[start..][..size(matrix)]);
                match source.dtype().bits() {
                    16 => pack::<u16>(&source, target, threads),
                    _ => pack::<u32>(&source, target, threads),
                }
                start += size(matrix);
            }
            let (arena, mut start) = (Bytes::new(arena), 0);
            for matrix in new {
                let bytes = arena.window(start, size(matrix)).expect("the arena holds every matrix");
                start += bytes.len();
                self.0.insert(
                    matrix.identity(),
                    Packed { dtype: stored(matrix), bytes, _source: matrix.clone() },
                );
            }
        }
        Ok(matrices.iter().map(|matrix| self.0[&matrix.identity()].clone()).collect())
    }
}

fn pack<T: bytemuck::Pod + Default + Send + Sync>(matrix: &Tensor, target: &mut [u8], threads: &Threads) {
    let source: &[T] = bytemuck::cast_slice(matrix.bytes());
    let target = bytemuck::cast_slice_mut(target);
    threads.for_chunks(target, matrix.ty().width() * PANEL, |start, panel| pack_panel(source, start, panel));
}
