//! Functions of one number and of two, applied to slices. They serve as kernels and as the epilogues of products.

use anekit_mil::ops::elementwise::{Gelu, bounds};
use anekit_mil::ops::{Call, compressed};
use anekit_mil::{DType, Op, OpKind, ValueId, f16, halves};
use rten_simd::SimdUnaryOp;
use rten_vecmath as vecmath;

use crate::gemm::Isa;
use crate::smooth::{Mapping, Smooth};

/// `slope * x + shift`, rounded after each of the two as separate ops would be.
#[derive(Clone, Copy, Debug)]
pub struct Affine {
    pub slope: f32,
    pub shift: f32,
}

impl Affine {
    /// Adding a positive zero would change a negative one.
    pub const IDENTITY: Self = Self { slope: 1.0, shift: -0.0 };

    #[inline(always)]
    fn of(self, x: f32) -> f32 {
        self.slope * x + self.shift
    }
}

/// Those that are a few instructions have a variant each, so that they get the instruction set of their caller.
#[derive(Clone, Copy, Debug)]
pub enum Activation {
    Identity,
    Clip(f32, f32),
    Leak(f32),
    Affine(Affine),
    Divide(f32),
    /// `scaling(x * clip(gate(x), low, high))`.
    HardSwish {
        gate: Affine,
        low: f32,
        high: f32,
        scaling: Affine,
    },
    Abs,
    Sqrt,
    Floor,
    Ceil,
    Round,
    WithItself(Binary),
    /// It gives the codes as floats.
    Quantize {
        scale: f32,
        zero: f32,
        low: f32,
        high: f32,
    },
    Dequantize {
        scale: f32,
        zero: f32,
    },
    Smooth(Smooth),
    /// A function of `x` plus a constant.
    Map(fn(&mut [f32]), f32),
}

/// The function should not end in a choice between `x` itself and something else. The compiler makes that
/// a masked store, which takes many times as long as a plain one on AMD's cores without AVX-512.
#[inline(always)]
fn map(floats: &mut [f32], function: impl Fn(f32) -> f32) {
    floats.iter_mut().for_each(|x| *x = function(*x));
}

/// A NaN stays a NaN. Where the bounds cross, the upper one wins.
#[inline(always)]
fn clip(x: f32, low: f32, high: f32) -> f32 {
    let raised = if x < low { low } else { x };
    if raised > high { high } else { raised }
}

#[inline(always)]
fn keeping_nan(x: f32, result: f32) -> f32 {
    if x.is_nan() { f32::NAN } else { result }
}

fn round_to_halves(floats: &mut [f32]) {
    let mut rounded = [f16::ZERO; 256];
    for part in floats.chunks_mut(rounded.len()) {
        let rounded = &mut rounded[..part.len()];
        halves::narrow(part, rounded);
        halves::widen(rounded, part);
    }
}

impl Activation {
    /// The one tensor that an activation's op reads.
    pub fn operand(op: &Op) -> Option<ValueId> {
        op.arg("x").or_else(|| op.arg("input"))
    }

    pub fn of(call: &Call) -> Option<Self> {
        let dtype = call.function[*call.op.results.first()?].ty.tensor()?.dtype;
        if matches!(call.op.kind, OpKind::Quantize | OpKind::Dequantize) {
            return Self::of_codes(call);
        }
        if !dtype.is_float() {
            return None;
        }
        let guarded =
            |function, default| Some(Self::Map(function, call.number_or("epsilon", default).ok()? as f32));
        let function: fn(&mut [f32]) = match call.op.kind {
            OpKind::Cast if dtype == DType::Fp32 => return Some(Self::Identity),
            OpKind::Relu => return Some(Self::Clip(0.0, f32::INFINITY)),
            OpKind::Abs => return Some(Self::Abs),
            OpKind::Square => return Some(Self::WithItself(Binary::Mul)),
            OpKind::Sqrt => return Some(Self::Sqrt),
            OpKind::Floor => return Some(Self::Floor),
            OpKind::Ceil => return Some(Self::Ceil),
            OpKind::Round => return Some(Self::Round),
            OpKind::Clip => return bounds(call).ok().map(|(low, high)| Self::Clip(low as f32, high as f32)),
            OpKind::LeakyRelu => return call.number("alpha").ok().map(|slope| Self::Leak(slope as f32)),
            OpKind::Rsqrt => return guarded(|floats| map(floats, |x| x.sqrt().recip()), 1e-12),
            OpKind::Inverse => return guarded(|floats| map(floats, f32::recip), 1e-4),
            OpKind::Log => return guarded(|floats| vecmath::Ln {}.map_mut(floats), 1e-45),
            OpKind::Cast if dtype == DType::Fp16 => round_to_halves,
            OpKind::Sign => |floats| map(floats, |x| if x == 0.0 { 0.0 } else { x.signum() }),
            OpKind::Softsign => |floats| map(floats, |x| x / (1.0 + x.abs())),
            OpKind::Exp2 => |floats| map(floats, f32::exp2),
            OpKind::Atan => |floats| map(floats, f32::atan),
            OpKind::Sin => |floats| vecmath::Sin::new().map_mut(floats),
            OpKind::Cos => |floats| vecmath::Cos::new().map_mut(floats),
            OpKind::Softplus => |floats| vecmath::Softplus {}.map_mut(floats),
            OpKind::Erf => |floats| vecmath::Erf {}.map_mut(floats),
            OpKind::Exp => |floats| vecmath::Exp {}.map_mut(floats),
            OpKind::Tanh => |floats| vecmath::Tanh {}.map_mut(floats),
            OpKind::Sigmoid => return Some(Self::Smooth(Smooth::Sigmoid)),
            OpKind::Silu => return Some(Self::Smooth(Smooth::Swish(1.0))),
            OpKind::Gelu => match Gelu::of(call).ok()? {
                Gelu::Exact => return Some(Self::Smooth(Smooth::Gelu)),
                Gelu::Tanh => |floats| vecmath::ApproxGelu {}.map_mut(floats),
                Gelu::Sigmoid => return Some(Self::Smooth(Smooth::Swish(Gelu::SLOPE as f32))),
            },
            _ => return None,
        };
        Some(Self::Map(function, 0.0))
    }

