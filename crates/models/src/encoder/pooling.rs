//! From the hidden states of a text's tokens to one vector, as sentence-transformers does it.

use anekit_mil::{OpKind, Result, Tensor, ValueId, args};

use super::masks::penalty;
use super::modules::{Pooling, Step};
use crate::layers::Layers;

const SCOPE: &str = "pooling";

/// What each mode of pooling needs of `mask`, which is fp32 `[batch, length]`.
pub fn shares(layers: &mut Layers, poolings: &[Pooling], mask: ValueId) -> Result<Vec<ValueId>> {
    layers.enter(SCOPE);
    poolings.iter().map(|&mode| token_shares(layers, mode, mask)).collect()
}

/// Each token's share in a pooled vector, `[batch, 1, length]`. For the maximum, a penalty on padding.
fn token_shares(layers: &mut Layers, mode: Pooling, mask: ValueId) -> Result<ValueId> {
    let batch = layers.builder.ty(mask).rows();
    let length = layers.builder.ty(mask).width();
    let weights = match mode {
        Pooling::Max => return penalty(layers, mask, &[batch, length, 1]),
        Pooling::Mean | Pooling::RootMean => mask,
        Pooling::WeightedMean => {
            let ranks = Tensor::new([length], (1..=length).map(|rank| rank as f32).collect());
            layers.op(OpKind::Mul, args![x = mask, y = ranks])?
        }
        Pooling::First | Pooling::Last => {
            let reverse = matches!(mode, Pooling::Last);
            let counts = layers.op(OpKind::Cumsum, args![x = mask, axis = 1, reverse = reverse])?;
            let is_end = layers.op(OpKind::Equal, args![x = counts, y = 1f32])?;
            layers.op(OpKind::Select, args![cond = is_end, a = mask, b = 0f32])?
        }
    };
    let total = layers.op(OpKind::ReduceSum, args![x = weights, axes = [1], keep_dims = true])?;
    let mut total = layers.op(OpKind::Maximum, args![x = total, y = 1f32])?;
    if let Pooling::RootMean = mode {
        total = layers.op(OpKind::Sqrt, args![x = total])?;
    }
    let shares = layers.op(OpKind::RealDiv, args![x = weights, y = total])?;
    layers.reshape(shares, &[batch, 1, length])
}

/// A vector for each text, `[batch, dimensions]`.
pub fn pool(
    layers: &mut Layers,
    poolings: &[Pooling],
    steps: &[Step],
    hidden: ValueId,
    shares: &[ValueId],
) -> Result<ValueId> {
    layers.enter(SCOPE);
    let ty = layers.builder.ty(hidden);
    let pooled_shape = [ty.shape[0], ty.width()];
    let mut parts = Vec::new();
    for (mode, &shares) in poolings.iter().zip(shares) {
        let pooled = if let Pooling::Max = mode {
            let text = layers.op(OpKind::Add, args![x = hidden, y = shares])?;
            layers.op(OpKind::ReduceMax, args![x = text, axes = [1], keep_dims = true])?
        } else {
            layers.op(OpKind::Matmul, args![x = shares, y = hidden])?
        };
        parts.push(layers.reshape(pooled, &pooled_shape)?);
    }
    let joined = match parts[..] {
        [only] => only,
        _ => layers.op(OpKind::Concat, args![values = parts, axis = 1])?,
    };
    steps.iter().try_fold(joined, |x, step| apply(layers, step, x))
}

fn apply(layers: &mut Layers, step: &Step, x: ValueId) -> Result<ValueId> {
    let batch = layers.builder.ty(x).rows();
    let width = layers.builder.ty(x).width();
    match step {
        Step::Dense { path, linear, activation } => {
            let projected = layers.linear(path, x, *linear)?;
            activation.map_or(Ok(projected), |activation| layers.activation(projected, activation))
        }
        Step::Norm { path, norm } => norm.apply(layers, path, x),
        Step::Truncate(kept) => {
            layers.op(OpKind::SliceBySize, args![x = x, begin = [0, 0], size = [batch, *kept]])
        }
        Step::Normalize => {
            // A root mean square of 1 / sqrt(width) is a length of 1.
            let gain = Tensor::new([width], vec![(width as f32).sqrt().recip(); width]);
            layers.op(OpKind::RmsNorm, args![x = x, axes = [1], gamma = gain, epsilon = 1e-24f32])
        }
    }
}
