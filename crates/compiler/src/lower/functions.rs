//! Functions of one value, spelt out where the engine's own op is missing, contested or wrong.

use std::f64::consts::{FRAC_PI_2, LOG2_E, PI, TAU};

use anekit_mil::ops::Call;
use anekit_mil::ops::elementwise::{Gelu, bounds};
use anekit_mil::ops::training::Activation;
use anekit_mil::{DType, OpKind, Result, ValueId, args, bail, f16};

use super::Lowerer;
use super::ports::no_arithmetic;
use super::storage::Storage;
use crate::rules::{SQUARE, TRIGONOMETRY};

impl Lowerer<'_, '_> {
    pub(super) fn function(&mut self, call: &Call) -> Result<Storage> {
        let x = call.id("x")?;
        let dtype = call.result_type().dtype;
        if !dtype.is_float() && dtype != DType::Bool {
            return Err(no_arithmetic(dtype));
        }
        self.any_storage(x)?.map(|x| self.apply(call, x))
    }

    fn apply(&mut self, call: &Call, x: ValueId) -> Result<ValueId> {
        match call.op.kind {
            OpKind::Cast if call.result_type().dtype == DType::Bool && call.ty("x")?.dtype != DType::Bool => {
                let zero = self.scalar(0.0);
                self.compare(OpKind::NotEqual, x, zero)
            }
            OpKind::Cast => Ok(x),
            OpKind::LogicalNot => {
                let negated = self.scale(x, -1.0)?;
                self.with_scalar(OpKind::Add, negated, 1.0)
            }
            OpKind::Square => {
                if SQUARE.applies_to(self.chip()) {
                    self.repaired("R-SQUARE", "it is a product of the operand with itself");
                }
                self.power(x, 2.0)
            }
            OpKind::Rsqrt | OpKind::Inverse => self.guarded(call, x),
            // The engine's logarithm of 0 is -45440, whatever epsilon was lost in fp16.
            OpKind::Log => {
                let epsilon = call.number("epsilon")?;
                let is_lost = f16::from_f64(epsilon) == f16::ZERO;
                let log =
                    if is_lost { self.with_epsilon(OpKind::Log, x, 0.0)? } else { self.guarded(call, x)? };
                if epsilon > 0.0 { self.with_scalar(OpKind::Maximum, log, epsilon.ln()) } else { Ok(log) }
            }
            OpKind::Round => {
                self.repaired(
                    "N-ROUND",
                    "it is made of floor and ceil, since the engine's own takes ties away from zero",
                );
                // From 1024 on, every fp16 number is whole.
                let small = self.clamp(call, x, -1024.0, 1024.0)?;
                let rest = self.binary(OpKind::Sub, x, small)?;
                let whole = self.round_to_even(small)?;
                self.binary(OpKind::Add, whole, rest)
            }
            OpKind::Clip => bounds(call).and_then(|(low, high)| self.clamp(call, x, low, high)),
            OpKind::LeakyRelu => {
                let alpha = self.scalar(self.analysis.operand_number(call, call.number("alpha")?)?);
                self.emit(OpKind::LeakyRelu, args![x = x, alpha = alpha])
            }
            OpKind::Softplus => {
                self.repaired(
                    "N-LUT",
                    "it is relu(x) + softplus(-|x|), since the engine's own gives 0 above 10.4",
                );
                let size = self.unary(OpKind::Abs, x)?;
                let below = self.scale(size, -1.0)?;
                let line = self.unary(OpKind::Relu, x)?;
                let bend = self.unary(OpKind::Softplus, below)?;
                self.binary(OpKind::Add, line, bend)
            }
            // The table's error is absolute, and so several percent of a small probability.
            OpKind::Sigmoid => {
                self.repaired(
                    "N-LUT",
                    "it is 1 / (1 + exp(-x)), since the engine's table is off by up to 0.0034",
                );
                let power = self.scale(x, -LOG2_E)?;
                self.logistic(power)
            }
            OpKind::Tanh if self.needs_close_tanh(call)? => {
                self.repaired(
                    "N-LUT",
                    "it is 2 * sigmoid(2 * x) - 1, since the engine's table always falls short",
                );
                let power = self.scale(x, -2.0 * LOG2_E)?;
                let share = self.logistic(power)?;
                let doubled = self.scale(share, 2.0)?;
                self.with_scalar(OpKind::Add, doubled, -1.0)
            }
            OpKind::Softsign => {
                let size = self.unary(OpKind::Abs, x)?;
                let divisor = self.with_scalar(OpKind::Add, size, 1.0)?;
                self.binary(OpKind::RealDiv, x, divisor)
            }
            OpKind::Gelu if self.needs_close_gelu(call)? => {
                self.repaired("N-LUT", "it is spelt out, since the engine's table is off by up to 0.015");
                let gate = self.normal_distribution(x)?;
                self.binary(OpKind::Mul, x, gate)
            }
            // GELU's tanh form is within 5e-4 of the exact one, a tenth of the error of the engine's own table.
            OpKind::Silu | OpKind::Gelu => {
                self.repaired("N-LUT", "it is spelt out, since the engine's table is off by up to 0.015");
                let gate = self.gate(x, Activation::of(call)?.gate().expect("both are gated"))?;
                self.binary(OpKind::Mul, x, gate)
            }
            OpKind::Sin | OpKind::Cos => self.wave(x, call.op.kind == OpKind::Cos),
            OpKind::Atan => self.arctangent(x),
            // The engine's own op. The table of witnesses refuses one that nobody has run.
            kind => self.unary(kind, x),
        }
    }

