//! Attention: its operands, its sizes and its plain evaluation.

use std::ops::Range;

use super::{cache_slots, decomposition, visible};
use crate::ops::matrix::dot;
use crate::ops::reduction::softmax;
use crate::ops::{self, Call, OpDef, Role, option, param, tensor};
use crate::{DType, Result, Tensor, TensorType, bail, ensure, shape};

/// `softmax(scale * query . key + mask) . value`, for each head.
///
/// | Operand | Shape |
/// |---|---|
/// | `query` | `[batch.., queries, heads * head size]` |
/// | `key` | `[batch.., keys, key heads * head size]` |
/// | `value` | `[batch.., keys, key heads * value size]` |
/// | `mask` | Broadcasts to `[batch.., heads, queries, keys]` |
/// | `positions` | `[batch.., queries]` |
/// | `visible` | `[batch.., queries, keys / 32]` |
/// | The result | `[batch.., queries, heads * value size]` |
///
/// The batch axes of `query`, `key` and `value` broadcast. With fewer key heads than heads, neighbouring heads
/// share one. Without `heads` there is one head, and `mask` has no axis for it.
///
/// If `causal`, a query sees the key at its own position and the `window - 1` before it, or all before it. The
/// queries stand at the last keys, unless `positions` says where. A negative position marks padding, whose result
/// means nothing. In place of all that, [`visible`] may name the keys that each query sees.
///
/// With `key_cache` and `value_cache` the op is short for a `cache_write` to each and a causal attention over both.
/// Compiled folders hold this form. Fixing shapes replaces it, so no device sees it.
pub(in crate::ops) const ATTENTION: OpDef = OpDef::new(
    &[
        tensor("query"),
        tensor("key"),
        tensor("value"),
        tensor("mask").optional(),
        tensor("positions").optional(),
        tensor("visible").optional(),
        param("key_cache", Role::WrittenState).optional(),
        param("value_cache", Role::WrittenState).optional(),
        option("heads"),
        option("scale"),
        option("causal"),
        option("window"),
    ],
    types,
    evaluate,
)
.with_macs(macs)
.decomposed_when(decomposition::writes_caches, decomposition::decompose);

/// The sizes and attributes of an `attention`.
#[derive(Clone, Debug)]
pub struct Attention {
    pub batch: Vec<usize>,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_size: usize,
    pub value_size: usize,
    /// Whether `heads` is given, so that the scores have an axis for them.
    pub has_head_axis: bool,
    pub scale: f64,
    /// If it is causal, how many keys a query sees, its own included.
    pub window: Option<usize>,
}

impl Attention {
    pub fn of(call: &Call) -> Result<Self> {
        ensure!(!decomposition::writes_caches(call), "with `key_cache`, it cannot run as it is written");
        let query = matrices(call, "query")?;
        let key = matrices(call, "key")?;
        let value = matrices(call, "value")?;
        let is_one_cache =
            call.id("key")? == call.id("value")? && call.function[call.id("key")?].ty.is_state();
        ensure!(!is_one_cache, "keys and values need a cache each");
        ensure!(key.rows == value.rows, "there are {} keys but {} values", key.rows, value.rows);
        ensure!(key.rows > 0, "there must be at least one key");

        let heads = call.positive_or("heads", 1)?;
        let head_size = query.divided("query", heads, "heads")?;
        let key_heads = key.divided("key", head_size, "channels of a head")?;
        let value_size = value.divided("value", key_heads, "key heads")?;
        ensure!(heads.is_multiple_of(key_heads), "{heads} query heads cannot share {key_heads} key heads");

        let attention = Self {
            batch: shape::broadcast(&shape::broadcast(query.batch, key.batch)?, value.batch)?,
            queries: query.rows,
            keys: key.rows,
            heads,
            key_heads,
            head_size,
            value_size,
            has_head_axis: call.has("heads"),
            scale: call.number_or("scale", (head_size as f64).sqrt().recip())?,
            window: window(call, key.rows)?,
        };
        shape::checked_count(&attention.batch)?;
        attention.check_mask(call)?;
        attention.check_positions(call)?;
        attention.check_visible(call)?;
        Ok(attention)
    }

