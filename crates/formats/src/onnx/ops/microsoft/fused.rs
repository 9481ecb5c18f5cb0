//! Products and norms with their neighbours fused in. They are spelt apart, and each device fuses them its own way.

use anekit_mil::{OpKind, Result, args, bail, ensure};

use crate::onnx::ops::elementwise::{hard_sigmoid, thresholded, with_alpha};
use crate::onnx::ops::matrix::{is_weight, linear, product};
use crate::onnx::ops::norms::moments;
use crate::onnx::ops::{Definition, Node, Value, as_op, op, several};

/// The default of every norm in this domain.
pub const EPSILON: f64 = 1e-12;

pub const OPS: &[Definition] = &[
    op("com.microsoft.FusedMatMul", 2, "alpha transA transB transBatchA transBatchB", matmul),
    op("com.microsoft.TransposeMatMul", 2, "alpha transA transB", matmul),
    op(
        "com.microsoft.FusedGemm",
        3,
        "activation activation_alpha activation_beta activation_gamma alpha beta transA transB",
        gemm,
    ),
    op(
        "com.microsoft.FusedConv",
        4,
        "activation activation_params auto_pad dilations group kernel_shape pads strides",
        conv,
    ),
    several("com.microsoft.SkipLayerNormalization", 5, "epsilon", |node| {
        skip_norm(node, OpKind::LayerNorm, node.optional(3)?, node.optional(4)?)
    }),
    several("com.microsoft.SkipSimplifiedLayerNormalization", 4, "epsilon", |node| {
        skip_norm(node, OpKind::RmsNorm, None, node.optional(3)?)
    }),
];

fn matmul(node: Node) -> Result<Value> {
    let operand = |input: usize, side: &str| {
        let mut x = node.input(input)?;
        if node.flag(&format!("transBatch{side}"), false)? {
            x = x.move_axis(0, x.shape_from_rank(3)?.len() - 2)?;
        }
        // A vector has no transpose.
        Result::Ok((x, node.flag(&format!("trans{side}"), false)? && x.rank() > 1))
    };
    let (mut x, transposes_x) = operand(0, "A")?;
    let (y, transposes_y) = operand(1, "B")?;
    if transposes_x {
        x = x.move_axis(x.rank() - 1, x.rank() - 2)?;
    }
    let result = if !transposes_y {
        product(node, x, y)?
    } else if is_weight(y) {
        linear(node, x, y, false, None)?
    } else {
        product(node, x, y.move_axis(y.rank() - 1, y.rank() - 2)?)?
    };
    result.scale(node.float("alpha", 1.0)?)
}

fn gemm(node: Node) -> Result<Value> {
    let mut parameters = Vec::new();
    for name in ["activation_alpha", "activation_beta", "activation_gamma"] {
        if node.has(name) {
            parameters.push(node.float(name, 0.0)?);
        }
    }
    activate(
        node,
        as_op(node, "Gemm", &[node.optional(0)?, node.optional(1)?, node.optional(2)?])?,
        &parameters,
    )
}

fn conv(node: Node) -> Result<Value> {
    let sums = as_op(node, "Conv", &[node.optional(0)?, node.optional(1)?, node.optional(2)?])?;
    let parameters = node.floats("activation_params")?.unwrap_or_default();
    let parameters: Vec<_> = parameters.iter().copied().map(f64::from).collect();
    activate(node, sums.add_optional(node.optional(3)?)?, &parameters)
}

fn activate<'a>(node: Node<'a>, x: Value<'a>, parameters: &[f64]) -> Result<Value<'a>> {
    let name = node.text("activation")?.unwrap_or_default();
    match (name.as_str(), parameters) {
        ("", []) => Ok(x),
        ("Relu", []) => x.unary(OpKind::Relu),
        ("Sigmoid", []) => x.sigmoid(),
        ("Tanh", []) => x.tanh(),
        ("Softplus", []) => x.unary(OpKind::Softplus),
        ("Softsign", []) => x.unary(OpKind::Softsign),
        ("HardSwish", [] | [_, _]) => hard_sigmoid(x, 1.0 / 6.0, 0.5)?.mul(x),
        ("LeakyRelu", &[alpha]) => with_alpha(x, OpKind::LeakyRelu, alpha),
        ("Elu", &[alpha]) => with_alpha(x, OpKind::Elu, alpha),
        ("ThresholdedRelu", &[alpha]) => thresholded(x, alpha),
        ("Selu", &[alpha, gamma]) => with_alpha(x, OpKind::Elu, alpha)?.mul(gamma),
        ("HardSigmoid", &[alpha, beta]) => hard_sigmoid(x, alpha, beta),
        ("ScaledTanh", &[alpha, beta]) => x.mul(beta)?.tanh()?.mul(alpha),
        ("ParametricSoftplus", &[alpha, beta]) => x.mul(beta)?.unary(OpKind::Softplus)?.mul(alpha),
        ("Clip", &[low, high]) => {
            as_op(node, "Clip", &[Some(x), Some(x.filled(&[], low)?), Some(x.filled(&[], high)?)])
        }
        _ => bail!("the activation {name:?} with {} parameters is not supported", parameters.len()),
    }
}

/// A norm over the last axis, with the node's epsilon.
pub fn normalize<'a>(
    node: Node<'a>,
    kind: OpKind,
    x: Value<'a>,
    gain: Value<'a>,
    shift: Option<Value<'a>>,
) -> Result<Value<'a>> {
    let epsilon = node.float("epsilon", EPSILON)?;
    ensure!(epsilon >= 0.0, "`epsilon` cannot be {epsilon}");
    x.apply(kind, args![axes = [x.axis(-1)?], epsilon = epsilon as f32, gamma = gain, beta = shift])
}

fn skip_norm<'a>(
    node: Node<'a>,
    kind: OpKind,
    shift: Option<Value<'a>>,
    bias: Option<Value<'a>>,
) -> Result<Vec<Value<'a>>> {
    let [x, skip, gain] = node.inputs()?;
    // The bias comes first, so that it joins the product that it was taken from.
    let sum = x.add_optional(bias)?.add(skip)?;
    ensure!(
        sum.shape() == x.shape(),
        "`skip` {:?} must broadcast to the input {:?}",
        skip.shape(),
        x.shape()
    );
    let normalized = normalize(node, kind, sum, gain, shift)?;
    if !node.wants(1) && !node.wants(2) {
        return Ok(vec![normalized, sum, sum, sum]);
    }
    let axes = [sum.axis(-1)?];
    let wide = sum.cast(anekit_mil::DType::Fp32)?;
    let (mut mean, mut variance) = moments(wide, &axes)?;
    if kind == OpKind::RmsNorm {
        mean = mean.filled(&mean.shape(), 0.0)?;
        variance = wide.square()?.reduce(OpKind::ReduceMean, &axes)?;
    }
    let inverse = variance.apply(OpKind::Rsqrt, args![epsilon = node.float("epsilon", EPSILON)? as f32])?;
    Ok(vec![normalized, mean, inverse, sum])
}