    /// The op itself, with an epsilon that still guards in fp16.
    fn guarded(&mut self, call: &Call, x: ValueId) -> Result<ValueId> {
        let epsilon = self.analysis.operand_number(call, call.number("epsilon")?)?;
        self.with_epsilon(call.op.kind, x, epsilon)
    }

    /// The nearest whole number, or the even one of two, for magnitudes up to 1024.
    pub(super) fn round_to_even(&mut self, x: ValueId) -> Result<ValueId> {
        let half = self.scale(x, 0.5)?;
        let above = self.with_scalar(OpKind::Add, half, 0.25)?;
        let low = self.unary(OpKind::Floor, above)?;
        let below = self.with_scalar(OpKind::Sub, half, 0.25)?;
        let high = self.unary(OpKind::Ceil, below)?;
        self.binary(OpKind::Add, low, high)
    }

    /// A bound beyond the range of fp16 is no bound.
    pub(super) fn clamp(&mut self, call: &Call, mut x: ValueId, low: f64, high: f64) -> Result<ValueId> {
        if low == 0.0 {
            x = self.unary(OpKind::Relu, x)?;
        } else if low >= f16::MIN.into() {
            x = self.with_scalar(OpKind::Maximum, x, self.analysis.operand_number(call, low)?)?;
        }
        if high <= f16::MAX.into() {
            x = self.with_scalar(OpKind::Minimum, x, self.analysis.operand_number(call, high)?)?;
        }
        Ok(x)
    }

    pub(super) fn power(&mut self, x: ValueId, exponent: f64) -> Result<ValueId> {
        match exponent {
            0.5 => self.unary(OpKind::Sqrt, x),
            -0.5 => self.with_epsilon(OpKind::Rsqrt, x, 0.0),
            0.0 => {
                let zero = self.zeros_like(x)?;
                self.with_scalar(OpKind::Add, zero, 1.0)
            }
            1.0 => Ok(x),
            // Nobody has reported what the engine's `pow` makes of a negative base.
            -64.0..0.0 if exponent.fract() == 0.0 => {
                let inverse = self.reciprocal(x)?;
                self.power(inverse, -exponent)
            }
            0.0..=64.0 if exponent.fract() == 0.0 => {
                let root = self.power(x, (exponent / 2.0).floor())?;
                let even = self.binary(OpKind::Mul, root, root)?;
                if exponent % 2.0 == 0.0 { Ok(even) } else { self.binary(OpKind::Mul, even, x) }
            }
            -64.0..=64.0 => self.with_scalar(OpKind::Pow, x, exponent),
            _ => bail!("a power of {exponent} magnifies the rounding of fp16 too much"),
        }
    }

