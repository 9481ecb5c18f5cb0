//! Functions of one value, each worked out once for all 65,536 inputs.
//!
//! Nine of them come from [Apple's tables](crate::tables). How an input is brought into a table's range, and where
//! a number is rounded on the way, is our own fit to the errors that were measured on an M6. Any function whose
//! table has not been published is the exact one, rounded.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use anekit_mil::ops::elementwise::{Gelu, erf, sigmoid, softplus};
use anekit_mil::{OpKind, f16};

use crate::mac::round_ties_away;
use crate::noise::Noise;
use crate::tables::{EXP2, GELU, INVERSE, LOG2, RSQRT, SIGMOID, SILU, SQRT, TANH, Table};

/// From here on softplus gives 0, as Core ML's users report. It is where the exponential reaches 32768.
pub const SOFTPLUS_LIMIT: f64 = 15.0 * std::f64::consts::LN_2;
/// The two constants as fp16 holds them.
const LOG2_E: f64 = 1.4423828125;
const LN_2: f64 = 0.693359375;
/// What infinity is worth to the multipliers.
const INFINITE_FACTOR: f64 = 65536.0;

/// A function that the engine has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Abs,
    Relu,
    Square,
    Round,
    Sigmoid,
    Tanh,
    /// The exact GELU and its tanh form, which share a table.
    Gelu,
    Silu,
    Exp2,
    Exp,
    Log2,
    Log,
    Sqrt,
    Rsqrt,
    Inverse,
    SigmoidGelu,
    Atan,
    Sin,
    Cos,
    Erf,
    Softplus,
    Softsign,
}

impl Unary {
    /// The engine's result, before its last rounding.
    fn apply(self, x: f64) -> f64 {
        match self {
            Self::Abs => x.abs(),
            Self::Relu => x.max(0.0),
            Self::Square => x * x,
            Self::Round => rounded(x.abs() + 0.5).floor().copysign(x),
            Self::Sigmoid => activation(&SIGMOID, x, [-8.0, 8.0]),
            Self::Tanh => activation(&TANH, x.abs(), [0.0, 4.0]).copysign(x),
            Self::Gelu => activation(&GELU, x, [-4.0, 4.0]),
            Self::Silu => activation(&SILU, x, [-8.0, 8.0]),
            Self::Exp2 => exp2(x),
            Self::Exp => exp2(rounded(x * LOG2_E)),
            Self::Log2 => log2(x),
            Self::Log => rounded(log2(x)).max(-INFINITE_FACTOR) * LN_2,
            Self::Sqrt => root(&SQRT, x, 1),
            Self::Rsqrt => root(&RSQRT, x, -1),
            Self::Inverse => inverse(x.abs()).copysign(x),
            Self::SigmoidGelu => Gelu::Sigmoid.apply(x),
            Self::Atan => x.atan(),
            Self::Sin => x.sin(),
            Self::Cos => x.cos(),
            Self::Erf => erf(x),
            Self::Softplus if x >= SOFTPLUS_LIMIT => 0.0,
            Self::Softplus => softplus(x),
            Self::Softsign => x / (1.0 + x.abs()),
        }
    }
}

fn rounded(x: f64) -> f64 {
    round_ties_away(x).to_f64()
}

/// A positive number as a fraction from 0.5 up to 1, and the power of two that it is multiplied by.
fn split(x: f64) -> (f64, i32) {
    let exponent = (x.to_bits() >> 52) as i32 - 1022;
    (x * 2f64.powi(-exponent), exponent)
}

fn activation(table: &Table, x: f64, knots: [f64; 2]) -> f64 {
    table.limit(x).unwrap_or_else(|| table.interpolate(x, knots))
}

fn exp2(x: f64) -> f64 {
    EXP2.limit(x).unwrap_or_else(|| EXP2.interpolate(x - x.floor(), [0.0, 1.0]) * x.floor().exp2())
}

fn log2(x: f64) -> f64 {
    // An invalid operation gives 0 (N-INVALID).
    if x < 0.0 {
        return 0.0;
    }
    // The table's limit on this side is 0, but Core ML's users see an overflow come through a logarithm.
    if x.is_infinite() {
        return x;
    }
    LOG2.limit(x).unwrap_or_else(|| {
        let (fraction, exponent) = split(x);
        rounded(LOG2.interpolate(fraction, [0.5, 1.0])) + f64::from(exponent)
    })
}

/// `sign` is that of the power: 1 for the root, and -1 for its reciprocal.
fn root(table: &Table, x: f64, sign: i32) -> f64 {
    if x < 0.0 {
        return 0.0;
    }
    table.limit(x).unwrap_or_else(|| {
        let half = split(x).1.div_euclid(2);
        table.interpolate(x * 4f64.powi(-half), [0.0, 2.0]) * 2f64.powi(sign * half)
    })
}

fn inverse(x: f64) -> f64 {
    INVERSE.limit(x).unwrap_or_else(|| {
        let (fraction, exponent) = split(x);
        INVERSE.interpolate(fraction, [0.5, 1.0]) * 2f64.powi(-exponent)
    })
}

