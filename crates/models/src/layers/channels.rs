//! Takes channels out of an activation, with the length of its sequence left open.

use anekit_mil::{OpKind, Result, ValueId, args};

use super::{Layers, list};

impl Layers<'_> {
    pub fn channels(&mut self, x: ValueId, first: usize, count: usize) -> Result<ValueId> {
        let (begin, size) = (list([0, 0, first as i32]), list([-1, -1, count as i32]));
        self.op(OpKind::SliceBySize, args![x = x, begin = begin, size = size])
    }

    /// Every second run of `size` channels, from the run at `first` on.
    pub fn alternate_runs(&mut self, x: ValueId, size: usize, first: usize) -> Result<ValueId> {
        let starts = (first * size..self.builder.ty(x).width()).step_by(2 * size);
        let runs = starts.map(|start| self.channels(x, start, size)).collect::<Result<Vec<_>>>()?;
        self.op(OpKind::Concat, args![values = runs, axis = 2])
    }
}
