//! Attention in simpler ops. Differentiation uses this, so attention needs no gradient rule of its own.

use super::Attention;
use crate::ops::Call;
use crate::ops::decomposition::Decomposer;
use crate::{DType, OpKind, Result, Tensor, ValueId, args, ensure};

/// Added to a score that must not count. It is the least fp16, as the engine does not carry an infinity safely.
pub(super) const HIDDEN: f32 = -65504.0;

/// Whether an attention has the form that also writes its caches.
pub(super) fn writes_caches(call: &Call) -> bool {
    call.has("key_cache") || call.has("value_cache")
}

pub(super) fn decompose(s: &mut Decomposer) -> Result<Vec<ValueId>> {
    ensure!(!s.call.has("visible"), "with `visible`, it has no spelling in simpler ops");
    if writes_caches(&s.call) {
        return Ok(vec![with_separate_writes(s)?]);
    }
    let attention = Attention::of(&s.call)?;
    let query = s.get("query")?;
    let dtype = s.dtype(query);
    // Scaling first keeps the sums small.
    let query = s.with(OpKind::Mul, query, attention.scale)?;
    let key = s.get("key")?;
    let key = s.cast(key, dtype)?;
    let value = s.get("value")?;
    let value = s.cast(value, dtype)?;
    if attention.has_head_axis {
        return Ok(vec![by_heads(s, &attention, query, key, value)?]);
    }
    let scores = s.op(OpKind::Matmul, args![x = query, y = key, transpose_y = true])?;
    let scores = repeated(s, scores, &attention.score_shape())?;
    let weights = weights(s, &attention, scores)?;
    Ok(vec![s.binary(OpKind::Matmul, weights, value)?])
}

fn with_separate_writes(s: &mut Decomposer) -> Result<ValueId> {
    ensure!(s.call.id("key_cache")? != s.call.id("value_cache")?, "keys and values need a cache each");
    ensure!(!s.call.has("causal"), "with `key_cache` it is always causal, so leave `causal` out");
    let positions = s.get("positions")?;
    let mut written = |cache: &str, x: &str| {
        let operands = args![cache = s.get(cache)?, x = s.get(x)?, slots = positions];
        s.op(OpKind::CacheWrite, operands)
    };
    let operands = args![
        key = written("key_cache", "key")?,
        value = written("value_cache", "value")?,
        query = s.get("query")?,
        mask = s.optional("mask")?,
        positions = positions,
        heads = s.optional("heads")?,
        scale = s.optional("scale")?,
        causal = true,
        window = s.optional("window")?,
    ];
    s.op(OpKind::Attention, operands)
}

/// Every transpose here swaps the last two axes, and the first ones make their operand channel-first. On the engine,
/// where activations are so already, those cost nothing, in the backward pass too.
fn by_heads(
    s: &mut Decomposer,
    attention: &Attention,
    query: ValueId,
    key: ValueId,
    value: ValueId,
) -> Result<ValueId> {
    let Attention { queries, keys, heads, key_heads, head_size, value_size, .. } = *attention;
    let items = attention.items();
    // The queries that share a key head are stacked, so keys and values are never repeated.
    let grouped = |width| [1, items * key_heads, attention.group() * queries, width];

    let query = split_heads(s, attention, query, heads)?;
    let query = swap_last_axes(s, query, [1, items * heads, head_size, queries])?;
    let query = s.reshape(query, &grouped(head_size))?;
    let key = split_heads(s, attention, key, key_heads)?;
    let value = split_heads(s, attention, value, key_heads)?;

    let scores = s.op(OpKind::Matmul, args![x = query, y = key, transpose_x = false, transpose_y = false])?;
    let scores = s.reshape(scores, &[1, items * heads, queries, keys])?;
    let weights = weights(s, attention, scores)?;
    let weights = s.reshape(weights, &grouped(keys))?;
    let sums =
        s.op(OpKind::Matmul, args![x = weights, y = value, transpose_x = false, transpose_y = true])?;

    let by_head = swap_last_axes(s, sums, [1, items * heads, queries, value_size])?;
    let by_row = swap_last_axes(s, by_head, [1, items, heads * value_size, queries])?;
    s.reshape(by_row, &attention.batched(&[queries, heads * value_size]))
}

