//! Ops on statically quantised tensors. Each is the float op between a dequantise and a quantise.

use anekit_mil::{OpKind, Result, ensure};

use crate::onnx::ops::quantized::{Grid, dequantized};
use crate::onnx::ops::{ANY, Definition, Node, Value, as_op, op};
use crate::onnx::value::concat;

pub const OPS: &[Definition] = &[
    op("com.microsoft.QuantizeLinear", 3, "axis", |node| as_op(node, "QuantizeLinear", &node.given()?)),
    op("com.microsoft.DequantizeLinear", 3, "axis", |node| as_op(node, "DequantizeLinear", &node.given()?)),
    op("com.microsoft.QLinearAdd", 8, "", |node| binary(node, OpKind::Add)),
    op("com.microsoft.QLinearMul", 8, "", |node| binary(node, OpKind::Mul)),
    op("com.microsoft.QLinearSigmoid", 5, "", |node| unary(node, "Sigmoid")),
    op("com.microsoft.QLinearLeakyRelu", 5, "alpha", |node| unary(node, "LeakyRelu")),
    op("com.microsoft.QLinearSoftmax", 5, "axis opset", |node| {
        let opset = node.required_int("opset")?;
        // The default is the last axis, whatever the opset.
        unary(if node.has("axis") { Node { opset, ..node } } else { Node { opset: 13, ..node } }, "Softmax")
    }),
    op(
        "com.microsoft.QLinearAveragePool",
        5,
        "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides",
        |node| unary(node, "AveragePool"),
    ),
    op("com.microsoft.QLinearGlobalAveragePool", 5, "channels_last", |node| unary(node, "GlobalAveragePool")),
    op("com.microsoft.QLinearWhere", 9, "", |node| {
        let chosen = dequantized(node, 1, 0)?.only_where(node.input(0)?, dequantized(node, 4, 0)?)?;
        Grid::of(node, 7, 0)?.quantize(chosen, node.input(1)?.dtype())
    }),
    op("com.microsoft.QLinearConcat", ANY, "axis", join),
    op("com.microsoft.QGemm", 9, "alpha transA transB", gemm),
    op(
        "com.microsoft.QLinearConv",
        9,
        "auto_pad channels_last dilations group kernel_shape pads strides",
        |node| on_channels_first(node, node.flag("channels_last", false)?, "QLinearConv"),
    ),
    op("com.microsoft.NhwcMaxPool", 1, "auto_pad ceil_mode dilations kernel_shape pads strides", |node| {
        on_channels_first(node, true, "MaxPool")
    }),
];

/// A standard op on the node's inputs, of which the first, like the result, may have its channels last.
fn on_channels_first<'a>(node: Node<'a>, is_last: bool, name: &str) -> Result<Value<'a>> {
    around(node.input(0)?, is_last, |x| {
        let mut inputs = node.given()?;
        inputs[0] = Some(x);
        as_op(node, name, &inputs)
    })
}

fn around<'a>(
    x: Value<'a>,
    is_last: bool,
    apply: impl FnOnce(Value<'a>) -> Result<Value<'a>>,
) -> Result<Value<'a>> {
    if !is_last {
        return apply(x);
    }
    let last = x.axis(-1)?;
    apply(x.move_axis(last, 1)?)?.move_axis(1, last)
}

fn unary<'a>(node: Node<'a>, name: &str) -> Result<Value<'a>> {
    let is_last = node.flag("channels_last", false)?;
    let floats = around(dequantized(node, 0, 0)?, is_last, |x| as_op(node, name, &[Some(x)]))?;
    Grid::of(node, 3, 0)?.quantize(floats, node.input(0)?.dtype())
}

fn binary(node: Node, kind: OpKind) -> Result<Value> {
    let floats = dequantized(node, 0, 0)?.binary(kind, dequantized(node, 3, 0)?)?;
    Grid::of(node, 6, 0)?.quantize(floats, node.input(0)?.dtype())
}

fn join(node: Node) -> Result<Value> {
    let count = node.items.len();
    ensure!(count >= 5 && count % 3 == 2, "it takes 2 inputs and 3 more for each part, not {count}");
    let parts = (2..count).step_by(3).map(|part| dequantized(node, part, 0)).collect::<Result<Vec<_>>>()?;
    let joined = concat(&parts, parts[0].axis(node.required_int("axis")?)?)?;
    Grid::of(node, 0, 0)?.quantize(joined, node.input(1)?.dtype())
}

fn gemm(node: Node) -> Result<Value> {
    let outputs_axis = if node.flag("transB", false)? { 0 } else { 1 };
    // The bias counts in the steps of the integer sums.
    let step = node.input(1)?.flatten()?.mul(node.input(4)?.flatten()?)?.scale(node.float("alpha", 1.0)?)?;
    let bias = node.optional(6)?.map(|bias| bias.cast(step.dtype())?.mul(step)).transpose()?;
    let inputs = [Some(dequantized(node, 0, 0)?), Some(dequantized(node, 3, outputs_axis)?), bias];
    let floats = as_op(node, "Gemm", &inputs)?;
    match node.optional(7)? {
        Some(_) => Grid::of(node, 7, 0)?.quantize(floats, node.input(8)?.dtype()),
        None => Ok(floats),
    }
}
