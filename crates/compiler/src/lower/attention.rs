//! Rotary embedding and cached attention, from slices and joins along channels, matmuls and softmax.

use anekit_mil::ops::Call;
use anekit_mil::ops::transformer::Attention;
use anekit_mil::{OpKind, Result, Tensor, ValueId, ensure};

use super::range::{Range, scale_for};
use super::storage::Storage;
use super::{LANES, Lowerer};
use crate::plan::View;

/// What attention reads from ports, beside its operands.
struct Context {
    /// `[1, key heads, head size, slots]`, and zero at the slots of this call.
    keys: ValueId,
    values: ValueId,
    /// Both are `[1, 1, queries, slots]`.
    placement: ValueId,
    mask: ValueId,
    /// What the attention weights are multiplied by before they mix the values.
    scale: f64,
}

impl Lowerer<'_, '_> {
    /// A channel's partner is half a head above or below it. Slicing inside each head is not a proven
    /// form, so all channels are rolled both ways and each roll gets a sine that is zero where it is wrong.
    pub(super) fn rope(&mut self, call: &Call) -> Result<Storage> {
        let (ty, whole) = (call.ty("x")?, call.ty("cos")?.width());
        ensure!(ty.shape[0] == 1, "it has a batch");
        // A vector has each half of a head along the width, so a head is two channels.
        let is_vector = self.is_vector(ty);
        let (size, width) = if is_vector { (2, whole / 2) } else { (whole, self.lanes(ty.rows())) };
        let (heads, half) = (ty.width() / whole, size / 2);
        let channels = heads * size;
        let [x, cos, sin] =
            [("x", channels), ("cos", size), ("sin", size)].map(|(name, channels)| match is_vector {
                true => self.plain_as(call.id(name)?, [1, channels, 1, width]),
                false => self.channels(call.id(name)?, ty.rows()),
            });
        let (x, cos, sin) = (x?, cos?, sin?);
        let term = |this: &mut Self, x, table| {
            let x = this.reshape(x, [1, heads, size, width])?;
            let table = this.reshape(table, [1, 1, size, width])?;
            this.binary(OpKind::Mul, x, table)
        };
        let mut sum = term(self, x, cos)?;
        for (cut, signs) in [(half, [-1f32, 0.0]), (channels - half, [0.0, 1.0])] {
            let parts = [self.narrow(x, 1, cut, channels - cut)?, self.narrow(x, 1, 0, cut)?];
            let rolled = self.join(&parts, 1)?;
            let table = self.once(format!("signs {signs:?}"), &[sin], |this| {
                let signs = Tensor::new([whole], signs.map(|sign| vec![sign; whole / 2]).concat());
                let signs = this.constant(&signs, [1, size, 1, whole / size])?;
                this.binary(OpKind::Mul, sin, signs)
            })?;
            let term = term(self, rolled, table)?;
            sum = self.binary(OpKind::Add, sum, term)?;
        }
        Ok(match is_vector {
            true => Storage::Plain(sum),
            false => Storage::channels(ty.rows(), self.reshape(sum, [1, channels, 1, width])?),
        })
    }

    /// The engine keeps no state, and a cache must not pass through the host. So a program reads each
    /// cache in place, accounts for the new columns itself, and returns just those for the host to store.
    pub(super) fn attention(&mut self, call: &Call) -> Result<Storage> {
        let shape @ Attention { rows, key_heads, head_size, .. } = Attention::of(call)?;
        let positions = call.id("positions")?;
        // One report has softmax fail on any other length than a power of two (R-SOFTMAX-POW2).
        let slots = shape.slots.next_power_of_two().max(LANES);
        // Padding lanes are free in a convolution, but here each would cost a row of scores.
        let queries = if rows == 1 { 1 } else { self.lanes(rows) };
        let mut derived = |view| {
            let port = self.input(positions, view, [1, queries, 1, slots])?;
            self.reshape(port, [1, 1, queries, slots])
        };
        let (placement, mask) = (derived(View::Placement)?, derived(View::Mask { window: shape.window })?);
        let mut stored = |cache: &str, fresh: &str| {
            let (cache, positions) = (call.id(cache)?, call.function[positions].name.clone());
            let fresh = self.channels(call.id(fresh)?, rows)?;
            let stored = self.input(
                cache,
                View::Cache { positions: positions.clone() },
                [1, key_heads * head_size, 1, slots],
            )?;
            self.output(cache, View::CacheUpdate { positions }, fresh)?;
            self.reshape(stored, [1, key_heads, head_size, slots])
        };
        let (keys, values) = (stored("key_cache", "key")?, stored("value_cache", "value")?);
        // The weights sum to 1, so the sum is no larger than a value; unscaled, their products would vanish.
        let scale = match self.analysis.ranges.get(&call.id("value")?) {
            Some(Range::AtMost(bound)) => scale_for(*bound).max(0.5),
            _ => 0.5,
        };
        let context = Context { keys, values, placement, mask, scale };
        if rows == 1 { self.attend_once(call, &shape, context) } else { self.attend(call, &shape, context) }
    }

