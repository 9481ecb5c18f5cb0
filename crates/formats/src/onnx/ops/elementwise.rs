//! Functions of one tensor, element by element, and casts.

use anekit_mil::{DType, OpKind, Result, args, invalid};

use super::{Definition, Node, Value, op};
use crate::onnx::value::Operand;

/// Ops that MIL has under another name.
macro_rules! same {
    ($name:literal, $kind:expr) => {
        op($name, 1, "", |node| node.input(0)?.unary($kind))
    };
}

pub const OPS: &[Definition] = &[
    same!("Abs", OpKind::Abs),
    same!("Acos", OpKind::Acos),
    same!("Asin", OpKind::Asin),
    same!("Atan", OpKind::Atan),
    same!("Atanh", OpKind::Atanh),
    same!("Ceil", OpKind::Ceil),
    same!("Cos", OpKind::Cos),
    same!("Cosh", OpKind::Cosh),
    same!("Erf", OpKind::Erf),
    same!("Exp", OpKind::Exp),
    same!("Floor", OpKind::Floor),
    same!("Not", OpKind::LogicalNot),
    same!("Round", OpKind::Round),
    same!("Sigmoid", OpKind::Sigmoid),
    same!("Sign", OpKind::Sign),
    same!("Sin", OpKind::Sin),
    same!("Sinh", OpKind::Sinh),
    same!("Softplus", OpKind::Softplus),
    same!("Softsign", OpKind::Softsign),
    same!("Sqrt", OpKind::Sqrt),
    same!("Tan", OpKind::Tan),
    same!("Tanh", OpKind::Tanh),
    op("Log", 1, "", |node| node.input(0)?.log()),
    op("Neg", 1, "", |node| node.input(0)?.negate()),
    op("Reciprocal", 1, "", |node| node.input(0)?.apply(OpKind::Inverse, args![epsilon = 0f32])),
    op("Acosh", 1, "", |node| {
        let x = node.input(0)?;
        x.sub(1.0)?.sqrt()?.mul(x.add(1.0)?.sqrt()?)?.add(x)?.log()
    }),
    op("Asinh", 1, "", asinh),
    op("Log1p", 1, "", |node| {
        let x = node.input(0)?;
        near_zero(x, x.div(x.add(2.0)?)?.unary(OpKind::Atanh)?.mul(2.0)?, x.add(1.0)?.log()?)
    }),
    op("Expm1", 1, "", |node| {
        let x = node.input(0)?;
        let half = x.mul(0.5)?;
        near_zero(x, half.unary(OpKind::Sinh)?.mul(half.exp()?)?.mul(2.0)?, x.exp()?.sub(1.0)?)
    }),
    op("IsNaN", 1, "", |node| node.input(0)?.differs(node.input(0)?)),
    op("IsInf", 1, "detect_negative detect_positive", |node| {
        let x = node.input(0)?;
        let sought = |name, infinity| Ok(if node.flag(name, true)? { infinity } else { f64::NAN });
        x.equals(sought("detect_negative", f64::NEG_INFINITY)?)?
            .or(x.equals(sought("detect_positive", f64::INFINITY)?)?)
    }),
    op("Relu", 1, "", |node| {
        let x = node.input(0)?;
        if x.dtype().is_float() { x.unary(OpKind::Relu) } else { x.max(0.0) }
    }),
    op("LeakyRelu", 1, "alpha", |node| {
        with_alpha(node.input(0)?, OpKind::LeakyRelu, node.float("alpha", 0.01)?)
    }),
    op("Elu", 1, "alpha", |node| with_alpha(node.input(0)?, OpKind::Elu, node.float("alpha", 1.0)?)),
    op("Selu", 1, "alpha gamma", |node| {
        let alpha = node.float("alpha", 1.673_263_192_176_818_8)?;
        let gamma = node.float("gamma", 1.050_701_022_148_132_3)?;
        with_alpha(node.input(0)?, OpKind::Elu, alpha)?.mul(gamma)
    })
    .in_fp32(),
    op("Celu", 1, "alpha", |node| {
        let x = node.input(0)?;
        let alpha = node.float("alpha", 1.0)?;
        x.max(0.0)?.add(x.min(0.0)?.div(alpha)?.exp()?.sub(1.0)?.scale(alpha)?)
    })
    .in_fp32(),
    op("ThresholdedRelu", 1, "alpha", |node| thresholded(node.input(0)?, node.float("alpha", 1.0)?)),
    op("HardSigmoid", 1, "alpha beta", |node| {
        hard_sigmoid(node.input(0)?, node.float("alpha", 0.2)?, node.float("beta", 0.5)?)
    }),
    op("HardSwish", 1, "", |node| hard_sigmoid(node.input(0)?, 1.0 / 6.0, 0.5)?.mul(node.input(0)?)),
    op("Mish", 1, "", |node| node.input(0)?.unary(OpKind::Softplus)?.tanh()?.mul(node.input(0)?)),
    op("Swish", 1, "alpha", |node| swish(node.input(0)?, node.float("alpha", 1.0)?)),
    op("SwiGLU", 2, "alpha", |node| swish(node.input(0)?, node.float("alpha", 1.0)?)?.mul(node.input(1)?)),
    op("Gelu", 1, "approximate", gelu),
    op("GeGLU", 2, "approximate", |node| gelu(node)?.mul(node.input(1)?)),
    op("com.microsoft.Gelu", 1, "", gelu),
    op("com.microsoft.BiasGelu", 2, "", |node| node.input(0)?.add(node.input(1)?)?.unary(OpKind::Gelu)),
    op("com.microsoft.FastGelu", 2, "", |node| {
        node.input(0)?
            .add_optional(node.optional(1)?)?
            .apply(OpKind::Gelu, args![mode = "TANH_APPROXIMATION"])
    }),
    op("com.microsoft.QuickGelu", 1, "alpha", |node| swish(node.input(0)?, node.float("alpha", 1.702)?)),
    op("PRelu", 2, "", |node| {
        let [x, slope] = node.inputs()?;
        x.max(0.0)?.add(x.min(0.0)?.mul(slope)?)
    }),
    op("Shrink", 1, "bias lambd", |node| {
        let x = node.input(0)?.cast(DType::Fp32)?;
        let shrunk = x.sub(x.sign()?.mul(node.float("bias", 0.0)?)?)?;
        shrunk.only_where(x.abs()?.above(node.float("lambd", 0.5)?)?, 0.0)?.cast(node.input(0)?.dtype())
    }),
    op("Clip", 3, "max min", clip),
    // The two rounding attributes apply only to 8-bit floats, which are refused as types.
    op("Cast", 1, "round_mode saturate to", |node| {
        node.input(0)?.cast(node.dtype("to")?.ok_or_else(|| invalid!("`to` is missing"))?)
    }),
    op("CastLike", 2, "round_mode saturate", |node| node.input(0)?.cast(node.input(1)?.dtype())),
];

