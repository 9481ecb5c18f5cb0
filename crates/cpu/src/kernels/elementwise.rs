//! Activations and broadcasting arithmetic.

use anekit_mil::ops::Call;
use anekit_mil::ops::elementwise::{Gelu, bounds};
use anekit_mil::{Result, Tensor, shape};
use rten_simd::SimdUnaryOp;
use rten_vecmath as vecmath;

use super::TASK_ELEMENTS;
use crate::buffers::Buffer;
use crate::gemm::Machine;

#[derive(Clone, Copy, Debug)]
pub enum Activation {
    Relu,
    Clip(f32, f32),
    Leak(f32),
    /// A function of `x` plus a constant.
    Map(fn(&mut [f32]), f32),
}

#[inline(always)]
fn map(floats: &mut [f32], function: impl Fn(f32) -> f32) {
    floats.iter_mut().for_each(|x| *x = function(*x));
}

impl Activation {
    pub fn of(call: &Call) -> Option<Self> {
        if !call.function[*call.op.results.first()?].ty.tensor()?.dtype.is_float() {
            return None;
        }
        let guarded =
            |function, default| Some(Self::Map(function, call.number_or("epsilon", default).ok()? as f32));
        let function: fn(&mut [f32]) = match call.op.kind.as_str() {
            "relu" => return Some(Self::Relu),
            "clip" => return bounds(call).ok().map(|(low, high)| Self::Clip(low as f32, high as f32)),
            "leaky_relu" => return call.number("alpha").ok().map(|slope| Self::Leak(slope as f32)),
            "rsqrt" => return guarded(|floats| map(floats, |x| x.sqrt().recip()), 1e-12),
            "inverse" => return guarded(|floats| map(floats, f32::recip), 1e-4),
            "log" => return guarded(|floats| map(floats, f32::ln), 1e-45),
            "abs" => |floats| map(floats, f32::abs),
            "square" => |floats| map(floats, |x| x * x),
            "sqrt" => |floats| map(floats, f32::sqrt),
            "sin" => |floats| map(floats, f32::sin),
            "cos" => |floats| map(floats, f32::cos),
            "erf" => |floats| vecmath::Erf {}.map_mut(floats),
            "exp" => |floats| vecmath::Exp {}.map_mut(floats),
            "tanh" => |floats| vecmath::Tanh {}.map_mut(floats),
            "sigmoid" => |floats| vecmath::Sigmoid {}.map_mut(floats),
            "silu" => |floats| vecmath::Silu {}.map_mut(floats),
            "gelu" => match Gelu::of(call).ok()? {
                Gelu::Exact => |floats| vecmath::Gelu {}.map_mut(floats),
                Gelu::Tanh => |floats| vecmath::ApproxGelu {}.map_mut(floats),
                Gelu::Sigmoid => |floats| vecmath::Swish { alpha: Gelu::SLOPE as f32 }.map_mut(floats),
            },
            _ => return None,
        };
        Some(Self::Map(function, 0.0))
    }

