//! Softmax and reductions, in forms that cannot overflow on the way to a result that fits.

use anekit_mil::ops::{Call, reduction};
use anekit_mil::{OpKind, Result, ValueId, args, ensure, f16};

use super::Lowerer;
use super::axes::Placed;
use super::layout::{Folded, Layout, runs};
use super::ports::no_arithmetic;
use super::range::Range;
use super::storage::Storage;
use crate::rules::SOFTMAX_LENGTH;

/// Dividing by a longer count before summing would push ordinary numbers among the subnormals.
const LONGEST_SHRUNK_MEAN: usize = 256;
/// The terms of a determinant grow as the factorial of its size, and so does what fp16 loses as they cancel.
const LARGEST_EXPANDED_MATRIX: usize = 3;

impl Lowerer<'_, '_> {
    pub(super) fn softmax(&mut self, call: &Call) -> Result<Storage> {
        let shape = &call.ty("x")?.shape;
        let axis = reduction::softmax_axis(call)?;
        let x = self.placed(call.id("x")?, shape)?;
        let (tensor, along) = self.expose(&x, axis)?;
        let tensor = self.softmax_along(tensor, along)?;
        if axis + 1 == shape.len() {
            self.analysis.ranges.insert(call.op.results[0], Range::TotalAtMost(1.0));
        }
        self.storage_of(Placed { tensor, ..x })
    }

    pub(super) fn softmax_along(&mut self, x: ValueId, axis: usize) -> Result<ValueId> {
        let length = self.shape(x)[axis];
        let mut padded = x;
        if !length.is_power_of_two() && SOFTMAX_LENGTH.applies_to(self.chip()) {
            self.repaired(SOFTMAX_LENGTH.id, "its axis is padded with minus infinity");
            padded = self.margins(x, axis, [0, length.next_power_of_two() - length], f64::NEG_INFINITY)?;
        }
        let shares = self.off_batch(padded, axis, |this, x, axis| {
            // The last axis has been seen as -1, and the others counted from the front.
            this.emit(OpKind::Softmax, args![x = x, axis = if axis == 3 { -1 } else { axis as i32 }])
        })?;
        self.narrow(shares, axis, 0, length)
    }

    pub(super) fn reduce(&mut self, kind: OpKind, x: ValueId, axis: usize) -> Result<ValueId> {
        if self.shape(x)[axis] == 1 {
            return Ok(x);
        }
        self.off_batch(x, axis, |this, x, axis| {
            this.emit(kind, args![x = x, axes = [axis], keep_dims = true])
        })
    }

    /// A value in a shape whose every axis lies either within `axes` or outside them, and the former, innermost first.
    pub(super) fn grouped(&mut self, value: ValueId, axes: &[usize]) -> Result<(Placed, Vec<usize>)> {
        let mut x = self.placed(value, &self.source().ty(value).shape)?;
        let runs_of = |x: &Placed| runs(x.order.iter().map(|axis| (x.shape[*axis], axes.contains(axis))));
        if runs_of(&x).0.len() > 4 {
            let mut order = x.order.clone();
            order.sort_by_key(|axis| axes.contains(axis));
            let tensor = self.rearrange(x.tensor, &x.layout(), &Layout::ordered(&x.shape, &order))?;
            x = Placed { tensor, order, ..x };
        }
        let (extents, are_inside) = runs_of(&x);
        let folded = Folded::within(self.shape(x.tensor), &extents).or_else(|| Folded::new(&extents, None));
        let Folded { shape, runs } = folded.expect("there are four runs at most");
        let inside = (0..4).rev().filter(|&axis| runs[axis].is_some_and(|run| are_inside[run])).collect();
        Ok((Placed { tensor: self.reshape(x.tensor, shape)?, ..x }, inside))
    }

    pub(super) fn reduction(&mut self, call: &Call) -> Result<Storage> {
        let kind = call.op.kind;
        let dtype = call.result_type().dtype;
        let axes = reduction::axes(call)?;
        if !dtype.is_float() {
            return Err(no_arithmetic(dtype));
        }
        let (mut x, along) = self.grouped(call.id("x")?, &axes)?;
        x.tensor = if kind == OpKind::ReduceMean {
            self.repaired("R-MEAN", "it is a sum, scaled so that it cannot overflow");
            self.exact_mean(call.id("x")?, x.tensor, &along)?
        } else {
            along.into_iter().try_fold(x.tensor, |x, axis| self.reduce_safely(kind, x, axis))?
        };
        for &axis in axes.iter() {
            x.shape[axis] = 1;
        }
        if kind == OpKind::ReduceL2Norm && call.result_type().count() == call.ty("x")?.count() {
            x.tensor = self.unary(OpKind::Abs, x.tensor)?;
        }
        self.storage_of(x)
    }

