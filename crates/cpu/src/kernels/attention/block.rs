//! The heart of attention: a block of a few queries against one head's packed keys and values.
//!
//! Scores are written where the second product reads them, so they never leave the cache or get copied.

use std::ops::Range;

use rten_simd::ops::{BitOps, IntOps, NumOps};
use rten_simd::{Isa, Simd, SimdOp};

use crate::gemm::{self, CHUNK, Machine, PANEL, Panels, Strip, StripWriter, Tile, Upcoming};

const _: () = assert!(PANEL == anekit_mil::ops::transformer::visible::WORD);

/// The queries in a task: enough to use each panel a few times while it is in the nearest cache.
pub const QUERIES: usize = 24;

#[derive(Clone, Copy)]
pub struct Head<'a> {
    /// Panels of slots, `[slot / PANEL][channel][PANEL]`.
    pub keys: &'a [f32],
    /// Panels of channels, `[channel / PANEL][slot][PANEL]`.
    pub values: &'a [f32],
    pub slots: usize,
    pub scale: f32,
}

pub struct Query<'a> {
    pub channels: &'a [f32],
    pub seen: Range<usize>,
    /// If it does not see all of those, a word for each panel of slots, with a bit for each that it does.
    pub visible: Option<&'a [i32]>,
    /// Added to the score of each slot.
    pub mask: Option<&'a [f32]>,
    pub result: &'a mut [f32],
}

/// The largest of a query's scores, and the sum of their exponentials once it is subtracted.
#[derive(Clone, Copy, Default)]
pub struct SoftmaxState {
    pub largest: f32,
    pub sum: f32,
}

/// Sets the results of at most [`QUERIES`] queries. Each must see something.
pub fn attend(machine: &Machine, head: Head, queries: &mut [Query]) -> [SoftmaxState; QUERIES] {
    let seen = || queries.iter().map(|query| &query.seen);
    let first = seen().map(|seen| seen.start).min().unwrap_or(0) / PANEL * PANEL;
    let depth = seen().map(|seen| seen.end).max().unwrap_or(0) - first;
    let height = machine.isa.rows().min(queries.len());
    let row_length = depth.next_multiple_of(CHUNK);
    let block = Block { isa: machine.isa, head, first, depth, height, strip_length: height * row_length };

    let score_count = queries.len() * row_length;
    let packed_count = queries.len().div_ceil(height) * Strip::length(height, queries[0].channels.len());
    let mut scratch = machine.buffers.take(score_count + packed_count);
    let (scores, packed_queries) = scratch.split_at_mut(score_count);
    let mut tile = Tile::new();
    block.score(queries, packed_queries, scores, &mut tile);

    let mut softmaxes = [SoftmaxState::default(); QUERIES];
    let strips = scores.chunks_mut(block.strip_length).zip(softmaxes[..queries.len()].chunks_mut(height));
    for (scores, softmaxes) in strips {
        Exponentiate { chunks: scores.as_chunks_mut().0, panels: depth.div_ceil(PANEL), softmaxes }
            .dispatch();
    }
    block.weigh_values(queries, scores, &softmaxes, &mut tile);
    softmaxes
}

/// The extents of one call of [`attend`]. Its queries and its scores are both packed as [`Strip`]s.
struct Block<'a> {
    isa: gemm::Isa,
    head: Head<'a>,
    /// The scores are for `depth` slots from `first` on, which is the start of a panel.
    first: usize,
    depth: usize,
    /// The queries in a strip, and the scores.
    height: usize,
    strip_length: usize,
}

impl Block<'_> {
    fn score(&self, queries: &[Query], packed_queries: &mut [f32], scores: &mut [f32], tile: &mut Tile) {
        let size = queries[0].channels.len();
        let query_length = Strip::length(self.height, size);
        for (queries, packed) in queries.chunks(self.height).zip(packed_queries.chunks_mut(query_length)) {
            for (row, query) in queries.iter().enumerate() {
                StripWriter::new(packed, queries.len(), row).push(query.channels);
            }
        }
        for offset in (0..self.depth).step_by(PANEL) {
            let slot = self.first + offset;
            let keys = Panels::of_floats(&self.head.keys[slot * size..]);
            let strips = queries.chunks(self.height).zip(packed_queries.chunks(query_length));
            for ((queries, packed), scores) in strips.zip(scores.chunks_mut(self.strip_length)) {
                self.isa.tile(Strip::new(packed, queries.len(), size), keys, Upcoming::NONE, tile);
                let chunks = &mut scores.as_chunks_mut::<CHUNK>().0[offset / CHUNK * queries.len()..];
                self.isa.vectorized(
                    #[inline(always)]
                    || {
                        for ((query, &products), chunk) in queries.iter().zip(&tile.0).zip(chunks) {
                            let scores = query.score(products, self.head.scale, slot);
                            chunk[offset % CHUNK..][..PANEL].copy_from_slice(&scores);
                        }
                    },
                );
            }
        }
    }

    /// The weights are not yet divided by their sum. There are fewer results than weights, so those are divided.
    fn weigh_values(
        &self,
        queries: &mut [Query],
        weights: &[f32],
        softmaxes: &[SoftmaxState],
        tile: &mut Tile,
    ) {
        for channel in (0..queries[0].result.len()).step_by(PANEL) {
            let values =
                Panels::of_floats(&self.head.values[channel * self.head.slots + self.first * PANEL..]);
            let strips = queries.chunks_mut(self.height).zip(softmaxes.chunks(self.height));
            for ((queries, softmaxes), weights) in strips.zip(weights.chunks(self.strip_length)) {
                self.isa.tile(Strip::new(weights, queries.len(), self.depth), values, Upcoming::NONE, tile);
                for ((query, softmax), sums) in queries.iter_mut().zip(softmaxes).zip(&tile.0) {
                    let factor = softmax.sum.recip();
                    for (result, sum) in query.result[channel..].iter_mut().zip(sums) {
                        *result = sum * factor;
                    }
                }
            }
        }
    }
}

