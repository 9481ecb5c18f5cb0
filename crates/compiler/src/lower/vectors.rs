//! Values of one row, as in a recurrence.
//!
//! Channel-first, each of their elements would take a whole padded row in every elementwise op. So they lie along
//! the width, and are stood up only for a convolution.

use anekit_mil::{Op, Result, TensorType};

use super::Lowerer;
use super::storage::Storage;
use crate::rules::MAX_EXTENT;

impl Lowerer<'_, '_> {
    /// Whether a value of this type is taken as a vector.
    pub(super) fn is_vector(&self, ty: &TensorType) -> bool {
        self.lanes(1) == 1 && ty.rows() == 1 && ty.width() <= MAX_EXTENT
    }

    /// Lays each operand that is a vector along the width.
    pub(super) fn lay_down(&mut self, op: &Op) -> Result<()> {
        for operand in op.operands() {
            let ty = self.source().ty(operand);
            if self.is_vector(ty) && self.natural_rows(operand)? == Some(1) {
                let shape = [1, 1, 1, ty.width()];
                let flat = if self.known_copies(operand)?.is_empty() {
                    self.plain_as(operand, shape)?
                } else {
                    self.stored(operand).and_then(|upright| self.reshape(upright, shape))?
                };
                self.copies.entry(operand).or_default().insert(0, Storage::Plain(flat));
            }
        }
        Ok(())
    }
}
