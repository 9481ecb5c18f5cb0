//! Attention and rotary embeddings.

use anekit_mil::{DType, OpKind, Result, ensure};

use super::{Definition, Node, Value, op, several};
use crate::onnx::value::{Operand, concat, stack};

const ATTRIBUTES: &str = "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size \
                          scale softcap softmax_precision";

pub const OPS: &[Definition] = &[
    several("Attention", 7, ATTRIBUTES, attention).in_fp32(),
    op("RotaryEmbedding", 4, "interleaved num_heads rotary_embedding_dim", rotate),
];

/// `[batch, heads, sequence, size]`, from that or from `[batch, sequence, heads * size]`.
fn by_head<'a>(node: Node<'a>, x: Value<'a>, heads: &str) -> Result<Value<'a>> {
    if x.rank() == 4 {
        return Ok(x);
    }
    split_heads(x, node.count(heads, None)?)
}

/// `[batch, heads, sequence, size]`, from `[batch, sequence, heads * size]`.
pub fn split_heads(x: Value, heads: usize) -> Result<Value> {
    let [batch, length, width] = x.dims()?;
    ensure!(heads > 0 && width.is_multiple_of(heads), "{width} channels do not split into {heads} heads");
    x.reshape(&[batch, length, heads, width / heads])?.permute(&[0, 2, 1, 3])
}

pub fn join_heads(x: Value) -> Result<Value> {
    let [batch, heads, length, size] = x.dims()?;
    x.permute(&[0, 2, 1, 3])?.reshape(&[batch, length, heads * size])
}

/// Undoes [`by_head`] for a result that is to be laid out as `like` is.
pub fn as_given<'a>(x: Value<'a>, like: Value) -> Result<Value<'a>> {
    if like.rank() == 4 { Ok(x) } else { join_heads(x) }
}

/// Keys or values with a copy of each head for every query head that shares it.
pub fn repeat_heads(x: Value, heads: usize) -> Result<Value> {
    let [batch, own, length, size] = x.dims()?;
    ensure!(own > 0 && heads.is_multiple_of(own), "{heads} query heads cannot share {own} key heads");
    if heads == own {
        return Ok(x);
    }
    x.insert_axis(2)?.tile(&[1, 1, heads / own, 1, 1])?.reshape(&[batch, heads, length, size])
}

fn attention(node: Node) -> Result<Vec<Value>> {
    let query = by_head(node, node.input(0)?, "q_num_heads")?;
    let with_past = |input: usize| {
        let new = by_head(node, node.input(input)?, "kv_num_heads")?;
        node.optional(input + 3)?.map_or(Ok(new), |past| concat(&[past, new], 2))
    };
    let keys = with_past(1)?;
    let values = with_past(2)?;
    let [_, heads, _, size] = query.dims()?;
    let [shared_keys, shared_values] = [keys, values].map(|x| repeat_heads(x, heads));
    let scores =
        query.mul(node.float("scale", (size as f64).sqrt().recip())?)?.matmul_transposed(shared_keys?)?;
    let cap = node.float("softcap", 0.0)?;
    let capped = if cap > 0.0 { scores.div(cap)?.tanh()?.mul(cap)? } else { scores };
    let bias = bias(node, scores)?;
    let biased = capped.add_optional(bias)?;
    let mut weights = biased.softmax(3)?;
    if let Some(bias) = bias {
        // A row that may see nothing gives zeros.
        let sees = bias.reduce(OpKind::ReduceMax, &[bias.rank() - 1])?.differs(f64::NEG_INFINITY)?;
        if sees.constant().is_none_or(|sees| sees.bytes().contains(&0)) {
            weights = weights.only_where(sees, 0.0)?;
        }
    }
    let stage = node.int("qk_matmul_output_mode", 0)?;
    ensure!((0..4).contains(&stage), "`qk_matmul_output_mode` must be from 0 to 3, not {stage}");
    let result = as_given(weights.matmul(shared_values?)?, node.input(0)?)?;
    Ok(vec![result, keys, values, [scores, capped, biased, weights][stage as usize]])
}