    /// `quantize` or `dequantize`, with one constant scale and zero point.
    fn of_codes(call: &Call) -> Option<Self> {
        let affine = compressed::Affine::of(call, "input").ok()?;
        let (&[scale], &[zero]) = (&affine.scales[..], &affine.zeros[..]) else { return None };
        if call.op.kind == OpKind::Dequantize {
            return Some(Self::Dequantize { scale, zero });
        }
        let (low, high) = call.result_type().dtype.integer_range().into_inner();
        Some(Self::Quantize { scale, zero, low: low as f32, high: high as f32 })
    }

    /// A NaN stays a NaN.
    #[inline(always)]
    pub fn apply(self, isa: Isa, floats: &mut [f32]) {
        match self {
            Self::Identity => {}
            Self::Clip(low, high) => map(floats, |x| clip(x, low, high)),
            Self::Leak(slope) => map(floats, |x| x * if x < 0.0 { slope } else { 1.0 }),
            Self::Affine(affine) => map(floats, |x| affine.of(x)),
            Self::Divide(divisor) => map(floats, |x| x / divisor),
            Self::HardSwish { gate, low, high, scaling } => {
                map(floats, |x| scaling.of(x * clip(gate.of(x), low, high)))
            }
            Self::Abs => map(floats, f32::abs),
            Self::Sqrt => map(floats, f32::sqrt),
            Self::Floor => map(floats, f32::floor),
            Self::Ceil => map(floats, f32::ceil),
            Self::Round => map(floats, f32::round_ties_even),
            Self::WithItself(Binary::Mul) => map(floats, |x| x * x),
            Self::WithItself(operation) => with_itself(operation, floats),
            Self::Quantize { scale, zero, low, high } => {
                map(floats, |x| clip((x / scale).round_ties_even() + zero, low, high))
            }
            Self::Dequantize { scale, zero } => map(floats, |code| (code - zero) * scale),
            Self::Smooth(smooth) => apply_smooth(isa, smooth, floats),
            Self::Map(function, offset) => {
                if offset != 0.0 {
                    map(floats, |x| x + offset);
                }
                function(floats);
            }
        }
    }
}

#[inline(never)]
fn apply_smooth(isa: Isa, smooth: Smooth, floats: &mut [f32]) {
    isa.run(Mapping(smooth, floats));
}

#[inline(never)]
fn with_itself(operation: Binary, floats: &mut [f32]) {
    let copy = floats.to_vec();
    operation.apply(floats, &copy);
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
    /// `y - x`.
    SubFrom,
    /// `y / x`.
    DivInto,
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

    /// The op that gives the same with its operands swapped.
    pub fn reversed(self) -> Option<Self> {
        match self {
            Self::Add | Self::Mul | Self::Max | Self::Min => Some(self),
            Self::Sub => Some(Self::SubFrom),
            Self::SubFrom => Some(Self::Sub),
            Self::Div => Some(Self::DivInto),
            Self::DivInto => Some(Self::Div),
            Self::Pow => None,
        }
    }

    /// The op as a function of `x` alone, when `y` is a constant. It rounds as the op does.
    pub fn with_number(self, y: f32) -> Option<Activation> {
        Some(match self {
            Self::Add => Activation::Affine(Affine { shift: y, ..Affine::IDENTITY }),
            Self::Sub => Activation::Affine(Affine { shift: -y, ..Affine::IDENTITY }),
            Self::SubFrom => Activation::Affine(Affine { slope: -1.0, shift: y }),
            Self::Mul => Activation::Affine(Affine { slope: y, ..Affine::IDENTITY }),
            Self::Div => Activation::Divide(y),
            Self::Pow if y == 2.0 => Activation::WithItself(Self::Mul),
            _ => return None,
        })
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
            Self::Max => each(left, right, |x, y| keeping_nan(x, if x > y { x } else { y })),
            Self::Min => each(left, right, |x, y| keeping_nan(x, if x < y { x } else { y })),
            Self::SubFrom => each(left, right, |x, y| y - x),
            Self::DivInto => each(left, right, |x, y| y / x),
            Self::Pow => power(left, right),
        }
    }
}

#[inline(never)]
fn power(bases: &mut [f32], exponents: &[f32]) {
    match exponents {
        [3.0] => map(bases, |x| x * x * x),
        _ => bases.iter_mut().zip(exponents.iter().cycle()).for_each(|(x, &y)| *x = x.powf(y)),
    }
}
