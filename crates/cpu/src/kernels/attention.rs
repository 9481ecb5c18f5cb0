//! Rotary embedding, attention over caches that are kept packed, and attention that a graph spells out.

use anekit_mil::Result;
use anekit_mil::ops::Call;
use anekit_mil::ops::matrix::Matmul;
use anekit_mil::ops::transformer::{Attention, cache_slots, visible};

use super::attend::{Head, Mass, QUERIES, Query, attend};
use super::products::matrices;
use crate::States;
use crate::buffers::Buffer;
use crate::fusion::SpeltAttention;
use crate::gemm::{Machine, PANEL, packed_length};
use crate::states::AlignedFloats;
use crate::threads::Disjoint;

/// When decoding there are too few queries to share out, so the cache is cut into segments of this many slots.
const SEGMENT: usize = 128;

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

pub fn cached(machine: &Machine, call: &Call, states: &mut States) -> Result<Buffer> {
    let shape = Attention::of(call)?;
    let slots = cache_slots(call.tensor("positions")?, shape.slots)?;
    let (size, width) = (shape.head_size, shape.key_heads * shape.head_size);
    let (key_length, value_length) = (packed_length(size, shape.slots), packed_length(shape.slots, size));
    let (key_name, value_name) =
        (&call.function[call.id("key_cache")?].name, &call.function[call.id("value_cache")?].name);
    for (name, length) in [(key_name, key_length), (value_name, value_length)] {
        if states.0.get(name).is_none_or(|cache| cache.len() != shape.key_heads * length) {
            states.0.insert(name.clone(), AlignedFloats::zeros(shape.key_heads * length));
        }
    }
    let [keys, values] =
        states.0.get_disjoint_mut([key_name, value_name]).map(|cache| &mut cache.expect("just made")[..]);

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

    // The queries that share a key head are the rows of one product.
    let (query, count) = (call.tensor("query")?.to_f32(), shape.rows * shape.group());
    let seen = |row: usize| slots[row].map_or(0..0, |slot| visible(slot, shape.window));
    let (first, length) = match shape.rows {
        1 => (seen(0).start / SEGMENT * SEGMENT, SEGMENT),
        _ => (0, shape.slots),
    };
    let (blocks, segments) = (count.div_ceil(QUERIES), (seen(0).end - first).div_ceil(length).max(1));
    let mut parts = machine.buffers.take(segments * query.len());
    let mut masses = vec![Mass::default(); parts.len() / size];
    let (shared_parts, shared_masses) = (Disjoint::new(&mut parts), Disjoint::new(&mut masses));
    machine.threads.for_each(shape.key_heads * blocks * segments, |task| {
        let (head, block, segment) = (task / segments / blocks, task / segments % blocks, task % segments);
        let (members, start) = (block * QUERIES..count.min((block + 1) * QUERIES), first + segment * length);
        let index = |member: usize| {
            member / shape.group() * shape.heads + head * shape.group() + member % shape.group()
        };
        let place = |member: usize| segment * shape.rows * shape.heads + index(member);
        let queries = members.clone().map(|member| {
            let seen = seen(member / shape.group());
            Query {
                channels: &query[index(member) * size..][..size],
                seen: seen.start.max(start)..seen.end.min(start + length),
                mask: None,
                // SAFETY: each query has one task for each segment.
                result: unsafe { shared_parts.part(place(member) * size..(place(member) + 1) * size) },
            }
        });
        let (keys, values) = (&keys[head * key_length..], &values[head * value_length..]);
        let head = Head { keys, values, slots: shape.slots, scale: shape.scale as f32 };
        for (member, mass) in members.zip(attend(machine, head, &mut queries.collect::<Vec<_>>())) {
            // SAFETY: as for the result.
            unsafe { shared_masses.part(place(member)..place(member) + 1)[0] = mass };
        }
    });
    Ok(if segments == 1 { parts } else { merge(machine, &parts, &masses, [segments, size]) })
}

/// Weighs together the results of the same queries over several segments.
fn merge(machine: &Machine, parts: &[f32], masses: &[Mass], [segments, size]: [usize; 2]) -> Buffer {
    let (mut result, queries) = (machine.buffers.take(parts.len() / segments), masses.len() / segments);
    result.fill(0.0);
    for (query, result) in result.chunks_exact_mut(size).enumerate() {
        let places = || (query..masses.len()).step_by(queries);
        let top = places().map(|place| masses[place].top).fold(f32::NEG_INFINITY, f32::max);
        let mut total = 0.0;
        for place in places() {
            let weight = masses[place].sum * (masses[place].top - top).exp();
            result.iter_mut().zip(&parts[place * size..]).for_each(|(sum, part)| *sum += weight * part);
            total += weight;
        }
        result.iter_mut().for_each(|sum| *sum /= total);
    }
    result
}

/// `call` is the product of the queries and the keys.
pub fn spelt(machine: &Machine, call: &Call, rest: &SpeltAttention) -> Result<Buffer> {
    let (scoring @ &Matmul { rows, depth: size, columns: slots, .. }, mixing) =
        (&Matmul::of(call)?, &rest.mixing);
    let (queries, keys, values) =
        (call.tensor("x")?.to_f32(), call.tensor("y")?.to_f32(), call.value(rest.values)?.to_f32());
    let (queries, keys, values) = (
        matrices(&queries, &scoring.x_shape, &scoring.batch),
        matrices(&keys, &scoring.y_shape, &scoring.batch),
        matrices(&values, &mixing.y_shape, &scoring.batch),
    );
    let mask = rest.mask.map(|mask| call.value(mask)).transpose()?.map(|mask| (mask.to_f32(), mask.shape()));
    let masks = mask.as_ref().map(|(floats, shape)| matrices(floats, shape, &scoring.batch));
    let width = mixing.columns;
    let mut result = machine.buffers.take(scoring.batch.iter().product::<usize>() * rows * width);
    machine.threads.for_batch_chunks(&mut result, rows * width, |start, result| {
        let item = start / (rows * width);
        let keys = machine.pack(keys(item), size, scoring.transpose_y);
        let values = machine.pack(values(item), slots, mixing.transpose_y);
        let head = Head { keys: &keys, values: &values, slots, scale: rest.scale };
        let (queries, mask) = (queries(item), masks.as_ref().map(|masks| masks(item)));
        machine.threads.for_chunks(result, QUERIES * width, |start, results| {
            let query = |(row, result): (usize, _)| Query {
                channels: &queries[row * size..][..size],
                seen: 0..slots,
                mask: mask.map(|mask| &mask[row * slots % mask.len()..][..slots]),
                result,
            };
            attend(
                machine,
                head,
                &mut (start / width..).zip(results.chunks_mut(width)).map(query).collect::<Vec<_>>(),
            );
        });
    });
    Ok(result)
}
