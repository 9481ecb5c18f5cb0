//! Reshapes, transposes, slices, joins and padding of folded values.

use anekit_mil::ops::movement::{Pad, PadMode};
use anekit_mil::ops::{Call, layout};
use anekit_mil::{OpKind, Result, args, shape};

use super::Folder;
use super::rows::{Folded, Frames, ROW};
use crate::rules::MAX_EXTENT;

impl Folder<'_> {
    /// The rows serve any shape in which each signal stays within one axis.
    pub(super) fn reshape(&mut self, call: &Call) -> Result<bool> {
        let source = call.id("x")?;
        let Some(&x) = self.folded.get(&source).filter(|x| x.length > MAX_EXTENT) else { return Ok(false) };
        let (.., after) = shape::around(&call.ty("x")?.shape, x.axis);
        let result = &call.result_type().shape;
        let holds_signals =
            |&axis: &usize| shape::around(result, axis).2 == after && result[axis].is_multiple_of(x.length);
        let Some(axis) = (0..result.len()).find(holds_signals) else { return Ok(false) };
        self.define(call, x.rows, axis, result[axis] / x.length)
    }

    pub(super) fn transpose(&mut self, call: &Call) -> Result<bool> {
        let Some(x) = self.across(call, "x", &[])? else { return Ok(false) };
        let order = layout::permutation(call)?;
        let rows = self.editor.like(call.op, args![x = x.rows, perm = &x.axes(&order)[..]])?;
        let axis = order.iter().position(|&axis| axis == x.axis).expect("a permutation has every axis");
        self.define(call, rows, axis, x.signals)
    }

    pub(super) fn slice(&mut self, call: &Call) -> Result<bool> {
        let source = call.id("x")?;
        let Some(axis) = self.long_axis(source) else { return Ok(false) };
        let spans = layout::spans(call)?;
        let span = spans[axis];
        let step = span.step.unsigned_abs();
        if span.squeezed || spans.iter().any(|span| span.step < 0) || step * ROW > MAX_EXTENT {
            return Ok(false);
        }
        let x = self.signal(source, axis)?;
        let frames =
            Frames { step: step * ROW, width: step * ROW, ..Frames::from(span.start as isize, span.length) };
        let mut rows = self.frames(x, frames)?;
        for (other, span) in spans.iter().enumerate() {
            let place = other + usize::from(other >= axis);
            let (start, length) = if other == axis { (0, ROW) } else { (span.start, span.length) };
            let mut end = self.editor.shape(rows);
            if length < end[place] {
                let mut begin = vec![0; end.len()];
                let mut stride = vec![1; end.len()];
                begin[place] = start;
                stride[place] = span.step.unsigned_abs();
                end[place] = start + (length - 1) * stride[place] + 1;
                let args = args![x = rows, begin = &begin[..], end = &end[..], stride = &stride[..]];
                rows = self.editor.op(OpKind::SliceByIndex, args)?;
            }
        }
        self.define(call, rows, axis - spans[..axis].iter().filter(|span| span.squeezed).count(), 1)
    }

    pub(super) fn concat(&mut self, call: &Call) -> Result<bool> {
        let values = call.op.list("values");
        let axis = values.iter().chain(&call.op.results).find_map(|&value| self.long_axis(value));
        let Some(axis) = axis.filter(|_| call.float("values").is_ok_and(|ty| ty.rank() > 0)) else {
            return Ok(false);
        };
        if call.flag("interleave")? {
            return Ok(false);
        }
        let parts = values.iter().map(|&part| self.signal(part, axis)).collect::<Result<Vec<_>>>()?;
        let along = layout::concat_axis(call)?;
        let rows = if along == axis {
            parts[1..].iter().try_fold(parts[0], |joined, &part| self.append(joined, part))?.rows
        } else {
            self.editor.join(parts.iter().map(|part| part.rows).collect(), parts[0].axes(&[along])[0])?
        };
        self.define(call, rows, axis, 1)
    }

    pub(super) fn pad(&mut self, call: &Call) -> Result<bool> {
        let source = call.id("x")?;
        let Some(axis) = self.long_axis(source).or(self.long_axis(call.op.results[0])) else {
            return Ok(false);
        };
        let pad = Pad::of(call)?;
        let [before, after] = pad.margins[axis];
        let is_along_signal =
            pad.margins.iter().enumerate().all(|(other, margins)| other == axis || *margins == [0, 0]);
        let fits = pad.mode == PadMode::Constant
            || 2 * before.max(after) < MAX_EXTENT.min(2 * call.ty("x")?.shape[axis]);
        if !is_along_signal || !fits || call.float("x").is_err() {
            return Ok(false);
        }
        let x = self.signal(source, axis)?;
        if pad.mode == PadMode::Constant && pad.value == 0.0 {
            let x = if after > 0 { self.clear(x)? } else { x };
            let padded = self.part(x, -(before as isize), before + x.length + after)?;
            return self.define(call, padded.rows, axis, 1);
        }
        let mut padded = x;
        if before > 0 {
            let margin = self.margin(call, &pad, x, [before, 0])?;
            padded = self.append(margin, padded)?;
        }
        if after > 0 {
            let margin = self.margin(call, &pad, x, [0, after])?;
            padded = self.append(padded, margin)?;
        }
        self.define(call, padded.rows, axis, 1)
    }

    /// What padding puts at one end of a signal. The op itself makes it, from a short piece of that end.
    fn margin(&mut self, call: &Call, pad: &Pad, x: Folded, [before, after]: [usize; 2]) -> Result<Folded> {
        let size = before + after;
        if pad.mode == PadMode::Constant {
            let margin = self.editor.filled(call.id("x")?, x.axis, size, pad.value);
            return self.fold(margin, x.axis);
        }
        let piece = self.part(x, if after > 0 { (x.length - size - 1) as isize } else { 0 }, size + 1)?;
        let piece = self.unfold(piece)?;
        let mut margins = pad.margins[x.axis..].to_vec();
        margins[0] = [before, after];
        let padded = self.editor.like(call.op, args![x = piece, pad = margins.as_flattened()])?;
        let margin =
            self.editor.window(padded, x.axis, if after > 0 { size as isize + 1 } else { 0 }, size)?;
        self.fold(margin, x.axis)
    }
}
