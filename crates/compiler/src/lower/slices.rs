//! Cuts, joins and margins of the engine's tensors, in the forms that have a witness.

use std::collections::HashSet;

use anekit_mil::{OpKind, Result, ValueId, args, ensure, f16, shape};

use super::Lowerer;
use super::layout::Folded;
use crate::rules::{SLICE_INPUT, SLICE_SATURATION};
use crate::witness::MOST_BRANCHES;

/// More slices than this are slow to compile and to run, and the host gathers faster.
pub const MOST_SLICES: usize = 64;

/// Indices at even steps: the first, the step and how many.
type Progression = (usize, isize, usize);

pub fn progressions(mut indices: &[usize]) -> Vec<Progression> {
    let mut found = Vec::new();
    while let Some(&first) = indices.first() {
        let steps = || indices.windows(2).map(|pair| pair[1] as isize - pair[0] as isize);
        let step = steps().next().unwrap_or(1);
        let length = 1 + steps().take_while(|&other| other == step).count();
        found.push((first, step, length));
        indices = &indices[length..];
    }
    found
}

impl Lowerer<'_, '_> {
    /// One slice. Past the start of the last axis it is wrong on some chips, where [`cut`](Self::cut) is not.
    pub(super) fn narrow(&mut self, x: ValueId, axis: usize, start: usize, length: usize) -> Result<ValueId> {
        if length == self.shape(x)[axis] {
            return Ok(x);
        }
        self.off_batch(x, axis, |this, x, axis| {
            let mut begin = [0; 4];
            let mut size = this.shape(x);
            begin[axis] = start;
            size[axis] = length;
            this.emit(OpKind::SliceBySize, args![x = x, begin = begin, size = size])
        })
    }

    /// As [`narrow`](Self::narrow), but right on every chip.
    pub(super) fn cut(&mut self, x: ValueId, axis: usize, start: usize, length: usize) -> Result<ValueId> {
        self.pick(x, axis, &(start..start + length).collect::<Vec<_>>())
    }

    /// The elements at `indices` along an axis of a tensor.
    pub(super) fn pick(&mut self, x: ValueId, axis: usize, indices: &[usize]) -> Result<ValueId> {
        let pieces = progressions(indices);
        ensure!(
            pieces.len() <= MOST_SLICES,
            "the engine has no gather, and this would take {} slices",
            pieces.len()
        );
        let has_offset =
            |&(first, step, length): &Progression| first as isize + step.min(0) * (length as isize - 1) > 0;
        if axis == 3 && pieces.iter().any(has_offset) && SLICE_SATURATION.applies_to(self.chip()) {
            self.repaired("R-SLICE-SAT", "it is transposed, so that the slice is not on the last axis");
            return self.exchanged(x, [2, 3], |this, x| this.pick(x, 2, indices));
        }
        let parts =
            pieces.into_iter().map(|piece| self.progression(x, axis, piece)).collect::<Result<Vec<_>>>()?;
        self.join(&parts, axis)
    }

    fn progression(
        &mut self,
        x: ValueId,
        axis: usize,
        (first, step, length): Progression,
    ) -> Result<ValueId> {
        let stride = step.unsigned_abs();
        match step {
            0 => {
                let one = self.narrow(x, axis, first, 1)?;
                self.repeat(one, axis, length)
            }
            1.. => self.strided(x, axis, first, stride, length),
            ..0 => {
                let forward = self.strided(x, axis, first - stride * (length - 1), stride, length)?;
                // Only the width has been seen reversed.
                self.exchanged(forward, [axis, 3], |this, x| {
                    this.emit(OpKind::Reverse, args![x = x, axes = [3]])
                })
            }
        }
    }

    /// `length` elements, `stride` apart. The engine's own strided slice has only been seen to take every second
    /// channel or column, from the first.
    pub(super) fn strided(
        &mut self,
        x: ValueId,
        axis: usize,
        first: usize,
        stride: usize,
        length: usize,
    ) -> Result<ValueId> {
        if stride == 1 || length == 1 {
            return self.narrow(x, axis, first, length);
        }
        let span = (stride * length).min(self.shape(x)[axis] - first);
        let x = self.narrow(x, axis, first, span)?;
        let is_doubted = self.builder.is_port(x) && SLICE_INPUT.applies_to(self.chip());
        if stride == 2 && matches!(axis, 1 | 3) && !is_doubted {
            let mut strides = [1; 4];
            strides[axis] = stride;
            let arguments = args![x = x, begin = [0; 4], end = self.shape(x), stride = strides];
            return self.emit(OpKind::SliceByIndex, arguments);
        }
        let whole = self.margins(x, axis, [0, stride * length - span], 0.0)?;
        self.by_periods(whole, axis, stride, |this, x, axis| this.narrow(x, axis, 0, 1))
    }

