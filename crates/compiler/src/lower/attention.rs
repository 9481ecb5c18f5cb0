//! Rotary embedding and cached attention, from slices and joins along channels, matmuls and softmax.

use anekit_mil::ops::Call;
use anekit_mil::ops::transformer::Attention;
use anekit_mil::{Result, Tensor, ValueId, args, ensure};

use super::forms::{Form, lanes};
use super::range::{Range, scale_for};
use super::{LANES, Lowerer};
use crate::plan::View;

impl Lowerer<'_, '_> {
    /// A channel's partner is half a head above or below it. Slicing inside each head is not a proven
    /// form, so all channels are rolled both ways and each roll gets a sine that is zero where it is wrong.
    pub(super) fn rope(&mut self, call: &Call) -> Result<Form> {
        let (ty, size) = (call.ty("x")?, call.ty("cos")?.width());
        ensure!(ty.shape[0] == 1, "it has a batch");
        let (rows, channels, half) = (ty.rows(), ty.width(), size / 2);
        let [x, cos, sin] = ["x", "cos", "sin"].map(|name| self.channels(call.id(name)?, rows));
        let (x, cos, sin) = (x?, cos?, sin?);
        let term = |this: &mut Self, x, table| {
            let x = this.reshape(x, [1, channels / size, size, lanes(rows)])?;
            let table = this.reshape(table, [1, 1, size, lanes(rows)])?;
            this.binary("mul", x, table)
        };
        let mut sum = term(self, x, cos)?;
        for (cut, signs) in [(half, [-1f32, 0.0]), (channels - half, [0.0, 1.0])] {
            let parts = [self.narrow(x, 1, cut, channels - cut)?, self.narrow(x, 1, 0, cut)?];
            let rolled = self.join(&parts, 1)?;
            let table = self.half_signed(sin, signs)?;
            let term = term(self, rolled, table)?;
            sum = self.binary("add", sum, term)?;
        }
        Ok(Form::channels(rows, self.reshape(sum, [1, channels, 1, lanes(rows)])?))
    }

    /// Multiplies the first and second half of the channels by a sign each, once for all layers.
    fn half_signed(&mut self, table: ValueId, signs: [f32; 2]) -> Result<ValueId> {
        let key = (format!("signs {signs:?}"), vec![table]);
        if let Some(&known) = self.made.get(&key) {
            return Ok(known);
        }
        let size = self.shape(table)[1];
        let signs = self.constant(
            &Tensor::new([size], signs.map(|sign| vec![sign; size / 2]).concat()),
            [1, size, 1, 1],
        )?;
        let signed = self.binary("mul", table, signs)?;
        self.made.insert(key, signed);
        Ok(signed)
    }

    /// The engine keeps no state, and a cache must not pass through the host. So a program reads each
    /// cache in place, adds the new columns with a one-hot matmul, and returns just those for the host to store.
    pub(super) fn attention(&mut self, call: &Call) -> Result<Form> {
        let shape @ Attention { rows, heads, key_heads, head_size, .. } = Attention::of(call)?;
        let positions = call.id("positions")?;
        // One report has softmax fail on any other length than a power of two (R-SOFTMAX-POW2).
        let (lanes, slots) = (lanes(rows), shape.slots.next_power_of_two().max(LANES));
        let placement = self.input(positions, View::Placement, [1, lanes, 1, slots])?;
        let placement = self.reshape(placement, [1, 1, lanes, slots])?;
        let mut updated = |cache: &str, fresh: &str| {
            let (cache, positions) = (call.id(cache)?, call.function[positions].name.clone());
            let (fresh, channels) = (self.channels(call.id(fresh)?, rows)?, key_heads * head_size);
            let stored =
                self.input(cache, View::Cache { positions: positions.clone() }, [1, channels, 1, slots])?;
            self.output(cache, View::CacheUpdate { positions }, fresh)?;
            let fresh = self.reshape(fresh, [1, 1, channels, lanes])?;
            let placed = self.product(fresh, placement, [false, false])?;
            let by_head = [1, key_heads, head_size, slots];
            let (stored, placed) = (self.reshape(stored, by_head)?, self.reshape(placed, by_head)?);
            self.binary("add", stored, placed)
        };
        let (keys, values) = (updated("key_cache", "key")?, updated("value_cache", "value")?);

        // Padding lanes are free in a convolution, but here each would cost a row of scores.
        let queries = if rows == 1 { 1 } else { lanes };
        let (by_head, by_group) =
            (|width| [1, heads, queries, width], |width| [1, key_heads, shape.group() * queries, width]);
        let all_lanes = self.channels(call.id("query")?, rows)?;
        let query = self.narrow(all_lanes, 3, 0, queries)?;
        let query = self.scale(query, shape.scale)?;
        let query = self.swap(query, [1, heads, head_size, queries])?;
        let query = self.reshape(query, by_group(head_size))?;
        let scores = self.product(query, keys, [false, false])?;
        let scores = self.reshape(scores, by_head(slots))?;
        let mask = self.input(positions, View::Mask { window: shape.window }, [1, queries, 1, slots])?;
        let mask = self.reshape(mask, [1, 1, queries, slots])?;
        let scores = self.binary("add", scores, mask)?;
        let weights = self.emit("softmax", args![x = scores, axis = -1])?;

        // The weights sum to 1, so the sum is no larger than a value; unscaled, their products would vanish.
        let scale = match self.knowledge.ranges.get(&call.id("value")?) {
            Some(Range::AtMost(bound)) => scale_for(*bound).max(0.5),
            _ => 0.5,
        };
        let weights = self.scale(weights, scale)?;
        let weights = self.reshape(weights, by_group(slots))?;
        let mixed = self.product(weights, values, [false, true])?;
        let mixed = self.scale(mixed, scale.recip())?;
        let mixed = self.swap(mixed, by_head(head_size))?;
        let mut mixed = self.reshape(mixed, [1, heads * head_size, 1, queries])?;
        if queries < lanes {
            let zeros = self.binary("sub", all_lanes, all_lanes)?;
            mixed = self.binary("add", zeros, mixed)?;
        }
        Ok(Form::channels(rows, mixed))
    }
}
