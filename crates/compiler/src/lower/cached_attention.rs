//! Attention over caches, together with the writes to them.
//!
//! The engine keeps no state, and a cache must not pass through the host. So a program reads each cache in place,
//! accounts for the new columns itself, and returns just those for the host to store.

use anekit_mil::ops::Call;
use anekit_mil::ops::transformer::{Attention, CacheWrite};
use anekit_mil::{OpKind, Result, ValueId, bail, ensure};

use super::range::{Range, scale_for};
use super::storage::Storage;
use super::{LANES, Lowerer};
use crate::plan::View;
use crate::rules::SUM_CEILING;

/// The keys or the values.
#[derive(Clone, Copy)]
struct Cache {
    /// The engine's `[1, key heads, head size, slots]`, which is zero at the slots of this call.
    stored: ValueId,
    /// The portable value that belongs at those slots.
    fresh: ValueId,
}

struct Operands {
    /// A portable value.
    query: ValueId,
    keys: Cache,
    values: Cache,
    /// `[1, 1, queries, slots]`: 1 at each query's own slot.
    placement: ValueId,
    /// `[1, 1, queries, slots]`, to add to the scores.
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
        ensure!(attention.items() == 1, "its caches hold more than one sequence");
        ensure!(!call.has("mask"), "it has a mask as well as caches");
        ensure!(attention.value_size == attention.head_size, "its caches differ in width");
        let Some((positions, window)) = call.op.arg("positions").zip(attention.window) else {
            bail!("it reads caches without `positions`")
        };
        ensure!(
            key.slots == positions && value.slots == positions,
            "it writes other slots than it stands at"
        );
        ensure!(!self.analysis.is_baked(positions), "its positions are constant");

