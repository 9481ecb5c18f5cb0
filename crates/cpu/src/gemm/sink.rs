//! Where tiles go, and the elementwise work that is done on each while it is still in the nearest cache.

use std::borrow::Cow;
use std::ops::Range;

use super::{Isa, PANEL, Tile};
use crate::pointwise::{Activation, Binary};
use crate::threads::Disjoint;

pub enum Stage<'a> {
    Activate(Activation),
    /// With one number, with one for each column, or with one for each element.
    Combine(Binary, Cow<'a, [f32]>),
}

/// A row-major result.
pub struct Sink<'a> {
    isa: Isa,
    result: Disjoint<'a, f32>,
    width: usize,
    stages: &'a [Stage<'a>],
    /// Whether the result already holds a part of each sum.
    adds: bool,
}

impl<'a> Sink<'a> {
    pub fn new(isa: Isa, result: &'a mut [f32], width: usize, stages: &'a [Stage<'a>]) -> Self {
        Self { isa, result: Disjoint::new(result), width, stages, adds: false }
    }

    /// The sink for one slice of a product's depth. The slices must be stored one after another.
    pub fn for_slice(&self, is_first: bool, is_last: bool) -> Self {
        Self { stages: if is_last { self.stages } else { &[] }, adds: !is_first, ..*self }
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// Requests the memory that storing a tile will touch, so that it arrives while the tile is computed.
    #[inline(always)]
    pub fn prefetch(&self, rows: Range<usize>, column: usize) {
        let whole = self.stages.iter().filter_map(|stage| match stage {
            Stage::Combine(_, other) if other.len() > self.width => Some(other.as_ptr()),
            _ => None,
        });
        for start in whole.chain([self.result.as_ptr()]) {
            for row in rows.clone() {
                let line = start.wrapping_add(row * self.width + column);
                prefetch(line);
                prefetch(line.wrapping_add(PANEL / 2));
            }
        }
    }

    /// Finishes the first lines of `tile` and writes them to the given rows.
    ///
    /// # Safety
    /// No other thread may be storing these columns of these rows.
    pub unsafe fn store(&self, tile: &mut Tile, rows: &[usize], columns: Range<usize>) {
        let lines = &mut tile.0[..rows.len()];
        self.isa.vectorized(
            #[inline(always)]
            || {
                // SAFETY: the caller vouches for these parts.
                let part = |row: usize| unsafe {
                    self.result.part(row * self.width + columns.start..row * self.width + columns.end)
                };
                if self.adds {
                    for (line, &row) in lines.iter_mut().zip(rows) {
                        line.iter_mut().zip(&*part(row)).for_each(|(sum, earlier)| *sum += earlier);
                    }
                }
                let mut partners = Tile::new();
                for stage in self.stages {
                    match stage {
                        Stage::Activate(activation) => activation.apply(lines.as_flattened_mut()),
                        Stage::Combine(operation, other) if other.len() == 1 => {
                            operation.apply(lines.as_flattened_mut(), other)
                        }
                        Stage::Combine(operation, other) => {
                            let stride = if other.len() == self.width { 0 } else { self.width };
                            // One long loop is always vectorised. Line by line, that is down to luck.
                            let partners = &mut partners.0[..rows.len()];
                            for (partner, row) in partners.iter_mut().zip(rows) {
                                copy_line(&other[row * stride..][columns.clone()], partner);
                            }
                            operation.apply(lines.as_flattened_mut(), partners.as_flattened());
                        }
                    }
                }
                for (line, &row) in lines.iter().zip(rows) {
                    copy_line(line, part(row));
                }
            },
        );
    }
}

/// Copies as much as both have, which is nearly always a whole line.
#[inline(always)]
fn copy_line(source: &[f32], target: &mut [f32]) {
    match (source.first_chunk::<PANEL>(), target.first_chunk_mut()) {
        (Some(source), Some(target)) => *target = *source,
        _ => target.iter_mut().zip(source).for_each(|(target, source)| *target = *source),
    }
}

/// Apple's cores look far enough ahead by themselves.
#[inline(always)]
fn prefetch(_address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

impl Stage<'_> {
    /// Applies the stage to a whole row of a result.
    #[inline(always)]
    pub fn apply(&self, index: usize, row: &mut [f32]) {
        match self {
            Self::Activate(activation) => activation.apply(row),
            Self::Combine(operation, other) if other.len() <= row.len() => operation.apply(row, other),
            Self::Combine(operation, other) => operation.apply(row, &other[index * row.len()..][..row.len()]),
        }
    }
}
