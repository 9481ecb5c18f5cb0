//! Rotary embedding, and attention over caches that are kept packed for the tile kernel.
//!
//! For each key head, keys are panels of slots, `[slot / PANEL][channel][PANEL]`, and values are panels
//! of channels, `[channel / PANEL][slot][PANEL]`. Neither is ever repacked.

use std::ops::Range;

use anekit_mil::Result;
use anekit_mil::ops::Call;
use anekit_mil::ops::transformer::{Attention, cache_slots, visible};
use rten_simd::SimdOp;
use rten_vecmath::Softmax;

use crate::States;
use crate::buffers::Buffer;
use crate::gemm::{Machine, PANEL, Panels, Strip, Tile, copy_columns, packed_length};
use crate::threads::Disjoint;

pub fn rope(machine: &Machine, call: &Call) -> Result<Buffer> {
    let (x, cos, sin) =
        (call.tensor("x")?.to_f32(), call.tensor("cos")?.to_f32(), call.tensor("sin")?.to_f32());
    let (width, size) = (call.result_type().width(), call.ty("cos")?.width());
    let half = size / 2;
    Ok(machine.fill_rows(call, width, |index, row| {
        let angles = index * size % cos.len();
        let ((cos_low, cos_high), (sin_low, sin_high)) =
            (cos[angles..][..size].split_at(half), sin[angles..][..size].split_at(half));
        for (head, source) in row.chunks_exact_mut(size).zip(x[index * width..].chunks_exact(size)) {
            let ((low, high), (x_low, x_high)) = (head.split_at_mut(half), source.split_at(half));
            for at in 0..half {
                low[at] = x_low[at] * cos_low[at] - x_high[at] * sin_low[at];
                high[at] = x_high[at] * cos_high[at] + x_low[at] * sin_high[at];
            }
        }
    }))
}

pub fn attention(machine: &Machine, call: &Call, states: &mut States) -> Result<Buffer> {
    let shape = Attention::of(call)?;
    let slots = cache_slots(call.tensor("positions")?, shape.slots)?;
    let (size, width) = (shape.head_size, shape.key_heads * shape.head_size);
    let (key_length, value_length) = (packed_length(size, shape.slots), packed_length(shape.slots, size));
    let (key_name, value_name) =
        (&call.function[call.id("key_cache")?].name, &call.function[call.id("value_cache")?].name);
    for (name, length) in [(key_name, key_length), (value_name, value_length)] {
        if states.0.get(name).is_none_or(|cache| cache.len() != shape.key_heads * length + PANEL) {
            states.0.insert(name.clone(), vec![0.0; shape.key_heads * length + PANEL]);
        }
    }
    let [keys, values] =
        states.0.get_disjoint_mut([key_name, value_name]).map(|cache| aligned(cache.expect("just made")));

    let (key, value) = (call.tensor("key")?.to_f32(), call.tensor("value")?.to_f32());
    for (row, slot) in slots.iter().enumerate().filter_map(|(row, slot)| Some((row, (*slot)?))) {
        for head in 0..shape.key_heads {
            let source = row * width + head * size..row * width + (head + 1) * size;
            let column = keys[head * key_length + slot / PANEL * size * PANEL + slot % PANEL..]
                .iter_mut()
                .step_by(PANEL);
            column.zip(&key[source.clone()]).for_each(|(target, &key)| *target = key);
            for (panel, channels) in value[source].chunks(PANEL).enumerate() {
                values[head * value_length + (panel * shape.slots + slot) * PANEL..][..channels.len()]
                    .copy_from_slice(channels);
            }
        }
    }

    // The queries that share a key head are the rows of one product, taken a strip at a time.
    let query = call.tensor("query")?.to_f32();
    let mut result = machine.buffers.take(query.len());
    let (shared_result, queries) = (Disjoint::new(&mut result), shape.rows * shape.group());
    let strips = queries.div_ceil(machine.isa.rows());
    machine.threads.for_each(shape.key_heads * strips, |task| {
        let (head, first) = (task / strips, task % strips * machine.isa.rows());
        let rows = (first..queries.min(first + machine.isa.rows())).map(|index| {
            let (row, member) = (index / shape.group(), index % shape.group());
            let start = (row * shape.heads + head * shape.group() + member) * size;
            // SAFETY: each query belongs to one task.
            let result = unsafe { shared_result.part(start..start + size) };
            Row {
                query: &query[start..start + size],
                seen: slots[row].map_or(0..0, |slot| visible(slot, shape.window)),
                result,
            }
        });
        attend(machine, &shape, rows.collect(), &keys[head * key_length..], &values[head * value_length..]);
    });
    Ok(result)
}

/// The part of a cache that starts on a cache line.
fn aligned(cache: &mut [f32]) -> &mut [f32] {
    let start = cache.as_ptr().align_offset(64);
    &mut cache[start..]
}

struct Row<'a> {
    query: &'a [f32],
    seen: Range<usize>,
    result: &'a mut [f32],
}

fn attend(machine: &Machine, shape: &Attention, mut rows: Vec<Row>, keys: &[f32], values: &[f32]) {
    let (size, scale) = (shape.head_size, shape.scale as f32);
    let first = rows.iter().map(|row| row.seen.start).min().unwrap_or(0) / PANEL * PANEL;
    let depth = rows.iter().map(|row| row.seen.end).max().unwrap_or(0) - first;
    let span = depth.next_multiple_of(PANEL);
    let mut scratch = machine.buffers.take(rows.len() * span + Strip::length(rows.len(), size.max(depth)));
    let (scores, packed) = scratch.split_at_mut(rows.len() * span);
    let mut tile = Tile::new();

    let strip = Strip::pack(packed, rows.len(), size, |row| rows[row].query);
    for slot in (0..span).step_by(PANEL) {
        machine.isa.tile(strip, Panels::of_floats(&keys[(first + slot) * size..]), &mut tile);
        for (row, sums) in tile.0.as_chunks::<PANEL>().0[..rows.len()].iter().enumerate() {
            scores[row * span + slot..][..PANEL].copy_from_slice(&sums.map(|sum| sum * scale));
        }
    }
    for (index, row) in rows.iter().enumerate() {
        let (scores, seen) =
            (&mut scores[index * span..][..span], row.seen.start - first..row.seen.end - first);
        scores[..seen.start].fill(0.0);
        scores[seen.end..].fill(0.0);
        Softmax::new_mut(&mut scores[seen]).dispatch();
    }
    let strip = Strip::pack(packed, rows.len(), depth, |row| &scores[row * span..]);
    for channel in (0..size).step_by(PANEL) {
        machine.isa.tile(
            strip,
            Panels::of_floats(&values[channel * shape.slots + first * PANEL..]),
            &mut tile,
        );
        for (row, sums) in rows.iter_mut().zip(tile.0.as_chunks::<PANEL>().0) {
            copy_columns(sums, &mut row.result[channel..size.min(channel + PANEL)]);
        }
    }
}
