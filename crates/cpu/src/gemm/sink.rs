//! Where tiles go, and the elementwise work that is done on each while it is still in the nearest cache.

use std::ops::Range;

use super::{Isa, PANEL, Tile};
use crate::stages::{self, Stage, copy_line};
use crate::threads::Disjoint;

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
            Stage::Combine(_, other) => {
                other.pattern().filter(|pattern| pattern.len() > self.width).map(<[f32]>::as_ptr)
            }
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
        // SAFETY: the caller vouches for these parts.
        let part = |row: usize| unsafe {
            self.result.part(row * self.width + columns.start..row * self.width + columns.end)
        };
        if self.adds {
            self.isa.vectorized(
                #[inline(always)]
                || {
                    for (line, &row) in lines.iter_mut().zip(rows) {
                        line.iter_mut().zip(&*part(row)).for_each(|(sum, earlier)| *sum += earlier);
                    }
                },
            );
        }
        stages::apply_to_tile(self.isa, self.stages, lines, rows, columns.clone(), self.width);
        self.isa.vectorized(
            #[inline(always)]
            || {
                for (line, &row) in lines.iter().zip(rows) {
                    copy_line(line, part(row));
                }
            },
        );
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
