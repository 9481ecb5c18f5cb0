//! Attention, over tensors or over caches, and how its work is shared out.
//!
//! The queries that share a key head are the rows of one product. A task takes a [block](block) of those rows against
//! one *segment* of the keys. As a rule there is one segment. When decoding there are too few queries to keep the
//! threads busy, so a cache is cut into several, and their results are merged afterwards. So is a cache that holds
//! other conversations, whose slots are left out.

mod block;
mod operands;
mod thin;

use std::borrow::Cow;
use std::ops::Range;

use anekit_mil::Result;
use anekit_mil::ops::Call;
use anekit_mil::ops::transformer::{Attention, InPlaceWrites, visible};

use self::block::{Head, QUERIES, Query, SoftmaxState};
pub use self::operands::cache_write;
use self::operands::{Broadcast, Mask, Source};
use crate::buffers::Buffer;
use crate::gemm::Machine;
use crate::states::{Packing, States};
use crate::threads::Disjoint;

/// The slots in a segment of a cache.
const SEGMENT: usize = 128;
/// More queries than this keep the threads busy by themselves.
const FEW_QUERIES: usize = 8;
/// Up to this many rows of a plane do not repay packing keys that are not in a cache.
const THIN_ROWS: usize = 4;

/// Sets the results of some queries of one plane.
type Attend<'a> = dyn Fn(&mut [Query]) -> [SoftmaxState; QUERIES] + Sync + 'a;

pub fn attention(
    machine: &Machine,
    call: &Call,
    writes: &InPlaceWrites,
    states: &mut States,
) -> Result<Buffer> {
    let attention = Attention::of(call)?;
    let sight = Sight { extents: attention.visible_keys(call)?, words: attention.visible_words(call)? };
    let keys = Source::prepare(call, "key", Packing::Keys, &attention, writes, states)?;
    let values = Source::prepare(call, "value", Packing::Values, &attention, writes, states)?;
    let keys = keys.heads(call, &attention, states)?;
    let values = values.heads(call, &attention, states)?;
    let mask = Mask::of(call, &attention)?;

    let are_caches = keys.is_cache() && values.is_cache();
    // A mask may hide a whole segment, whose softmax would then be undefined.
    let mut segments = if are_caches && mask.is_none() { sight.segments(&attention) } else { Vec::new() };
    if segments.is_empty() {
        segments.push(0..attention.keys);
    }
    let result_count = sight.extents.len() * attention.heads;
    let mut results = machine.buffers.take(segments.len() * result_count * attention.value_size);
    let mut softmaxes = vec![SoftmaxState::default(); segments.len() * result_count];
    let work = Work {
        attention: &attention,
        query: call.tensor("query")?.to_f32(),
        query_broadcast: Broadcast::new(&call.ty("query")?.shape, 2, &attention.batch),
        sight,
        mask,
        segments: &segments,
        results: Disjoint::new(&mut results),
        softmaxes: Disjoint::new(&mut softmaxes),
    };

    // A plane is one key head of one item of the batch.
    let planes = attention.items() * attention.key_heads;
    let plane_tasks = work.blocks() * segments.len();
    let scale = attention.scale as f32;
    let with_head = |plane: usize, run: &dyn Fn(&Attend)| {
        let item = plane / attention.key_heads;
        let key_head = plane % attention.key_heads;
        if work.plane_rows() <= THIN_ROWS
            && let Some((keys, values)) = keys.rows(item, key_head).zip(values.rows(item, key_head))
        {
            return run(&|queries| thin::attend(machine, [keys, values], scale, queries));
        }
        let keys = keys.packed(machine, item, key_head);
        let values = values.packed(machine, item, key_head);
        let head = Head { keys: &keys, values: &values, slots: attention.keys, scale };
        run(&|queries| block::attend(machine, head, queries));
    };
    if are_caches || plane_tasks == 1 {
        machine.threads.for_each(planes * plane_tasks, |task| {
            let plane = task / plane_tasks;
            // SAFETY: each task of each plane comes up once.
            with_head(plane, &|attend| unsafe { work.run(attend, plane, task % plane_tasks) });
        });
    } else {
        // A head is packed once, just before its tasks, and is still in the processor's cache for them.
        machine.threads.for_batch(planes, |plane| {
            with_head(plane, &|attend| {
                // SAFETY: as above.
                machine.threads.for_each(plane_tasks, |task| unsafe { work.run(attend, plane, task) });
            });
        });
    }
    if segments.len() == 1 {
        return Ok(results);
    }
    Ok(merge(machine, &results, &softmaxes, segments.len(), attention.value_size))
}

/// The keys that each query sees, `[item][query]`.
struct Sight<'a> {
    extents: Vec<Range<usize>>,
    /// Present if there may be gaps.
    words: Option<Vec<&'a [i32]>>,
}

