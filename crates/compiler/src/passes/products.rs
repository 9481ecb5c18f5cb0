//! Brings constants into the products beside them: a matrix as a weight, a factor into it, a term as a bias.

use anekit_mil::ops::Call;
use anekit_mil::ops::matrix::Matmul;
use anekit_mil::{DType, OpKind, Tensor, args, derived};

use super::peephole::{Graph, Rewrite, along, arrangements};

/// A shared weight is only copied for scaling if it is this small.
const SMALL_WEIGHT: usize = 1024;

pub(super) fn constant_matmul(graph: &Graph, call: &Call) -> Option<Rewrite> {
    if call.op.kind != OpKind::Matmul {
        return None;
    }
    let (x, y) = arrangements(call).next()?;
    let matrix = graph.function.constant(y)?;
    let product = Matmul::of(call).ok()?;
    if matrix.ty().rank() != 2 || product.transpose_x {
        return None;
    }
    let weight = if product.transpose_y { y } else { return Some(Rewrite::Linear(x, y)) };
    Some(Rewrite::Op(OpKind::Linear, args![x = x, weight = weight]))
}

pub(super) fn scale_and_bias(graph: &Graph, call: &Call) -> Option<Rewrite> {
    let kind = call.op.kind;
    let result = call.result_type();
    if !matches!(kind, OpKind::Add | OpKind::Sub | OpKind::Mul | OpKind::RealDiv) || result.count() == 0 {
        return None;
    }
    arrangements(call).find_map(|(x, y)| {
        let product = graph.producer(x)?;
        if !graph.is_read_once(x) {
            return None;
        }
        let axis = match product.op.kind {
            OpKind::Linear => graph.ty(x).rank() - 1,
            OpKind::Conv | OpKind::ConvTranspose => 1,
            _ => return None,
        };
        let mut numbers = along(graph.function.constant(y)?, &graph.ty(x).shape, &[axis])?.to_f64();
        let mut bias = product.numbers_or("bias", 0.0, numbers.len()).ok()?;
        match kind {
            OpKind::Sub => numbers.iter_mut().for_each(|term| *term = -*term),
            OpKind::RealDiv => numbers.iter_mut().for_each(|factor| *factor = factor.recip()),
            _ => {}
        }
        let is_factor = matches!(kind, OpKind::Mul | OpKind::RealDiv);
        for (bias, number) in bias.iter_mut().zip(&numbers) {
            *bias = if is_factor { *bias * number } else { *bias + number };
        }
        let bias = Tensor::from_numbers(result.with_shape([numbers.len()]), bias);
        let weight = if is_factor { Some(scaled_weight(graph, &product, &numbers)?) } else { None };
        let is_finite = bias.to_f32().iter().all(|bias| bias.is_finite());
        let bias = if is_factor && !product.has("bias") { None } else { Some(bias) };
        is_finite.then(|| Rewrite::Amended(product.op.clone(), args![bias = bias, weight = weight]))
    })
}

/// The weight with a factor for each output channel, unless that would cost memory, range or precision.
fn scaled_weight(graph: &Graph, product: &Call, factors: &[f64]) -> Option<Tensor> {
    let id = product.op.arg("weight")?;
    let weight = graph.function.constant(id).filter(|weight| weight.count() > 0)?;
    let is_shared = !graph.is_read_once(id);
    if weight.dtype() != product.result_type().dtype || is_shared && weight.count() > SMALL_WEIGHT {
        return None;
    }
    let groups = product.positive_or("groups", 1).ok()?;
    let is_transposed = product.op.kind == OpKind::ConvTranspose;
    let factors = Tensor::new([factors.len()], factors.iter().map(|&factor| factor as f32).collect());
    let recipe = format!("scaled {} of {groups} groups", product.op.kind);
    let make = || Ok(scaled(weight, &factors.to_f32(), groups, is_transposed).into_iter().collect());
    derived::tensors(&recipe, &[weight, &factors], make).ok()?.pop()
}

fn scaled(weight: &Tensor, factors: &[f32], groups: usize, is_transposed: bool) -> Option<Tensor> {
    let shape = weight.shape();
    let run: usize = shape[1 + usize::from(is_transposed)..].iter().product();
    let mut scaled = weight.to_f32().into_owned();
    for (index, numbers) in scaled.chunks_exact_mut(run).enumerate() {
        let channel = if is_transposed {
            index / shape[1] / (shape[0] / groups) * shape[1] + index % shape[1]
        } else {
            index
        };
        for number in numbers.iter_mut() {
            *number *= factors[channel];
        }
    }
    let largest = scaled.iter().fold(0f32, |largest, number| largest.max(number.abs()));
    let range = if weight.dtype() == DType::Fp32 { 0.0..=f32::MAX } else { 2f32.powi(-8)..=65_504.0 };
    range.contains(&largest).then(|| Tensor::new(shape, scaled).cast(weight.dtype()))
}
