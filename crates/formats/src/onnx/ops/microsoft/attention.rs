//! Multi-head attention, with or without its projections. Each op ends as one `attention`, whose mask is added to the
//! scores.

use anekit_mil::{DType, OpKind, Result, args, bail, ensure};

use crate::onnx::ops::attention::{join_heads, split_heads};
use crate::onnx::ops::matrix::linear;
use crate::onnx::ops::quantized::Grid;
use crate::onnx::ops::{Definition, Node, Value, several};
use crate::onnx::value::{Operand, concat, stack};

pub const OPS: &[Definition] = &[
    several(
        "com.microsoft.Attention",
        7,
        "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes rotary_embedding_dim scale \
         unidirectional",
        |node| {
            node.refuse_inputs(&[(6, "past_sequence_length")])?;
            let [x, weight] = node.inputs()?;
            project(node, x, weight, [node.optional(3)?, node.optional(5)?], node.optional(4)?)
        },
    )
    .limited(UNSHARED),
    several(
        "com.microsoft.QAttention",
        9,
        "do_rotary mask_filter_value num_heads past_present_share_buffer scale unidirectional",
        |node| {
            let x = Grid::at(node, 3, 6, -1)?.dequantize(node.input(0)?)?;
            let weight = Grid::at(node, 4, 7, -1)?.dequantize(node.input(1)?)?;
            project(node, x, weight, [node.optional(5)?, None], node.optional(8)?)
        },
    )
    .limited(UNSHARED),
    several("com.microsoft.MultiHeadAttention", 10, "mask_filter_value num_heads scale unidirectional", multi_head)
        .limited("No `past_sequence_length`, `cache_indirection` or output `qk`"),
];

const UNSHARED: &str = "No `do_rotary` or `past_present_share_buffer`";

/// Attention to `x` itself, with one weight for its queries, keys and values.
fn project<'a>(
    node: Node<'a>,
    x: Value<'a>,
    weight: Value<'a>,
    masks: [Option<Value<'a>>; 2],
    past: Option<Value<'a>>,
) -> Result<Vec<Value<'a>>> {
    for unsupported in ["do_rotary", "past_present_share_buffer", "rotary_embedding_dim"] {
        node.only(unsupported, 0)?;
    }
    x.dims::<3>()?;
    let [_, width] = weight.dims()?;
    let sizes =
        if node.has("qkv_hidden_sizes") { node.sizes("qkv_hidden_sizes", 3, 1)? } else { vec![width / 3; 3] };
    ensure!(
        sizes.iter().sum::<usize>() == width,
        "the weight has {width} columns, which do not split into {sizes:?}"
    );
    let all = linear(node, x, weight, true, node.optional(2)?)?;
    let query = all.narrow(2, 0, sizes[0])?;
    let key = all.narrow(2, sizes[0], sizes[1])?;
    let value = all.narrow(2, sizes[0] + sizes[1], sizes[2])?;
    let past = match past {
        Some(past) => {
            ensure!(
                past.dims::<5>()?[0] == 2,
                "`past` must hold keys and values, but it is {:?}",
                past.shape()
            );
            Some([past.pick(0, 0)?, past.pick(0, 1)?])
        }
        None => None,
    };
    let [result, keys, values] = attend(node, [query, key, value], past, masks)?;
    Ok(if node.wants(1) { vec![result, stack(&[keys, values], 0)?] } else { vec![result] })
}

