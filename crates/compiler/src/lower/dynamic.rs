//! Products of two run-time tensors, which is what training is made of.
//!
//! Gradients span many more orders of magnitude than the engine's sums do. So an operand is divided by its
//! largest magnitude along the summed axis, the product is scaled to fill the accumulator, and both are
//! undone afterwards. What is left for the loss scale is to keep gradients inside fp16.
//!
//! The engine never makes a NaN, so an overflow could vanish a few ops later. In training, each program
//! therefore also returns the largest magnitude that went into a product or a norm, or came out of a product.

use anekit_mil::ops::Call;
use anekit_mil::ops::matrix::Matmul;
use anekit_mil::{OpKind, Result, ValueId, f16};

use super::range::scale_for;
use super::storage::Storage;
use super::{LANES, Lowerer};
use crate::plan::View;
use crate::rules::MAX_EXTENT;

/// What the magnitudes in a column add up to after [`Lowerer::spread`]. A trained weight is too large to
/// measure on every call, but none below 32 can then overflow a sum.
pub const COLUMN_TOTAL: f64 = 1024.0;

/// The start and length of each tile of an axis.
fn tiles(extent: usize) -> impl Iterator<Item = (usize, usize)> {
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

    /// Counts a product's result toward the program's peak.
    pub(super) fn watch(&mut self, y: ValueId) -> Result<ValueId> {
        if self.analysis.options.training {
            self.magnitude(y, &[3], 0.0)?;
        }
        Ok(y)
    }

    /// Returns the largest of the magnitudes taken so far, which is infinite if anything overflowed.
    pub(super) fn export_peak(&mut self, beside: ValueId) -> Result<()> {
        let mut peak = self.scalar(0.0);
        for magnitudes in std::mem::take(&mut self.magnitudes) {
            let largest =
                (0..4).rev().try_fold(magnitudes, |x, axis| self.reduce(OpKind::ReduceMax, x, axis))?;
            peak = self.binary(OpKind::Maximum, peak, largest)?;
        }
        let peak = self.repeat(peak, 3, LANES)?;
        self.output(beside, View::Peak, peak)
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
        let (x, mut divisors) = self.spread(x)?;
        let mut weight = self.plain_as(weight, [1, matrix.rows(), 1, width])?;
        if !self.analysis.options.training {
            let (bounded, largest) = self.normalise(weight, &[3, 1])?;
            weight = bounded;
            divisors.insert(1, largest);
        }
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

    /// The transpose of one `[rows, channels]` matrix times another: a weight's gradient. Both are channel-first
    /// already, so nothing need be transposed.
    pub(super) fn over_rows(
        &mut self,
        call: &Call,
        Matmul { rows: outputs, depth, columns, .. }: Matmul,
    ) -> Result<Storage> {
        let mut operand = |name| {
            let padded = self.channels(call.id(name)?, depth)?;
            self.narrow(padded, 3, 0, depth)
        };
        let x = operand("x")?;
        let y = operand("y")?;
        let y = self.reshape(y, [1, 1, columns, depth])?;
        let mut parts = Vec::new();
        for (start, length) in tiles(outputs) {
            let tile = self.narrow(x, 1, start, length)?;
            let tile = self.reshape(tile, [1, 1, length, depth])?;
            let part = self.normalised_product(tile, y, [false, true])?;
            parts.push(self.reshape(part, [1, length, 1, columns])?);
        }
        Ok(Storage::Plain(self.join(&parts, 1)?))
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
        let mut divisors =
            [self.reshape(x_divisor, [x0, x1, rows, 1])?, self.reshape(y_divisor, [y0, y1, 1, columns])?];
        // With the smaller first, only a result beyond fp16 overflows. Training watches for that instead.
        if !self.analysis.options.training {
            let [left, right] = divisors;
            divisors =
                [self.binary(OpKind::Minimum, left, right)?, self.binary(OpKind::Maximum, left, right)?];
        }
        self.restore(product, scale, &divisors)
    }
}