    /// Repeats each element along an axis.
    pub(super) fn stretch(&mut self, x: ValueId, axis: usize, times: usize) -> Result<ValueId> {
        self.by_periods(x, axis, 1, |this, x, axis| this.repeat(x, axis, times))
    }

    /// Calls `apply` with a view in which each `period` elements of an axis lie along an axis of their own, which it
    /// may shorten or lengthen.
    fn by_periods(
        &mut self,
        x: ValueId,
        axis: usize,
        period: usize,
        apply: impl FnOnce(&mut Self, ValueId, usize) -> Result<ValueId>,
    ) -> Result<ValueId> {
        // A short last axis would be nearly all padding.
        let along = if axis == 3 && self.shape(x)[2] > 1 { 2 } else { axis };
        self.exchanged(x, [along, axis], |this, x| {
            let mut shape = this.shape(x);
            let (before, extent, after) = shape::around(&shape, along);
            let (view, inner) = Folded::around([before * extent / period, period, after]);
            let y = this.reshape(x, view).and_then(|x| apply(this, x, inner))?;
            shape[along] = extent / period * this.shape(y)[inner];
            this.reshape(y, shape)
        })
    }

    pub(super) fn join(&mut self, parts: &[ValueId], axis: usize) -> Result<ValueId> {
        if let [only] = parts {
            return Ok(*only);
        }
        let constants = parts.iter().filter(|&&part| self.is_constant(part)).count();
        if parts.len() > 2 && (1..parts.len()).contains(&constants) {
            // A constant has only been seen beside one other part (R-CONCAT-CONST).
            let runs: Vec<_> =
                parts.chunk_by(|&one, &next| self.is_constant(one) == self.is_constant(next)).collect();
            let first = self.join(runs[0], axis)?;
            return runs[1..].iter().try_fold(first, |joined, run| {
                let run = self.join(run, axis)?;
                self.join(&[joined, run], axis)
            });
        }
        if parts.len() > MOST_BRANCHES {
            let groups = parts.chunks(MOST_BRANCHES).map(|group| self.join(group, axis));
            return groups.collect::<Result<Vec<_>>>().and_then(|groups| self.join(&groups, axis));
        }
        let parts = self.told_apart(parts)?;
        self.emit(OpKind::Concat, args![values = parts, axis = axis, interleave = false])
    }

    /// Copies each slice that starts where an earlier one does (R-CONCAT-SLICES).
    fn told_apart(&mut self, parts: &[ValueId]) -> Result<Vec<ValueId>> {
        let mut starts = HashSet::new();
        let mut distinct = Vec::new();
        for &part in parts {
            let slice = self.producer(part, &[OpKind::SliceBySize, OpKind::SliceByIndex]);
            let is_repeated = slice.is_some_and(|slice| !starts.insert([slice.arg("x"), slice.arg("begin")]));
            distinct.push(if is_repeated { self.copy(part)? } else { part });
        }
        Ok(distinct)
    }

    /// Joins copies, since the reports on `tile` disagree (R-TILE).
    pub(super) fn repeat(&mut self, x: ValueId, axis: usize, times: usize) -> Result<ValueId> {
        if times <= MOST_BRANCHES {
            return self.join(&vec![x; times], axis);
        }
        let block = self.repeat(x, axis, MOST_BRANCHES)?;
        let mut parts = vec![self.repeat(block, axis, times / MOST_BRANCHES)?];
        parts.extend(vec![x; times % MOST_BRANCHES]);
        self.join(&parts, axis)
    }

    /// Repeats each axis of one element until the tensor has the given shape.
    pub(super) fn repeated_to(&mut self, mut x: ValueId, shape: [usize; 4]) -> Result<ValueId> {
        for axis in (0..4).rev() {
            x = self.repeat(x, axis, shape[axis] / self.shape(x)[axis])?;
        }
        Ok(x)
    }

    /// Puts margins of one number before and after an axis of a tensor.
    pub(super) fn margins(
        &mut self,
        x: ValueId,
        axis: usize,
        [before, after]: [usize; 2],
        number: f64,
    ) -> Result<ValueId> {
        let mut parts = vec![x];
        for (place, margin) in [(1, after), (0, before)] {
            if margin > 0 {
                let mut shape = self.shape(x);
                shape[axis] = margin;
                parts.insert(place, self.filled(shape, number)?);
            }
        }
        self.join(&parts, axis)
    }

    /// Margins of zeros on the height or the width, for the input of a convolution. The engine's own op has the range
    /// of a sum (R-PAD-RANGE), which such an input is within.
    pub(super) fn pad_with_zeros(&mut self, x: ValueId, axis: usize, margins: [usize; 2]) -> Result<ValueId> {
        if margins == [0, 0] {
            return Ok(x);
        }
        let mut pad = [0; 8];
        pad[2 * axis..][..2].copy_from_slice(&margins);
        self.emit(OpKind::Pad, args![x = x, pad = pad, mode = "constant", constant_val = f16::ZERO])
    }
}