    /// `x` times a polynomial in its square, whose coefficients are given from the constant term up.
    fn odd_polynomial(&mut self, x: ValueId, coefficients: &[f64]) -> Result<ValueId> {
        let square = self.binary(OpKind::Mul, x, x)?;
        let (&last, rest) = coefficients.split_last().expect("there are coefficients");
        let mut sum = self.scalar(last);
        for &coefficient in rest.iter().rev() {
            sum = self
                .binary(OpKind::Mul, square, sum)
                .and_then(|term| self.with_scalar(OpKind::Add, term, coefficient))?;
        }
        self.binary(OpKind::Mul, x, sum)
    }

    /// Two chips have no sine. That of the M6 is good up to 8, but on the M5 it has been seen off by up to 0.12.
    fn wave(&mut self, x: ValueId, is_cosine: bool) -> Result<ValueId> {
        let rule = if TRIGONOMETRY.applies_to(self.chip()) { "R-TRIG" } else { "N-LUT" };
        self.repaired(rule, "it is a polynomial");
        let mut angle = x;
        // The first pass leaves a few turns of a large angle. Each is taken off in parts whose multiples are exact.
        for _ in 0..2 {
            let turns = self.scale(angle, TAU.recip())?;
            let turns = self.unary(OpKind::Round, turns)?;
            // Only the first factor after a rounding needs a whole tensor (R-ROUND-SCALE).
            let quarters = self.scale(turns, 4.0)?;
            for part in [4.0, 2.0, 0.25, 0.03125, TAU - 6.28125] {
                angle = self
                    .scale(quarters, part / 4.0)
                    .and_then(|whole| self.binary(OpKind::Sub, angle, whole))?;
            }
        }
        let subtract_from = |this: &mut Self, number: f64, x| {
            let rounded = f16::from_f64(number).to_f64();
            let first = this.scalar(rounded);
            let rest = this.binary(OpKind::Sub, first, x)?;
            this.with_scalar(OpKind::Add, rest, number - rounded)
        };
        let folded = if is_cosine {
            self.unary(OpKind::Abs, angle).and_then(|size| subtract_from(self, FRAC_PI_2, size))?
        } else {
            let above = subtract_from(self, PI, angle)?;
            let below = subtract_from(self, -PI, angle)?;
            self.binary(OpKind::Minimum, angle, above)
                .and_then(|folded| self.binary(OpKind::Maximum, folded, below))?
        };
        self.odd_polynomial(folded, &[1.0, -1.0 / 6.0, 1.0 / 120.0, -1.0 / 5220.0])
    }

    /// The series of Abramowitz and Stegun (4.4.49) within 1, and the complement of that of the inverse beyond.
    fn arctangent(&mut self, x: ValueId) -> Result<ValueId> {
        self.repaired("N-LUT", "it is a polynomial");
        let size = self.unary(OpKind::Abs, x)?;
        let one = self.scalar(1.0);
        let right_angle = self.scalar(FRAC_PI_2);
        let inverse = self.power(size, -1.0)?;
        let within = self.binary(OpKind::Minimum, size, inverse)?;
        let near = self.odd_polynomial(within, &[0.999866, -0.3302995, 0.180141, -0.085133, 0.0208351])?;
        let far = self.binary(OpKind::Sub, right_angle, near)?;
        let is_far = self.compare(OpKind::Greater, size, one)?;
        let angle = self.choose(is_far, far, near)?;
        let sign = self.unary(OpKind::Sign, x)?;
        self.binary(OpKind::Mul, angle, sign)
    }

    /// `1 / (1 + 2^power)`. If the power overflows, the result is 0, as it should be.
    fn logistic(&mut self, power: ValueId) -> Result<ValueId> {
        let odds = self.unary(OpKind::Exp2, power)?;
        let divisor = self.with_scalar(OpKind::Add, odds, 1.0)?;
        self.reciprocal(divisor)
    }

