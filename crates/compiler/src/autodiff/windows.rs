//! Sliding windows as slices and joins, one axis at a time. The engine has those, and has no op that unfolds.

use anekit_mil::ops::convolution::Window;
use anekit_mil::ops::{Call, layout, windows};
use anekit_mil::{OpKind, Result, ValueId, args, f16};

use super::Tape;

/// A window with more taps than this on one axis takes so many slices that the host does better.
const MOST_TAPS: usize = 16;

pub fn is_small(window: Window) -> bool {
    window.size <= MOST_TAPS
}

/// How many positions the windows cover, padding included.
fn covered(window: Window) -> usize {
    (window.output - 1) * window.stride + window.reach()
}

impl Tape {
    pub(super) fn join(&mut self, parts: Vec<ValueId>, axis: usize) -> Result<ValueId> {
        match parts[..] {
            [only] => Ok(only),
            _ => self.builder.op(OpKind::Concat, args![values = parts, axis = axis]),
        }
    }

    pub(super) fn permute(&mut self, x: ValueId, order: &[usize]) -> Result<ValueId> {
        self.builder.op(OpKind::Transpose, args![x = x, perm = order])
    }

    /// Adds a term to a sum that may have none yet.
    pub(super) fn add_to(&mut self, sum: Option<ValueId>, term: ValueId) -> Result<ValueId> {
        sum.map_or(Ok(term), |sum| self.binary(OpKind::Add, sum, term))
    }

    /// Puts `number` before and after an axis.
    fn margins(
        &mut self,
        x: ValueId,
        axis: usize,
        [before, after]: [usize; 2],
        number: f64,
    ) -> Result<ValueId> {
        let mut parts = vec![x];
        for (place, length) in [(1, after), (0, before)] {
            if length > 0 {
                let mut shape = self.shape(x);
                shape[axis] = length;
                parts.insert(place, self.filled(x, &shape, number));
            }
        }
        self.join(parts, axis)
    }

    /// Takes an element from each of the parts in turn, along an axis.
    fn interleave(&mut self, parts: &[ValueId], axis: usize) -> Result<ValueId> {
        let mut shape = self.shape(parts[0]);
        let mut apart = shape.clone();
        apart.insert(axis + 1, 1);
        if parts.len() == 1 {
            return Ok(parts[0]);
        }
        let parts = parts.iter().map(|&part| self.reshape(part, &apart)).collect::<Result<Vec<_>>>()?;
        shape[axis] *= parts.len();
        let joined = self.join(parts, axis + 1)?;
        self.reshape(joined, &shape)
    }

    /// For each tap of a window, what it sees at every position. The padding holds `fill`.
    pub(super) fn taps(
        &mut self,
        x: ValueId,
        axis: usize,
        window: Window,
        fill: f64,
    ) -> Result<Vec<ValueId>> {
        let after = covered(window).saturating_sub(window.pad_before + window.input);
        let padded = self.margins(x, axis, [window.pad_before, after], fill)?;
        let mut end = self.shape(padded);
        let mut begin = vec![0; end.len()];
        let mut stride = vec![1; end.len()];
        stride[axis] = window.stride;
        let mut taps = Vec::new();
        for tap in 0..window.size {
            begin[axis] = tap * window.dilation;
            end[axis] = begin[axis] + (window.output - 1) * window.stride + 1;
            let operands = args![x = padded, begin = &begin[..], end = &end[..], stride = &stride[..]];
            taps.push(self.builder.op(OpKind::SliceByIndex, operands)?);
        }
        Ok(taps)
    }

