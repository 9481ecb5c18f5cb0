//! Attention over caches, together with the writes to them.
//!
//! The engine keeps no state, and a cache must not pass through the host. So a program reads each cache in place,
//! accounts for the new columns itself, and returns just those for the host to store. A later program that shares the
//! cache finds them there.

use anekit_mil::ops::Call;
use anekit_mil::ops::transformer::{Attention, CacheWrite};
use anekit_mil::{OpKind, Result, ValueId, bail, ensure};

use super::range::{Range, scale_for};
use super::storage::Storage;
use super::{DECODE_LANES, LANES, Lowerer};
use crate::plan::View;
use crate::rules::SUM_CEILING;

/// The keys or the values.
#[derive(Clone, Copy)]
struct Cache {
    /// `[1, key heads, head size, slots]`, which is zero at the slots of this call while there are `fresh` columns.
    stored: ValueId,
    /// `[1, key heads, head size, lanes]`: the columns that belong at those slots.
    fresh: Option<ValueId>,
}

/// The queries that share a key head are the rows of one product, so `rows` below is `group * lanes`.
struct Operands {
    /// `[1, key heads, rows, head size]`
    query: ValueId,
    keys: Cache,
    values: Cache,
    /// `[1, lanes, 1, slots]`: 1 at each query's own slot.
    placement: ValueId,
    /// `[1, lanes, 1, slots]`, to add to the scores.
    mask: ValueId,
    /// What the attention weights are multiplied by before they weigh the values.
    weight_scale: f64,
}

impl Lowerer<'_, '_> {
    pub(super) fn cached_attention(
        &mut self,
        call: &Call,
        attention: &Attention,
        key: CacheWrite,
        value: CacheWrite,
    ) -> Result<Storage> {
        let Attention { queries, head_size, .. } = *attention;
        ensure!(attention.items() == 1, "its caches hold more than one sequence");
        ensure!(!call.has("mask"), "it has a mask as well as caches");
        ensure!(attention.value_size == head_size, "its caches differ in width");
        let (sight, view) = match (call.op.arg("visible"), call.op.arg("positions").zip(attention.window)) {
            (Some(visible), _) => (visible, View::Visible),
            (_, Some((positions, window))) => (positions, View::Mask { window }),
            _ => bail!("it reads caches without `positions`"),
        };
        ensure!(key.slots == value.slots, "its keys and its values go to different slots");
        ensure!(self.source().ty(key.slots).count() == queries, "it writes other rows than its queries");
        ensure!(
            !self.analysis.is_baked(sight) && !self.analysis.is_baked(key.slots),
            "its positions are constant"
        );

        // One report has softmax fail on any other length than a power of two (R-SOFTMAX-POW2).
        let slots = attention.keys.next_power_of_two().max(LANES);
        let lanes = self.lanes(queries);
        let placement = self.input(key.slots, View::Placement, [1, lanes, 1, slots])?;
        let mask = self.input(sight, view, [1, lanes, 1, slots])?;
        let keys = self.cache(attention, key, slots)?;
        let values = self.cache(attention, value, slots)?;
        let weight_scale = self.weight_scale(value.x);

        let query = self.queries_by_key_head(call, attention)?;
        let operands = Operands { query, keys, values, placement, mask, weight_scale };
        let sums = if lanes <= DECODE_LANES { self.decode(&operands)? } else { self.prefill(&operands)? };
        self.join_heads(sums, weight_scale, attention)
    }

    /// `[1, key heads, rows, head size]`, with the attention's scale.
    pub(super) fn queries_by_key_head(&mut self, call: &Call, attention: &Attention) -> Result<ValueId> {
        let Attention { queries, heads, key_heads, head_size, .. } = *attention;
        let lanes = self.lanes(queries);
        let query = self.channels(call.id("query")?, queries)?;
        let query = self.scale(query, attention.scale)?;
        let query = self.swap(query, [1, heads, head_size, lanes])?;
        self.reshape(query, [1, key_heads, attention.group() * lanes, head_size])
    }

    /// The result, from sums that lie as those queries do.
    pub(super) fn join_heads(
        &mut self,
        sums: ValueId,
        weight_scale: f64,
        attention: &Attention,
    ) -> Result<Storage> {
        let Attention { queries, heads, head_size, .. } = *attention;
        let lanes = self.lanes(queries);
        let result = self.scale(sums, weight_scale.recip())?;
        let result = self.swap(result, [1, heads, lanes, head_size])?;
        Ok(Storage::channels(queries, self.reshape(result, [1, heads * head_size, 1, lanes])?))
    }

