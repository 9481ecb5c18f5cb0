//! Signals as rows: folding and unfolding them, clearing their tails, and cutting them into rows of other widths.

use anekit_mil::{OpKind, Result, Tensor, ValueId, shape};

use super::Folder;

/// The width of a row. A tail then wastes at most 6% of a long signal, and a kernel's usual reach adds about as much.
pub const ROW: usize = 1024;

/// A value with the two axes `[rows, ROW]` in the place of `axis`.
#[derive(Clone, Copy)]
pub struct Folded {
    pub rows: ValueId,
    pub axis: usize,
    pub length: usize,
    /// How many signals of that length lie end to end along the axis, each with its tail. A group norm joins its
    /// channels so.
    pub signals: usize,
}

impl Folded {
    /// The rows of one signal.
    pub fn count(self) -> usize {
        self.length.div_ceil(ROW)
    }

    /// The share of the rows that is no tail.
    pub fn fullness(self) -> f64 {
        self.length as f64 / (self.count() * ROW) as f64
    }

    /// Where other axes of the value are among those of its rows. Its own becomes two.
    pub fn axes(self, axes: &[usize]) -> Vec<usize> {
        let places =
            |&axis: &usize| axis + usize::from(axis > self.axis)..=axis + usize::from(axis >= self.axis);
        axes.iter().flat_map(places).collect()
    }
}

pub fn folded_shape(shape: &[usize], axis: usize, signals: usize) -> Vec<usize> {
    [&shape[..axis], &[signals * (shape[axis] / signals).div_ceil(ROW), ROW], &shape[axis + 1..]].concat()
}

/// Rows that may overlap: row `i` has the `width` positions from `start + i * step` on.
#[derive(Clone, Copy)]
pub struct Frames {
    pub start: isize,
    pub step: usize,
    pub width: usize,
    pub count: usize,
}

impl Frames {
    /// The rows of the signal of `length` positions from `start` on.
    pub fn from(start: isize, length: usize) -> Self {
        Self { start, step: ROW, width: ROW, count: length.div_ceil(ROW) }
    }
}

