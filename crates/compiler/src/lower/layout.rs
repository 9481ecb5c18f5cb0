//! The order in which a value's elements are stored, so that a transpose costs nothing until an op needs it.

use crate::rules::{MAX_CHANNELS, MAX_EXTENT};

/// The value's elements, counted in their own order, as digits that each step through the storage.
/// Neighbours that step together are merged, so equal orders are equal layouts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout(Vec<Digit>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Digit {
    extent: usize,
    stride: usize,
}

impl Layout {
    fn new(digits: impl IntoIterator<Item = Digit>) -> Self {
        let mut merged: Vec<Digit> = Vec::new();
        for digit in digits.into_iter().filter(|digit| digit.extent > 1) {
            match merged.last_mut() {
                Some(last) if last.stride == digit.stride * digit.extent => {
                    *last = Digit { extent: last.extent * digit.extent, ..digit }
                }
                _ => merged.push(digit),
            }
        }
        Self(merged)
    }

    pub fn plain(count: usize) -> Self {
        Self::new([Digit { extent: count, stride: 1 }])
    }

    /// A matrix that is stored transposed.
    pub fn channels(rows: usize, channels: usize) -> Self {
        Self::ordered(&[rows, channels], &[1, 0])
    }

    /// A value of `shape` whose axes are stored in `order`, outermost first.
    pub fn ordered(shape: &[usize], order: &[usize]) -> Self {
        let mut digits: Vec<_> = shape.iter().map(|&extent| Digit { extent, stride: 1 }).collect();
        let mut stride = 1;
        for &axis in order.iter().rev() {
            digits[axis].stride = stride;
            stride *= shape[axis];
        }
        Self::new(digits)
    }

    pub fn is_plain(&self) -> bool {
        self.0.len() <= 1
    }

    /// The rows of the matrix, if this is one stored transposed.
    pub fn rows(&self) -> Option<usize> {
        (self.0.len() == 2).then(|| self.0[0].extent)
    }

    /// The coarsest shape of the value in which its storage is a transpose, and the order of that shape's axes.
    pub fn as_transpose(&self) -> (Vec<usize>, Vec<usize>) {
        let mut order: Vec<_> = (0..self.0.len()).collect();
        order.sort_by_key(|&digit| std::cmp::Reverse(self.0[digit].stride));
        (self.0.iter().map(|digit| digit.extent).collect(), order)
    }

    /// The digits of each axis of `shape`, unless an axis ends inside a digit that it does not divide.
    fn by_axis(&self, shape: &[usize]) -> Option<Vec<Vec<Digit>>> {
        let mut rest: Vec<_> = self.0.iter().rev().copied().collect();
        let digits = |&(mut extent): &usize| {
            let mut digits = Vec::new();
            while extent > 1 {
                let mut digit = rest.pop()?;
                if digit.extent > extent && digit.extent.is_multiple_of(extent) {
                    let inner = Digit { extent: digit.extent / extent, ..digit };
                    digit = Digit { extent, stride: inner.extent * inner.stride };
                    rest.push(inner);
                }
                extent = extent.is_multiple_of(digit.extent).then(|| extent / digit.extent)?;
                digits.push(digit);
            }
            Some(digits)
        };
        shape.iter().map(digits).collect()
    }

    /// The layout of the transposed value in the same storage.
    pub fn transposed(&self, shape: &[usize], permutation: &[usize]) -> Option<Self> {
        let axes = self.by_axis(shape)?;
        Some(Self::new(permutation.iter().flat_map(|&axis| axes[axis].clone())))
    }

    /// The order in which the axes of `shape` are stored, if each is in one piece.
    pub fn order(&self, shape: &[usize]) -> Option<Vec<usize>> {
        let axes = self.by_axis(shape).filter(|axes| axes.iter().all(|digits| digits.len() <= 1))?;
        let mut order: Vec<_> = (0..shape.len()).filter(|&axis| shape[axis] > 1).collect();
        order.sort_by_key(|&axis| std::cmp::Reverse(axes[axis][0].stride));
        // An axis of one element could go anywhere. Before its successor, it keeps a plain value's axes in order.
        for axis in (0..shape.len()).rev().filter(|&axis| shape[axis] == 1) {
            let place = order.iter().position(|&other| other == axis + 1).unwrap_or(order.len());
            order.insert(place, axis);
        }
        Some(order)
    }
}

pub fn permuted<T: Copy>(items: &[T], order: &[usize]) -> Vec<T> {
    order.iter().map(|&place| items[place]).collect()
}

/// The permutation that undoes `order`.
pub fn inverse(order: &[usize]) -> Vec<usize> {
    let mut places: Vec<_> = (0..order.len()).collect();
    places.sort_by_key(|&place| order[place]);
    places
}

/// Whether every chip takes a tensor of this shape.
pub fn fits(shape: [usize; 4]) -> bool {
    shape[..2].iter().all(|&extent| extent <= MAX_CHANNELS)
        && shape[2..].iter().all(|&extent| extent <= MAX_EXTENT)
}

/// Two factors of an extent that is too long for one axis, the second as long as an axis may be.
pub fn factors(extent: usize) -> Option<[usize; 2]> {
    let inner = (2..=MAX_EXTENT).rev().find(|&inner| extent > MAX_EXTENT && extent.is_multiple_of(inner))?;
    Some([extent / inner, inner])
}