    /// A NaN stays a NaN.
    #[inline(always)]
    pub fn apply(self, floats: &mut [f32]) {
        let above = |x: f32, low: f32| if x < low { low } else { x };
        match self {
            Self::Relu => map(floats, |x| above(x, 0.0)),
            Self::Clip(low, high) => map(floats, |x| if above(x, low) > high { high } else { above(x, low) }),
            Self::Leak(slope) => map(floats, |x| if x < 0.0 { slope * x } else { x }),
            Self::Map(function, offset) => {
                if offset != 0.0 {
                    map(floats, |x| x + offset);
                }
                function(floats);
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Max,
    Min,
    Pow,
}

impl Binary {
    pub fn of(call: &Call) -> Option<Self> {
        let operation = match call.op.kind.as_str() {
            "add" => Self::Add,
            "sub" => Self::Sub,
            "mul" => Self::Mul,
            "real_div" => Self::Div,
            "maximum" => Self::Max,
            "minimum" => Self::Min,
            "pow" => Self::Pow,
            _ => return None,
        };
        call.result_type().dtype.is_float().then_some(operation)
    }

    pub fn commutes(self) -> bool {
        matches!(self, Self::Add | Self::Mul | Self::Max | Self::Min)
    }

    /// Combines each of `left` with its partner in `right`, or with its only element.
    #[inline(always)]
    pub fn apply(self, left: &mut [f32], right: &[f32]) {
        #[inline(always)]
        fn each(left: &mut [f32], right: &[f32], operation: impl Fn(f32, f32) -> f32) {
            match *right {
                [only] => left.iter_mut().for_each(|x| *x = operation(*x, only)),
                _ => left.iter_mut().zip(right).for_each(|(x, &y)| *x = operation(*x, y)),
            }
        }
        match self {
            Self::Add => each(left, right, |x, y| x + y),
            Self::Sub => each(left, right, |x, y| x - y),
            Self::Mul => each(left, right, |x, y| x * y),
            Self::Div => each(left, right, |x, y| x / y),
            Self::Max => each(left, right, |x, y| if x > y || x.is_nan() { x } else { y }),
            Self::Min => each(left, right, |x, y| if x < y || x.is_nan() { x } else { y }),
            Self::Pow => power(left, right),
        }
    }
}

#[inline(never)]
fn power(bases: &mut [f32], exponents: &[f32]) {
    match exponents {
        [2.0] => map(bases, |x| x * x),
        [3.0] => map(bases, |x| x * x * x),
        _ => bases.iter_mut().zip(exponents.iter().cycle()).for_each(|(x, &y)| *x = x.powf(y)),
    }
}

pub fn select(machine: &Machine, call: &Call) -> Result<Option<Buffer>> {
    let ty = call.result_type();
    if !ty.dtype.is_float() {
        return Ok(None);
    }
    let (condition, chosen, other) = (call.tensor("cond")?, call.tensor("a")?, call.tensor("b")?);
    // A single number is not worth repeating.
    let spread = |operand: &Tensor| {
        if operand.count() == 1 { operand.clone() } else { operand.broadcast_to(&ty.shape) }
    };
    let (condition, chosen, other) = (condition.broadcast_to(&ty.shape), spread(chosen), spread(other));
    let (condition, chosen, other) = (&condition.bytes()[..], chosen.to_f32(), other.to_f32());
    Ok(Some(machine.fill_rows(call, TASK_ELEMENTS, |index, part| {
        for (at, y) in (index * TASK_ELEMENTS..).zip(part) {
            let source = if condition[at] != 0 { &chosen } else { &other };
            *y = source[at.min(source.len() - 1)];
        }
    })))
}

pub fn run(machine: &Machine, call: &Call) -> Result<Option<Buffer>> {
    if let Some(activation) = Activation::of(call) {
        let x = call.tensor("x")?;
        return Ok(Some(machine.fill_rows(call, TASK_ELEMENTS, |index, part| {
            x.read_f32(index * TASK_ELEMENTS, part);
            activation.apply(part);
        })));
    }
    let Some(operation) = Binary::of(call) else { return Ok(None) };
    let (x, y) = (call.tensor("x")?, call.tensor("y")?);
    let count = call.result_type().count();
    if x.count() == count && [1, count].contains(&y.count()) {
        let y = y.to_f32();
        return Ok(Some(machine.fill_rows(call, TASK_ELEMENTS, |index, part| {
            x.read_f32(index * TASK_ELEMENTS, part);
            operation.apply(part, if y.len() == 1 { &y } else { &y[index * TASK_ELEMENTS..][..part.len()] });
        })));
    }
    let rows = shape::BroadcastRows::new(&call.result_type().shape, [x.shape(), y.shape()]);
    let (x, y) = (x.to_f32(), y.to_f32());
    Ok(Some(machine.fill_rows(call, rows.width(), |index, row| {
        let [left, right] = rows.sources(index);
        match x[left] {
            [only] => row.fill(only),
            ref left => row.copy_from_slice(left),
        }
        operation.apply(row, &y[right]);
    })))
}
