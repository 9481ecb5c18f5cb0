//! The heart of attention: a block of a few queries against one head's packed keys and values.
//!
//! Scores are written where the second product reads them, so they never leave the cache or get copied.

use std::ops::Range;

use crate::gemm::{
    self, CHUNK, Line, Machine, PANEL, Panels, Strip, StripWriter, Tile, Upcoming, Vector, VectorLoop,
};
use crate::kernels::softmax::attention_weights;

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
        machine.isa.run(Exponentiate {
            chunks: scores.as_chunks_mut().0,
            panels: depth.div_ceil(PANEL),
            softmaxes,
        });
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
                let part = offset % CHUNK / PANEL;
                self.isa.run(Score { queries, tile, scale: self.head.scale, slot, chunks, part });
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
                self.isa.run(Normalize { queries, softmaxes, tile, channel });
            }
        }
    }
}

/// Turns the products of a strip of queries with a panel of slots into their scores.
struct Score<'a> {
    queries: &'a [Query<'a>],
    tile: &'a Tile,
    scale: f32,
    /// The panel's first.
    slot: usize,
    /// A chunk for each query, and the line of it that the panel has.
    chunks: &'a mut [[f32; CHUNK]],
    part: usize,
}

impl VectorLoop for Score<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        for ((query, products), chunk) in self.queries.iter().zip(&self.tile.0).zip(self.chunks) {
            let scores: &mut Line = &mut chunk.as_chunks_mut().0[self.part];
            let mask = query.mask.map_or(&[][..], |mask| &mask[self.slot..]);
            for lane in (0..PANEL).step_by(V::LANES) {
                // SAFETY: the caller has the instructions, and the lanes lie within the lines and the mask.
                unsafe {
                    let mut score = V::load_f32(products.as_ptr().add(lane)).multiply(V::splat(self.scale));
                    if lane < mask.len() {
                        score =
                            score.add(V::load_some(mask.as_ptr().add(lane), V::LANES.min(mask.len() - lane)));
                    }
                    score.store(scores.as_mut_ptr().add(lane));
                }
            }
            let seen = query.seen_bits(self.slot);
            if seen != !0 {
                for (bit, score) in scores.iter_mut().enumerate() {
                    *score = if seen >> bit & 1 == 1 { *score } else { f32::NEG_INFINITY };
                }
            }
        }
    }
}

impl Query<'_> {
    /// A bit for each slot of a panel, which is set if the query sees it.
    #[inline(always)]
    fn seen_bits(&self, first: usize) -> u32 {
        let before = |slot: usize| ((1u64 << slot.saturating_sub(first).min(PANEL)) - 1) as u32;
        let visible = self.visible.map_or(!0, |words| words[first / PANEL] as u32);
        before(self.seen.end) & !before(self.seen.start) & visible
    }
}

/// Divides a panel of each query's weighted values by the sum of its weights.
struct Normalize<'a, 'b> {
    queries: &'a mut [Query<'b>],
    softmaxes: &'a [SoftmaxState],
    tile: &'a Tile,
    channel: usize,
}

impl VectorLoop for Normalize<'_, '_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        for ((query, softmax), sums) in self.queries.iter_mut().zip(self.softmaxes).zip(&self.tile.0) {
            let factor = softmax.sum.recip();
            for (results, sums) in
                query.result[self.channel..].chunks_mut(V::LANES).zip(sums.chunks_exact(V::LANES))
            {
                // SAFETY: the caller has the instructions, and each part has as many floats as are touched.
                unsafe {
                    V::load_f32(sums.as_ptr())
                        .multiply(V::splat(factor))
                        .store_some(results.as_mut_ptr(), results.len())
                };
            }
        }
    }
}

/// Replaces each score of a strip by the exponential of its distance below its row's largest.
struct Exponentiate<'a> {
    chunks: &'a mut [[f32; CHUNK]],
    panels: usize,
    softmaxes: &'a mut [SoftmaxState],
}

impl VectorLoop for Exponentiate<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        const CHUNK_PANELS: usize = CHUNK / PANEL;
        let rows = self.softmaxes.len();
        let lines = self.chunks.as_flattened_mut().as_chunks_mut::<PANEL>().0;
        // A strip is `[chunk][row][panel of the chunk]`.
        let place = |row: usize, panel: usize| {
            (panel / CHUNK_PANELS * rows + row) * CHUNK_PANELS + panel % CHUNK_PANELS
        };
        // SAFETY: the caller has the instructions, and a line is whole registers.
        unsafe {
            // All the rows have this pass first, so that none waits for its own lanes to be folded.
            for (row, softmax) in self.softmaxes.iter_mut().enumerate() {
                let mut largest = V::splat(f32::NEG_INFINITY);
                for panel in 0..self.panels {
                    for scores in lines[place(row, panel)].chunks_exact(V::LANES) {
                        // A NaN may be lost here, but it reaches the sum.
                        largest = largest.at_least(V::load_f32(scores.as_ptr()));
                    }
                }
                softmax.largest = largest.fold(|x, y| if x > y { x } else { y });
            }
            for (row, softmax) in self.softmaxes.iter_mut().enumerate() {
                let largest = V::splat(softmax.largest);
                let mut sum = V::splat(0.0);
                for panel in 0..self.panels {
                    for scores in lines[place(row, panel)].chunks_exact_mut(V::LANES) {
                        let weights = attention_weights(V::load_f32(scores.as_ptr()), largest);
                        weights.store(scores.as_mut_ptr());
                        sum = sum.add(weights);
                    }
                }
                softmax.sum = sum.fold(|x, y| x + y);
            }
        }
    }
}