impl Query<'_> {
    /// The scores of a panel of slots, from their products with this query.
    #[inline(always)]
    fn score(&self, mut sums: [f32; PANEL], scale: f32, first: usize) -> [f32; PANEL] {
        sums.iter_mut().for_each(|sum| *sum *= scale);
        if let Some(mask) = self.mask {
            let mut add = |mask: &[f32]| sums.iter_mut().zip(mask).for_each(|(sum, mask)| *sum += mask);
            match mask[first..].first_chunk::<PANEL>() {
                Some(whole) => add(whole),
                None => add(&mask[first..]),
            }
        }
        if first < self.seen.start || first + PANEL > self.seen.end {
            for (slot, sum) in (first..).zip(&mut sums) {
                *sum = if self.seen.contains(&slot) { *sum } else { f32::NEG_INFINITY };
            }
        }
        if let Some(word) = self.visible.map(|words| words[first / PANEL]).filter(|&word| word != !0) {
            for (bit, sum) in sums.iter_mut().enumerate() {
                *sum = if word >> bit & 1 == 1 { *sum } else { f32::NEG_INFINITY };
            }
        }
        sums
    }
}

/// Replaces each score of a strip by the exponential of its distance below its row's largest.
struct Exponentiate<'a> {
    chunks: &'a mut [[f32; CHUNK]],
    panels: usize,
    softmaxes: &'a mut [SoftmaxState],
}

impl SimdOp for Exponentiate<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        const CHUNK_PANELS: usize = CHUNK / PANEL;
        let ops = isa.f32();
        let rows = self.softmaxes.len();
        let lines = self.chunks.as_flattened_mut().as_chunks_mut::<PANEL>().0;
        for (row, softmax) in self.softmaxes.iter_mut().enumerate() {
            // A strip is `[chunk][row][panel of the chunk]`.
            let place =
                |panel: usize| (panel / CHUNK_PANELS * rows + row) * CHUNK_PANELS + panel % CHUNK_PANELS;
            let mut largest = ops.splat(f32::NEG_INFINITY);
            for panel in 0..self.panels {
                for scores in lines[place(panel)].chunks_exact(ops.len()) {
                    largest = ops.max(largest, ops.load(scores));
                }
            }
            let largest = largest.to_array().into_iter().fold(f32::NEG_INFINITY, f32::max);
            let mut sum = ops.zero();
            for panel in 0..self.panels {
                for scores in lines[place(panel)].chunks_exact_mut(ops.len()) {
                    let weights = exp_of_negative(isa, ops.sub(ops.load(scores), ops.splat(largest)));
                    ops.store(weights, scores);
                    sum = ops.add(sum, weights);
                }
            }
            *softmax = SoftmaxState { largest, sum: ops.sum(sum) };
        }
    }
}

/// Half the work of a general `exp`. Results too small to matter are zero, since subnormal products are slow.
#[inline(always)]
fn exp_of_negative<I: Isa>(isa: I, x: I::F32) -> I::F32 {
    /// Adding this leaves a small number's nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    const LEAST: f32 = -60.0;
    let ops = isa.f32();
    let integers = isa.i32();
    let rounded = ops.mul_add(x, ops.splat(std::f32::consts::LOG2_E), ops.splat(ROUNDER));
    let rest = ops.mul_add(ops.sub(rounded, ops.splat(ROUNDER)), ops.splat(-std::f32::consts::LN_2), x);
    let mut series = ops.splat(1.0 / 720.0);
    for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = ops.mul_add(series, rest, ops.splat(1.0 / factorial));
    }
    let exponent = integers.shift_left::<23>(integers.add(rounded.reinterpret_cast(), integers.splat(127)));
    ops.select(ops.zero(), ops.mul(series, exponent.reinterpret_cast()), ops.lt(x, ops.splat(LEAST)))
}
