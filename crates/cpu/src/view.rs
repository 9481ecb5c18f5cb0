//! Reads a tensor through strides, as slices, transposes and broadcasts do, one row at a time.

use std::borrow::Cow;
use std::ops::Range;

use anekit_mil::shape;

/// Where each element of a result lies in its source. Axes are merged, so rows are as long as they can be.
pub struct View {
    /// The extents and strides of all the axes but the last two.
    outer: Vec<usize>,
    strides: Vec<isize>,
    height: usize,
    row_stride: isize,
    width: usize,
    /// The stride along a row.
    pub step: isize,
}

impl View {
    /// `axes` holds an extent and a stride for each axis of the result.
    pub fn new(axes: impl IntoIterator<Item = (usize, isize)>) -> Self {
        let (mut outer, mut strides) = merged_axes(axes);
        let (width, step) = outer.pop().zip(strides.pop()).unwrap_or((1, 1));
        let (height, row_stride) = outer.pop().zip(strides.pop()).unwrap_or((1, 0));
        Self { outer, strides, height, row_stride, width, step }
    }

    /// `width` elements in order, again and again.
    fn repeating(width: usize) -> Self {
        let step = isize::from(width > 1);
        let width = if width > 1 { width } else { usize::MAX };
        Self { outer: Vec::new(), strides: Vec::new(), height: usize::MAX, row_stride: 0, width, step }
    }

    /// Whether the result is one run of the source.
    pub fn is_contiguous(&self) -> bool {
        self.height == 1 && self.step == 1
    }

    /// Cuts `length` elements from `start` on at the ends of rows. `visit` gets each part, counted from `start`, and
    /// the source's offset for the first of it.
    #[inline(always)]
    pub fn for_runs(&self, start: usize, length: usize, mut visit: impl FnMut(Range<usize>, isize)) {
        let mut column = start % self.width;
        let mut row = start / self.width % self.height;
        let mut plane = start / self.width / self.height;
        let mut done = 0;
        while done < length {
            let origin = shape::offset(plane, &self.outer, &self.strides);
            while done < length && row < self.height {
                let end = done + (self.width - column).min(length - done);
                visit(done..end, origin + row as isize * self.row_stride + column as isize * self.step);
                done = end;
                column = 0;
                row += 1;
            }
            row = 0;
            plane += 1;
        }
    }
}

/// Extents and strides without the axes of one element, and merged where one axis runs on from another.
pub fn merged_axes(axes: impl IntoIterator<Item = (usize, isize)>) -> (Vec<usize>, Vec<isize>) {
    let mut extents: Vec<usize> = Vec::new();
    let mut strides: Vec<isize> = Vec::new();
    for (extent, stride) in axes.into_iter().filter(|&(extent, _)| extent > 1) {
        if let Some((outer_extent, outer_stride)) = extents.last_mut().zip(strides.last_mut())
            && *outer_stride == stride * extent as isize
        {
            *outer_extent *= extent;
            *outer_stride = stride;
        } else {
            extents.push(extent);
            strides.push(stride);
        }
    }
    (extents, strides)
}

/// A shorter pattern is written out several times, so that loops over it fill whole registers.
const SHORT_PERIOD: usize = 128;
const REPEATS: usize = 16;

/// A tensor that is broadcast to the shape of a result.
pub struct Operand<'a, T: Clone = f32> {
    elements: Cow<'a, [T]>,
    view: View,
    /// Present if the operand is its own elements in order, once or more: how many those are.
    period: Option<usize>,
}

impl<'a, T: Copy> Operand<'a, T> {
    pub fn new(elements: Cow<'a, [T]>, shape: &[usize], result: &[usize]) -> Self {
        let first = shape.iter().position(|&extent| extent > 1).unwrap_or(shape.len());
        if result.ends_with(&shape[first..]) {
            return Self::periodic(elements, result.iter().product());
        }
        let view = View::new(result.iter().copied().zip(shape::broadcast_strides(shape, result.len())));
        Self { elements, view, period: None }
    }

    /// Repeats `elements` to fill a result of `count`, as a bias does.
    pub fn periodic(mut elements: Cow<'a, [T]>, count: usize) -> Self {
        let period = elements.len();
        if (2..SHORT_PERIOD).contains(&period) && count >= 4 * REPEATS * period {
            elements = elements.repeat(REPEATS).into();
        }
        Self { view: View::repeating(elements.len()), elements, period: Some(period) }
    }

    /// The elements, if the operand is just those, once or more.
    #[inline(always)]
    pub fn pattern(&self) -> Option<&[T]> {
        self.period.map(|period| &self.elements[..period])
    }

    /// Gives `visit` each part of `target`, which starts at `start` in the result, with its partners: one for each
    /// element, or one for all.
    #[inline(always)]
    pub fn pair<U>(&self, start: usize, target: &mut [U], mut visit: impl FnMut(&mut [U], &[T])) {
        self.view.for_runs(
            start,
            target.len(),
            #[inline(always)]
            |part, offset| {
                let length = if self.view.step == 0 { 1 } else { part.len() };
                visit(&mut target[part], &self.elements[offset as usize..][..length]);
            },
        );
    }

    /// Fills `target` with the elements from `start` on.
    #[inline(always)]
    pub fn read(&self, start: usize, target: &mut [T]) {
        self.pair(
            start,
            target,
            #[inline(always)]
            |part, source| match *source {
                [only] => part.fill(only),
                _ => part.copy_from_slice(source),
            },
        );
    }
}