/// `[batch.., rows, heads * size]` as `[1, items * heads, size, rows]`.
fn split_heads(s: &mut Decomposer, attention: &Attention, x: ValueId, heads: usize) -> Result<ValueId> {
    let shape = s.shape(x);
    let rows = shape[shape.len() - 2];
    let width = shape[shape.len() - 1];
    let x = repeated(s, x, &attention.batched(&[rows, width]))?;
    let x = swap_last_axes(s, x, [1, attention.items(), rows, width])?;
    s.reshape(x, &[1, attention.items() * heads, width / heads, rows])
}

/// Views `x` as `shape` first.
fn swap_last_axes(s: &mut Decomposer, x: ValueId, shape: [usize; 4]) -> Result<ValueId> {
    let x = s.reshape(x, &shape)?;
    s.transpose(x, &[0, 1, 3, 2])
}

/// Broadcasts by a product with ones, which has a gradient where `tile` has none.
fn repeated(s: &mut Decomposer, x: ValueId, shape: &[usize]) -> Result<ValueId> {
    if s.shape(x).iter().product::<usize>() == shape.iter().product() {
        return s.reshape(x, shape);
    }
    let one = s.scalar(s.dtype(x), 1.0);
    let one = s.reshape(one, &vec![1; shape.len()])?;
    let batch = [&shape[..shape.len() - 2], &[1, 1]].concat();
    let ones = s.broadcast(one, &batch)?;
    s.binary(OpKind::Mul, x, ones)
}

/// Masks the scores and takes their softmax. Their last two axes are the queries and the keys.
fn weights(s: &mut Decomposer, attention: &Attention, mut scores: ValueId) -> Result<ValueId> {
    let dtype = s.dtype(scores);
    if let Some(window) = attention.window {
        if let Some(positions) = s.optional("positions")? {
            let mask = mask_from_positions(s, attention, positions, window, dtype)?;
            scores = s.reshape(scores, &attention.score_shape())?;
            scores = s.binary(OpKind::Add, scores, mask)?;
        } else {
            let shape = crate::shape::with_rank(&[attention.queries, attention.keys], s.shape(scores).len());
            let mask = attention.causal_mask(window)?.reshape(shape).cast(dtype);
            scores = s.op(OpKind::Add, args![x = scores, y = mask])?;
        }
    }
    if let Some(mask) = s.optional("mask")? {
        let mask = s.cast(mask, dtype)?;
        let shape = s.shape(scores);
        scores = s.reshape(scores, &attention.score_shape())?;
        scores = s.binary(OpKind::Add, scores, mask)?;
        // Otherwise a backward pass would keep the weights twice, once in each shape.
        scores = s.reshape(scores, &shape)?;
    }
    s.op(OpKind::Softmax, args![x = scores, axis = -1])
}

fn mask_from_positions(
    s: &mut Decomposer,
    attention: &Attention,
    positions: ValueId,
    window: usize,
    dtype: DType,
) -> Result<ValueId> {
    let column: &[usize] =
        if attention.has_head_axis { &[1, attention.queries, 1] } else { &[attention.queries, 1] };
    let positions = s.cast(positions, DType::Int32)?;
    let positions = s.reshape(positions, &attention.batched(column))?;
    let key_positions = Tensor::new([attention.keys], (0..attention.keys as i32).collect());
    let distance = s.op(OpKind::Sub, args![x = positions, y = key_positions])?;
    let is_past = s.with(OpKind::GreaterEqual, distance, 0.0)?;
    let is_near = s.with(OpKind::Less, distance, window as f64)?;
    let is_seen = s.binary(OpKind::LogicalAnd, is_past, is_near)?;
    let seen = s.scalar(dtype, 0.0);
    let hidden = s.scalar(dtype, HIDDEN.into());
    s.op(OpKind::Select, args![cond = is_seen, a = seen, b = hidden])
}
