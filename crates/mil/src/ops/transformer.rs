//! Composites that MIL lacks. They stay whole in a portable graph until a device fuses or lowers them.
//!
//! Activations are `[batch, sequence, heads * head size]`.

use std::ops::Range;

use super::matrix::dot;
use super::reduction::softmax;
use super::{Call, OpDef, Role, attribute, option, param, tensor};
use crate::{Result, Tensor, TensorType, ensure};

/// Rotates the pairs (i, i + half) of each head. `cos` and `sin` are `[1, sequence, head size]`.
pub(super) const ROPE: OpDef = OpDef::new(&[tensor("x"), tensor("cos"), tensor("sin")], rope_type, rope);

/// Causal attention with grouped queries. Row `s` stores its key and value in slot `positions[s]` of
/// the caches, `[1, slots, key heads * head size]`, and attends to that slot and the `window - 1`
/// before it. A negative position marks a padding row: it stores nothing, and its result means nothing.
pub(super) const ATTENTION: OpDef = OpDef::new(
    &[
        tensor("query"),
        tensor("key"),
        tensor("value"),
        tensor("positions"),
        param("key_cache", Role::WrittenState),
        param("value_cache", Role::WrittenState),
        attribute("heads"),
        option("scale"),
        option("window"),
    ],
    |call| Attention::of(call).and(Ok(vec![call.ty("query")?.clone()])),
    attention,
)
.with_macs(|call| Ok(2 * call.ty("query")?.count() * Attention::of(call)?.slots));

fn rope_type(call: &Call) -> Result<Vec<TensorType>> {
    let (x, cos) = (call.float("x")?, call.float("cos")?);
    let size = cos.width();
    ensure!(
        x.rank() == 3 && size > 0 && size.is_multiple_of(2) && x.width().is_multiple_of(size),
        "`x` {:?} must be [batch, sequence, heads * {size}], with an even head size",
        x.shape
    );
    call.check_optional("cos", &[1, x.shape[1], size])?;
    call.check_optional("sin", &cos.shape)?;
    Ok(vec![x.clone()])
}

fn rope(call: &Call) -> Result<Vec<Tensor>> {
    let (x, cos, sin) = (call.numbers("x")?, call.numbers("cos")?, call.numbers("sin")?);
    let (ty, size) = (call.ty("x")?, call.ty("cos")?.width());
    call.result((0..x.len()).map(|index| {
        let angle = index / ty.width() % ty.shape[1] * size + index % size;
        let partner = if index % size < size / 2 { -x[index + size / 2] } else { x[index - size / 2] };
        x[index] * cos[angle] + partner * sin[angle]
    }))
}

#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub rows: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_size: usize,
    /// How many positions the caches hold.
    pub slots: usize,
    pub scale: f64,
    /// How many positions a row sees, its own included.
    pub window: usize,
}

impl Attention {
    pub fn of(call: &Call) -> Result<Self> {
        let (query, key, heads) = (call.float("query")?, call.float("key")?, call.positive_or("heads", 1)?);
        let (rows, head_size) = (query.rows(), query.width() / heads);
        ensure!(
            head_size > 0 && query.shape == [1, rows, heads * head_size],
            "`query` {:?} must be [1, sequence, {heads} * head size]",
            query.shape
        );
        let key_heads = key.width() / head_size;
        ensure!(
            key_heads > 0 && heads.is_multiple_of(key_heads),
            "{heads} query heads cannot share {key_heads} key heads"
        );
        let slots = call.ty("key_cache")?.rows();
        ensure!(
            slots > 0 && call.id("key_cache")? != call.id("value_cache")?,
            "keys and values need a cache each"
        );
        for (name, length) in [("key", rows), ("value", rows), ("key_cache", slots), ("value_cache", slots)] {
            call.check_optional(name, &[1, length, key_heads * head_size])?;
        }
        let positions = call.ty("positions")?;
        ensure!(
            positions.dtype.is_integer() && positions.shape == [1, rows],
            "`positions` must be int32 [1, {rows}], not {positions}"
        );
        let scale = call.number_or("scale", (head_size as f64).sqrt().recip())?;
        Ok(Self {
            rows,
            heads,
            key_heads,
            head_size,
            slots,
            scale,
            window: call.positive_or("window", slots)?.min(slots),
        })
    }

    /// How many query heads share one key head.
    pub fn group(&self) -> usize {
        self.heads / self.key_heads
    }
}

/// Each row's cache slot, or `None` for padding.
pub fn cache_slots(positions: &Tensor, slots: usize) -> Result<Vec<Option<usize>>> {
    let slot = |row| {
        let position = positions.integer(row);
        ensure!(position < slots as i128, "position {position} is past the end of a cache of {slots}");
        Ok(usize::try_from(position).ok())
    };
    (0..positions.count()).map(slot).collect()
}

/// The slots that the row in `slot` attends to.
pub fn visible(slot: usize, window: usize) -> Range<usize> {
    (slot + 1).saturating_sub(window)..slot + 1
}

fn attention(call: &Call) -> Result<Vec<Tensor>> {
    let shape = Attention::of(call)?;
    let (size, width) = (shape.head_size, shape.key_heads * shape.head_size);
    let slots = cache_slots(call.tensor("positions")?, shape.slots)?;
    let updated = |cache: &str, fresh: &str| {
        let (mut cache, fresh) = (call.numbers(cache)?, call.numbers(fresh)?);
        for (slot, row) in slots.iter().zip(fresh.chunks_exact(width)) {
            slot.inspect(|slot| cache[slot * width..][..width].copy_from_slice(row));
        }
        Ok(cache)
    };
    let (keys, values) = (updated("key_cache", "key")?, updated("value_cache", "value")?);
    let mut result = Vec::new();
    for (index, query) in call.numbers("query")?.chunks_exact(size).enumerate() {
        let seen = slots[index / shape.heads].map_or(0..0, |slot| visible(slot, shape.window));
        let start = |slot: usize| slot * width + index % shape.heads / shape.group() * size;
        let mut weights: Vec<_> =
            seen.clone().map(|slot| shape.scale * dot(query, &keys[start(slot)..][..size])).collect();
        softmax(&mut weights);
        let mix = |channel| {
            seen.clone()
                .zip(&weights)
                .map(|(slot, weight)| weight * values[start(slot) + channel])
                .sum::<f64>()
        };
        result.extend((0..size).map(mix));
    }
    let cache = |numbers| Ok(Tensor::from_numbers(call.ty("key_cache")?.clone(), numbers));
    Ok([call.result(result)?, vec![cache(keys)?, cache(values)?]].concat())
}