impl Sight<'_> {
    /// From the first key of a segment that a query sees to the last.
    fn within(&self, query: usize, segment: &Range<usize>) -> Range<usize> {
        let extent = &self.extents[query];
        let both = extent.start.max(segment.start)..extent.end.min(segment.end);
        match &self.words {
            Some(words) => visible::extent(words[query], both),
            None => both,
        }
    }

    /// Covers all the keys that any query sees.
    fn segments(&self, attention: &Attention) -> Vec<Range<usize>> {
        let end = self.extents.iter().map(|extent| extent.end).max().unwrap_or(0);
        let mut segments: Vec<Range<usize>> = Vec::new();
        for segment in (0..end).step_by(SEGMENT).map(|start| start..start + SEGMENT) {
            if (0..self.extents.len()).all(|query| self.within(query, &segment).is_empty()) {
                continue;
            }
            match segments.last_mut() {
                Some(last) if attention.queries > FEW_QUERIES && last.end == segment.start => {
                    last.end = segment.end
                }
                _ => segments.push(segment),
            }
        }
        segments
    }
}

/// What all the tasks of one attention share.
struct Work<'a> {
    attention: &'a Attention,
    query: Cow<'a, [f32]>,
    query_broadcast: Broadcast,
    sight: Sight<'a>,
    mask: Option<Mask<'a>>,
    segments: &'a [Range<usize>],
    /// `[segment][item][query][head][channel]`.
    results: Disjoint<'a, f32>,
    /// `[segment][item][query][head]`.
    softmaxes: Disjoint<'a, SoftmaxState>,
}

/// One head of one query.
#[derive(Clone, Copy)]
struct Row {
    item: usize,
    query: usize,
    head: usize,
}

impl Work<'_> {
    fn plane_rows(&self) -> usize {
        self.attention.queries * self.attention.group()
    }

    fn blocks(&self) -> usize {
        self.plane_rows().div_ceil(QUERIES)
    }

    /// Different planes, or different rows of one, give different rows.
    fn row(&self, plane: usize, index: usize) -> Row {
        let key_heads = self.attention.key_heads;
        let group = self.attention.group();
        Row { item: plane / key_heads, query: index / group, head: plane % key_heads * group + index % group }
    }

    /// A row's place in `[segment][item][query][head]`, which no other row or segment has.
    fn place(&self, segment: usize, row: Row) -> usize {
        let query = segment * self.sight.extents.len() + row.item * self.attention.queries + row.query;
        query * self.attention.heads + row.head
    }

    /// Does one block of a plane's rows against one segment.
    ///
    /// # Safety
    /// No other call at the same time may have the same `plane` and `task`.
    unsafe fn run(&self, attend: &Attend, plane: usize, task: usize) {
        let block = task / self.segments.len();
        let segment = task % self.segments.len();
        let indices = block * QUERIES..self.plane_rows().min((block + 1) * QUERIES);

        let value_size = self.attention.value_size;
        let mut rows = Vec::with_capacity(QUERIES);
        let mut queries = Vec::with_capacity(QUERIES);
        for row in indices.map(|index| self.row(plane, index)) {
            let start = self.place(segment, row) * value_size;
            // SAFETY: only this task has this row for this segment, and so this place.
            let result = unsafe { self.results.part(start..start + value_size) };
            let query = self.query(row, &self.segments[segment], result);
            if query.seen.is_empty() {
                query.result.fill(0.0);
            } else {
                rows.push(row);
                queries.push(query);
            }
        }
        if queries.is_empty() {
            return;
        }
        for (row, softmax) in rows.into_iter().zip(attend(&mut queries)) {
            let place = self.place(segment, row);
            // SAFETY: as for the result.
            unsafe { self.softmaxes.part(place..place + 1)[0] = softmax };
        }
    }

    fn query<'a>(&'a self, row: Row, segment: &Range<usize>, result: &'a mut [f32]) -> Query<'a> {
        let Attention { queries, heads, head_size, .. } = *self.attention;
        let token = self.query_broadcast.index(row.item) * queries + row.query;
        let query = row.item * queries + row.query;
        let score_row = (row.item * heads + row.head) * queries + row.query;
        Query {
            channels: &self.query[(token * heads + row.head) * head_size..][..head_size],
            seen: self.sight.within(query, segment),
            visible: self.sight.words.as_ref().map(|words| words[query]),
            mask: self.mask.as_ref().map(|mask| mask.row(score_row)),
            result,
        }
    }
}

/// Weighs together the results that each row has for several segments, by each one's share of the whole softmax.
fn merge(
    machine: &Machine,
    parts: &[f32],
    softmaxes: &[SoftmaxState],
    segments: usize,
    size: usize,
) -> Buffer {
    let rows = softmaxes.len() / segments;
    let mut results = machine.buffers.take(rows * size);
    results.fill(0.0);
    for (row, result) in results.chunks_exact_mut(size).enumerate() {
        let places = (row..softmaxes.len()).step_by(rows);
        let largest = places.clone().map(|place| softmaxes[place].largest).fold(f32::NEG_INFINITY, f32::max);
        let mut total = 0.0;
        // A sum is 0 where the row sees nothing of a segment.
        for place in places.filter(|&place| softmaxes[place].sum != 0.0) {
            let weight = softmaxes[place].sum * (softmaxes[place].largest - largest).exp();
            result.iter_mut().zip(&parts[place * size..]).for_each(|(sum, part)| *sum += weight * part);
            total += weight;
        }
        if total != 0.0 {
            result.iter_mut().for_each(|sum| *sum /= total);
        }
    }
    results
}
