//! Functions of one value, each worked out once for all 65,536 inputs.
//!
//! Nine of them come from [Apple's tables](crate::tables). How an input is brought into a table's range, and where
//! a number is rounded on the way, is our own fit to the errors that were measured on an M6. Any function whose
//! table has not been published is the exact one, rounded.

use std::sync::OnceLock;

use anekit_mil::ops::Call;
use anekit_mil::ops::elementwise::{Gelu, erf, sigmoid, softplus};
use anekit_mil::{Result, f16};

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

struct Unary(&'static str, fn(f64) -> f64);

const FUNCTIONS: [Unary; 23] = [
    Unary("abs", f64::abs),
    Unary("relu", |x| x.max(0.0)),
    Unary("square", |x| x * x),
    Unary("round", |x| rounded(x.abs() + 0.5).floor().copysign(x)),
    Unary("sigmoid", |x| activation(&SIGMOID, x, [-8.0, 8.0])),
    Unary("tanh", |x| activation(&TANH, x.abs(), [0.0, 4.0]).copysign(x)),
    Unary("gelu", |x| activation(&GELU, x, [-4.0, 4.0])),
    Unary("TANH_APPROXIMATION", |x| activation(&GELU, x, [-4.0, 4.0])),
    Unary("silu", |x| activation(&SILU, x, [-8.0, 8.0])),
    Unary("exp2", exp2),
    Unary("exp", |x| exp2(rounded(x * LOG2_E))),
    Unary("log2", log2),
    Unary("log", |x| rounded(log2(x)).max(-INFINITE_FACTOR) * LN_2),
    Unary("sqrt", |x| root(&SQRT, x, 1)),
    Unary("rsqrt", |x| root(&RSQRT, x, -1)),
    Unary("inverse", |x| inverse(x.abs()).copysign(x)),
    Unary("SIGMOID_APPROXIMATION", |x| Gelu::Sigmoid.apply(x)),
    Unary("atan", f64::atan),
    Unary("sin", f64::sin),
    Unary("cos", f64::cos),
    Unary("erf", erf),
    Unary("softplus", |x| if x >= SOFTPLUS_LIMIT { 0.0 } else { softplus(x) }),
    Unary("softsign", |x| x / (1.0 + x.abs())),
];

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
pub fn disturbed(kind: &str, x: f16, noise: Noise) -> Option<f16> {
    let (exact, worst, reach): (fn(f64) -> f64, _, _) = match kind {
        "sigmoid" => (sigmoid, 0.0034, 8.0),
        "tanh" => (f64::tanh, 0.0017, 4.0),
        "gelu" | "TANH_APPROXIMATION" => (|x| Gelu::Exact.apply(x), 0.0062, 4.0),
        "SIGMOID_APPROXIMATION" => (|x| Gelu::Sigmoid.apply(x), 0.0062, 4.0),
        "silu" => (|x| x * sigmoid(x), 0.015, 8.0),
        "erf" => (erf, 0.0009, 2.0),
        "atan" => (f64::atan, 0.04, f64::INFINITY),
        "sin" => (f64::sin, 0.12, f64::INFINITY),
        "cos" => (f64::cos, 0.12, f64::INFINITY),
        _ => return None,
    };
    let x = x.to_f64();
    let y = exact(x) + worst * noise.curve(x);
    let bounded = match kind {
        "sigmoid" => y.clamp(0.0, 1.0),
        "tanh" | "erf" | "sin" | "cos" => y.clamp(-1.0, 1.0),
        _ => y,
    };
    (x.abs() < reach).then(|| round_ties_away(bounded))
}

/// Whether the op reads one of the tables, so that its results are not the exact ones, rounded.
pub fn is_approximate(kind: &str) -> bool {
    let is_function = matches!(kind, "exp" | "exp2" | "log" | "sqrt" | "rsqrt" | "inverse");
    is_function || matches!(kind, "sigmoid" | "tanh" | "gelu" | "silu" | "real_div" | "pow")
}

/// The name of an op's function: its kind, or the mode of an approximate GELU.
pub fn name<'a>(call: &Call<'a>) -> Result<&'a str> {
    Ok(match call.text_or("mode", "EXACT")? {
        "EXACT" => &call.op.kind,
        mode => mode,
    })
}

pub fn is_unary(kind: &str) -> bool {
    FUNCTIONS.iter().any(|function| function.0 == kind)
}

/// A function's result for each fp16 bit pattern.
#[derive(Clone, Copy)]
pub struct Lookup(&'static [f16]);

impl Lookup {
    pub fn of(name: &str) -> Self {
        static RESULTS: [OnceLock<Vec<f16>>; FUNCTIONS.len()] = [const { OnceLock::new() }; FUNCTIONS.len()];
        let index =
            FUNCTIONS.iter().position(|function| function.0 == name).expect("only unary ops are looked up");
        let result = |bits| match f16::from_bits(bits) {
            x if x.is_nan() => f16::ZERO,
            x => round_ties_away(FUNCTIONS[index].1(x.into())),
        };
        Self(RESULTS[index].get_or_init(|| (0..=u16::MAX).map(result).collect()))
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
        let error = |x: f16| Some((disturbed("sigmoid", x, Noise(3))?.to_f64() - sigmoid(x.into())).abs());
        let worst = (0..=u16::MAX).map(f16::from_bits).filter_map(error).fold(0.0, f64::max);
        assert!((0.003..0.0034 + 0.00025).contains(&worst), "{worst}");
    }

    /// The figures are from 751K's study. Its `inverse` had an epsilon, so the conformance tests have that one.
    #[test]
    fn worst_errors_are_those_measured_on_an_m6() {
        let cases = [
            ("sigmoid", sigmoid as fn(f64) -> f64, [-12.0, 12.0], 3.355e-3),
            ("tanh", f64::tanh, [-6.0, 6.0], 1.613e-3),
            ("gelu", |x| Gelu::Exact.apply(x), [-8.0, 8.0], 6.159e-3),
            ("silu", |x| x * sigmoid(x), [-12.0, 12.0], 1.491e-2),
            ("exp", f64::exp, [-12.0, 10.0], 100.8),
            ("log", f64::ln, [1.0 / 1024.0, 1000.0], 6.638e-3),
            ("sqrt", f64::sqrt, [1.0 / 1024.0, 1000.0], 1.810e-2),
            ("rsqrt", |x| x.sqrt().recip(), [1.0 / 64.0, 1000.0], 8.139e-3),
        ];
        for (kind, exact, [low, high], measured) in cases {
            let error = |x: f16| (Lookup::of(kind).at(x).to_f64() - exact(x.into())).abs();
            let worst = between(low, high).map(error).fold(0.0, f64::max);
            assert!((worst / measured - 1.0).abs() < 0.02, "{kind}: {worst}");
        }
    }

    #[test]
    fn round_adds_a_half_in_fp16() {
        // ANEForge saw the last two on an M5.
        for (x, expected) in [(0.5, 1.0), (-2.5, -3.0), (0.25, 0.0), (1024.0, 1025.0), (-2047.0, -2048.0)] {
            assert_eq!(Lookup::of("round").at(f16::from_f32(x)).to_f32(), expected);
        }
    }
}