    /// The adjoint of [`taps`](Self::taps): adds each tap's elements to the places that it sees.
    pub(super) fn overlap(&mut self, taps: &[ValueId], axis: usize, window: Window) -> Result<ValueId> {
        // Taps that leave the same remainder by the stride land on the same places, a few positions apart.
        let length = covered(window).max(window.pad_before + window.input).div_ceil(window.stride);
        let mut phases = vec![None; window.stride];
        for (index, &tap) in taps.iter().enumerate() {
            let offset = index * window.dilation;
            let shift = offset / window.stride;
            let shifted = self.margins(tap, axis, [shift, length - shift - window.output], 0.0)?;
            let phase = &mut phases[offset % window.stride];
            *phase = Some(self.add_to(*phase, shifted)?);
        }
        let first = phases[0].expect("the first tap has no offset");
        // A constant of zeros would be stored with the weights.
        let zeros = self.with_number(OpKind::Mul, first, 0.0)?;
        let phases: Vec<_> = phases.into_iter().map(|phase| phase.unwrap_or(zeros)).collect();
        let whole = self.interleave(&phases, axis)?;
        self.narrow(whole, axis, window.pad_before, window.input)
    }

    /// Puts a slice's gradient back where the slice lay, among zeros.
    pub(super) fn unslice(&mut self, call: &Call, gradient: ValueId) -> Result<ValueId> {
        let spans = layout::spans(call)?;
        let mut spread = self.reshape(gradient, &spans.iter().map(|span| span.length).collect::<Vec<_>>())?;
        for (axis, (span, &extent)) in spans.iter().zip(&call.ty("x")?.shape).enumerate() {
            let mut start = span.start;
            let stride = span.step.unsigned_abs();
            if span.step < 0 && span.length > 1 {
                spread = self.builder.op(OpKind::Reverse, args![x = spread, axes = [axis]])?;
                start -= stride * (span.length - 1);
            }
            if stride > 1 && span.length > 1 {
                let mut parts = vec![self.with_number(OpKind::Mul, spread, 0.0)?; stride];
                parts[0] = spread;
                let apart = self.interleave(&parts, axis)?;
                spread = self.narrow(apart, axis, 0, (stride * span.length).min(extent - start))?;
            }
            let after = extent - start - self.shape(spread)[axis];
            spread = self.margins(spread, axis, [start, after], 0.0)?;
        }
        Ok(spread)
    }

    /// The gradient goes to the first of the largest elements of each window, as in PyTorch.
    pub(super) fn max_pool(&mut self, call: &Call, gradient: ValueId) -> Result<ValueId> {
        let geometry = windows::geometry(call)?;
        let height = geometry.height;
        let width = geometry.width;
        if !is_small(height) || !is_small(width) {
            return self.composite(OpKind::PoolGrad, call, gradient, Some(OpKind::MaxPool));
        }
        let planes = [geometry.batch, geometry.group_inputs];
        let x = self.reshape(call.id("x")?, &[planes, [height.input, width.input]].concat())?;
        let gradient = self.reshape(gradient, &[planes, [height.output, width.output]].concat())?;

        let columns = self.taps(x, 3, width, f16::MIN.into())?;
        let column_leaders = self.running_maxima(&columns)?;
        let rows = self.taps(column_leaders[width.size - 1], 2, height, f16::MIN.into())?;
        let row_leaders = self.running_maxima(&rows)?;

        let by_row = self.winners_shares(gradient, &rows, &row_leaders)?;
        let gradient = self.overlap(&by_row, 2, height)?;
        let by_column = self.winners_shares(gradient, &columns, &column_leaders)?;
        self.overlap(&by_column, 3, width)
    }

    fn running_maxima(&mut self, taps: &[ValueId]) -> Result<Vec<ValueId>> {
        let mut maxima = vec![taps[0]];
        for (index, &tap) in taps[1..].iter().enumerate() {
            maxima.push(self.binary(OpKind::Maximum, maxima[index], tap)?);
        }
        Ok(maxima)
    }

    /// Each tap's share of the gradient: all of it for the last tap that took the lead.
    fn winners_shares(
        &mut self,
        mut gradient: ValueId,
        taps: &[ValueId],
        maxima: &[ValueId],
    ) -> Result<Vec<ValueId>> {
        let mut shares = Vec::new();
        for (&tap, &earlier) in taps[1..].iter().zip(maxima).rev() {
            let lead = self.binary(OpKind::Sub, tap, earlier)?;
            let share = self.where_positive(lead, gradient)?;
            gradient = self.binary(OpKind::Sub, gradient, share)?;
            shares.push(share);
        }
        shares.push(gradient);
        shares.reverse();
        Ok(shares)
    }
}
