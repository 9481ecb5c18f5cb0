//! Where the elements of a tensor lie in a padded one.

use std::sync::Arc;

use anekit_mil::{Tensor, shape};

/// Where each index of an axis lies on the padded axis. The places rise, so an axis of the same extent has no padding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Line {
    pub places: Arc<[usize]>,
    pub extent: usize,
}

impl Line {
    pub fn new(places: impl IntoIterator<Item = usize>, extent: usize) -> Self {
        Self { places: places.into_iter().collect(), extent }
    }

    pub fn run(start: usize, length: usize, extent: usize) -> Self {
        Self::new(start..start + length, extent)
    }

    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn is_whole(&self) -> bool {
        self.len() == self.extent
    }

    pub fn is_padded_at_end(&self) -> bool {
        self.places.iter().copied().eq(0..self.len())
    }

    /// For each index of the padded axis, whether it is not padding.
    pub fn are_real(&self) -> Vec<bool> {
        let mut are_real = vec![false; self.extent];
        self.places.iter().for_each(|&place| are_real[place] = true);
        are_real
    }

    /// The line of several axes that are seen as one.
    pub fn merged(lines: &[Self]) -> Self {
        lines.iter().fold(Self::run(0, 1, 1), |outer, inner| {
            let places = outer
                .places
                .iter()
                .flat_map(|row| inner.places.iter().map(move |at| row * inner.extent + at));
            Self::new(places, outer.extent * inner.extent)
        })
    }
}

/// A line for each axis.
#[derive(Clone, Debug, PartialEq)]
pub struct Places(pub(super) Vec<Line>);

impl Places {
    /// Of a box of the shape `small`, which begins at `starts` in a tensor of the shape `large`.
    pub fn of_box(small: &[usize], large: &[usize], starts: &[usize]) -> Self {
        Self((0..small.len()).map(|axis| Line::run(starts[axis], small[axis], large[axis])).collect())
    }

    /// Whether these can be the places of a tensor of one shape in one of the other.
    pub(super) fn joins(&self, small: &[usize], large: &[usize]) -> bool {
        let is_sound = |line: &Line| {
            line.places.is_sorted_by(|one, next| one < next)
                && line.places.last().is_none_or(|&last| last < line.extent)
        };
        self.0.iter().map(Line::len).eq(small.iter().copied())
            && self.0.iter().map(|line| line.extent).eq(large.iter().copied())
            && self.0.iter().all(is_sound)
    }

    /// A tensor without its padding.
    pub fn take(&self, padded: &Tensor) -> Tensor {
        let mut tensor = padded.clone();
        for (axis, line) in self.0.iter().enumerate().filter(|(_, line)| !line.is_whole()) {
            let (before, extent, after) = shape::around(tensor.shape(), axis);
            let mut shape = tensor.shape().to_vec();
            shape[axis] = line.len();
            let rows =
                (0..before).flat_map(|outer| line.places.iter().map(move |place| outer * extent + place));
            tensor = tensor.take_runs(&shape, rows.map(|row| row * after), after);
        }
        tensor
    }
}
