//! Attention of a few queries over keys and values that lie in rows, as a decoder's past does. Packing those would
//! take longer than reading them once for each query.

use super::block::{QUERIES, Query, SoftmaxState};
use crate::gemm::{Machine, MatrixView, PANEL, PREFETCH_DISTANCE, Vector, VectorLoop};
use crate::kernels::softmax::exponentiate;

/// The registers of a result that are summed together.
const WIDTH: usize = 4;

/// Sets the results of at most [`QUERIES`] queries. Each must see something.
pub fn attend(
    machine: &Machine,
    [keys, values]: [MatrixView; 2],
    scale: f32,
    queries: &mut [Query],
) -> [SoftmaxState; QUERIES] {
    let mut softmaxes = [SoftmaxState::default(); QUERIES];
    let mut scores = machine.buffers.take(keys.rows);
    for (query, softmax) in queries.iter_mut().zip(&mut softmaxes) {
        let scores = &mut scores[query.seen.clone()];
        machine.isa.run(OneQuery { keys, values, scale, query, scores, softmax });
    }
    softmaxes
}

struct OneQuery<'a, 'b> {
    keys: MatrixView<'a>,
    values: MatrixView<'a>,
    scale: f32,
    query: &'a mut Query<'b>,
    /// Room for one for each key that it sees.
    scores: &'a mut [f32],
    softmax: &'a mut SoftmaxState,
}

impl VectorLoop for OneQuery<'_, '_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Self { keys, values, query, scores, .. } = self;
        // SAFETY: the caller has the instructions, and no load or store goes past its slice.
        unsafe {
            for (slot, score) in query.seen.clone().zip(&mut *scores) {
                let key = &keys.floats[slot * keys.stride..][..query.channels.len()];
                let mut sum = V::splat(0.0);
                for (key, query) in key.chunks(V::LANES).zip(query.channels.chunks(V::LANES)) {
                    V::prefetch(key.as_ptr().cast::<u8>().wrapping_add(PREFETCH_DISTANCE));
                    sum = sum.add_product(
                        V::load_some(key.as_ptr(), key.len()),
                        V::load_some(query.as_ptr(), key.len()),
                    );
                }
                let is_hidden =
                    query.visible.is_some_and(|words| words[slot / PANEL] >> (slot % PANEL) & 1 == 0);
                let mask = query.mask.map_or(0.0, |mask| mask[slot]);
                *score =
                    if is_hidden { f32::NEG_INFINITY } else { sum.fold(|x, y| x + y) * self.scale + mask };
            }
            let (largest, sum) = exponentiate::<V>(scores);
            *self.softmax = SoftmaxState { largest, sum };
            for (index, results) in query.result.chunks_mut(WIDTH * V::LANES).enumerate() {
                let mut sums = [V::splat(0.0); WIDTH];
                for (slot, &weight) in query.seen.clone().zip(&*scores) {
                    let value =
                        &values.floats[slot * values.stride + index * WIDTH * V::LANES..][..results.len()];
                    for (part, sum) in sums.iter_mut().enumerate() {
                        if let Some(rest @ [_, ..]) = value.get(part * V::LANES..) {
                            V::prefetch(rest.as_ptr().cast::<u8>().wrapping_add(PREFETCH_DISTANCE));
                            *sum = sum.add_product(
                                V::load_some(rest.as_ptr(), rest.len().min(V::LANES)),
                                V::splat(weight),
                            );
                        }
                    }
                }
                for (results, total) in results.chunks_mut(V::LANES).zip(sums) {
                    total.multiply(V::splat(sum.recip())).store_some(results.as_mut_ptr(), results.len());
                }
            }
        }
    }
}
