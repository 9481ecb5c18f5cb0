//! Dynamic quantisation, in which activations are rounded over the range that they have in each call.

use anekit_mil::{DType, OpKind, Result};

use super::convolution::{self, convolve};
use super::matrix::product;
use super::quantized::Grid;
use super::{Definition, Node, Value, op, several};
use crate::onnx::emitter::Rounded;
use crate::onnx::value::Operand;

pub const OPS: &[Definition] = &[
    several("DynamicQuantizeLinear", 1, "", quantize_to_own_range),
    op("com.microsoft.DynamicQuantizeMatMul", 5, "", |node| {
        let weight = Grid::at(node, 2, 3, -1)?.dequantize(node.input(1)?)?;
        product(node, node.input(0)?.rounded()?, weight)?.add_optional(node.optional(4)?)
    }),
    op("com.microsoft.MatMulIntegerToFloat", 7, "", |node| {
        let x = Grid::at(node, 2, 4, -1)?.dequantize(node.input(0)?)?;
        let weight = Grid::at(node, 3, 5, -1)?.dequantize(node.input(1)?)?;
        product(node, x, weight)?.add_optional(node.optional(6)?)
    }),
    op("anekit.ConvIntegerToFloat", 6, convolution::ATTRIBUTES, |node| {
        let x = Grid::at(node, 2, 4, 1)?.dequantize(node.input(0)?)?;
        let weight = Grid::at(node, 3, 5, 0)?.dequantize(node.input(1)?)?;
        convolve(node, x, weight, None)
    }),
];

fn quantize_to_own_range(node: Node) -> Result<Vec<Value>> {
    let x = node.input(0)?;
    let extreme = |kind| x.flatten()?.reduce(kind, &[0])?.reshape(&[]);
    let low = extreme(OpKind::ReduceMin)?.min(0.0)?;
    let high = extreme(OpKind::ReduceMax)?.max(0.0)?;
    let scale = high.sub(low)?.div(255.0)?.only_where(high.differs(low)?, 1.0)?;
    let zero = 0f64.beside(x).sub(low.div(scale)?)?.round()?.clamp(0.0, 255.0)?;
    let codes = Grid::along(node, scale, zero, 0).quantize(x, DType::UInt8)?;
    let zero_point = zero.cast(DType::UInt8)?;
    // Products take the rounded floats, and the ops above then go unread.
    node.emitter
        .remember_rounded(Rounded { codes: codes.id, scale: scale.id, zero_point: zero_point.id }, x.id);
    Ok(vec![codes, scale, zero_point])
}