    fn check_mask(&self, call: &Call) -> Result<()> {
        if call.has("mask") {
            let mask = &call.float("mask")?.shape;
            let scores = self.score_shape();
            let fits = shape::broadcast(mask, &scores).is_ok_and(|both| both == scores);
            ensure!(fits, "`mask` {mask:?} must broadcast to the scores, which are {scores:?}");
        }
        Ok(())
    }

    fn check_positions(&self, call: &Call) -> Result<()> {
        let Self { queries, keys, .. } = *self;
        if call.has("positions") {
            let positions = call.ty("positions")?;
            let expected = self.batched(&[queries]);
            ensure!(
                positions.dtype.is_integer() && positions.shape == expected,
                "`positions` must be int32 {expected:?}, not {positions}"
            );
        } else if self.window.is_some() {
            ensure!(queries <= keys, "{queries} causal queries cannot stand at the last of {keys} keys");
        }
        Ok(())
    }

    fn check_visible(&self, call: &Call) -> Result<()> {
        if call.has("visible") {
            ensure!(self.window.is_none(), "`visible` takes the place of `causal`");
            let ty = call.ty("visible")?;
            let expected = TensorType::new(DType::Int32, self.batched(&[self.queries, self.words()]));
            ensure!(*ty == expected, "`visible` must be {expected}, not {ty}");
        }
        Ok(())
    }

    /// How many words of `visible` a query has.
    pub fn words(&self) -> usize {
        self.keys.div_ceil(visible::WORD)
    }

    /// Those words for each query, if the op has them.
    pub fn visible_words<'a>(&self, call: &Call<'a>) -> Result<Option<Vec<&'a [i32]>>> {
        if !call.has("visible") {
            return Ok(None);
        }
        let Some(words) = call.tensor("visible")?.as_slice() else { bail!("`visible` must be int32") };
        Ok(Some(words.chunks(self.words()).collect()))
    }

    /// How many sequences the batch holds.
    pub fn items(&self) -> usize {
        self.batch.iter().product()
    }

    /// How many query heads share one key head.
    pub fn group(&self) -> usize {
        self.heads / self.key_heads
    }

    /// The batch's axes, and then these.
    pub fn batched(&self, axes: &[usize]) -> Vec<usize> {
        [&self.batch, axes].concat()
    }

    pub fn score_shape(&self) -> Vec<usize> {
        if self.has_head_axis {
            self.batched(&[self.heads, self.queries, self.keys])
        } else {
            self.batched(&[self.queries, self.keys])
        }
    }

    /// From the first key that each query sees to the last, sequence after sequence. Padding sees none.
    pub fn visible_keys(&self, call: &Call) -> Result<Vec<Range<usize>>> {
        if let Some(rows) = self.visible_words(call)? {
            return Ok(rows.iter().map(|words| visible::extent(words, 0..self.keys)).collect());
        }
        let count = self.items() * self.queries;
        let Some(window) = self.window else { return Ok(vec![0..self.keys; count]) };
        if !call.has("positions") {
            let first = self.keys - self.queries;
            return Ok((0..count).map(|row| causal_keys(first + row % self.queries, window)).collect());
        }
        let slots = cache_slots(call.tensor("positions")?, self.keys)?;
        Ok(slots.into_iter().map(|slot| slot.map_or(0..0, |slot| causal_keys(slot, window))).collect())
    }

    /// `[1, 1, queries, keys]` to add to the scores, for a causal attention without `positions`.
    pub fn causal_mask(&self, window: usize) -> Result<Tensor> {
        let count = shape::checked_count(&[self.queries, self.keys])?;
        shape::check_memory(count * size_of::<f32>())?;
        let mut mask = vec![decomposition::HIDDEN; count];
        for (row, position) in mask.chunks_exact_mut(self.keys).zip(self.keys - self.queries..) {
            row[causal_keys(position, window)].fill(0.0);
        }
        Ok(Tensor::new([1, 1, self.queries, self.keys], mask))
    }
}

