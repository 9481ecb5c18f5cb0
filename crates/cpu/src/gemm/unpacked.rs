//! Products with a large right operand that is used once, as a trained weight is.
//!
//! Packing all of it first would wait for memory while nothing is multiplied, and then read the copy back. So each task
//! packs its own panel, whose source was requested while the last one was being multiplied.

use std::ops::Range;

use super::{Line, MAX_ROWS, Machine, PANEL, Panels, Sink, Strip, StripWriter, Tile, Upcoming, transpose};

/// A smaller operand is in a cache, and so is its packed copy.
const LEAST_BYTES: usize = 1 << 20;
/// With more rows, packing is a small part of the work, and the strips would not stay in a cache.
const MOST_ROWS: usize = 512;
/// A panel and the source of the next must both fit the second-level cache.
const DEEPEST_SLICE: usize = 2048;
/// Rows that lie far apart can use only some of that cache's sets.
const DEEPEST_UPRIGHT_SLICE: usize = 768;

#[derive(Clone, Copy)]
pub struct Unpacked<'a> {
    /// `[columns, depth]` if `depth_last`, and otherwise `[depth, columns]`.
    pub floats: &'a [f32],
    pub depth: usize,
    pub depth_last: bool,
}

impl Unpacked<'_> {
    fn width(&self) -> usize {
        self.floats.len() / self.depth
    }

    /// Fills `target` with some steps of a panel's columns.
    #[inline(always)]
    fn pack(&self, columns: Range<usize>, steps: Range<usize>, target: &mut [Line]) {
        if columns.len() < PANEL {
            target.fill([0.0; PANEL]);
        }
        if self.depth_last {
            let source = &self.floats[columns.start * self.depth + steps.start..];
            return transpose(
                source,
                self.depth,
                [columns.len(), steps.len()],
                target.as_flattened_mut(),
                PANEL,
            );
        }
        for (step, line) in steps.zip(target) {
            let source = &self.floats[step * self.width()..][columns.clone()];
            match source.first_chunk() {
                Some(whole) => *line = *whole,
                None => line[..source.len()].copy_from_slice(source),
            }
        }
    }

    /// What one of a panel's `strips` tiles is to request of the panel that starts at `column`.
    fn upcoming(&self, column: usize, steps: Range<usize>, strip: usize, strips: usize) -> Upcoming {
        let at = |float: usize| self.floats.as_ptr().wrapping_add(float);
        if self.depth_last {
            let share = PANEL * self.depth / strips;
            return Upcoming::new(at(column * self.depth + strip * share), (4 * share).div_ceil(steps.len()));
        }
        // Each step lies in two or three cache lines, and a tile requests one line of every step.
        let lines = [0, PANEL / 2, PANEL - 1];
        match (0..lines.len()).find(|line| line * strips / lines.len() == strip) {
            Some(line) => {
                Upcoming::new(at(steps.start * self.width() + column + lines[line]), 4 * self.width())
            }
            None => Upcoming::NONE,
        }
    }
}

impl Machine {
    /// Multiplies the rows of `left` by a run-time operand, into all of `sink`.
    pub fn multiply_unpacked(&self, left: &[f32], right: Unpacked, sink: &Sink) {
        let Unpacked { floats, depth, depth_last } = right;
        let rows = left.len() / depth;
        // Hardware sees a row coming, but not a column.
        let arrives_in_time = if depth_last {
            depth <= DEEPEST_SLICE
        } else {
            self.isa.strip_height(rows) >= Upcoming::LEAST_ROWS
        };
        if size_of_val(floats) < LEAST_BYTES || rows > MOST_ROWS || !arrives_in_time {
            let packed = self.pack(floats, depth, depth_last);
            return self.multiply_rows(left, depth, Panels::of_floats(&packed), sink);
        }
        let slices = depth.div_ceil(if depth_last { DEEPEST_SLICE } else { DEEPEST_UPRIGHT_SLICE });
        let length = depth.div_ceil(slices);
        for first in (0..depth).step_by(length) {
            let steps = first..depth.min(first + length);
            self.multiply_slice(left, right, steps.clone(), &sink.for_slice(first == 0, steps.end == depth));
        }
    }

    fn multiply_slice(&self, left: &[f32], right: Unpacked, steps: Range<usize>, sink: &Sink) {
        let rows = left.len() / right.depth;
        let height = self.isa.strip_height(rows);
        let strips = rows.div_ceil(height);
        let rows_of = |strip: usize| strip * height..rows.min((strip + 1) * height);
        let strip_length = Strip::length(height, steps.len());
        let mut packed = self.buffers.take(strips * strip_length);
        self.threads.for_chunks(&mut packed, strip_length, |start, packed| {
            let rows = rows_of(start / strip_length);
            self.isa.vectorized(
                #[inline(always)]
                || {
                    for row in rows.clone() {
                        let floats = &left[row * right.depth..][steps.clone()];
                        StripWriter::new(packed, rows.len(), row - rows.start).push(floats);
                    }
                },
            );
        });
        self.threads.for_each(right.width().div_ceil(PANEL), |panel| {
            let columns = panel * PANEL..right.width().min((panel + 1) * PANEL);
            let mut lines = self.buffers.take(steps.len() * PANEL);
            self.isa.vectorized(
                #[inline(always)]
                || right.pack(columns.clone(), steps.clone(), lines.as_chunks_mut().0),
            );
            let mut tile = Tile::new();
            for (strip, packed) in packed.chunks(strip_length).enumerate() {
                let rows = rows_of(strip);
                let places: [usize; MAX_ROWS] = std::array::from_fn(|row| rows.start + row);
                let upcoming = right.upcoming(columns.end, steps.clone(), strip, strips);
                sink.prefetch(rows.clone(), columns.start);
                let strip = Strip::new(packed, rows.len(), steps.len());
                self.isa.tile(strip, Panels::of_floats(&lines), upcoming, &mut tile);
                // SAFETY: each task has its own columns.
                unsafe { sink.store(&mut tile, &places[..rows.len()], columns.clone()) };
            }
        });
    }
}
