//! The ops that carry a state from token to token.

use anekit_mil::Result;
use anekit_mil::ops::Call;
use anekit_mil::ops::transformer::DeltaRule;
use anekit_mil::ops::transformer::recurrence::{self, Source, Step};
use rten_simd::{Isa, SimdOp};

use crate::buffers::Buffer;
use crate::gemm::Machine;
use crate::states::States;

pub fn short_conv(machine: &Machine, call: &Call, states: &mut States) -> Result<Buffer> {
    let channels = call.result_type().width();
    let x = call.tensor("x")?.to_f32();
    let kernel = call.tensor("kernel")?.to_f32();
    scan(machine, call, states, 1, |row, _, state, result| {
        let own = &x[row * channels..][..channels];
        result.fill(0.0);
        for (source, tap) in state.chunks_exact(channels).chain([own]).zip(kernel.chunks_exact(channels)) {
            for ((sum, number), weight) in result.iter_mut().zip(source).zip(tap) {
                *sum += number * weight;
            }
        }
        state.copy_within(channels.., 0);
        let newest = state.len() - channels;
        state[newest..].copy_from_slice(own);
    })
}

pub fn delta_rule(machine: &Machine, call: &Call, states: &mut States) -> Result<Buffer> {
    let rule @ DeltaRule { heads, key_size, value_size, .. } = DeltaRule::of(call)?;
    let queries = with_length(&call.tensor("query")?.to_f32(), key_size, (key_size as f32).sqrt().recip());
    let keys = with_length(&call.tensor("key")?.to_f32(), key_size, 1.0);
    let values = call.tensor("value")?.to_f32();
    let log_decays = call.tensor("log_decay")?.to_f32();
    let rates = call.tensor("rate")?.to_f32();
    scan(machine, call, states, heads, |row, head, memory, result| {
        let place = row * heads + head;
        let update = Update {
            query: &queries[rule.key_start(row, head)..][..key_size],
            key: &keys[rule.key_start(row, head)..][..key_size],
            value: &values[place * value_size..][..value_size],
            decay: log_decays[place].exp(),
            rate: rates[place],
            memory,
            result,
        };
        update.dispatch();
    })
}

/// Brings each run of `size` numbers to this length.
fn with_length(vectors: &[f32], size: usize, length: f32) -> Vec<f32> {
    let mut scaled = Vec::with_capacity(vectors.len());
    for vector in vectors.chunks_exact(size) {
        let squares: f32 = vector.iter().map(|number| number * number).sum();
        let factor = length / (squares + DeltaRule::EPSILON as f32).sqrt();
        scaled.extend(vector.iter().map(|number| number * factor));
    }
    scaled
}

/// One token's change to one head's memory. Its loops are plain, and are compiled for each instruction set.
struct Update<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    decay: f32,
    rate: f32,
    memory: &'a mut [f32],
    result: &'a mut [f32],
}

impl SimdOp for Update<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, _: I) {
        let Self { query, key, value, decay, rate, memory, result } = self;
        let mut change = vec![0.0; value.len()];
        for (line, key) in memory.chunks_exact(value.len()).zip(key) {
            for (recalled, number) in change.iter_mut().zip(line) {
                *recalled += key * number;
            }
        }
        for (change, value) in change.iter_mut().zip(value) {
            *change = rate * (value - decay * *change);
        }
        result.fill(0.0);
        for ((line, key), query) in memory.chunks_exact_mut(value.len()).zip(key).zip(query) {
            for ((number, change), sum) in line.iter_mut().zip(&change).zip(&mut *result) {
                *number = decay * *number + key * change;
                *sum += query * *number;
            }
        }
    }
}

/// A share of each slot of the state, and of each row of the result, that depends on no other share.
#[derive(Default)]
struct Part<'a> {
    slots: Vec<&'a mut [f32]>,
    rows: Vec<&'a mut [f32]>,
}

/// Goes through the rows, with a task for each of `count` parts. `advance` gets the row, the part, that part's state and
/// the memory for its result.
fn scan(
    machine: &Machine,
    call: &Call,
    states: &mut States,
    count: usize,
    advance: impl Fn(usize, usize, &mut [f32], &mut [f32]) + Sync,
) -> Result<Buffer> {
    let steps = recurrence::steps(call)?;
    let ty = call.ty("state")?;
    let written = steps.iter().filter_map(|step| step.slot).max().map_or(0, |slot| slot + 1);
    let slots = states.slots(&call.function[call.id("state")?].name, ty, written);
    let mut result = machine.buffers.take(call.result_type().count());

    let mut parts: Vec<_> = (0..count).map(|_| Part::default()).collect();
    for (index, share) in slots.chunks_exact_mut(ty.width() / count).enumerate() {
        parts[index % count].slots.push(share);
    }
    for (index, share) in result.chunks_exact_mut(call.result_type().width() / count).enumerate() {
        parts[index % count].rows.push(share);
    }
    machine.threads.for_chunks(&mut parts, 1, |index, part| {
        part[0].scan(&steps, |row, state, result| advance(row, index, state, result));
    });
    Ok(result)
}

impl Part<'_> {
    fn scan(&mut self, steps: &[Step], advance: impl Fn(usize, &mut [f32], &mut [f32])) {
        let mut state = vec![0.0; self.slots[0].len()];
        let mut result = vec![0.0; self.rows[0].len()];
        for (row, &Step { source, slot }) in steps.iter().enumerate() {
            match source {
                Source::Start => state.fill(0.0),
                Source::Slot(slot) => state.copy_from_slice(self.slots[slot]),
                Source::RowBefore | Source::Padding => {}
            }
            if source != Source::Padding {
                advance(row, &mut state, &mut result);
            }
            self.rows[row].copy_from_slice(&result);
            if let Some(slot) = slot {
                self.slots[slot].copy_from_slice(&state);
            }
        }
    }
}