    /// `sigmoid(linear * x + cubic * x^3)`.
    fn gate(&mut self, x: ValueId, [linear, cubic]: [f64; 2]) -> Result<ValueId> {
        if cubic == 0.0 {
            let power = self.scale(x, -LOG2_E * linear)?;
            return self.logistic(power);
        }
        // A square that overflows is harmless: the gate is wholly open or shut long before.
        let square = self.binary(OpKind::Mul, x, x)?;
        let slope = self.scale(square, -LOG2_E * cubic)?;
        let slope = self.with_scalar(OpKind::Add, slope, -LOG2_E * linear)?;
        let power = self.binary(OpKind::Mul, x, slope)?;
        self.logistic(power)
    }

    /// The tanh form's error has one sign over the small negative results that most of a layer's are, so it adds up.
    fn needs_close_gelu(&self, call: &Call) -> Result<bool> {
        let options = self.analysis.options;
        let name = &call.function[call.op.results[0]].name;
        let is_careful = options.scales.as_ref().is_some_and(|scales| scales.is_careful(name));
        Ok(matches!(Gelu::of(call)?, Gelu::Exact) && (options.close_gelu || is_careful))
    }

    /// The table's chords lie inside the curve, so its error has one sign and adds up over layers of gates. The
    /// spelling's error has none, but is too coarse for small results.
    fn needs_close_tanh(&self, call: &Call) -> Result<bool> {
        const LEAST_TYPICAL: f64 = 0.25;
        Ok(self.analysis.observed(call.id("x")?).is_some_and(|observed| observed.typical >= LEAST_TYPICAL))
    }

    /// The exact GELU's gate as the sigmoid of a quintic, whose minimax fit leaves the GELU within 2.6e-5.
    fn normal_distribution(&mut self, x: ValueId) -> Result<ValueId> {
        const LINEAR: f64 = 1.595_015_7;
        const CUBIC: f64 = 0.074_011_32;
        const QUINTIC: f64 = -0.000_703_037_6;
        let square = self.binary(OpKind::Mul, x, x)?;
        // From 6 on the gate is wholly open or shut, and further out the polynomial would turn back.
        let square = self.with_scalar(OpKind::Minimum, square, 36.0)?;
        let slope = self.scale(square, -LOG2_E * QUINTIC)?;
        let slope = self.with_scalar(OpKind::Add, slope, -LOG2_E * CUBIC)?;
        let slope = self.binary(OpKind::Mul, slope, square)?;
        let slope = self.with_scalar(OpKind::Add, slope, -LOG2_E * LINEAR)?;
        let power = self.binary(OpKind::Mul, x, slope)?;
        self.logistic(power)
    }

    /// The derivative of the activation that an `activation_grad` names.
    pub(super) fn slope(&mut self, call: &Call, x: ValueId) -> Result<ValueId> {
        let Some(gate @ [linear, cubic]) = Activation::of(call)?.gate() else {
            // Even the least positive fp16 number is 1 after these two steps.
            let positive = self.unary(OpKind::Relu, x)?;
            let x = self.scale(positive, 4096.0)?;
            let large = self.scale(x, 4096.0)?;
            return self.with_scalar(OpKind::Minimum, large, 1.0);
        };
        // With g the gate and z its sigmoid's argument, the slope is g + g * (1 - g) * x * z'.
        let open = self.gate(x, gate)?;
        let one = self.scalar(1.0);
        let shut = self.binary(OpKind::Sub, one, open)?;
        let bell = self.binary(OpKind::Mul, open, shut)?;
        let bell = self.binary(OpKind::Mul, bell, x)?;
        let bump = if cubic == 0.0 {
            self.scale(bell, linear)?
        } else {
            let square = self.binary(OpKind::Mul, x, x)?;
            let term = self.scale(square, 3.0 * cubic)?;
            self.with_scalar(OpKind::Add, term, linear)
                .and_then(|steepness| self.binary(OpKind::Mul, bell, steepness))?
        };
        self.binary(OpKind::Add, open, bump)
    }
}
