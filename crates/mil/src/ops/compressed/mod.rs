//! Quantisation, and the ops that expand compressed weights.
//!
//! Two ops changed their parameters in ios18 and kept their names. The older form is the one with a `shape`.

mod affine;
mod codes;
mod dynamic;
mod sparse;
mod streamed;
mod table;

pub use affine::Affine;
pub use dynamic::Levels;
pub use streamed::{Coding, Compressed};

use super::{Call, OpDef, attribute, like_float_x, option, packed, tensor};
use crate::{DType, Result, Tensor, TensorType, ensure};

pub(super) const QUANTIZE: OpDef = OpDef::new(
    &[
        tensor("input"),
        tensor("scale"),
        tensor("zero_point").optional(),
        option("axis"),
        attribute("output_dtype"),
    ],
    affine::quantize_type,
    affine::quantize,
);

pub(super) const DEQUANTIZE: OpDef = OpDef::new(
    &[packed("input"), tensor("scale"), packed("zero_point").optional(), option("axis")],
    |call| affine::dequantize_type(call, "input"),
    |call| affine::dequantize(call, "input"),
);

/// Each element becomes the nearest of the [`Levels`] that cover the whole tensor. It exists only in portable graphs.
pub(super) const DYNAMIC_ROUND: OpDef = OpDef::new(&[tensor("x")], like_float_x, |call| {
    let numbers = call.tensor("x")?.to_f32();
    let levels = Levels::of(&numbers);
    single(call, numbers.iter().map(|&number| levels.round(number)).collect())
});

/// Rounds as `cpu` does the input of a product with [blocks](DType::Blocks). It too exists only in portable graphs.
pub(super) const BLOCK_ROUND: OpDef = OpDef::new(&[tensor("x")], like_float_x, |call| {
    let mut numbers = call.tensor("x")?.to_f32().into_owned();
    dynamic::round_blocks(&mut numbers);
    single(call, numbers)
});

pub(super) const CONSTEXPR_AFFINE_DEQUANTIZE: OpDef = OpDef::new(
    &[packed("quantized_data"), tensor("scale"), packed("zero_point"), attribute("axis")],
    |call| affine::dequantize_type(call, "quantized_data"),
    |call| affine::dequantize(call, "quantized_data"),
);

pub(super) const CONSTEXPR_BLOCKWISE_SHIFT_SCALE: OpDef = OpDef::new(
    &[packed("data"), tensor("scale"), packed("offset").optional()],
    |call| Ok(vec![affine::blockwise_type(call, &call.ty("data")?.shape)?]),
    |call| {
        let data = call.tensor("data")?;
        single(call, affine::blockwise(call, data.shape(), codes::numbers(data))?)
    },
);

pub(super) const CONSTEXPR_CAST: OpDef =
    OpDef::new(&[tensor("source_val"), attribute("output_dtype")], cast_type, |call| {
        Ok(vec![call.tensor("source_val")?.cast(DType::Fp32)])
    });

pub(super) const CONSTEXPR_LUT_TO_DENSE: OpDef = OpDef::new(
    &[packed("indices"), tensor("lut"), option("shape"), option("vector_axis")],
    table::dense_type,
    table::dense,
);

pub(super) const CONSTEXPR_SPARSE_TO_DENSE: OpDef =
    OpDef::new(&[packed("nonzero_data"), packed("mask"), option("shape")], sparse::dense_type, sparse::dense);

pub(super) const CONSTEXPR_LUT_TO_SPARSE: OpDef = OpDef::new(
    &[packed("indices_mask"), packed("indices_nonzero_data"), tensor("lut"), option("vector_axis")],
    sparse::looked_up_type,
    sparse::looked_up,
);

pub(super) const CONSTEXPR_SPARSE_BLOCKWISE_SHIFT_SCALE: OpDef = OpDef::new(
    &[packed("data_mask"), packed("nonzero_data"), tensor("scale"), packed("offset").optional()],
    sparse::scaled_type,
    sparse::scaled,
);

fn cast_type(call: &Call) -> Result<Vec<TensorType>> {
    let source = call.float("source_val")?;
    let target = call.text_or("output_dtype", "")?;
    ensure!(target == "fp32", "`output_dtype` must be fp32, not {target:?}");
    Ok(vec![TensorType::new(DType::Fp32, source.shape.clone())])
}

/// A tensor of a declared type. As everywhere in plain evaluation, floats stay fp32.
fn declared(ty: &TensorType, numbers: Vec<f32>) -> Tensor {
    if ty.dtype.is_float() {
        Tensor::new(ty.shape.clone(), numbers)
    } else {
        Tensor::from_numbers(ty.clone(), numbers.into_iter().map(f64::from))
    }
}

fn single(call: &Call, numbers: Vec<f32>) -> Result<Vec<Tensor>> {
    Ok(vec![declared(call.result_type(), numbers)])
}