/// What is added to the scores: the mask, and minus infinity where a query may not look.
fn bias<'a>(node: Node<'a>, scores: Value<'a>) -> Result<Option<Value<'a>>> {
    let [_, _, queries, keys] = scores.dims()?;
    let barring = |allowed| 0f64.beside(scores).only_where(allowed, f64::NEG_INFINITY);
    let mut terms = Vec::new();
    if let Some(mask) = node.optional(3)? {
        let mask = if mask.dtype() == DType::Bool { barring(mask)? } else { mask.cast(scores.dtype())? };
        let last = mask.shape_from_rank(1)?.len() - 1;
        terms.push(mask.extend(last, [0, keys.saturating_sub(mask.ty().width())], f64::NEG_INFINITY)?);
    }
    let mut query_positions = scores.positions(2, DType::Int64)?;
    let key_positions = scores.positions(3, DType::Int64)?;
    if let Some(past) = node.optional(4)? {
        query_positions = query_positions.add(past.dims::<4>()?[2] as f64)?;
    }
    if let Some(lengths) = node.optional(6)? {
        ensure!(node.optional(4)?.is_none(), "`nonpad_kv_seqlen` cannot go with `past_key`");
        let lengths = lengths.along(0, 4)?;
        query_positions = query_positions.add(lengths.sub(queries as f64)?)?;
        terms.push(barring(key_positions.below(lengths)?)?);
    }
    let behind = node.int("left_window_size", -1)?;
    let ahead = node.int("right_window_size", -1)?;
    ensure!(behind >= -1 && ahead >= -1, "a window's size must be -1 or more");
    let ahead = if node.flag("is_causal", false)? { 0 } else { ahead };
    if ahead >= 0 {
        terms.push(barring(key_positions.at_most(query_positions.add(ahead as f64)?)?)?);
    }
    if behind >= 0 {
        terms.push(barring(key_positions.at_least(query_positions.sub(behind as f64)?)?)?);
    }
    terms.into_iter().try_fold(None, |sum, term| term.add_optional(sum).map(Some))
}

fn rotate(node: Node) -> Result<Value> {
    let x = by_head(node, node.input(0)?, "num_heads")?;
    let rotated = match node.int("rotary_embedding_dim", 0)? {
        0 => x.ty().width(),
        _ => node.count("rotary_embedding_dim", None)?,
    };
    let table = |input| {
        node.optional(3)?
            .map_or(node.input(input), |positions| node.input(input)?.gather(0, positions))?
            .insert_axis(1)
    };
    as_given(turn(x, [table(1)?, table(2)?], rotated, node.flag("interleaved", false)?)?, node.input(0)?)
}

/// Rotates pairs among the first `rotated` channels of each head.
pub fn turn<'a>(
    x: Value<'a>,
    [cos, sin]: [Value<'a>; 2],
    rotated: usize,
    is_interleaved: bool,
) -> Result<Value<'a>> {
    let [batch, heads, length, size] = x.dims()?;
    ensure!(rotated <= size, "it cannot rotate {rotated} channels of a head of {size}");
    let part = x.narrow(3, 0, rotated)?;
    // The two members of a pair are neighbours, or half the rotated part apart.
    let (pairs, axis) = if is_interleaved { ([rotated / 2, 2], 4) } else { ([2, rotated / 2], 3) };
    let pairs = part.reshape(&[batch, heads, length, pairs[0], pairs[1]])?;
    let real = pairs.pick(axis, 0)?;
    let imaginary = pairs.pick(axis, 1)?;
    let turned = [real.mul(cos)?.sub(imaginary.mul(sin)?)?, real.mul(sin)?.add(imaginary.mul(cos)?)?];
    let turned =
        if axis == 3 { concat(&turned, 3)? } else { stack(&turned, axis)?.reshape(&part.shape())? };
    concat(&[turned, x.narrow(3, rotated, size - rotated)?], 3)
}
