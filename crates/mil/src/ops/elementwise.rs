//! Ops that treat each element alone.

use super::{Call, OpDef, attribute, like_float_x, number, option, tensor};
use crate::{DType, Result, Tensor, TensorType, bail, ensure, invalid, shape};

macro_rules! unary {
    ($function:expr) => {
        OpDef::new(&[tensor("x")], like_float_x, |call| map(call, $function))
    };
}

/// A unary op whose operand first has a small `epsilon` added.
macro_rules! guarded {
    ($default:expr, $function:expr) => {
        OpDef::new(&[tensor("x"), number("epsilon", $default)], like_float_x, |call| {
            let epsilon = call.number("epsilon")?;
            map(call, |x| $function(x + epsilon))
        })
    };
}

/// A unary op that is also defined, and exact, on integers.
macro_rules! numeric {
    ($floats:expr, $integers:expr) => {
        OpDef::new(&[tensor("x")], like_x, |call| match call.tensor("x")? {
            x if x.dtype().is_float() => map(call, $floats),
            x => call.exact_result(x.integers().map($integers)),
        })
    };
}

macro_rules! binary {
    ($floats:expr, $integers:expr) => {
        OpDef::new(&[tensor("x"), tensor("y")], broadcast_type, |call| zip(call, $floats, $integers))
    };
}

pub(super) const IDENTITY: OpDef =
    OpDef::new(&[tensor("x")], like_x, |call| Ok(vec![call.tensor("x")?.clone()]));

pub(super) const CAST: OpDef = OpDef::new(&[tensor("x"), attribute("dtype")], cast_type, |call| {
    match (call.tensor("x")?, call.result_type().dtype) {
        (x, dtype) if x.dtype().is_integer() && dtype.is_integer() => call.exact_result(x.integers()),
        (x, dtype) => Ok(vec![x.cast(dtype)]),
    }
});

pub(super) const ABS: OpDef = numeric!(f64::abs, i128::abs);
pub(super) const SQUARE: OpDef = numeric!(|x| x * x, |x| x.wrapping_mul(x));
pub(super) const SIGN: OpDef = numeric!(|x| if x == 0.0 { 0.0 } else { x.signum() }, i128::signum);
pub(super) const CEIL: OpDef = numeric!(f64::ceil, |x| x);
pub(super) const FLOOR: OpDef = numeric!(f64::floor, |x| x);
pub(super) const ROUND: OpDef = numeric!(f64::round_ties_even, |x| x);
pub(super) const SQRT: OpDef = unary!(f64::sqrt);
pub(super) const EXP2: OpDef = unary!(f64::exp2);
pub(super) const TAN: OpDef = unary!(f64::tan);
pub(super) const ASIN: OpDef = unary!(f64::asin);
pub(super) const ACOS: OpDef = unary!(f64::acos);
pub(super) const ATAN: OpDef = unary!(f64::atan);
pub(super) const SINH: OpDef = unary!(f64::sinh);
pub(super) const COSH: OpDef = unary!(f64::cosh);
pub(super) const ATANH: OpDef = unary!(f64::atanh);
pub(super) const EXP: OpDef = unary!(f64::exp);
pub(super) const SIN: OpDef = unary!(f64::sin);
pub(super) const COS: OpDef = unary!(f64::cos);
pub(super) const TANH: OpDef = unary!(f64::tanh);
pub(super) const ERF: OpDef = unary!(erf);
pub(super) const RELU: OpDef = unary!(|x| if x < 0.0 { 0.0 } else { x });
pub(super) const SIGMOID: OpDef = unary!(sigmoid);
pub(super) const SILU: OpDef = unary!(|x| x * sigmoid(x));
pub(super) const SOFTPLUS: OpDef = unary!(softplus);
pub(super) const SOFTSIGN: OpDef = unary!(|x| x / (1.0 + x.abs()));
pub(super) const RSQRT: OpDef = guarded!(1e-12, |x: f64| x.sqrt().recip());
pub(super) const INVERSE: OpDef = guarded!(1e-4, f64::recip);
pub(super) const LOG: OpDef = guarded!(1e-45, f64::ln);

pub(super) const GELU: OpDef = OpDef::new(
    &[tensor("x"), option("mode")],
    |call| Gelu::of(call).and(like_float_x(call)),
    |call| {
        let mode = Gelu::of(call)?;
        map(call, |x| mode.apply(x))
    },
);

