//! Which input pixels each output pixel reads, in one form for convolutions, transposed convolutions and pooling.
//!
//! A transposed convolution of stride `s` is `s` ordinary ones along each axis, called its phases. Each gives every
//! `s`-th output from its own share of the taps.

use std::ops::Range;

use anekit_mil::ops::convolution::{Conv, Window};

#[derive(Clone, Copy)]
pub struct Tap {
    /// Its place in the kernel.
    pub index: usize,
    /// The input that it reads at position 0.
    pub offset: isize,
}

/// One phase along one axis. Its positions count from 0.
#[derive(Clone)]
pub struct Axis {
    pub positions: usize,
    /// The extent of the input, and the distance on it from one position to the next.
    pub input: usize,
    pub stride: usize,
    pub taps: Vec<Tap>,
    /// The positions at which no tap is padding.
    pub interior: Range<usize>,
    /// The extent of the result, the place in it of position 0, and the distance to the next.
    output: usize,
    first: usize,
    pub spacing: usize,
}

impl Axis {
    fn phases(window: &Window, is_transposed: bool) -> Vec<Self> {
        let reach = |index: usize| (index * window.dilation) as isize - window.pad_before as isize;
        if !is_transposed {
            let taps = (0..window.size).map(|index| Tap { index, offset: reach(index) }).collect();
            return vec![Self::new(window.input, window.stride, taps, window.output, 0, 1)];
        }
        let stride = window.stride as isize;
        let phase = |first: usize| {
            let taps = (0..window.size).filter_map(|index| {
                let distance = first as isize - reach(index);
                (distance % stride == 0).then_some(Tap { index, offset: distance / stride })
            });
            // The window is that of the adjoint, whose output is this op's input.
            Self::new(window.output, 1, taps.collect(), window.input, first, window.stride)
        };
        (0..window.stride.min(window.input)).map(phase).collect()
    }

    fn new(input: usize, stride: usize, taps: Vec<Tap>, output: usize, first: usize, spacing: usize) -> Self {
        let least = taps.iter().map(|tap| tap.offset).min().unwrap_or(0);
        let most = taps.iter().map(|tap| tap.offset).max().unwrap_or(0);
        let steps = |distance: isize| (distance.max(0) as usize).div_ceil(stride);
        let interior = steps(-least)..steps(input as isize - most);
        let positions = (output - first).div_ceil(spacing);
        Self { positions, input, stride, taps, interior, output, first, spacing }
    }

    /// The input under a tap at a position, unless it is padding.
    #[inline(always)]
    pub fn source(&self, position: usize, tap: Tap) -> Option<usize> {
        let source = (position * self.stride).wrapping_add_signed(tap.offset);
        (source < self.input).then_some(source)
    }
}

/// The output pixels of one phase along both axes, which count through `[item][row][column]`.
pub struct Grid {
    batch: usize,
    pub rows: Axis,
    pub columns: Axis,
}

#[derive(Clone, Copy, Default)]
pub struct Pixel {
    pub item: usize,
    pub row: usize,
    pub column: usize,
}

impl Grid {
    pub fn phases(conv: &Conv, is_transposed: bool) -> Vec<Self> {
        if conv.is_pointwise() && conv.height.pad_before + conv.width.pad_before == 0 {
            // Lines mean nothing then, and one long one has no ends to mind.
            let line = |length| Axis::new(length, 1, vec![Tap { index: 0, offset: 0 }], length, 0, 1);
            return vec![Self { batch: 1, rows: line(1), columns: line(conv.batch * conv.positions()) }];
        }
        let across = Axis::phases(&conv.width, is_transposed);
        let mut grids = Vec::new();
        for rows in Axis::phases(&conv.height, is_transposed) {
            let grid =
                |columns: &Axis| Self { batch: conv.batch, rows: rows.clone(), columns: columns.clone() };
            grids.extend(across.iter().map(grid));
        }
        grids
    }

    pub fn pixels(&self) -> usize {
        self.batch * self.rows.positions * self.columns.positions
    }

    pub fn pixel(&self, index: usize) -> Pixel {
        let line = index / self.columns.positions;
        Pixel {
            item: line / self.rows.positions,
            row: line % self.rows.positions,
            column: index % self.columns.positions,
        }
    }

    /// Moves on by `count` pixels, but not past the start of the next line.
    #[inline(always)]
    pub fn advance(&self, pixel: &mut Pixel, count: usize) {
        pixel.column += count;
        if pixel.column == self.columns.positions {
            pixel.column = 0;
            pixel.row += 1;
        }
        if pixel.row == self.rows.positions {
            pixel.row = 0;
            pixel.item += 1;
        }
    }

    /// A pixel's index in the whole result.
    #[inline(always)]
    pub fn place(&self, pixel: Pixel) -> usize {
        let row = pixel.item * self.rows.output + self.rows.first + pixel.row * self.rows.spacing;
        row * self.columns.output + self.columns.first + pixel.column * self.columns.spacing
    }

    /// The index in the input of the first pixel of the line under a tap, unless it is padding.
    #[inline(always)]
    pub fn source_line(&self, pixel: Pixel, down: Tap) -> Option<usize> {
        Some((pixel.item * self.rows.input + self.rows.source(pixel.row, down)?) * self.columns.input)
    }

    /// The index in the input of the pixel that a tap with no offsets would read.
    #[inline(always)]
    pub fn origin(&self, pixel: Pixel) -> usize {
        let row = pixel.item * self.rows.input + pixel.row * self.rows.stride;
        row * self.columns.input + pixel.column * self.columns.stride
    }

    #[inline(always)]
    pub fn is_interior(&self, pixel: Pixel) -> bool {
        self.rows.interior.contains(&pixel.row) && self.columns.interior.contains(&pixel.column)
    }
}
