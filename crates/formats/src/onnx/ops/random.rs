//! Ops that draw random numbers. Those follow from the seed and the number of the call, and are drawn as the op is
//! translated.

use anekit_mil::{DType, OpKind, Result, TensorType, args, ensure};

use super::{Definition, Node, Value, op};
use crate::onnx::Noise;
use crate::onnx::emitter::made_count;
use crate::onnx::node::missing;
use crate::onnx::tensors::extents;

pub const OPS: &[Definition] = &[
    op("RandomNormal", 0, "dtype mean scale seed shape", |node| normal(node, declared(node)?)),
    op("RandomNormalLike", 1, "dtype mean scale seed", |node| normal(node, like_input(node)?)),
    op("RandomUniform", 0, "dtype high low seed shape", |node| uniform(node, declared(node)?)),
    op("RandomUniformLike", 1, "dtype high low seed", |node| uniform(node, like_input(node)?)),
    op("Bernoulli", 1, "dtype seed", |node| {
        let chances = node.input(0)?;
        let draws = drawn(node, &chances.shape(), Noise::Uniform)?;
        draws.below(chances.cast(DType::Fp32)?)?.cast(like_input(node)?.dtype)
    }),
    op("Multinomial", 1, "dtype sample_size seed", multinomial),
];

fn declared(node: Node) -> Result<TensorType> {
    let shape = extents(node.exact_ints("shape")?.ok_or_else(|| missing("shape"))?)?;
    Ok(TensorType::new(node.dtype("dtype")?.unwrap_or(DType::Fp32), shape))
}

fn like_input(node: Node) -> Result<TensorType> {
    let x = node.input(0)?;
    Ok(TensorType::new(node.dtype("dtype")?.unwrap_or(x.dtype()), x.shape()))
}

fn drawn<'a>(node: Node<'a>, shape: &[usize], noise: Noise) -> Result<Value<'a>> {
    made_count(shape)?;
    if node.emitter.is_training() {
        return node.emitter.noise(noise, shape);
    }
    let [seed, call, place] = node.emitter.next_draw()?;
    Ok(node.emitter.tensor(noise.draw([seed, call, place, node.float("seed", 0.0)?.to_bits()], shape)))
}

fn spread<'a>(draws: Value<'a>, scale: f64, offset: f64, dtype: DType) -> Result<Value<'a>> {
    ensure!(dtype.is_float(), "it makes floats, not {dtype}; set `dtype`");
    let scaled = draws.scale(scale)?;
    if offset == 0.0 { scaled } else { scaled.add(offset)? }.cast(dtype)
}

fn normal(node: Node, ty: TensorType) -> Result<Value> {
    spread(
        drawn(node, &ty.shape, Noise::Normal)?,
        node.float("scale", 1.0)?,
        node.float("mean", 0.0)?,
        ty.dtype,
    )
}

fn uniform(node: Node, ty: TensorType) -> Result<Value> {
    let low = node.float("low", 0.0)?;
    spread(drawn(node, &ty.shape, Noise::Uniform)?, node.float("high", 1.0)? - low, low, ty.dtype)
}

/// A draw's class is the number of classes whose cumulative probability it has reached.
fn multinomial(node: Node) -> Result<Value> {
    let logits = node.input(0)?.cast(DType::Fp32)?;
    let [rows, classes] = logits.dims()?;
    ensure!(classes > 0, "there is no class to draw");
    let samples = node.count("sample_size", Some(1))?;
    let sums = logits.softmax(1)?.apply(OpKind::Cumsum, args![axis = 1])?.insert_axis(1)?;
    // Rounding leaves the last sum a little short of 1.
    let draws = drawn(node, &[rows, samples, 1], Noise::Uniform)?.mul(sums.narrow(2, classes - 1, 1)?)?;
    let reached = sums.at_most(draws)?.cast(DType::Int32)?.reduce(OpKind::ReduceSum, &[2])?;
    let dtype = node.dtype("dtype")?.unwrap_or(DType::Int32);
    reached.min((classes - 1) as f64)?.reshape(&[rows, samples])?.cast(dtype)
}
