//! The attention of exported language models, and their rotary embeddings.
//!
//! How much of the cache is filled is only known at run time. So the queries attend to all of it and to the new keys,
//! under a mask, and the cache that is returned is put together apart from that.

use anekit_mil::{DType, OpKind, Result, args, ensure};

use super::attention::custom_scale;
use crate::onnx::ops::attention::{as_given, join_heads, repeat_heads, split_heads, turn};
use crate::onnx::ops::{Definition, Node, Value, op, several};
use crate::onnx::value::{Operand, concat};

pub const OPS: &[Definition] = &[
    several(
        "com.microsoft.GroupQueryAttention",
        17,
        "causal do_rotary k_quant_type kv_num_heads local_window_size num_heads qk_norm_epsilon qk_output \
         rotary_interleaved scale sliding_window_cache smooth_softmax softcap v_quant_type",
        grouped,
    )
    .limited("Causal, with a cache of floats; no `qk_output`, `sliding_window_cache`, norm weights or `query_seqlens`"),
    op(
        "com.microsoft.RotaryEmbedding",
        4,
        "interleaved is_packed_batching num_heads rotary_embedding_dim scale",
        rotary,
    )
    .limited("No `is_packed_batching` or `scale`"),
];

fn rotary(node: Node) -> Result<Value> {
    node.only("is_packed_batching", 0)?;
    ensure!(node.float("scale", 1.0)? == 1.0, "a `scale` other than 1 is not supported");
    let [given, positions, cos, sin] = node.inputs()?;
    let [_, pairs] = cos.dims()?;
    let rotated = node.int("rotary_embedding_dim", 0)?;
    ensure!(
        rotated == 0 || rotated == 2 * pairs as i64,
        "`rotary_embedding_dim` is {rotated}, but the tables have {pairs} columns"
    );
    let x = match (given.rank(), node.int("num_heads", 0)?) {
        (4, _) => given,
        (_, 0) => split_heads(given, given.ty().width() / (2 * pairs).max(1))?,
        _ => split_heads(given, node.count("num_heads", None)?)?,
    };
    let positions = following(positions, x.shape()[2])?;
    as_given(rotate(x, positions, [cos, sin], node.flag("interleaved", false)?)?, given)
}

/// `[batch or 1, tokens]`, from that or from the first position alone.
fn following(positions: Value, tokens: usize) -> Result<Value> {
    if positions.count() == 1 {
        let steps = positions.emitter.table(positions.dtype(), &[1, tokens], |token| token as f64)?;
        return steps.add(positions.reshape(&[])?);
    }
    ensure!(
        positions.dims::<2>()?[1] == tokens,
        "there are {tokens} tokens, but the positions are {:?}",
        positions.shape()
    );
    Ok(positions)
}

fn rotate<'a>(
    x: Value<'a>,
    positions: Value<'a>,
    tables: [Value<'a>; 2],
    is_interleaved: bool,
) -> Result<Value<'a>> {
    let [_, pairs] = tables[0].dims()?;
    let [cos, sin] = tables.map(|table| table.gather(0, positions)?.insert_axis(1));
    turn(x, [cos?, sin?], 2 * pairs, is_interleaved)
}

fn check_settings(node: Node) -> Result<()> {
    node.refuse_inputs(&[
        (12, "k_scale"),
        (13, "v_scale"),
        (14, "q_norm_weight"),
        (15, "k_norm_weight"),
        (16, "query_seqlens"),
    ])?;
    node.only("causal", 1)?;
    node.only("qk_output", 0)?;
    node.only("sliding_window_cache", 0)?;
    node.choice("k_quant_type", &["NONE"])?;
    node.choice("v_quant_type", &["NONE"])?;
    Ok(())
}

