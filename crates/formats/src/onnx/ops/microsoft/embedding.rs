//! BERT's embeddings: the sum of three lookups, and a norm.

use anekit_mil::{DType, OpKind, Result, ensure};

use super::fused::normalize;
use crate::onnx::ops::lookup::pick;
use crate::onnx::ops::quantized::Grid;
use crate::onnx::ops::{Definition, Node, Value, several};

pub const OPS: &[Definition] = &[
    several("com.microsoft.EmbedLayerNormalization", 9, "epsilon mask_index_type", |node| {
        embed(node, |input| node.input(input), node.optional(8)?)
    }),
    several("com.microsoft.QEmbedLayerNormalization", 18, "epsilon", |node| {
        embed(node, |input| Grid::at(node, input + 6, input + 11, 0)?.dequantize(node.input(input)?), None)
    }),
];

/// `weight` gives the floats of the inputs from 2 to 6.
fn embed<'a>(
    node: Node<'a>,
    weight: impl Fn(usize) -> Result<Value<'a>>,
    positions: Option<Value<'a>>,
) -> Result<Vec<Value<'a>>> {
    let tokens = node.input(0)?;
    let [batch, length] = tokens.dims()?;
    let table = weight(3)?;
    let [most, _] = table.dims()?;
    let positions = match positions {
        Some(positions) => pick(table, 0, positions)?,
        None => {
            ensure!(length <= most, "there are {length} tokens, but the model has {most} positions");
            pick(table, 0, tokens.positions(1, DType::Int32)?)?
        }
    };
    let mut sum = pick(weight(2)?, 0, tokens)?.add(positions)?;
    if let Some(segments) = node.optional(1)? {
        sum = sum.add(pick(weight(4)?, 0, segments)?)?;
    }
    let mask_index_type = node.int("mask_index_type", 1)?;
    ensure!(matches!(mask_index_type, 0 | 1), "`mask_index_type` must be 0 or 1, not {mask_index_type}");
    let lengths = match node.optional(7)? {
        Some(mask) => {
            mask.equals(1.0)?.cast(DType::Int32)?.reduce(OpKind::ReduceSum, &[1])?.reshape(&[batch])?
        }
        None => node.emitter.table(DType::Int32, &[batch], |_| 0.0)?,
    };
    Ok(vec![normalize(node, OpKind::LayerNorm, sum, weight(5)?, Some(weight(6)?))?, lengths, sum])
}