pub(super) const ADD: OpDef = binary!(|x, y| x + y, |x, y| Ok(x + y));
pub(super) const SUB: OpDef = binary!(|x, y| x - y, |x, y| Ok(x - y));
pub(super) const MUL: OpDef = binary!(|x, y| x * y, |x, y| Ok(x.wrapping_mul(y)));
pub(super) const REAL_DIV: OpDef = binary!(|x, y| x / y, quotient);
pub(super) const FLOOR_DIV: OpDef = binary!(|x, y| (x / y).floor(), floor_quotient);
pub(super) const MOD: OpDef = binary!(modulo, |x, y| Ok(x - floor_quotient(x, y)? * y));
pub(super) const POW: OpDef = binary!(f64::powf, power);
pub(super) const MAXIMUM: OpDef = binary!(maximum, |x, y| Ok(x.max(y)));
pub(super) const MINIMUM: OpDef = binary!(minimum, |x, y| Ok(x.min(y)));

pub(super) fn maximum(x: f64, y: f64) -> f64 {
    if x > y || x.is_nan() { x } else { y }
}

pub(super) fn minimum(x: f64, y: f64) -> f64 {
    if x < y || x.is_nan() { x } else { y }
}

/// Rounds toward zero.
pub(super) fn quotient(x: i128, y: i128) -> Result<i128> {
    x.checked_div(y).ok_or_else(|| invalid!("cannot divide the integer {x} by {y}"))
}

fn floor_quotient(x: i128, y: i128) -> Result<i128> {
    Ok(quotient(x, y)? - i128::from(x % y != 0 && (x < 0) != (y < 0)))
}

/// Has the sign of the divisor, as in Python.
fn modulo(x: f64, y: f64) -> f64 {
    let remainder = x % y;
    if remainder != 0.0 && (remainder < 0.0) != (y < 0.0) { remainder + y } else { remainder }
}

fn power(base: i128, exponent: i128) -> Result<i128> {
    if exponent < 0 {
        return if base.abs() > 1 { Ok(0) } else { quotient(1, power(base, -exponent)?) };
    }
    let step = |product: i128, bit: u32| {
        product.wrapping_mul(product).wrapping_mul(if exponent >> bit & 1 == 1 { base } else { 1 })
    };
    Ok((0..i128::BITS - exponent.leading_zeros()).rev().fold(1, step))
}

/// The lower and upper bounds of a `clip`. Where they cross, the upper one wins.
pub fn bounds(call: &Call) -> Result<(f64, f64)> {
    Ok((call.number_or("alpha", f64::NEG_INFINITY)?, call.number_or("beta", f64::INFINITY)?))
}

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

pub(super) fn like_x(call: &Call) -> Result<Vec<TensorType>> {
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

pub(super) fn broadcast_type(call: &Call) -> Result<Vec<TensorType>> {
    let x = call.ty("x")?;
    let y = call.ty("y")?;
    ensure!(x.dtype == y.dtype, "`x` is {x} and `y` is {y}; cast one to the other's type");
    Ok(vec![x.with_shape(shape::broadcast(&x.shape, &y.shape)?)])
}

pub(super) fn map(call: &Call, function: impl Fn(f64) -> f64) -> Result<Vec<Tensor>> {
    call.result(call.numbers("x")?.into_iter().map(function))
}

pub(super) fn broadcast_operand(call: &Call, name: &str) -> Result<Tensor> {
    Ok(call.tensor(name)?.broadcast_to(&call.result_type().shape))
}

fn zip(
    call: &Call,
    floats: impl Fn(f64, f64) -> f64,
    integers: fn(i128, i128) -> Result<i128>,
) -> Result<Vec<Tensor>> {
    let x = broadcast_operand(call, "x")?;
    let y = broadcast_operand(call, "y")?;
    if !call.result_type().dtype.is_integer() {
        return call.result(x.to_f64().into_iter().zip(y.to_f64()).map(|(x, y)| floats(x, y)));
    }
    call.exact_result(
        x.integers().zip(y.integers()).map(|(x, y)| integers(x, y)).collect::<Result<Vec<_>>>()?,
    )
}