impl Folder<'_> {
    /// A value of the old body as rows along `axis`, perhaps of several signals.
    pub(super) fn rows(&mut self, value: ValueId, axis: usize) -> Result<Folded> {
        match self.folded.get(&value) {
            Some(&folded) if folded.axis == axis => Ok(folded),
            _ => self.refold(value, axis),
        }
    }

    /// A value of the old body as the rows of one signal.
    pub(super) fn signal(&mut self, value: ValueId, axis: usize) -> Result<Folded> {
        let folded = self.rows(value, axis)?;
        if folded.signals == 1 { Ok(folded) } else { self.refold(value, axis) }
    }

    fn refold(&mut self, value: ValueId, axis: usize) -> Result<Folded> {
        self.make_whole(value)?;
        let folded = self.fold(value, axis)?;
        self.folded.insert(value, folded);
        Ok(folded)
    }

    pub(super) fn fold(&mut self, whole: ValueId, axis: usize) -> Result<Folded> {
        let shape = self.editor.shape(whole);
        let padded = self.editor.window(whole, axis, 0, shape[axis].next_multiple_of(ROW))?;
        let rows = self.editor.reshape(padded, &folded_shape(&shape, axis, 1))?;
        self.cleared.insert(rows, rows);
        Ok(Folded { rows, axis, length: shape[axis], signals: 1 })
    }

    pub(super) fn unfold(&mut self, x: Folded) -> Result<ValueId> {
        let Folded { rows, axis, length, signals } = x;
        if signals == 1 {
            let padded = self.editor.regroup_axes(rows, axis, 2, &[x.count() * ROW])?;
            return self.editor.window(padded, axis, 0, length);
        }
        let padded = self.editor.regroup_axes(rows, axis, 2, &[signals, x.count() * ROW])?;
        let apart = self.editor.window(padded, axis + 1, 0, length)?;
        self.editor.regroup_axes(apart, axis, 2, &[signals * length])
    }

    /// Calls `apply` with the rows and with a mask for them, which is 0 in the tail and 1 elsewhere.
    pub(super) fn masked(
        &mut self,
        x: Folded,
        apply: impl FnOnce(&mut Self, ValueId, Tensor) -> Result<ValueId>,
    ) -> Result<Folded> {
        if x.length.is_multiple_of(ROW) {
            return Ok(x);
        }
        let ty = self.editor.ty(x.rows).clone();
        let mut extents = vec![1; ty.rank() - x.axis];
        extents[..2].copy_from_slice(&[x.count(), ROW]);
        let mask_type = ty.with_shape(extents);
        let mask = anekit_mil::derived::tensor(&format!("mask {mask_type} {}", x.length), &[], || {
            Tensor::from_numbers(
                mask_type.clone(),
                (0..x.count() * ROW).map(|place| f64::from(place < x.length)),
            )
        });
        let mut apart = x.rows;
        if x.signals > 1 {
            apart = self.editor.regroup_axes(apart, x.axis, 1, &[x.signals, x.count()])?;
        }
        let result = apply(self, apart, mask)?;
        Ok(Folded { rows: self.editor.reshape(result, &ty.shape)?, ..x })
    }

    /// The same floats with zeros in the tail.
    pub(super) fn clear(&mut self, x: Folded) -> Result<Folded> {
        if let Some(&rows) = self.cleared.get(&x.rows) {
            return Ok(Folded { rows, ..x });
        }
        let cleared = self.masked(x, |this, rows, mask| {
            let mask = this.editor.tensor(mask);
            this.editor.binary(OpKind::Mul, rows, mask)
        })?;
        self.cleared.extend([(x.rows, cleared.rows), (cleared.rows, cleared.rows)]);
        Ok(cleared)
    }

    /// The same floats with ones in the tail.
    pub(super) fn with_ones(&mut self, x: Folded) -> Result<Folded> {
        let cleared = self.clear(x)?;
        self.masked(cleared, |this, rows, mask| {
            let opposite = mask.to_f64().into_iter().map(|kept| 1.0 - kept);
            let opposite = this.editor.tensor(Tensor::from_numbers(mask.ty().clone(), opposite));
            this.editor.binary(OpKind::Add, rows, opposite)
        })
    }

    /// The same positions in `count` rows of another `width`, with zeros for any that are lacking.
    pub(super) fn with_width(
        &mut self,
        rows: ValueId,
        axis: usize,
        width: usize,
        count: usize,
    ) -> Result<ValueId> {
        let present = self.editor.ty(rows).shape[axis + 1];
        let common = (1..).map(|times| times * present).find(|total| total.is_multiple_of(width));
        let total = (count * width).next_multiple_of(common.expect("the product is a common multiple"));
        let enough = self.editor.window(rows, axis, 0, total / present)?;
        let regrouped = self.editor.regroup_axes(enough, axis, 2, &[total / width, width])?;
        self.editor.window(regrouped, axis, 0, count)
    }

    /// Frames of one signal. They hold zeros before it, and its tail and then zeros after it.
    pub(super) fn frames(&mut self, x: Folded, frames: Frames) -> Result<ValueId> {
        let Frames { start, step, width, count } = frames;
        shape::checked_count(&[count, width])?;
        let rows = self.with_width(x.rows, x.axis, step, x.length.div_ceil(step))?;
        // The frames' first columns come from one run of rows, their next from the run one row down, and so on.
        let mut parts = Vec::new();
        let mut done = 0;
        while done < width {
            let position = start + done as isize;
            let column = position.rem_euclid(step as isize);
            let length = (width - done).min(step - column as usize);
            let columns = self.editor.window(rows, x.axis + 1, column, length)?;
            parts.push(self.editor.window(columns, x.axis, position.div_euclid(step as isize), count)?);
            done += length;
        }
        self.editor.join(parts, x.axis + 1)
    }

    /// The `length` positions of one signal from `start` on.
    pub(super) fn part(&mut self, x: Folded, start: isize, length: usize) -> Result<Folded> {
        Ok(Folded { rows: self.frames(x, Frames::from(start, length))?, length, ..x })
    }

    /// One signal of floats after another.
    pub(super) fn append(&mut self, first: Folded, second: Folded) -> Result<Folded> {
        let axis = first.axis;
        let length = first.length + second.length;
        let offset = first.length % ROW;
        let second = self.part(second, -(offset as isize), offset + second.length)?;
        if offset == 0 {
            return Ok(Folded {
                rows: self.editor.join(vec![first.rows, second.rows], axis)?,
                length,
                ..first
            });
        }
        // The second starts in the tail of the first.
        let whole_rows = first.count() - 1;
        let last = self.editor.window(first.rows, axis, whole_rows as isize, 1)?;
        let last = self.clear(Folded { rows: last, length: offset, ..first })?;
        let next = self.editor.window(second.rows, axis, 0, 1)?;
        let mut parts = vec![self.editor.binary(OpKind::Add, last.rows, next)?];
        if whole_rows > 0 {
            parts.insert(0, self.editor.window(first.rows, axis, 0, whole_rows)?);
        }
        if second.count() > 1 {
            parts.push(self.editor.window(second.rows, axis, 1, second.count() - 1)?);
        }
        Ok(Folded { rows: self.editor.join(parts, axis)?, length, ..first })
    }
}
