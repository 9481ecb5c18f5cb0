//! The exponential, and the activations made of it on which networks spend the most time.
//!
//! These are accurate to a few parts in ten million of the larger of 1 and their result, which takes half the
//! instructions of a library's bound on every result's last place.

use std::f32::consts::LOG2_E;

use crate::gemm::{Vector, VectorLoop};

#[derive(Clone, Copy, Debug)]
pub enum Smooth {
    Sigmoid,
    /// `x * sigmoid(slope * x)`.
    Swish(f32),
    /// The exact one.
    Gelu,
}

/// A minimax fit of `2^x` from -1/2 to 1/2, lowest power first.
#[expect(clippy::approx_constant, reason = "the fit moves the slope off the logarithm of 2")]
const POWER_OF_TWO: [f32; 6] = [1.0, 0.693_147, 0.240_222_42, 0.055_507_336, 0.009_671_518, 0.001_326_474_2];
/// A fit of the binary logarithm of the normal distribution's tail past `x`, weighted by its part in GELU.
const LOG_OF_TAIL: [f32; 7] = [
    -0.999_999_5,
    -1.151_128_9,
    -0.459_014_06,
    -0.053_070_314,
    0.007_853_795,
    -0.000_699_159_75,
    2.503_337_4e-5,
];
/// The fit turns round far out, long after the tail has ceased to count.
const LONGEST_TAIL: f32 = 9.0;

#[inline(always)]
unsafe fn polynomial<V: Vector, const TERMS: usize>(coefficients: [f32; TERMS], scale: f32, x: V) -> V {
    // SAFETY: the caller has the instructions.
    unsafe {
        let mut sum = V::splat(scale * coefficients[TERMS - 1]);
        for power in (0..TERMS - 1).rev() {
            sum = V::splat(scale * coefficients[power]).add_product(sum, x);
        }
        sum
    }
}

/// `2^x` for an `x` of at most 128. From `-DEPTH` down it is exactly 0. `DEPTH` is at most 127.
///
/// # Safety
/// `V`'s instructions must be available.
#[inline(always)]
pub unsafe fn exp2<V: Vector, const DEPTH: u32>(x: V) -> V {
    // SAFETY: the caller's promise is the same.
    unsafe {
        // Adding this leaves `DEPTH` plus the nearest integer in the low bits, from where it becomes an exponent.
        let rounder = V::splat(((3 << 22) + DEPTH) as f32);
        let rest_of_bias = const { (1u128 << (127 - DEPTH)) as f32 };
        let x = x.at_least(V::splat(-(DEPTH as f32)));
        let rounded = x.add(rounder);
        let fraction = x.subtract(rounded.subtract(rounder));
        polynomial(POWER_OF_TWO, rest_of_bias, fraction).multiply(rounded.low_bits_as_exponent())
    }
}

impl Smooth {
    #[inline(always)]
    unsafe fn of<V: Vector>(self, x: V) -> V {
        // SAFETY: the caller has the instructions.
        unsafe {
            let (numerator, slope) = match self {
                Self::Sigmoid => (V::splat(1.0), 1.0),
                Self::Swish(slope) => (x, slope),
                Self::Gelu => {
                    let size = x.and(V::splat(f32::from_bits(u32::MAX >> 1))).at_most(V::splat(LONGEST_TAIL));
                    let tail = exp2::<V, 127>(polynomial(LOG_OF_TAIL, 1.0, size));
                    return x.at_least(V::splat(0.0)).subtract(size.multiply(tail));
                }
            };
            let power = x.multiply(V::splat(-slope * LOG2_E)).at_most(V::splat(128.0));
            numerator.divide(exp2::<V, 127>(power).add(V::splat(1.0)))
        }
    }

    #[inline(always)]
    unsafe fn map<V: Vector>(self, floats: &mut [f32]) {
        let mut registers = floats.chunks_exact_mut(V::LANES);
        // SAFETY: the caller has the instructions, and each part has as many floats as are touched.
        unsafe {
            for part in &mut registers {
                self.of(V::load_f32(part.as_ptr())).store(part.as_mut_ptr());
            }
            let rest = registers.into_remainder();
            if !rest.is_empty() {
                self.of(V::load_first(rest.as_ptr(), rest.len())).store_first(rest.as_mut_ptr(), rest.len());
            }
        }
    }
}

/// Applies a function in place.
pub struct Mapping<'a>(pub Smooth, pub &'a mut [f32]);

impl VectorLoop for Mapping<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        // Each arm gets a loop of its own.
        // SAFETY: the caller's promise is the same.
        unsafe {
            match self.0 {
                Smooth::Sigmoid => Smooth::Sigmoid.map::<V>(self.1),
                Smooth::Swish(slope) => Smooth::Swish(slope).map::<V>(self.1),
                Smooth::Gelu => Smooth::Gelu.map::<V>(self.1),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use anekit_mil::ops::elementwise::{Gelu, sigmoid};

    use super::*;
    use crate::Isa;

    #[test]
    fn each_is_within_its_bound_and_keeps_a_nan() {
        let exact = |smooth, x: f64| match smooth {
            Smooth::Sigmoid => sigmoid(x),
            Smooth::Swish(slope) => x * sigmoid(f64::from(slope) * x),
            Smooth::Gelu => Gelu::Exact.apply(x),
        };
        let mut inputs: Vec<_> = (-20_000..20_000).map(|step| step as f32 / 997.0).collect();
        inputs.extend([-1e30, -100.0, -88.0, 100.0, 1e30, f32::NAN]);
        for isa in Isa::available() {
            for smooth in [Smooth::Sigmoid, Smooth::Swish(1.0), Smooth::Gelu] {
                let mut results = inputs.clone();
                isa.run(Mapping(smooth, &mut results));
                assert!(results.pop().is_some_and(f32::is_nan));
                for (&x, y) in inputs.iter().zip(results) {
                    let exact = exact(smooth, x.into());
                    assert!(
                        (f64::from(y) - exact).abs() <= 4e-7 * exact.abs().max(1.0),
                        "{smooth:?} of {x} is {y}"
                    );
                }
            }
        }
    }
}