/// The keys that a causal query at `position` sees.
pub fn causal_keys(position: usize, window: usize) -> Range<usize> {
    (position + 1).saturating_sub(window)..position + 1
}

/// An operand as a batch of matrices.
struct Matrices<'a> {
    batch: &'a [usize],
    rows: usize,
    width: usize,
}

fn matrices<'a>(call: &Call<'a>, name: &str) -> Result<Matrices<'a>> {
    let shape = &call.float(name)?.shape;
    let Some((batch, &[rows, width])) = shape.split_last_chunk() else {
        bail!("`{name}` must be [batch.., sequence, channels], not {shape:?}")
    };
    Ok(Matrices { batch, rows, width })
}

impl Matrices<'_> {
    fn divided(&self, name: &str, divisor: usize, what: &str) -> Result<usize> {
        let width = self.width;
        ensure!(
            width > 0 && width.is_multiple_of(divisor),
            "`{name}` has {width} channels, which is not a positive multiple of the {divisor} {what}"
        );
        Ok(width / divisor)
    }
}

fn window(call: &Call, keys: usize) -> Result<Option<usize>> {
    if call.flag("causal")? {
        return Ok(Some(call.positive_or("window", keys)?.min(keys)));
    }
    ensure!(!call.has("window") && !call.has("positions"), "`window` and `positions` need `causal`");
    Ok(None)
}

fn types(call: &Call) -> Result<Vec<TensorType>> {
    if decomposition::writes_caches(call) {
        return ops::decomposition::types(call);
    }
    let attention = Attention::of(call)?;
    let shape = attention.batched(&[attention.queries, attention.heads * attention.value_size]);
    Ok(vec![call.ty("query")?.with_shape(shape)])
}

fn macs(call: &Call) -> Result<usize> {
    if decomposition::writes_caches(call) {
        return ops::decomposition::macs(call);
    }
    let attention = Attention::of(call)?;
    Ok(attention
        .score_shape()
        .into_iter()
        .fold(attention.head_size + attention.value_size, usize::saturating_mul))
}

/// Goes query by query, and so shares nothing with the decomposition, which is tested against it.
fn evaluate(call: &Call) -> Result<Vec<Tensor>> {
    let attention = Attention::of(call)?;
    let Attention { queries, keys, heads, key_heads, head_size, value_size, scale, .. } = attention;
    let whole_batch = |name: &str, matrix: [usize; 2]| -> Result<Vec<f64>> {
        Ok(call.tensor(name)?.broadcast_to(&attention.batched(&matrix)).to_f64())
    };
    let query = whole_batch("query", [queries, heads * head_size])?;
    let key = whole_batch("key", [keys, key_heads * head_size])?;
    let value = whole_batch("value", [keys, key_heads * value_size])?;
    let mut mask = None;
    if call.has("mask") {
        mask = Some(call.tensor("mask")?.broadcast_to(&attention.score_shape()).to_f64());
    }

    let words = attention.visible_words(call)?;
    let mut result = Vec::new();
    for (row, extent) in attention.visible_keys(call)?.into_iter().enumerate() {
        let seen = extent.filter(|&key| words.as_ref().is_none_or(|words| visible::shows(words[row], key)));
        let item = row / queries;
        for head in 0..heads {
            let query = &query[(row * heads + head) * head_size..][..head_size];
            let mask_start = ((item * heads + head) * queries + row % queries) * keys;
            // Where this head's part of a key or a value is, counted in heads.
            let place = |slot: usize| (item * keys + slot) * key_heads + head / attention.group();
            let score = |slot: usize| {
                let product = dot(query, &key[place(slot) * head_size..][..head_size]);
                scale * product + mask.as_ref().map_or(0.0, |mask| mask[mask_start + slot])
            };
            let mut weights: Vec<_> = seen.clone().map(score).collect();
            softmax(&mut weights);
            for channel in 0..value_size {
                let values = seen.clone().map(|slot| value[place(slot) * value_size + channel]);
                result.push(values.zip(&weights).map(|(value, weight)| value * weight).sum::<f64>());
            }
        }
    }
    call.result(result)
}
