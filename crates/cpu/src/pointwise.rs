//! Functions of one number and of two, applied to slices. They serve as kernels and as the epilogues of products.

use anekit_mil::OpKind;
use anekit_mil::ops::Call;
use anekit_mil::ops::elementwise::{Gelu, bounds};
use rten_simd::SimdUnaryOp;
use rten_vecmath as vecmath;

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
        let function: fn(&mut [f32]) = match call.op.kind {
            OpKind::Relu => return Some(Self::Relu),
            OpKind::Clip => return bounds(call).ok().map(|(low, high)| Self::Clip(low as f32, high as f32)),
            OpKind::LeakyRelu => return call.number("alpha").ok().map(|slope| Self::Leak(slope as f32)),
            OpKind::Rsqrt => return guarded(|floats| map(floats, |x| x.sqrt().recip()), 1e-12),
            OpKind::Inverse => return guarded(|floats| map(floats, f32::recip), 1e-4),
            OpKind::Log => return guarded(|floats| map(floats, f32::ln), 1e-45),
            OpKind::Abs => |floats| map(floats, f32::abs),
            OpKind::Square => |floats| map(floats, |x| x * x),
            OpKind::Sqrt => |floats| map(floats, f32::sqrt),
            OpKind::Sin => |floats| map(floats, f32::sin),
            OpKind::Cos => |floats| map(floats, f32::cos),
            OpKind::Erf => |floats| vecmath::Erf {}.map_mut(floats),
            OpKind::Exp => |floats| vecmath::Exp {}.map_mut(floats),
            OpKind::Tanh => |floats| vecmath::Tanh {}.map_mut(floats),
            OpKind::Sigmoid => |floats| vecmath::Sigmoid {}.map_mut(floats),
            OpKind::Silu => |floats| vecmath::Silu {}.map_mut(floats),
            OpKind::Gelu => match Gelu::of(call).ok()? {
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
        let operation = match call.op.kind {
            OpKind::Add => Self::Add,
            OpKind::Sub => Self::Sub,
            OpKind::Mul => Self::Mul,
            OpKind::RealDiv => Self::Div,
            OpKind::Maximum => Self::Max,
            OpKind::Minimum => Self::Min,
            OpKind::Pow => Self::Pow,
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