/// The queries, the new keys and the new values, by head.
fn operands(node: Node) -> Result<[Value; 3]> {
    let heads = node.count("num_heads", None)?;
    let key_heads = node.count("kv_num_heads", None)?;
    ensure!(heads.is_multiple_of(key_heads), "{heads} query heads cannot share {key_heads} key heads");
    let mut parts = [node.input(0)?; 3];
    if node.optional(1)?.is_some() {
        parts = node.inputs()?;
    } else {
        let size = split_heads(parts[0], heads + 2 * key_heads)?.ty().width();
        let spans = [(0, heads), (heads, key_heads), (heads + key_heads, key_heads)];
        for (part, (first, count)) in parts.iter_mut().zip(spans) {
            *part = part.narrow(2, first * size, count * size)?;
        }
    }
    Ok([split_heads(parts[0], heads)?, split_heads(parts[1], key_heads)?, split_heads(parts[2], key_heads)?])
}

/// Where the tokens of a call stand.
struct Places<'a> {
    tokens: usize,
    /// The slots of the given cache that may be in use. A prompt uses none.
    slots: usize,
    /// How many of them are, as `[batch, 1]`.
    filled: Value<'a>,
}

impl<'a> Places<'a> {
    fn count(&self, length: usize) -> Result<Value<'a>> {
        self.filled.emitter.table(DType::Int32, &[1, length], |index| index as f64)
    }

    /// The positions of the new tokens.
    fn of_queries(&self) -> Result<Value<'a>> {
        self.count(self.tokens)?.add(self.filled)
    }

    /// The positions of the cache's slots and of the new tokens.
    fn of_keys(&self) -> Result<Value<'a>> {
        concat(&[self.count(self.slots)?.expand(&self.filled.shape())?, self.of_queries()?], 1)
    }

    /// Which keys each query sees, as `[batch, 1, queries, keys]`. `last` is the position of each item's last token.
    fn visible(&self, last: Value<'a>, window: i64) -> Result<Value<'a>> {
        let columns = self.count(self.slots + self.tokens)?;
        let keys = self.of_keys()?;
        let is_held = columns.below(self.filled)?.or(columns.at_least(self.slots as f64)?)?;
        let is_real = is_held.and(keys.at_most(last)?)?.insert_axis(1)?;
        // Padding stands at the last token, so that it sees something.
        let queries = self.of_queries()?.min(last)?.insert_axis(2)?;
        let keys = keys.insert_axis(1)?;
        let mut visible = is_real.and(keys.at_most(queries)?)?;
        if window > 0 {
            visible = visible.and(keys.above(queries.sub(window as f64)?)?)?;
        }
        visible.insert_axis(1)
    }

    /// A cache of `length` slots: the old entries, the new ones and zeros. `all` has the given slots and the new tokens.
    fn cache(&self, all: Value<'a>, length: usize) -> Result<Value<'a>> {
        if self.slots == 0 {
            return all.extend(2, [0, length - self.tokens], 0.0);
        }
        let [batch, heads, rows, size] = all.dims()?;
        let slots = self.count(length)?;
        let new = slots.sub(self.filled)?.add(self.slots as f64)?.min(rows as f64)?;
        let sources = slots.only_where(slots.below(self.filled)?, new)?.insert_axis(1)?;
        let starts =
            all.emitter.table(DType::Int32, &[batch, heads, 1], |head| (head * (rows + 1)) as f64)?;
        let with_zeros = all.extend(2, [0, 1], 0.0)?.reshape(&[batch * heads * (rows + 1), size])?;
        // Lengths that the cache cannot hold give an index past its end, so that the call fails.
        let fits = self.filled.at_most((length - self.tokens) as f64)?.insert_axis(1)?;
        with_zeros.gather(0, sources.add(starts)?.only_where(fits, with_zeros.shape()[0] as f64)?)
    }
}

fn grouped(node: Node) -> Result<Vec<Value>> {
    check_settings(node)?;
    let [mut query, mut key, mut value] = operands(node)?;
    let [batch, _, tokens, _] = query.dims()?;
    ensure!(key.shape()[2] == tokens, "there are {tokens} queries, but {} new keys", key.shape()[2]);
    let last = node.input(5)?.cast(DType::Int32)?.reshape(&[batch, 1])?;
    let total = node.input(6)?.known_integer()?;
    let capacity = node.optional(3)?.map_or(Ok(0), |past| past.dims::<4>().map(|shape| shape[2]))?;
    ensure!(
        (tokens as i64..=(capacity + tokens) as i64).contains(&total),
        "`total_sequence_length` is {total}, but there are {tokens} new tokens and {capacity} slots for earlier ones"
    );
    let places = if total as usize == tokens {
        Places { tokens, slots: 0, filled: last.filled(&[batch, 1], 0.0)? }
    } else {
        Places { tokens, slots: capacity, filled: last.sub(tokens as f64 - 1.0)?.max(0.0)? }
    };

    if node.flag("do_rotary", false)? {
        let positions = match node.optional(9)? {
            Some(given) if places.slots == 0 => following(given.flatten()?.narrow(0, 0, 1)?, tokens)?,
            Some(given) => following(given, tokens)?,
            None => places.of_queries()?,
        };
        let tables = [node.input(7)?, node.input(8)?];
        let is_interleaved = node.flag("rotary_interleaved", false)?;
        query = rotate(query, positions, tables, is_interleaved)?;
        key = rotate(key, positions, tables, is_interleaved)?;
    }
    if places.slots > 0 {
        key = concat(&[node.input(3)?, key], 2)?;
        value = concat(&[node.input(4)?, value], 2)?;
    }

    let window = node.int("local_window_size", -1)?;
    ensure!(window == -1 || window > 0, "`local_window_size` must be -1 or positive, not {window}");
    let mut mask = 0f64.beside(query).only_where(places.visible(last, window)?, f64::NEG_INFINITY)?;
    if let Some(bias) = node.optional(10)? {
        let [_, heads, rows, columns] = bias.dims()?;
        let keys = places.of_keys()?.min(columns as f64 - 1.0)?.insert_axis(1)?.insert_axis(1)?;
        let by_key = bias.expand(&[batch, 1, 1, 1])?.gather_along(3, keys.expand(&[1, heads, rows, 1])?)?;
        mask = mask.add(by_key)?;
    }
    let length = capacity.max(total as usize);
    Ok(vec![
        attend(node, [query, key, value], mask)?,
        places.cache(key, length)?,
        places.cache(value, length)?,
    ])
}

fn attend<'a>(
    node: Node<'a>,
    [query, mut key, mut value]: [Value<'a>; 3],
    mut mask: Value<'a>,
) -> Result<Value<'a>> {
    let [_, heads, _, size] = query.dims()?;
    let sinks = match node.optional(11)? {
        Some(sinks) => Some(sinks.reshape(&[1, heads, 1, 1])?),
        None if node.int("smooth_softmax", 0)? == 1 => Some(0f64.beside(query)),
        None => None,
    };
    if let Some(sinks) = sinks {
        // A sink is one more key, whose score is given and whose value is 0.
        key = key.extend(2, [0, 1], 0.0)?;
        value = value.extend(2, [0, 1], 0.0)?;
        mask = mask.expand(&sinks.shape())?;
        mask = concat(&[mask, sinks.expand(&mask.narrow(3, 0, 1)?.shape())?], 3)?;
    }
    let scale = custom_scale(node)?;
    let cap = node.float("softcap", 0.0)?;
    if cap > 0.0 {
        // The fused op has no cap.
        let scale = scale.map_or((size as f64).sqrt().recip(), f64::from);
        let scores = query.mul(scale / cap)?.matmul_transposed(repeat_heads(key, heads)?)?;
        return join_heads(
            scores.tanh()?.mul(cap)?.add(mask)?.softmax(3)?.matmul(repeat_heads(value, heads)?)?,
        );
    }
    let [query, key, value] = [query, key, value].map(join_heads);
    let args = args![query = query?, key = key?, value = value?, mask = mask, heads = heads, scale = scale];
    node.emitter.op(OpKind::Attention, args)
}
