//! Elementwise ops on the engine's tensors, with only the operands that Apple's compiler has been seen to take.
//!
//! `add` and `mul` take constants and broadcast freely. The others are given computed tensors of one shape, or are
//! spelt with those two.

use anekit_mil::{OpKind, Result, Tensor, ValueId, args, ensure, f16, shape};

use super::Lowerer;
use crate::fp16::to_fp16;
use crate::rules::ROUNDINGS;

impl Lowerer<'_, '_> {
    pub(super) fn binary(&mut self, kind: OpKind, x: ValueId, y: ValueId) -> Result<ValueId> {
        if self.is_constant(x) && self.is_constant(y) {
            return self.emit(kind, args![x = x, y = y]);
        }
        let [x, y] = match kind {
            OpKind::Add => self.larger_first(x, y)?,
            OpKind::Mul => self.larger_first(x, y).and_then(|[x, y]| Ok([x, self.factor_for(x, y)?]))?,
            OpKind::Sub if self.can_subtract(x, y)? => [x, y],
            OpKind::Sub => {
                let negated = self.scale(y, -1.0)?;
                return self.binary(OpKind::Add, x, negated);
            }
            OpKind::RealDiv if self.are_alike(&[x, y]) => [x, y],
            OpKind::RealDiv => return self.divide(x, y),
            OpKind::Maximum | OpKind::Minimum if self.as_scalar(x).is_some() => [y, x],
            OpKind::Maximum | OpKind::Minimum | OpKind::Pow | OpKind::Greater
                if self.as_scalar(y).is_some() =>
            {
                [x, y]
            }
            _ => [self.widened(x, y)?, self.widened(y, x)?],
        };
        self.emit(kind, args![x = x, y = y])
    }

    pub(super) fn with_scalar(&mut self, kind: OpKind, x: ValueId, y: f64) -> Result<ValueId> {
        let y = self.scalar(y);
        self.binary(kind, x, y)
    }

    pub(super) fn scale(&mut self, x: ValueId, factor: f64) -> Result<ValueId> {
        if factor == 1.0 { Ok(x) } else { self.with_scalar(OpKind::Mul, x, factor) }
    }

    /// The same numbers, as the result of another op.
    pub(super) fn copy(&mut self, x: ValueId) -> Result<ValueId> {
        self.with_scalar(OpKind::Mul, x, 1.0)
    }

    /// Zeros of the same shape, even where `x` is infinite (N-INVALID).
    pub(super) fn zeros_like(&mut self, x: ValueId) -> Result<ValueId> {
        self.binary(OpKind::Sub, x, x)
    }

    /// Multiplies by a constant, in two steps if fp16 would keep too few of its bits.
    pub(super) fn times(&mut self, x: ValueId, factor: f64) -> Result<ValueId> {
        let least = f16::MIN_POSITIVE.to_f64();
        let size = factor.abs();
        ensure!(
            size == 0.0 || (least * least..=f16::MAX.into()).contains(&size),
            "a constant of magnitude {size:e} is outside the range of fp16"
        );
        if factor == 0.0 {
            // Multiplying a reduction by the constant 0 crashes the M5's compiler (R-MUL-ZERO).
            self.zeros_like(x)
        } else if size < least {
            let x = self.scale(x, factor / least)?;
            self.scale(x, least)
        } else {
            self.scale(x, factor)
        }
    }

    pub(super) fn sum(&mut self, terms: &[ValueId]) -> Result<ValueId> {
        terms[1..].iter().try_fold(terms[0], |sum, &term| self.binary(OpKind::Add, sum, term))
    }

    pub(super) fn reciprocal(&mut self, x: ValueId) -> Result<ValueId> {
        let Some(constant) = self.builder.function().constant(x) else {
            return self.with_epsilon(OpKind::Inverse, x, 0.0);
        };
        let reciprocals = constant.to_f32().iter().map(|number| number.recip()).collect();
        let reciprocals = to_fp16(&Tensor::new(self.shape(x), reciprocals))?;
        Ok(if reciprocals.count() == 1 {
            self.scalar(reciprocals.to_f64()[0])
        } else {
            self.builder.tensor(reciprocals)
        })
    }

    /// The engine's own division is a product with the reciprocal too, so this loses nothing.
    fn divide(&mut self, x: ValueId, y: ValueId) -> Result<ValueId> {
        if self.is_constant(y) && self.builder.ty(y).count() > 1 {
            self.repaired("R-CONST-DIVISOR", "it is a product with the reciprocal");
        }
        let reciprocal = self.reciprocal(y)?;
        match self.as_scalar(x) {
            Some(factor) => self.scale(reciprocal, factor),
            None => self.binary(OpKind::Mul, x, reciprocal),
        }
    }