/// A shape of rank 4 for consecutive runs of elements, and the run that each of its axes belongs to.
pub struct Folded {
    pub shape: [usize; 4],
    pub runs: [Option<usize>; 4],
}

impl Folded {
    /// Splits long runs, but never `whole`, which gets an axis even if it has one element.
    /// Gives `None` for more than four runs. If nothing [`fits`], the rules have the last word.
    pub fn new(runs: &[usize], whole: Option<usize>) -> Option<Self> {
        let mut pieces: Vec<_> = runs
            .iter()
            .copied()
            .enumerate()
            .filter(|&(run, extent)| extent > 1 || Some(run) == whole)
            .collect();
        loop {
            let placements: &[&[usize]] = match pieces.len() {
                0 | 1 => &[&[3], &[1]],
                2 => &[&[1, 3], &[0, 1]],
                3 => &[&[1, 2, 3], &[0, 1, 3]],
                4 => &[&[0, 1, 2, 3]],
                _ => return None,
            };
            let place = |axes: &&[usize]| {
                let mut folded = Self { shape: [1; 4], runs: [None; 4] };
                for (&axis, &(run, extent)) in axes.iter().zip(&pieces) {
                    (folded.shape[axis], folded.runs[axis]) = (extent, Some(run));
                }
                folded
            };
            let usual = place(&placements[0]);
            if fits(usual.shape) {
                return Some(usual);
            }
            let mut divisible = pieces.iter().enumerate().rev().filter(|(_, (run, _))| Some(*run) != whole);
            match divisible.find_map(|(index, &(run, extent))| Some((index, run, factors(extent)?))) {
                Some((index, run, factors)) if pieces.len() < 4 => {
                    pieces.splice(index..=index, factors.map(|extent| (run, extent)));
                }
                _ => return placements.iter().map(place).find(|folded| fits(folded.shape)).or(Some(usual)),
            }
        }
    }

    /// A shape for three runs, and the axis that the middle one has to itself.
    pub fn around(runs: [usize; 3]) -> ([usize; 4], usize) {
        let Self { shape, runs } = Self::new(&runs, Some(1)).expect("there are three runs");
        (shape, runs.iter().position(|&run| run == Some(1)).expect("the whole run has an axis"))
    }

    /// Keeps a shape that a tensor has already, if none of its axes straddles two runs.
    pub fn within(shape: [usize; 4], runs: &[usize]) -> Option<Self> {
        let mut folded = Self { shape, runs: [None; 4] };
        let mut left = runs.to_vec();
        for axis in (0..4).filter(|&axis| shape[axis] > 1) {
            let run = left.iter().position(|&extent| extent > 1)?;
            left[run] = left[run].is_multiple_of(shape[axis]).then(|| left[run] / shape[axis])?;
            folded.runs[axis] = Some(run);
        }
        Some(folded)
    }
}

/// The nearest thing to `shape` that the engine takes.
pub fn engine_shape(shape: &[usize]) -> [usize; 4] {
    let padded = anekit_mil::shape::with_rank(shape, 4);
    let (leading, [planes, rows, columns]) = padded.split_last_chunk().expect("it has four axes or more");
    let near = [leading.iter().product(), *planes, *rows, *columns];
    let folded =
        |runs: &[usize]| Folded::new(runs, None).map(|folded| folded.shape).filter(|&shape| fits(shape));
    if fits(near) { near } else { folded(&near).or_else(|| folded(&[near.iter().product()])).unwrap_or(near) }
}

/// Merges neighbouring axes that have the same mark, and drops those of one element.
pub fn runs<T: PartialEq>(axes: impl IntoIterator<Item = (usize, T)>) -> (Vec<usize>, Vec<T>) {
    let mut extents = Vec::new();
    let mut marks = Vec::new();
    for (extent, mark) in axes.into_iter().filter(|(extent, _)| *extent > 1) {
        match extents.last_mut() {
            Some(last) if marks.last() == Some(&mark) => *last *= extent,
            _ => {
                extents.push(extent);
                marks.push(mark);
            }
        }
    }
    (extents, marks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splitting_heads_and_merging_them_again_moves_nothing() {
        let projected = Layout::channels(197, 768);
        let heads = projected.transposed(&[1, 197, 12, 64], &[0, 2, 1, 3]).unwrap();
        assert_eq!(heads, Layout::ordered(&[12, 197, 64], &[0, 2, 1]));
        assert_eq!(heads.transposed(&[1, 12, 197, 64], &[0, 2, 1, 3]), Some(projected));
    }

    #[test]
    fn axes_that_cut_across_the_storage_have_no_order() {
        assert_eq!(Layout::channels(2, 3).order(&[3, 2]), None);
        assert_eq!(Layout::channels(2, 3).order(&[6]), None);
        assert_eq!(Layout::plain(6).order(&[1, 3, 1, 2, 1]), Some(vec![0, 1, 2, 3, 4]));
    }

    #[test]
    fn long_runs_are_split_or_put_on_the_channels() {
        assert_eq!(Folded::new(&[3, 224 * 224], None).unwrap().shape, [1, 3, 4, 12544]);
        assert_eq!(Folded::new(&[3, 224 * 224], Some(1)).unwrap().shape, [3, 50176, 1, 1]);
    }
}
