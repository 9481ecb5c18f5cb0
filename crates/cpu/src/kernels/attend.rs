//! The heart of every attention kernel: a few queries against one head's packed keys and values.
//!
//! Scores are written where the second product reads them, so they never leave the cache or get copied.

use std::ops::Range;

use rten_simd::ops::{BitOps, IntOps, NumOps};
use rten_simd::{Isa, Simd, SimdOp};

use crate::gemm::{CHUNK, Machine, PANEL, Panels, Strip, StripWriter, Tile, Upcoming};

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
    /// Added to the score of each slot.
    pub mask: Option<&'a [f32]>,
    pub result: &'a mut [f32],
}

/// The largest of a query's scores, and the sum of their exponentials once it is subtracted.
#[derive(Clone, Copy, Default)]
pub struct Mass {
    pub top: f32,
    pub sum: f32,
}

/// Sets the results of at most [`QUERIES`] queries. One that sees nothing gets zeros.
pub fn attend(machine: &Machine, head: Head, queries: &mut [Query]) -> [Mass; QUERIES] {
    let (isa, size, value_size) = (machine.isa, queries[0].channels.len(), queries[0].result.len());
    let seen = || queries.iter().map(|query| &query.seen).filter(|seen| !seen.is_empty());
    let first = seen().map(|seen| seen.start).min().unwrap_or(0) / PANEL * PANEL;
    let depth = seen().map(|seen| seen.end).max().unwrap_or(0) - first;
    let (height, span) = (isa.rows().min(queries.len()), depth.max(1).next_multiple_of(CHUNK));
    let query_length = Strip::length(height, size);
    let mut scratch =
        machine.buffers.take(queries.len() * span + queries.len().div_ceil(height) * query_length);
    let (scores, packed) = scratch.split_at_mut(queries.len() * span);
    let (mut tile, mut masses) = (Tile::new(), [Mass::default(); QUERIES]);

    for (queries, packed) in queries.chunks(height).zip(packed.chunks_mut(query_length)) {
        for (row, query) in queries.iter().enumerate() {
            StripWriter::new(packed, queries.len(), row).push(query.channels);
        }
    }
    for offset in (0..depth).step_by(PANEL) {
        let keys = Panels::of_floats(&head.keys[(first + offset) * size..]);
        let strips = queries.chunks(height).zip(packed.chunks(query_length));
        for ((queries, packed), scores) in strips.zip(scores.chunks_mut(height * span)) {
            isa.tile(Strip::new(packed, queries.len(), size), keys, Upcoming::NONE, &mut tile);
            let chunks = &mut scores.as_chunks_mut::<CHUNK>().0[offset / CHUNK * queries.len()..];
            isa.vectorized(
                #[inline(always)]
                || {
                    for ((query, &sums), chunk) in queries.iter().zip(&tile.0).zip(chunks) {
                        chunk[offset % CHUNK..][..PANEL].copy_from_slice(&query.score(
                            sums,
                            head.scale,
                            first + offset,
                        ));
                    }
                },
            );
        }
    }
    for (scores, masses) in scores.chunks_mut(height * span).zip(masses[..queries.len()].chunks_mut(height)) {
        Exponentiate { chunks: scores.as_chunks_mut().0, panels: depth.div_ceil(PANEL), masses }.dispatch();
    }
    for channel in (0..value_size).step_by(PANEL) {
        let values = Panels::of_floats(&head.values[channel * head.slots + first * PANEL..]);
        let strips = queries.chunks_mut(height).zip(masses.chunks(height));
        for ((queries, masses), shares) in strips.zip(scores.chunks(height * span)) {
            isa.tile(Strip::new(shares, queries.len(), depth), values, Upcoming::NONE, &mut tile);
            for ((query, mass), sums) in queries.iter_mut().zip(masses).zip(&tile.0) {
                let (factor, result) = (mass.sum.recip(), &mut query.result[channel..]);
                let is_blind = query.seen.is_empty();
                result
                    .iter_mut()
                    .zip(sums)
                    .for_each(|(y, sum)| *y = if is_blind { 0.0 } else { sum * factor });
            }
        }
    }
    masses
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
        sums
    }
}

/// Replaces each score of a strip by the exponential of its distance below its row's largest.
struct Exponentiate<'a> {
    chunks: &'a mut [[f32; CHUNK]],
    panels: usize,
    masses: &'a mut [Mass],
}

impl SimdOp for Exponentiate<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let (ops, rows) = (isa.f32(), self.masses.len());
        let lines = self.chunks.as_flattened_mut().as_chunks_mut::<PANEL>().0;
        for (row, mass) in self.masses.iter_mut().enumerate() {
            let place = |panel: usize| {
                (panel / (CHUNK / PANEL) * rows + row) * (CHUNK / PANEL) + panel % (CHUNK / PANEL)
            };
            let (mut top, mut sum) = (ops.splat(f32::NEG_INFINITY), ops.zero());
            for panel in 0..self.panels {
                for scores in lines[place(panel)].chunks_exact(ops.len()) {
                    top = ops.max(top, ops.load(scores));
                }
            }
            let top = top.to_array().into_iter().fold(f32::NEG_INFINITY, f32::max);
            for panel in 0..self.panels {
                for scores in lines[place(panel)].chunks_exact_mut(ops.len()) {
                    let shares = exp_of_negative(isa, ops.sub(ops.load(scores), ops.splat(top)));
                    ops.store(shares, scores);
                    sum = ops.add(sum, shares);
                }
            }
            *mass = Mass { top, sum: ops.sum(sum) };
        }
    }
}

/// Half the work of a general `exp`. Results too small to matter are zero, since subnormal products are slow.
#[inline(always)]
fn exp_of_negative<I: Isa>(isa: I, x: I::F32) -> I::F32 {
    /// Adding this leaves a small number's nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    const LEAST: f32 = -60.0;
    let (ops, integers) = (isa.f32(), isa.i32());
    let rounded = ops.mul_add(x, ops.splat(std::f32::consts::LOG2_E), ops.splat(ROUNDER));
    let rest = ops.mul_add(ops.sub(rounded, ops.splat(ROUNDER)), ops.splat(-std::f32::consts::LN_2), x);
    let mut series = ops.splat(1.0 / 720.0);
    for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = ops.mul_add(series, rest, ops.splat(1.0 / factorial));
    }
    let exponent = integers.shift_left::<23>(integers.add(rounded.reinterpret_cast(), integers.splat(127)));
    ops.select(ops.zero(), ops.mul(series, exponent.reinterpret_cast()), ops.lt(x, ops.splat(LEAST)))
}
