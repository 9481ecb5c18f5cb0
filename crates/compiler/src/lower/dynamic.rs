//! Products of two run-time tensors.
//!
//! Their sizes are unknown, and the engine's sums have a narrow range. So an operand is divided by its largest
//! magnitude along the summed axis, the product is scaled to fill the accumulator, and both are undone afterwards.
//! [Training](super::training) has its scales from earlier batches instead.

use anekit_mil::{OpKind, Result, ValueId, f16};

use super::Lowerer;
use super::range::scale_for;
use super::storage::Storage;
use crate::rules::MAX_EXTENT;

/// What the magnitudes in a column add up to after [`Lowerer::spread`]. No weight below 32 can then overflow
/// a sum.
pub const COLUMN_TOTAL: f64 = 1024.0;

/// The start and length of each tile of an axis.
pub fn tiles(extent: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..extent).step_by(MAX_EXTENT).map(move |start| (start, MAX_EXTENT.min(extent - start)))
}

impl Lowerer<'_, '_> {
    /// Divides by the largest magnitude along some axes, which is returned too.
    pub(super) fn normalise(&mut self, x: ValueId, axes: &[usize]) -> Result<(ValueId, ValueId)> {
        let divisor = self.magnitude(x, axes, 0.0)?;
        Ok((self.binary(OpKind::RealDiv, x, divisor)?, divisor))
    }

    /// Scales each column so that its magnitudes add up to [`COLUMN_TOTAL`], and returns the divisors.
    ///
    /// The gradient of the logits is one large entry and thousands of tiny ones that weigh as much in all.
    /// Scaled by the largest alone, their products would fall below the accumulator's step.
    pub(super) fn spread(&mut self, x: ValueId) -> Result<(ValueId, Vec<ValueId>)> {
        let (bounded, largest) = self.normalise(x, &[1])?;
        let magnitudes = self.unary(OpKind::Abs, bounded)?;
        let total = self.reduce(OpKind::ReduceSum, magnitudes, 1)?;
        let total = self.with_scalar(OpKind::Add, total, 0.125)?;
        let share = self.scale(total, COLUMN_TOTAL.recip())?;
        Ok((self.binary(OpKind::RealDiv, bounded, share)?, vec![share, largest]))
    }

    /// Undoes a scale and some divisors. It shrinks before them and grows after, so that only a result beyond
    /// fp16 can overflow.
    pub(super) fn restore(&mut self, y: ValueId, scale: f64, divisors: &[ValueId]) -> Result<ValueId> {
        let y = self.scale(y, scale.recip().min(1.0))?;
        let y = divisors.iter().try_fold(y, |y, &divisor| self.binary(OpKind::Mul, y, divisor))?;
        let y = self.scale(y, scale.recip().max(1.0))?;
        self.watch(y)
    }

    /// The largest magnitude along some axes, plus `floor` so that it can be divided by.
    pub(super) fn magnitude(&mut self, x: ValueId, axes: &[usize], floor: f64) -> Result<ValueId> {
        let mut largest = if self.unsigned.contains(&x) { x } else { self.unary(OpKind::Abs, x)? };
        for &axis in axes {
            largest = self.reduce(OpKind::ReduceMax, largest, axis)?;
        }
        if !self.is_constant(largest) {
            self.magnitudes.push(largest);
        }
        self.with_scalar(OpKind::Add, largest, floor.max(f16::MIN_POSITIVE.into()))
    }

    /// `x` times a run-time matrix, which is `[outputs, inputs]` if `depth_last` and `[inputs, outputs]` if not.
    pub(super) fn by_runtime_weight(
        &mut self,
        x: ValueId,
        weight: ValueId,
        depth_last: bool,
    ) -> Result<Storage> {
        let ty = self.source().ty(x);
        let matrix = self.source().ty(weight);
        let rows = ty.rows();
        let lanes = self.lanes(ty.rows());
        let width = matrix.width();
        let x = self.channels(x, rows)?;
        let weight_shape = [1, matrix.rows(), 1, width];
        let (x, weight, divisors) = if self.analysis.options.training {
            let (x, inverse) = self.scaled_operand(x)?;
            (x, self.plain_as(weight, weight_shape)?, vec![inverse])
        } else {
            let (x, mut divisors) = self.spread(x)?;
            let weight = self.plain_as(weight, weight_shape)?;
            let (weight, largest) = self.normalise(weight, &[3, 1])?;
            divisors.insert(1, largest);
            (x, weight, divisors)
        };
        let mut parts = Vec::new();
        for (start, length) in tiles(matrix.rows()) {
            let tile = self.narrow(weight, 1, start, length)?;
            let tile = self.reshape(tile, [1, 1, length, width])?;
            let x = if depth_last { x } else { self.narrow(x, 1, start, length)? };
            let x = self.reshape(x, [1, 1, self.shape(x)[1], lanes])?;
            let part = self.product(tile, x, [!depth_last, false])?;
            let part = self.reshape(part, [1, self.shape(part)[2], 1, lanes])?;
            parts.push(self.restore(part, 1.0, &divisors)?);
        }
        if !depth_last {
            parts = vec![self.sum(&parts)?];
        }
        Ok(Storage::Channels { rows, tiles: parts })
    }

    /// A product whose sums cannot overflow, since both operands are normalised.
    pub(super) fn normalised_product(
        &mut self,
        x: ValueId,
        y: ValueId,
        transposes @ [transpose_x, transpose_y]: [bool; 2],
    ) -> Result<ValueId> {
        let x_depth = if transpose_x { 2 } else { 3 };
        let y_depth = if transpose_y { 3 } else { 2 };
        let (x, x_divisor) = self.normalise(x, &[x_depth])?;
        let (y, y_divisor) = self.normalise(y, &[y_depth])?;
        let scale = scale_for(self.shape(x)[x_depth] as f64);
        let x = self.scale(x, scale)?;
        let product = self.product(x, y, transposes)?;
        let [x0, x1, ..] = self.shape(x);
        let [y0, y1, ..] = self.shape(y);
        let [.., rows, columns] = self.shape(product);
        let left = self.reshape(x_divisor, [x0, x1, rows, 1])?;
        let right = self.reshape(y_divisor, [y0, y1, 1, columns])?;
        // With the smaller first, only a result beyond fp16 overflows.
        let divisors =
            [self.binary(OpKind::Minimum, left, right)?, self.binary(OpKind::Maximum, left, right)?];
        self.restore(product, scale, &divisors)
    }
}
