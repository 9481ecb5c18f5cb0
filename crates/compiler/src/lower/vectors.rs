//! Values of one row, as in decoding or a recurrence.
//!
//! Channel-first, each of their elements would take a whole padded row in every elementwise op. So they lie along
//! the width, and are stood up only for a convolution. Ports keep the proven 64 lanes.

use anekit_mil::{Op, OpKind, Result, TensorType, ValueId};

use super::Lowerer;
use super::storage::Storage;
use crate::plan::View;
use crate::rules::MAX_EXTENT;

impl Lowerer<'_, '_> {
    /// Whether the op being lowered takes a value of this type as a vector. What follows a language model's layers
    /// does not, so that prefill and decode share its program.
    pub(super) fn is_vector(&self, ty: &TensorType) -> bool {
        let is_allowed = self.analysis.lane_multiple == 1 || self.builder.origin.layer.is_some();
        is_allowed && !self.analysis.options.training && ty.rows() == 1 && ty.width() <= MAX_EXTENT
    }

    /// Lays each operand that is a vector along the width.
    pub(super) fn lay_down(&mut self, op: &Op) -> Result<()> {
        for operand in self.analysis.writes.operands(op) {
            let ty = self.source().ty(operand);
            if self.is_vector(ty) && self.natural_rows(operand)? == Some(1) {
                let shape = [1, 1, 1, ty.width()];
                let flat = if self.lanes(1) == 1 && self.known_copies(operand)?.is_empty() {
                    self.plain_as(operand, shape)?
                } else {
                    self.stored(operand).and_then(|upright| self.reshape(upright, shape))?
                };
                self.copies.entry(operand).or_default().insert(0, Storage::Plain(flat));
            }
        }
        Ok(())
    }

    /// A vector as `[1, channels, 1, lanes]`, the same in every lane.
    pub(super) fn stand_up(&mut self, value: ValueId, lanes: usize) -> Result<ValueId> {
        let channels = self.source().ty(value).count();
        let upright = self.plain_as(value, [1, channels, 1, 1])?;
        // A broadcast takes one pass. Its zeros come from a port, as prefill and decode only share equal weight files.
        let is_as_wide =
            |view: &View, ty: &TensorType| matches!(view, View::Channels { .. }) && ty.width() == lanes;
        let ports =
            self.inputs.iter().enumerate().filter(|(_, input)| is_as_wide(&input.view, &input.port.ty));
        let Some((rows, index)) = ports.map(|(index, input)| (input.port.ty.rows(), index)).max() else {
            return self.repeat(upright, 3, lanes);
        };
        let port = self.builder.function().body.inputs[index];
        let enough = self.repeat(port, 1, channels.div_ceil(rows))?;
        let rows = self.narrow(enough, 1, 0, channels)?;
        let zeros = self.zeros_like(rows)?;
        self.binary(OpKind::Add, zeros, upright)
    }
}