/// What another healthy chip might give, if the function's worst error is published and `x` is inside its table.
pub fn disturbed(function: Unary, x: f16, noise: Noise) -> Option<f16> {
    let (exact, worst, reach): (fn(f64) -> f64, _, _) = match function {
        Unary::Sigmoid => (sigmoid, 0.0034, 8.0),
        Unary::Tanh => (f64::tanh, 0.0017, 4.0),
        Unary::Gelu => (|x| Gelu::Exact.apply(x), 0.0062, 4.0),
        Unary::SigmoidGelu => (|x| Gelu::Sigmoid.apply(x), 0.0062, 4.0),
        Unary::Silu => (|x| x * sigmoid(x), 0.015, 8.0),
        Unary::Erf => (erf, 0.0009, 2.0),
        Unary::Atan => (f64::atan, 0.04, f64::INFINITY),
        Unary::Sin => (f64::sin, 0.12, f64::INFINITY),
        Unary::Cos => (f64::cos, 0.12, f64::INFINITY),
        _ => return None,
    };
    let x = x.to_f64();
    let y = exact(x) + worst * noise.curve(x);
    let bounded = match function {
        Unary::Sigmoid => y.clamp(0.0, 1.0),
        Unary::Tanh | Unary::Erf | Unary::Sin | Unary::Cos => y.clamp(-1.0, 1.0),
        _ => y,
    };
    (x.abs() < reach).then(|| round_ties_away(bounded))
}

/// Whether the op reads one of the tables, so that its results are not the exact ones, rounded.
pub fn is_approximate(kind: OpKind) -> bool {
    let is_function = matches!(
        kind,
        OpKind::Exp | OpKind::Exp2 | OpKind::Log | OpKind::Sqrt | OpKind::Rsqrt | OpKind::Inverse
    );
    is_function
        || matches!(
            kind,
            OpKind::Sigmoid | OpKind::Tanh | OpKind::Gelu | OpKind::Silu | OpKind::RealDiv | OpKind::Pow
        )
}

/// A function's result for each fp16 bit pattern.
#[derive(Clone, Copy)]
pub struct Lookup(&'static [f16]);

impl Lookup {
    pub fn of(function: Unary) -> Self {
        static TABLES: LazyLock<Mutex<HashMap<Unary, &[f16]>>> = LazyLock::new(Mutex::default);
        let result = |bits| match f16::from_bits(bits) {
            x if x.is_nan() => f16::ZERO,
            x => round_ties_away(function.apply(x.into())),
        };
        let mut tables = TABLES.lock().unwrap_or_else(PoisonError::into_inner);
        // A table lasts as long as the process.
        Self(tables.entry(function).or_insert_with(|| Vec::from_iter((0..=u16::MAX).map(result)).leak()))
    }

    #[inline]
    pub fn at(self, x: f16) -> f16 {
        self.0[usize::from(x.to_bits())]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn between(low: f64, high: f64) -> impl Iterator<Item = f16> {
        (0..=u16::MAX).map(f16::from_bits).filter(move |x| (low..=high).contains(&x.to_f64()))
    }

    #[test]
    fn noise_reaches_the_published_error_and_no_further() {
        let error =
            |x: f16| Some((disturbed(Unary::Sigmoid, x, Noise(3))?.to_f64() - sigmoid(x.into())).abs());
        let worst = (0..=u16::MAX).map(f16::from_bits).filter_map(error).fold(0.0, f64::max);
        assert!((0.003..0.0034 + 0.00025).contains(&worst), "{worst}");
    }

    /// The figures are from 751K's study. Its `inverse` had an epsilon, so the conformance tests have that one.
    #[test]
    fn worst_errors_are_those_measured_on_an_m6() {
        let cases = [
            (Unary::Sigmoid, sigmoid as fn(f64) -> f64, [-12.0, 12.0], 3.355e-3),
            (Unary::Tanh, f64::tanh, [-6.0, 6.0], 1.613e-3),
            (Unary::Gelu, |x| Gelu::Exact.apply(x), [-8.0, 8.0], 6.159e-3),
            (Unary::Silu, |x| x * sigmoid(x), [-12.0, 12.0], 1.491e-2),
            (Unary::Exp, f64::exp, [-12.0, 10.0], 100.8),
            (Unary::Log, f64::ln, [1.0 / 1024.0, 1000.0], 6.638e-3),
            (Unary::Sqrt, f64::sqrt, [1.0 / 1024.0, 1000.0], 1.810e-2),
            (Unary::Rsqrt, |x| x.sqrt().recip(), [1.0 / 64.0, 1000.0], 8.139e-3),
        ];
        for (function, exact, [low, high], measured) in cases {
            let error = |x: f16| (Lookup::of(function).at(x).to_f64() - exact(x.into())).abs();
            let worst = between(low, high).map(error).fold(0.0, f64::max);
            assert!((worst / measured - 1.0).abs() < 0.02, "{function:?}: {worst}");
        }
    }

    #[test]
    fn round_adds_a_half_in_fp16() {
        // ANEForge saw the last two on an M5.
        for (x, expected) in [(0.5, 1.0), (-2.5, -3.0), (0.25, 0.0), (1024.0, 1025.0), (-2047.0, -2048.0)] {
            assert_eq!(Lookup::of(Unary::Round).at(f16::from_f32(x)).to_f32(), expected);
        }
    }
}