/// Takes the form that keeps its digits for small arguments, or the one that does for the rest.
fn near_zero<'a>(x: Value<'a>, small: Value<'a>, large: Value<'a>) -> Result<Value<'a>> {
    small.only_where(x.abs()?.below(0.5)?, large)
}

fn asinh(node: Node) -> Result<Value> {
    let x = node.input(0)?;
    let small = x.div(x.square()?.add(1.0)?.sqrt()?)?.unary(OpKind::Atanh)?;
    // Written so that the square of a large argument cannot overflow.
    let excess = 1f64.beside(x).div(x)?.square()?.add(1.0)?.sqrt()?.add(1.0)?;
    near_zero(x, small, x.abs()?.log()?.add(excess.log()?)?.mul(x.sign()?)?)
}

pub fn with_alpha<'a>(x: Value<'a>, kind: OpKind, alpha: f64) -> Result<Value<'a>> {
    x.apply(kind, args![alpha = alpha as f32])
}

pub fn thresholded(x: Value, alpha: f64) -> Result<Value> {
    x.only_where(x.above(alpha)?, 0.0)
}

pub fn hard_sigmoid(x: Value, alpha: f64, beta: f64) -> Result<Value> {
    x.apply(OpKind::SigmoidHard, args![alpha = alpha as f32, beta = beta as f32])
}

fn swish(x: Value, alpha: f64) -> Result<Value> {
    if alpha == 1.0 { x.unary(OpKind::Silu) } else { x.mul(x.mul(alpha)?.sigmoid()?) }
}

fn gelu(node: Node) -> Result<Value> {
    let mode =
        if node.choice("approximate", &["none", "tanh"])? == "tanh" { "TANH_APPROXIMATION" } else { "EXACT" };
    node.input(0)?.apply(OpKind::Gelu, args![mode = mode])
}

fn clip(node: Node) -> Result<Value> {
    let x = node.input(0)?;
    let bound = |name, input| {
        if node.has(name) {
            node.float(name, 0.0).map(|bound| Some(bound.beside(x)))
        } else {
            node.optional(input)?.map(|bound| bound.reshape(&[])).transpose()
        }
    };
    let low = bound("min", 1)?;
    let high = bound("max", 2)?;
    match (low.and_then(Value::constant_number), high.and_then(Value::constant_number)) {
        (Some(alpha), Some(beta)) if x.dtype().is_float() && alpha < beta => {
            x.apply(OpKind::Clip, args![alpha = low, beta = high])
        }
        _ => {
            let raised = low.map_or(Ok(x), |low| x.max(low))?;
            high.map_or(Ok(raised), |high| raised.min(high))
        }
    }
}
