//! What attention adds to its scores: penalties on padding and on tokens out of reach, and MPNet's bias.

use anekit_mil::{OpKind, Result, Tensor, ValueId, args, ensure, shape};

use super::MASK;
use super::config::{Config, Positions};
use crate::layers::Layers;

/// It leaves no weight in a softmax, and twice this is well within fp16.
const MASKED: f32 = -1e4;
/// MPNet always sorts distances into this many buckets, whatever the size of its table.
const BUCKETS: usize = 32;

pub struct Masks {
    pub global: ValueId,
    /// For the blocks with a reach, unless that spans the whole row.
    pub local: Option<ValueId>,
}

impl Masks {
    /// `mask` is fp32 `[batch, length]`.
    pub fn new(layers: &mut Layers, config: &Config, mask: ValueId) -> Result<Self> {
        let batch = layers.builder.ty(mask).rows();
        let length = layers.builder.ty(mask).width();
        layers.enter(MASK);
        let mut global = penalty(layers, mask, &[batch, 1, 1, length])?;
        if let Positions::Learned { relative_buckets: Some(buckets), .. } = config.positions {
            let bias = relative_bias(layers, buckets, config.heads, length)?;
            global = layers.add(MASK, global, bias)?;
        }
        let reach = config.reaches.iter().find_map(|reach| *reach).filter(|&reach| reach < length - 1);
        let local = reach.map(|reach| within_reach(layers, global, reach, config.is_causal)).transpose()?;
        Ok(Self { global, local })
    }
}

/// 0 for a token and [`MASKED`] for padding, in a shape of as many elements as the mask.
pub fn penalty(layers: &mut Layers, mask: ValueId, shape: &[usize]) -> Result<ValueId> {
    let is_padding = layers.op(OpKind::Sub, args![x = 1f32, y = mask])?;
    let penalty = layers.op(OpKind::Mul, args![x = is_padding, y = MASKED])?;
    layers.reshape(penalty, shape)
}

/// Adds a penalty on the keys that are further than `reach` from a query.
fn within_reach(layers: &mut Layers, padding: ValueId, reach: usize, is_causal: bool) -> Result<ValueId> {
    let length = layers.builder.ty(padding).width();
    let mut band = vec![MASKED; shape::checked_count(&[length, length])?];
    let ahead = if is_causal { 0 } else { reach };
    for (query, row) in band.chunks_mut(length).enumerate() {
        row[query.saturating_sub(reach)..length.min(query + ahead + 1)].fill(0.0);
    }
    let sum = layers.op(OpKind::Add, args![x = padding, y = Tensor::new([1, 1, length, length], band)])?;
    // Deep in the padding, every key has a penalty, beside which fp16 would lose the scores. A softmax is the same
    // with the least penalty taken off.
    let least = layers.op(OpKind::ReduceMax, args![x = sum, axes = [3], keep_dims = true])?;
    layers.op(OpKind::Sub, args![x = sum, y = least])
}

/// `[1, heads, length, length]`.
fn relative_bias(layers: &mut Layers, rows: usize, heads: usize, length: usize) -> Result<ValueId> {
    ensure!(rows >= BUCKETS, "`relative_attention_num_buckets` must be at least {BUCKETS}");
    shape::checked_count(&[heads, length, length])?;
    let buckets = (0..length).flat_map(|query| (0..length).map(move |key| bucket(query, key) as i32));
    let buckets = Tensor::new([1, length, length], buckets.collect());
    let by_pair = layers.embedding("encoder.relative_attention_bias", buckets, [rows, heads])?;
    layers.op(OpKind::Transpose, args![x = by_pair, perm = [0, 3, 1, 2]])
}

/// MPNet's bucket for the distance from a query to a key: exact when near, logarithmic up to 128.
fn bucket(query: usize, key: usize) -> usize {
    let distance = query.abs_diff(key);
    // The largest k with 8 * 2^(k/2) <= distance, in integers so that no boundary is rounded.
    let far = || (8 + (distance * distance / 64).ilog2() as usize).min(15);
    let direction = if key > query { BUCKETS / 2 } else { 0 };
    direction + if distance < 8 { distance } else { far() }
}