fn multi_head(node: Node) -> Result<Vec<Value>> {
    node.refuse_inputs(&[(8, "past_sequence_length"), (9, "cache_indirection")])?;
    let query = node.input(0)?;
    // Packed operands are `[batch, tokens, heads, which, size]`.
    let unpack = |packed: Value<'_>, which: usize| {
        let [batch, tokens, heads, _, size] = packed.dims()?;
        node.emitter.value(packed.id).pick(3, which)?.reshape(&[batch, tokens, heads * size])
    };
    let mut operands = match (node.optional(1)?, node.optional(2)?) {
        (None, None) => [unpack(query, 0)?, unpack(query, 1)?, unpack(query, 2)?],
        (Some(both), None) => [query, unpack(both, 0)?, unpack(both, 1)?],
        _ => node.inputs()?,
    };
    let bias = node.optional(3)?;
    let mut start = 0;
    for operand in &mut operands {
        // Keys and values that come by head are those of an earlier call, and have had their bias.
        let is_projected = operand.rank() == 4;
        if is_projected {
            *operand = join_heads(*operand)?;
        }
        let [_, _, width] = operand.dims()?;
        if let Some(bias) = bias
            && !is_projected
        {
            *operand = operand.add(bias.narrow(0, start, width)?)?;
        }
        start += width;
    }
    if let Some(bias) = bias {
        ensure!(bias.shape() == [start], "`bias` must have {start} elements, not {:?}", bias.shape());
    }
    let past = match (node.optional(6)?, node.optional(7)?) {
        (None, None) => None,
        _ => Some([node.input(6)?, node.input(7)?]),
    };
    Ok(attend(node, operands, past, [node.optional(4)?, node.optional(5)?])?.into())
}

/// The result, and all keys and values by head. The masks are one of padding and one to be added.
fn attend<'a>(
    node: Node<'a>,
    [query, mut key, mut value]: [Value<'a>; 3],
    past: Option<[Value<'a>; 2]>,
    [padding, bias]: [Option<Value<'a>>; 2],
) -> Result<[Value<'a>; 3]> {
    let heads = node.count("num_heads", None)?;
    let [batch, queries, width] = query.dims()?;
    let [_, new_keys, key_width] = key.dims()?;
    ensure!(width == key_width, "the queries are {width} wide, but the keys {key_width}");
    let mut present = [split_heads(key, heads)?, split_heads(value, heads)?];
    if let Some([past_keys, past_values]) = past {
        present = [concat(&[past_keys, present[0]], 2)?, concat(&[past_values, present[1]], 2)?];
        key = join_heads(present[0])?;
        value = join_heads(present[1])?;
    }
    let keys = key.shape()[1];

    let mut mask = bias;
    if let Some(padding) = padding {
        let filter = node.float("mask_filter_value", -10_000.0)?;
        let term = 0f64.beside(query).only_where(unpadded(padding, [batch, queries, keys])?, filter)?;
        mask = Some(term.add_optional(bias)?);
    }
    let is_causal = node.flag("unidirectional", false)? && queries > 1;
    ensure!(
        !is_causal || queries == new_keys,
        "`unidirectional` is not supported for {queries} queries of {new_keys} new keys"
    );
    let args = args![
        query = query,
        key = key,
        value = value,
        mask = mask,
        heads = heads,
        scale = custom_scale(node)?,
        causal = is_causal.then_some(true)
    ];
    Ok([node.emitter.op(OpKind::Attention, args)?, present[0], present[1]])
}

/// The factor of the scores, unless it is the usual one, which 0 stands for.
pub fn custom_scale(node: Node) -> Result<Option<f32>> {
    let scale = node.float("scale", 0.0)? as f32;
    Ok((scale != 0.0).then_some(scale))
}

/// Which keys are no padding, to broadcast over the scores.
fn unpadded(mask: Value, [batch, queries, keys]: [usize; 3]) -> Result<Value> {
    ensure!(mask.dtype().is_integer(), "the mask must hold integers, not {}", mask.dtype());
    let positions =
        || mask.emitter.table(DType::Int32, &[1, 1, 1, keys], |key| key as f64)?.cast(mask.dtype());
    let bound = |which: usize| mask.narrow(0, which * batch, batch)?.along(0, 4);
    match mask.shape()[..] {
        [ends] if ends == batch => positions()?.below(bound(0)?),
        [bounds] if bounds == 2 * batch => {
            positions()?.below(bound(0)?)?.and(positions()?.at_least(bound(1)?)?)
        }
        [items, length] if [1, batch].contains(&items) && [1, keys].contains(&length) => {
            mask.reshape(&[items, 1, 1, length])?.above(0.0)
        }
        [items, rows, length] if [items, rows, length] == [batch, queries, keys] => {
            mask.insert_axis(1)?.above(0.0)
        }
        ref shape => bail!(
            "a mask of {shape:?} is not supported; give one of [{batch}], [{}], [{batch}, {keys}] or \
             [{batch}, {queries}, {keys}]",
            2 * batch
        ),
    }
}