        // One report has softmax fail on any other length than a power of two (R-SOFTMAX-POW2).
        let slots = attention.keys.next_power_of_two().max(LANES);
        // Padding lanes are free in a convolution, but here each would cost a row of scores.
        let queries = if attention.queries == 1 { 1 } else { self.lanes(attention.queries) };
        let mut from_positions = |view| {
            let port = self.input(positions, view, [1, queries, 1, slots])?;
            self.reshape(port, [1, 1, queries, slots])
        };
        let placement = from_positions(View::Placement)?;
        let mask = from_positions(View::Mask { window })?;
        let keys = self.cache(attention, key, slots)?;
        let values = self.cache(attention, value, slots)?;
        // The weights sum to 1, so the sum is no larger than a value; unscaled, their products would vanish.
        let weight_scale = match self.analysis.ranges.get(&value.x) {
            Some(Range::AtMost(bound)) => scale_for(*bound).max(0.5),
            _ => 0.5,
        };
        self.note_ceiling(value.x, SUM_CEILING / weight_scale.max(1.0));
        let operands = Operands { query: call.id("query")?, keys, values, placement, mask, weight_scale };
        if attention.queries == 1 {
            self.decode(attention, &operands)
        } else {
            self.prefill(attention, &operands)
        }
    }

    /// Makes a cache's two ports: the whole of it in, and its new columns out.
    fn cache(&mut self, attention: &Attention, write: CacheWrite, slots: usize) -> Result<Cache> {
        let Attention { queries, key_heads, head_size, .. } = *attention;
        let positions = self.source()[write.slots].name.clone();
        let columns = self.channels(write.x, queries)?;
        let view = View::Cache { positions: positions.clone() };
        let port = self.input(write.cache, view, [1, key_heads * head_size, 1, slots])?;
        self.output(write.cache, View::CacheUpdate { positions }, columns)?;
        Ok(Cache { stored: self.reshape(port, [1, key_heads, head_size, slots])?, fresh: write.x })
    }

    /// Several queries.
    fn prefill(&mut self, attention: &Attention, operands: &Operands) -> Result<Storage> {
        let Attention { queries, heads, key_heads, head_size, .. } = *attention;
        let [.., lanes, slots] = self.shape(operands.mask);
        let keys = self.with_new_columns(operands.keys, operands.placement, queries)?;
        let values = self.with_new_columns(operands.values, operands.placement, queries)?;

        let query = self.channels(operands.query, queries)?;
        let query = self.scale(query, attention.scale)?;
        let query = self.swap(query, [1, heads, head_size, lanes])?;
        let query = self.reshape(query, [1, key_heads, attention.group() * lanes, head_size])?;
        let scores = self.product(query, keys, [false, false])?;
        let scores = self.reshape(scores, [1, heads, lanes, slots])?;

        let weights = self.scaled_weights(scores, operands)?;
        let sums = self.weighted_sums(weights, values)?;
        let result = self.scale(sums, operands.weight_scale.recip())?;
        let result = self.swap(result, [1, heads, lanes, head_size])?;
        Ok(Storage::channels(queries, self.reshape(result, [1, heads * head_size, 1, lanes])?))
    }

    /// Puts each new column at its slot by a product with the one-hot `placement`.
    fn with_new_columns(&mut self, cache: Cache, placement: ValueId, rows: usize) -> Result<ValueId> {
        let columns = self.channels(cache.fresh, rows)?;
        let [_, channels, _, lanes] = self.shape(columns);
        let columns = self.reshape(columns, [1, 1, channels, lanes])?;
        let placed = self.product(columns, placement, [false, false])?;
        let placed = self.reshape(placed, self.shape(cache.stored))?;
        self.binary(OpKind::Add, cache.stored, placed)
    }

    /// One query. Its one new column is cheaper to add to the scores and to the result than to the caches.
    fn decode(&mut self, attention: &Attention, operands: &Operands) -> Result<Storage> {
        let Attention { heads, key_heads, head_size, .. } = *attention;
        let [.., slots] = self.shape(operands.mask);
        let key = self.plain_as(operands.keys.fresh, [1, key_heads, 1, head_size])?;
        let value = self.plain_as(operands.values.fresh, [1, key_heads, 1, head_size])?;
        let query = self.plain_as(operands.query, [1, key_heads, attention.group(), head_size])?;
        let query = self.scale(query, attention.scale)?;

        let earlier_scores = self.product(query, operands.keys.stored, [false, false])?;
        let earlier_scores = self.reshape(earlier_scores, [1, heads, 1, slots])?;
        let own_score = self.product(query, key, [false, true])?;
        let own_score = self.reshape(own_score, [1, heads, 1, 1])?;
        // The earlier scores are 0 at the new slot. Adding to them first keeps each broadcast in one direction.
        let everywhere = self.binary(OpKind::Add, earlier_scores, own_score)?;
        let at_own_slot = self.binary(OpKind::Mul, everywhere, operands.placement)?;
        let scores = self.binary(OpKind::Add, earlier_scores, at_own_slot)?;

        let weights = self.scaled_weights(scores, operands)?;
        let earlier_sums = self.weighted_sums(weights, operands.values.stored)?;
        let own_weight = self.binary(OpKind::Mul, weights, operands.placement)?;
        let own_weight = self.reduce(OpKind::ReduceSum, own_weight, 3)?;
        let own_weight = self.reshape(own_weight, [1, key_heads, attention.group(), 1])?;
        let own_term = self.product(own_weight, value, [false, false])?;
        let sums = self.binary(OpKind::Add, earlier_sums, own_term)?;
        Ok(Storage::Plain(self.scale(sums, operands.weight_scale.recip())?))
    }

    /// From scores of `[1, heads, queries, slots]`.
    fn scaled_weights(&mut self, scores: ValueId, operands: &Operands) -> Result<ValueId> {
        let scores = self.binary(OpKind::Add, scores, operands.mask)?;
        let weights = self.softmax_along(scores, 3)?;
        self.scale(weights, operands.weight_scale)
    }

    /// The queries that share a key head are the rows of one product.
    fn weighted_sums(&mut self, weights: ValueId, values: ValueId) -> Result<ValueId> {
        let [_, heads, queries, slots] = self.shape(weights);
        let [_, key_heads, ..] = self.shape(values);
        let by_group = self.reshape(weights, [1, key_heads, heads / key_heads * queries, slots])?;
        self.product(by_group, values, [false, true])
    }
}