    /// 1 where a comparison holds, and 0 elsewhere.
    pub(super) fn compare(&mut self, kind: OpKind, x: ValueId, y: ValueId) -> Result<ValueId> {
        let condition = self.binary(kind, x, y)?;
        self.emit(OpKind::Cast, args![x = condition, dtype = "fp16"])
    }

    pub(super) fn is_positive(&mut self, x: ValueId) -> Result<ValueId> {
        let zero = self.scalar(0.0);
        self.compare(OpKind::Greater, x, zero)
    }

    /// `a` where `truth` is 1, and `b` where it is 0.
    pub(super) fn choose(&mut self, truth: ValueId, a: ValueId, b: ValueId) -> Result<ValueId> {
        if self.are_alike(&[truth, a, b]) {
            let condition = match self.producer(truth, &[OpKind::Cast]).and_then(|cast| cast.arg("x")) {
                Some(condition) => condition,
                None => self.with_scalar(OpKind::Greater, truth, 0.5)?,
            };
            return self.emit(OpKind::Select, args![cond = condition, a = a, b = b]);
        }
        // One of the two terms is 0, even beside an infinity (N-INVALID), so their sum is exact.
        let one = self.scalar(1.0);
        let untruth = self.binary(OpKind::Sub, one, truth)?;
        let mut terms = Vec::new();
        for (share, value) in [(truth, a), (untruth, b)] {
            match self.as_scalar(value) {
                Some(0.0) => {}
                Some(number) => terms.push(self.scale(share, number)?),
                None => terms.push(self.binary(OpKind::Mul, value, share)?),
            }
        }
        if terms.is_empty() { self.zeros_like(truth) } else { self.sum(&terms) }
    }

    /// Whether all are computed, and of one shape.
    fn are_alike(&self, tensors: &[ValueId]) -> bool {
        tensors.iter().all(|&x| !self.is_constant(x) && self.shape(x) == self.shape(tensors[0]))
    }

    fn joint_shape(&self, x: ValueId, y: ValueId) -> Result<[usize; 4]> {
        Ok(shape::broadcast(&self.shape(x), &self.shape(y))?.try_into().expect("both have rank 4"))
    }

    fn can_subtract(&self, x: ValueId, y: ValueId) -> Result<bool> {
        if self.as_scalar(x).or(self.as_scalar(y)).is_some() {
            return Ok(true);
        }
        Ok(!self.is_constant(x) && !self.is_constant(y) && self.shape(x) == self.joint_shape(x, y)?)
    }

    /// The operands of `add` or `mul`, with a computed one first that is not broadcast over a constant.
    fn larger_first(&mut self, x: ValueId, y: ValueId) -> Result<[ValueId; 2]> {
        let shape = self.joint_shape(x, y)?;
        let is_second_larger = !self.is_constant(y) && self.shape(x) != shape && self.shape(y) == shape;
        let [x, y] = if self.is_constant(x) || is_second_larger { [y, x] } else { [x, y] };
        Ok([if self.is_constant(y) { self.repeated_to(x, shape)? } else { x }, y])
    }

    /// `factor` in a form that is not dropped if `x` has just been rounded (R-ROUND-SCALE).
    fn factor_for(&mut self, x: ValueId, factor: ValueId) -> Result<ValueId> {
        let number = self.builder.function().constant(factor).filter(|constant| constant.count() == 1);
        let (Some(number), Some(_)) = (number, self.producer(self.before_reshape(x), ROUNDINGS)) else {
            return Ok(factor);
        };
        let number = number.to_f64()[0];
        self.repaired("R-ROUND-SCALE", "its factor has the full shape");
        if self.builder.ty(x).count() == 1 {
            self.widened(factor, x)
        } else {
            self.filled(self.shape(x), number)
        }
    }

    /// `x` as a computed tensor, in the shape that it has once it is broadcast against `other`.
    fn widened(&mut self, x: ValueId, other: ValueId) -> Result<ValueId> {
        let shape = self.joint_shape(x, other)?;
        if self.is_constant(other) {
            return self.repeated_to(x, shape);
        }
        if !self.is_constant(x) && self.shape(x) == shape {
            return Ok(x);
        }
        let zeros = self.zeros_like(other)?;
        self.binary(OpKind::Add, zeros, x)
    }
}