    /// The weights sum to 1, so the sum is no larger than a value; unscaled, their products would vanish.
    fn weight_scale(&mut self, values: ValueId) -> f64 {
        let scale = match self.analysis.ranges.get(&values) {
            Some(Range::AtMost(bound)) => scale_for(*bound).max(0.5),
            _ => 0.5,
        };
        self.note_ceiling(values, SUM_CEILING / scale.max(1.0));
        scale
    }

    /// Makes a cache's two ports: the whole of it in, and its new columns out.
    fn cache(&mut self, attention: &Attention, write: CacheWrite, slots: usize) -> Result<Cache> {
        let Attention { queries, key_heads, head_size, .. } = *attention;
        let positions = self.source()[write.slots].name.clone();
        let is_stored = self.analysis.stored_caches.contains(&write.cache);
        let columns = if is_stored { None } else { Some(self.channels(write.x, queries)?) };
        let view = View::Cache { positions: positions.clone() };
        let port = self.input(write.cache, view, [1, key_heads * head_size, 1, slots])?;
        if let Some(columns) = columns
            && self.updated_caches.insert(write.cache)
        {
            let update = self.as_wide_as_a_port(columns)?;
            self.output(write.cache, View::CacheUpdate { positions }, update)?;
        }
        let lanes = self.lanes(queries);
        Ok(Cache {
            stored: self.reshape(port, [1, key_heads, head_size, slots])?,
            fresh: columns
                .map(|columns| self.reshape(columns, [1, key_heads, head_size, lanes]))
                .transpose()?,
        })
    }

    /// Many queries, whose new columns are added to the caches.
    fn prefill(&mut self, operands: &Operands) -> Result<ValueId> {
        let [_, key_heads, rows, _] = self.shape(operands.query);
        let [_, lanes, _, slots] = self.shape(operands.mask);
        let keys = self.with_new_columns(operands.keys, operands.placement)?;
        let values = self.with_new_columns(operands.values, operands.placement)?;

        let scores = self.product(operands.query, keys, [false, false])?;
        let scores = self.reshape(scores, [1, key_heads * rows / lanes, lanes, slots])?;
        let mask = self.reshape(operands.mask, [1, 1, lanes, slots])?;
        let weights = self.scaled_weights(scores, mask, operands.weight_scale)?;
        let weights = self.reshape(weights, [1, key_heads, rows, slots])?;
        self.product(weights, values, [false, true])
    }

    /// Puts each new column at its slot by a product with the one-hot `placement`.
    fn with_new_columns(&mut self, cache: Cache, placement: ValueId) -> Result<ValueId> {
        let Some(fresh) = cache.fresh else { return Ok(cache.stored) };
        let shape @ [_, key_heads, head_size, slots] = self.shape(cache.stored);
        let [.., lanes] = self.shape(fresh);
        let columns = self.reshape(fresh, [1, 1, key_heads * head_size, lanes])?;
        let placement = self.reshape(placement, [1, 1, lanes, slots])?;
        let placed = self.product(columns, placement, [false, false])?;
        let placed = self.reshape(placed, shape)?;
        self.binary(OpKind::Add, cache.stored, placed)
    }

    /// A few queries. Their new columns are cheaper to add to the scores and to the result than to the caches.
    fn decode(&mut self, operands: &Operands) -> Result<ValueId> {
        let Operands { query, keys, values, .. } = *operands;
        let [_, key_heads, rows, _] = self.shape(query);
        let [_, lanes, _, slots] = self.shape(operands.mask);
        // These two are made once in a program.
        let placement = self.repeat(operands.placement, 1, key_heads)?;
        let placement = self.reshape(placement, [1, key_heads, lanes, slots])?;
        let mask = self.repeat(operands.mask, 1, rows / lanes)?;
        let mask = self.reshape(mask, [1, 1, rows, slots])?;

        let mut scores = self.product(query, keys.stored, [false, false])?;
        if let Some(fresh) = keys.fresh {
            let new_scores = self.product(query, fresh, [false, false])?;
            let new_scores = self.product(new_scores, placement, [false, false])?;
            scores = self.binary(OpKind::Add, scores, new_scores)?;
        }

        let weights = self.scaled_weights(scores, mask, operands.weight_scale)?;
        let earlier_sums = self.product(weights, values.stored, [false, true])?;
        let Some(fresh) = values.fresh else { return Ok(earlier_sums) };
        let new_weights = self.product(weights, placement, [false, true])?;
        let new_sums = self.product(new_weights, fresh, [false, true])?;
        self.binary(OpKind::Add, earlier_sums, new_sums)
    }

    fn scaled_weights(&mut self, scores: ValueId, mask: ValueId, scale: f64) -> Result<ValueId> {
        let scores = self.binary(OpKind::Add, scores, mask)?;
        let weights = self.softmax_along(scores, 3)?;
        self.scale(weights, scale)
    }
}