    /// Expands by cofactors, since elimination would have to choose its pivots at run time.
    pub(super) fn determinant(&mut self, call: &Call) -> Result<Storage> {
        let size = call.ty("x")?.width();
        ensure!(
            size <= LARGEST_EXPANDED_MATRIX,
            "the determinant of a matrix of more than {LARGEST_EXPANDED_MATRIX} rows needs pivoting"
        );
        // The matrices lie along the width, so that taking an entry never cuts the last axis.
        let matrices = call.result_type().count();
        let layout = Layout::ordered(&[matrices, size, size], &[1, 2, 0]);
        let x = self.arranged(call.id("x")?, &layout, [1, size, size, matrices])?;

        // A determinant is linear in each row. With every row within 1, no product of entries can overflow.
        let (bounded, divisors) = self.normalise(x, &[2])?;
        let mut result = self.minor(bounded, &Vec::from_iter(0..size))?;
        for row in 0..size {
            let divisor = self.narrow(divisors, 1, row, 1)?;
            result = self.binary(OpKind::Mul, result, divisor)?;
        }
        Ok(Storage::Plain(result))
    }

    /// The determinant of these columns, and as many of the last rows, of `[1, rows, columns, matrices]`.
    fn minor(&mut self, x: ValueId, columns: &[usize]) -> Result<ValueId> {
        let top_row = self.narrow(x, 1, self.shape(x)[1] - columns.len(), 1)?;
        let term = |this: &mut Self, place: usize| {
            let entry = this.narrow(top_row, 2, columns[place], 1)?;
            let mut others = columns.to_vec();
            others.remove(place);
            if others.is_empty() {
                return Ok(entry);
            }
            let minor = this.minor(x, &others)?;
            this.binary(OpKind::Mul, entry, minor)
        };
        let mut sum = term(self, 0)?;
        for place in 1..columns.len() {
            let next = term(self, place)?;
            sum = self.binary(if place % 2 == 0 { OpKind::Add } else { OpKind::Sub }, sum, next)?;
        }
        Ok(sum)
    }

    fn reduce_safely(&mut self, kind: OpKind, x: ValueId, axis: usize) -> Result<ValueId> {
        match kind {
            OpKind::ReduceL2Norm => self.length(x, axis),
            OpKind::ReduceLogSumExp => self.log_sum_exp(x, axis),
            _ => self.reduce(kind, x, axis),
        }
    }

    /// Scales down before summing, by a power of two so that nothing is rounded twice.
    pub(super) fn mean(&mut self, x: ValueId, axes: &[usize]) -> Result<ValueId> {
        let length: usize = axes.iter().map(|&axis| self.shape(x)[axis]).product();
        let divisor = length.next_power_of_two() as f64;
        let small = self.scale(x, divisor.recip())?;
        let sum = axes.iter().try_fold(small, |x, &axis| self.reduce(OpKind::ReduceSum, x, axis))?;
        self.scale(sum, divisor / length as f64)
    }

    /// A mean that keeps its precision however small the terms are. `x` holds the portable value `source`.
    pub(super) fn exact_mean(&mut self, source: ValueId, x: ValueId, axes: &[usize]) -> Result<ValueId> {
        let length: usize = axes.iter().map(|&axis| self.shape(x)[axis]).product();
        // A subnormal term loses digits, and so would the factor that makes it.
        let stays_normal = |typical: f64| typical.min(1.0) / length as f64 >= f16::MIN_POSITIVE.into();
        if self.trusted(source).is_some_and(|observed| stays_normal(observed.typical)) {
            return self.mean(x, axes);
        }
        axes.iter().try_fold(x, |x, &axis| self.exact_mean_along(x, axis))
    }

    fn exact_mean_along(&mut self, x: ValueId, axis: usize) -> Result<ValueId> {
        let length = self.shape(x)[axis];
        if length <= LONGEST_SHRUNK_MEAN {
            return self.mean(x, &[axis]);
        }
        let (bounded, divisor) = self.normalise(x, &[axis])?;
        let sum = self.reduce(OpKind::ReduceSum, bounded, axis)?;
        let mean = self.times(sum, (length as f64).recip())?;
        self.binary(OpKind::Mul, mean, divisor)
    }

    fn length(&mut self, x: ValueId, axis: usize) -> Result<ValueId> {
        self.repaired("N-RANGE", "it divides by the largest magnitude before squaring");
        let (bounded, divisor) = self.normalise(x, &[axis])?;
        let squares = self.binary(OpKind::Mul, bounded, bounded)?;
        let sum = self.reduce(OpKind::ReduceSum, squares, axis)?;
        let length = self.unary(OpKind::Sqrt, sum)?;
        self.binary(OpKind::Mul, length, divisor)
    }

    fn log_sum_exp(&mut self, x: ValueId, axis: usize) -> Result<ValueId> {
        self.repaired("N-RANGE", "it subtracts the maximum before exp");
        let largest = self.reduce(OpKind::ReduceMax, x, axis)?;
        let below = self.binary(OpKind::Sub, x, largest)?;
        let terms = self.unary(OpKind::Exp, below)?;
        let sum = self.reduce(OpKind::ReduceSum, terms, axis)?;
        let log = self.with_epsilon(OpKind::Log, sum, 0.0)?;
        self.binary(OpKind::Add, log, largest)
    }
}
