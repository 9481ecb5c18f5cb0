//! Ops that treat each element alone.

use super::{Call, OpDef, attribute, like_float_x, option, tensor};
use crate::{DType, Result, Tensor, TensorType, bail, ensure, invalid, shape};

macro_rules! unary {
    ($name:literal, $function:expr) => {
        OpDef::new($name, &[tensor("x")], like_float_x, |call| map(call, $function))
    };
}

/// A unary op whose operand first has a small `epsilon` added.
macro_rules! guarded {
    ($name:literal, $default:expr, $function:expr) => {
        OpDef::new($name, &[tensor("x"), option("epsilon")], like_float_x, |call| {
            let epsilon = call.number_or("epsilon", $default)?;
            map(call, |x| $function(x + epsilon))
        })
    };
}

macro_rules! binary {
    ($name:literal, $function:expr) => {
        OpDef::new($name, &[tensor("x"), tensor("y")], broadcast_type, |call| zip(call, $function))
    };
}

pub(super) const OPS: &[OpDef] = &[
    OpDef::new("identity", &[tensor("x")], like_x, |call| Ok(vec![call.tensor("x")?.clone()])),
    OpDef::new("cast", &[tensor("x"), attribute("dtype")], cast_type, |call| {
        Ok(vec![call.tensor("x")?.cast(call.result_type().dtype)])
    }),
    OpDef::new("abs", &[tensor("x")], like_x, |call| map(call, f64::abs)),
    OpDef::new("square", &[tensor("x")], like_x, |call| map(call, |x| x * x)),
    unary!("sqrt", f64::sqrt),
    unary!("exp", f64::exp),
    unary!("sin", f64::sin),
    unary!("cos", f64::cos),
    unary!("tanh", f64::tanh),
    unary!("erf", erf),
    unary!("relu", |x| if x < 0.0 { 0.0 } else { x }),
    unary!("sigmoid", sigmoid),
    unary!("silu", |x| x * sigmoid(x)),
    unary!("softplus", softplus),
    unary!("softsign", |x| x / (1.0 + x.abs())),
    guarded!("rsqrt", 1e-12, |x: f64| x.sqrt().recip()),
    guarded!("inverse", 1e-4, f64::recip),
    guarded!("log", 1e-45, f64::ln),
    OpDef::new(
        "gelu",
        &[tensor("x"), option("mode")],
        |call| Gelu::of(call).and(like_float_x(call)),
        |call| Gelu::of(call).and_then(|mode| map(call, |x| mode.apply(x))),
    ),
    binary!("add", |x, y| x + y),
    binary!("sub", |x, y| x - y),
    binary!("mul", |x, y| x * y),
    binary!("real_div", |x, y| x / y),
    binary!("pow", f64::powf),
    binary!("maximum", |x, y| if x > y || x.is_nan() { x } else { y }),
    binary!("minimum", |x, y| if x < y || x.is_nan() { x } else { y }),
];

pub fn erf(x: f64) -> f64 {
    libm::erf(x)
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// The three functions that go by the name of GELU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gelu {
    Exact,
    Tanh,
    Sigmoid,
}

impl Gelu {
    /// The tanh form is `x / 2 * (1 + tanh(LINEAR * x + CUBIC * x^3))`.
    pub const LINEAR: f64 = 0.797_884_560_802_865_4;
    pub const CUBIC: f64 = 0.044_715 * Self::LINEAR;
    /// The sigmoid form is `x * sigmoid(SLOPE * x)`.
    pub const SLOPE: f64 = 1.702;

    pub fn of(call: &Call) -> Result<Self> {
        match call.text_or("mode", "EXACT")? {
            "EXACT" => Ok(Self::Exact),
            "TANH_APPROXIMATION" => Ok(Self::Tanh),
            "SIGMOID_APPROXIMATION" => Ok(Self::Sigmoid),
            mode => {
                bail!("the mode must be EXACT, TANH_APPROXIMATION or SIGMOID_APPROXIMATION, not {mode:?}")
            }
        }
    }

    pub fn apply(self, x: f64) -> f64 {
        x * match self {
            Self::Exact => 0.5 * (1.0 + erf(x / std::f64::consts::SQRT_2)),
            Self::Tanh => 0.5 * (1.0 + (Self::LINEAR * x + Self::CUBIC * x * x * x).tanh()),
            Self::Sigmoid => sigmoid(Self::SLOPE * x),
        }
    }
}

fn like_x(call: &Call) -> Result<Vec<TensorType>> {
    Ok(vec![call.ty("x")?.clone()])
}

fn cast_type(call: &Call) -> Result<Vec<TensorType>> {
    let name = call.text_or("dtype", "")?;
    let dtype = DType::from_name(name).filter(|&dtype| dtype != DType::String);
    Ok(vec![TensorType::new(
        dtype.ok_or_else(|| invalid!("cannot cast to {name:?}"))?,
        call.ty("x")?.shape.clone(),
    )])
}

fn broadcast_type(call: &Call) -> Result<Vec<TensorType>> {
    let (x, y) = (call.ty("x")?, call.ty("y")?);
    ensure!(x.dtype == y.dtype, "`x` is {x} and `y` is {y}; cast one to the other's type");
    Ok(vec![x.with_shape(shape::broadcast(&x.shape, &y.shape)?)])
}

fn map(call: &Call, function: impl Fn(f64) -> f64) -> Result<Vec<Tensor>> {
    call.result(call.numbers("x")?.into_iter().map(function))
}

fn zip(call: &Call, function: impl Fn(f64, f64) -> f64) -> Result<Vec<Tensor>> {
    let operand = |name| Ok(call.tensor(name)?.broadcast_to(&call.result_type().shape).to_f64());
    call.result(operand("x")?.into_iter().zip(operand("y")?).map(|(x, y)| function(x, y)))
}