    /// Adds the new columns to each cache with a one-hot product.
    fn attend(&mut self, call: &Call, shape: &Attention, context: Context) -> Result<Storage> {
        let (&Attention { rows, heads, key_heads, head_size, .. }, [.., lanes, slots]) =
            (shape, self.shape(context.mask));
        let mut updated = |stored, fresh| {
            let fresh = self.channels(call.id(fresh)?, rows)?;
            let fresh = self.reshape(fresh, [1, 1, key_heads * head_size, lanes])?;
            let placed = self.product(fresh, context.placement, [false, false])?;
            let placed = self.reshape(placed, self.shape(stored))?;
            self.binary(OpKind::Add, stored, placed)
        };
        let (keys, values) = (updated(context.keys, "key")?, updated(context.values, "value")?);
        let query = self.channels(call.id("query")?, rows)?;
        let query = self.scale(query, shape.scale)?;
        let query = self.swap(query, [1, heads, head_size, lanes])?;
        let query = self.reshape(query, [1, key_heads, shape.group() * lanes, head_size])?;
        let scores = self.product(query, keys, [false, false])?;
        let scores = self.reshape(scores, [1, heads, lanes, slots])?;
        let (_, sums) = self.mix(scores, values, &context)?;
        let mixed = self.scale(sums, context.scale.recip())?;
        let mixed = self.swap(mixed, [1, heads, lanes, head_size])?;
        Ok(Storage::channels(rows, self.reshape(mixed, [1, heads * head_size, 1, lanes])?))
    }

    /// One new column is cheaper to add to the scores and to the result than to the caches.
    fn attend_once(&mut self, call: &Call, shape: &Attention, context: Context) -> Result<Storage> {
        let (&Attention { heads, key_heads, head_size, .. }, slots) = (shape, self.shape(context.mask)[3]);
        let [key, value] =
            ["key", "value"].map(|name| self.plain_as(call.id(name)?, [1, key_heads, 1, head_size]));
        let query = self.plain_as(call.id("query")?, [1, key_heads, shape.group(), head_size])?;
        let query = self.scale(query, shape.scale)?;
        let earlier = self.product(query, context.keys, [false, false])?;
        let earlier = self.reshape(earlier, [1, heads, 1, slots])?;
        let own = self.product(query, key?, [false, true])?;
        // The earlier scores are 0 at the new slot. Adding to them first keeps each broadcast in one direction.
        let own =
            self.reshape(own, [1, heads, 1, 1]).and_then(|own| self.binary(OpKind::Add, earlier, own))?;
        let scores = self
            .binary(OpKind::Mul, own, context.placement)
            .and_then(|own| self.binary(OpKind::Add, earlier, own))?;
        let (weights, sums) = self.mix(scores, context.values, &context)?;
        let share = self
            .binary(OpKind::Mul, weights, context.placement)
            .and_then(|own| self.reduce(OpKind::ReduceSum, own, 3))?;
        let share = self.reshape(share, [1, key_heads, shape.group(), 1])?;
        let sums = self
            .product(share, value?, [false, false])
            .and_then(|own| self.binary(OpKind::Add, sums, own))?;
        Ok(Storage::Plain(self.scale(sums, context.scale.recip())?))
    }

    /// The weights that `[1, heads, queries, slots]` of scores give, and the values mixed by them, both scaled.
    fn mix(&mut self, scores: ValueId, values: ValueId, context: &Context) -> Result<(ValueId, ValueId)> {
        let ([_, heads, queries, slots], key_heads) = (self.shape(scores), self.shape(values)[1]);
        let scores = self.binary(OpKind::Add, scores, context.mask)?;
        let weights = self.softmax_along(scores, 3)?;
        let scaled = self.scale(weights, context.scale)?;
        let by_group = self.reshape(scaled, [1, key_heads, heads / key_heads * queries, slots])?;
        Ok((scaled, self.product(by_group, values, [false, true])?))
    }
}
