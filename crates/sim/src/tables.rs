//! Functions of one value, each worked out once for all 65,536 inputs.
//!
//! The engine evaluates activations from 33 knots joined by straight lines (N-LUT). The sigmoid table in a
//! program compiled for the M1 has exact values at even steps from -8 to 8, with straight tails out to
//! the published clamps. The other tables are unpublished: they are built the same way, with the step
//! that gives the worst error measured by sbryngelson/ane-guide. Where no error is published, the
//! result is the exact one, rounded.

use std::sync::OnceLock;

use anekit_mil::ops::Call;
use anekit_mil::ops::elementwise::{Gelu, erf, sigmoid, softplus};
use anekit_mil::{Result, f16};

use crate::mac::round_ties_away;
use crate::noise::Noise;

const SEGMENTS: f64 = 32.0;
/// From here on softplus gives 0, as Core ML's users report. It is where the exponential reaches 32768.
pub const SOFTPLUS_LIMIT: f64 = 15.0 * std::f64::consts::LN_2;

struct Unary(&'static str, fn(f64) -> f64);

const FUNCTIONS: [Unary; 20] = [
    Unary("atan", f64::atan),
    Unary("abs", f64::abs),
    Unary("relu", |x| x.max(0.0)),
    Unary("square", |x| x * x),
    Unary("sqrt", f64::sqrt),
    Unary("rsqrt", |x| x.sqrt().recip()),
    Unary("inverse", f64::recip),
    Unary("exp", f64::exp),
    Unary("log", |x| if x == 0.0 { -45440.0 } else { x.ln() }),
    Unary("sin", f64::sin),
    Unary("cos", f64::cos),
    Unary("erf", erf),
    Unary("softplus", |x| if x >= SOFTPLUS_LIMIT { 0.0 } else { softplus(x) }),
    Unary("softsign", |x| x / (1.0 + x.abs())),
    Unary("sigmoid", |x| {
        Table { exact: sigmoid, knots: [-8.0, 8.0], clamps: [-9.9375, 8.3203125], limits: [0.0, 1.0] }.at(x)
    }),
    // tanh is odd, so its knots cover one side. From 4.5 on, the exact value rounds to 1.
    Unary("tanh", |x| {
        Table { exact: f64::tanh, knots: [0.0, 4.0], clamps: [0.0, 4.5], limits: [0.0, 1.0] }
            .at(x.abs())
            .copysign(x)
    }),
    Unary("gelu", |x| ramp(x, |x| Gelu::Exact.apply(x), 4.0, -0.000543)),
    Unary("TANH_APPROXIMATION", |x| ramp(x, |x| Gelu::Tanh.apply(x), 4.0, -0.000543)),
    Unary("SIGMOID_APPROXIMATION", |x| ramp(x, |x| Gelu::Sigmoid.apply(x), 4.0, -0.000543)),
    Unary("silu", |x| ramp(x, |x| x * sigmoid(x), 8.0, -0.001259)),
];

struct Table {
    exact: fn(f64) -> f64,
    /// The first and last knot.
    knots: [f64; 2],
    /// Where the tails reach the `limits`.
    clamps: [f64; 2],
    limits: [f64; 2],
}

impl Table {
    fn at(&self, x: f64) -> f64 {
        let knot = |x: f64| (x, f16::from_f64((self.exact)(x)).to_f64());
        let ([first, last], step) = (self.knots, (self.knots[1] - self.knots[0]) / SEGMENTS);
        let ((x0, y0), (x1, y1)) = match x {
            _ if x <= self.clamps[0] => return self.limits[0],
            _ if x >= self.clamps[1] => return self.limits[1],
            _ if x < first => ((self.clamps[0], self.limits[0]), knot(first)),
            _ if x >= last => (knot(last), (self.clamps[1], self.limits[1])),
            _ => {
                let left = first + ((x - first) / step).floor() * step;
                (knot(left), knot(left + step))
            }
        };
        y0 + (y1 - y0) * (x - x0) / (x1 - x0)
    }
}

/// A function that goes from 0 to `x`, with knots out to `reach` and the measured value at zero.
fn ramp(x: f64, exact: fn(f64) -> f64, reach: f64, at_zero: f64) -> f64 {
    let end = 1.5 * reach;
    let table = Table { exact, knots: [-reach, reach], clamps: [-end, end], limits: [0.0, end] };
    if x.abs() >= end { x.max(0.0) } else { table.at(x) + at_zero }
}

/// What another healthy chip might give, if the function's worst error is published and `x` is inside its table.
pub fn disturbed(kind: &str, x: f16, noise: Noise) -> Option<f16> {
    let (exact, worst, reach): (fn(f64) -> f64, _, _) = match kind {
        "sigmoid" => (sigmoid, 0.0034, 8.0),
        "tanh" => (f64::tanh, 0.0017, 4.0),
        "gelu" => (|x| Gelu::Exact.apply(x), 0.0059, 4.0),
        "silu" => (|x| x * sigmoid(x), 0.01, 8.0),
        "atan" => (f64::atan, 0.04, f64::INFINITY),
        "sin" => (f64::sin, 0.12, f64::INFINITY),
        "cos" => (f64::cos, 0.12, f64::INFINITY),
        _ => return None,
    };
    let x = x.to_f64();
    let y = exact(x) + worst * noise.curve(x);
    let bounded = match kind {
        "sigmoid" => y.clamp(0.0, 1.0),
        "gelu" | "silu" | "atan" => y,
        _ => y.clamp(-1.0, 1.0),
    };
    (x.abs() < reach).then(|| round_ties_away(bounded))
}

/// Whether the op's table is simulated, so that its results are not the exact ones, rounded.
pub fn is_approximate(kind: &str) -> bool {
    matches!(kind, "sigmoid" | "tanh" | "gelu" | "silu")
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

/// The op's result for each fp16 bit pattern.
pub fn lookup(kind: &str) -> &'static [f16] {
    static TABLES: [OnceLock<Vec<f16>>; FUNCTIONS.len()] = [const { OnceLock::new() }; FUNCTIONS.len()];
    let index =
        FUNCTIONS.iter().position(|function| function.0 == kind).expect("only unary ops are looked up");
    TABLES[index].get_or_init(|| {
        let floats: Vec<_> =
            (0..=u16::MAX).map(|bits| FUNCTIONS[index].1(f16::from_bits(bits).into()) as f32).collect();
        let mut table = vec![f16::ZERO; floats.len()];
        crate::elementwise::store(&floats, &mut table);
        table
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_reaches_the_published_error_and_no_further() {
        let error = |x: f16| Some((disturbed("sigmoid", x, Noise(3))?.to_f64() - sigmoid(x.into())).abs());
        let worst = (0..=u16::MAX).map(f16::from_bits).filter_map(error).fold(0.0, f64::max);
        assert!((0.003..0.0034 + 0.00025).contains(&worst), "{worst}");
    }

    #[test]
    fn worst_errors_are_the_published_ones() {
        let cases = [
            ("sigmoid", sigmoid as fn(f64) -> f64, 0.0034),
            ("tanh", f64::tanh, 0.0017),
            ("gelu", |x| Gelu::Exact.apply(x), 0.0059),
        ];
        for (kind, exact, published) in cases {
            let finite = (0..=u16::MAX).map(f16::from_bits).filter(|x| x.is_finite());
            let worst = finite
                .map(|x| (lookup(kind)[usize::from(x.to_bits())].to_f64() - exact(x.into())).abs())
                .fold(0.0, f64::max);
            assert!((0.85 * published..published + 0.00005).contains(&worst), "{kind}: {worst}");
        }
    }
}
