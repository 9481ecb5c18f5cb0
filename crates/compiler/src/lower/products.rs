//! A `matmul` of the engine's tensors, in the forms that have a witness.

use anekit_mil::{OpKind, Result, ValueId, args};

use super::Lowerer;
use crate::rules::{MAX_CHANNELS, MAX_DEPTH};
use crate::witness::MOST_TERMS_BY_CONSTANT;

impl Lowerer<'_, '_> {
    /// Each operand has the whole batch on its first two axes, or none of it.
    pub(super) fn product(
        &mut self,
        x: ValueId,
        y: ValueId,
        transposes @ [transpose_x, transpose_y]: [bool; 2],
    ) -> Result<ValueId> {
        if self.is_constant(x) && !self.is_constant(y) {
            let flipped = self.product(y, x, [!transpose_y, !transpose_x])?;
            return self.swap(flipped, self.shape(flipped));
        }
        let x_axis = if transpose_x { 2 } else { 3 };
        let y_axis = if transpose_y { 3 } else { 2 };
        let depth = self.shape(x)[x_axis];
        if depth == 1 {
            return self.outer_product(x, y);
        }
        let most = if self.is_constant(y) { MOST_TERMS_BY_CONSTANT } else { MAX_DEPTH };
        if depth <= most {
            return self.batched(x, y, transposes);
        }
        self.repaired("R-DEPTH", "its sums are taken in parts");
        let mut parts = Vec::new();
        for first in (0..depth).step_by(most) {
            let length = most.min(depth - first);
            let left = self.cut(x, x_axis, first, length)?;
            let right = self.cut(y, y_axis, first, length)?;
            parts.push(self.product(left, right, transposes)?);
        }
        self.sum(&parts)
    }

    /// A product of one term is no sum, and the M5 refuses some such matmuls (R-MATMUL-1X1).
    fn outer_product(&mut self, x: ValueId, y: ValueId) -> Result<ValueId> {
        let [items, planes, height, width] = self.shape(x);
        let column = self.reshape(x, [items, planes, height * width, 1])?;
        let [items, planes, height, width] = self.shape(y);
        let row = self.reshape(y, [items, planes, 1, height * width])?;
        self.binary(OpKind::Mul, column, row)
    }

    /// Puts the batch on the channels, where it has been seen, and gives all of it to `x`.
    fn batched(&mut self, x: ValueId, y: ValueId, transposes: [bool; 2]) -> Result<ValueId> {
        let [items, planes] = [0, 1].map(|axis| self.shape(x)[axis].max(self.shape(y)[axis]));
        let mut operands = [x, y];
        if items * planes <= MAX_CHANNELS {
            for operand in &mut operands {
                let [items, planes, height, width] = self.shape(*operand);
                *operand = self.reshape(*operand, [1, items * planes, height, width])?;
            }
        }
        let [x, y] = operands;
        let whole = std::array::from_fn(|axis| match axis {
            0 | 1 => self.shape(x)[axis].max(self.shape(y)[axis]),
            _ => self.shape(x)[axis],
        });
        let x = self.repeated_to(x, whole)?;
        let product = self.native_product(x, y, transposes)?;
        let [.., rows, columns] = self.shape(product);
        self.reshape(product, [items, planes, rows, columns])
    }

    fn native_product(
        &mut self,
        mut x: ValueId,
        mut y: ValueId,
        mut transposes: [bool; 2],
    ) -> Result<ValueId> {
        if self.is_constant(y) {
            for (operand, is_transposed) in [&mut x, &mut y].into_iter().zip(&mut transposes) {
                if std::mem::take(is_transposed) {
                    *operand = self.swap(*operand, self.shape(*operand))?;
                }
            }
            if let [1, 1, depth, columns] = self.shape(y) {
                y = self.emit(OpKind::Reshape, args![x = y, shape = [depth, columns]])?;
            }
        } else if x == y {
            // R-MATMUL-SAME.
            y = self.copy(y)?;
        }
        let [transpose_x, transpose_y] = transposes;
        self.emit(OpKind::Matmul, args![x = x, y = y, transpose_x = transpose_x, transpose_y = transpose_y])
    }
}
