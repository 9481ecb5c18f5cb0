//! Shares out the tiles of a product among threads and caches.

use std::ops::Range;

use super::{CHUNK, Machine, PANEL, Panels, Sink, Strip, StripWriter, Tile, packed_length, transpose};
use crate::buffers::Buffer;
use crate::threads::Disjoint;

/// A task's strips should stay in the second-level cache while it goes through the panels.
pub const STRIP_BYTES_PER_TASK: usize = 600 << 10;
/// A deeper product is summed in slices, or too few of its strips would fit there to repay reading a panel.
const DEEPEST_SLICE: usize = 1024;
/// A right operand of this size stays in that cache, so few rows are enough to repay reading it.
const CACHED_BYTES: usize = 256 << 10;
/// The rows in a task that packs its own: for such an operand, and for a larger one.
const OWN_ROWS_CACHED: usize = 24;
const OWN_ROWS_UNCACHED: usize = 96;
/// With fewer tasks, threads wait too long for the last one.
const TASKS_PER_THREAD: usize = 12;
/// The rows of a run-time right operand that one task packs, reading them from start to end.
const BAND: usize = 32;

/// The extents of a product.
#[derive(Clone, Copy)]
pub struct Sweep {
    pub strips: usize,
    /// The floats in a packed strip.
    pub strip_length: usize,
    pub panels: usize,
    pub right_bytes: usize,
}

/// A matrix whose rows start `stride` floats apart.
#[derive(Clone, Copy)]
pub struct MatrixView<'a> {
    pub floats: &'a [f32],
    pub rows: usize,
    pub columns: usize,
    pub stride: usize,
}

impl Machine {
    /// Packs a run-time right operand: `[columns, depth]` if `depth_last`, else `[depth, columns]`.
    pub fn pack(&self, floats: &[f32], depth: usize, depth_last: bool) -> Buffer {
        let other = floats.len() / depth;
        if depth_last {
            self.pack_transposed(MatrixView { floats, rows: other, columns: depth, stride: depth })
        } else {
            self.pack_upright(MatrixView { floats, rows: depth, columns: other, stride: other })
        }
    }

    /// Packs the transpose of a matrix as a right operand.
    pub fn pack_transposed(&self, matrix: MatrixView) -> Buffer {
        let depth = matrix.columns;
        let mut packed = self.take_panels(depth, matrix.rows);
        self.threads.for_chunks(&mut packed, depth * PANEL, |start, panel| {
            let first_row = start / depth;
            let block = [PANEL.min(matrix.rows - first_row), depth];
            transpose(&matrix.floats[first_row * matrix.stride..], matrix.stride, block, panel, PANEL);
        });
        packed
    }

    /// Packs a matrix as a right operand.
    pub fn pack_upright(&self, matrix: MatrixView) -> Buffer {
        let depth = matrix.rows;
        let mut packed = self.take_panels(depth, matrix.columns);
        let shared = Disjoint::new(&mut packed);
        self.threads.for_each(depth.div_ceil(BAND), |band| {
            for step in band * BAND..depth.min((band + 1) * BAND) {
                let part = |panel: usize, length| {
                    let start = (panel * depth + step) * PANEL;
                    // SAFETY: each task has its own steps of every panel.
                    unsafe { shared.part(start..start + length) }
                };
                let (whole, rest) =
                    matrix.floats[step * matrix.stride..][..matrix.columns].as_chunks::<PANEL>();
                for (panel, floats) in whole.iter().enumerate() {
                    part(panel, PANEL).copy_from_slice(floats);
                }
                if !rest.is_empty() {
                    part(whole.len(), rest.len()).copy_from_slice(rest);
                }
            }
        });
        packed
    }

    /// Room for a right operand. A last panel that the columns do not fill is zeros.
    fn take_panels(&self, depth: usize, columns: usize) -> Buffer {
        let mut packed = self.buffers.take(packed_length(depth, columns));
        packed[columns / PANEL * PANEL * depth..].fill(0.0);
        packed
    }

    /// Has `pack` fill each strip, and gives `work` each panel with each run of strips and their packed form.
    ///
    /// In a tall product each task packs its own strips, which never leave its cache. In a wide one all the
    /// strips are packed first, and tasks divide the panels so that each is read from memory once.
    pub fn sweep(
        &self,
        Sweep { strips, strip_length, panels, right_bytes }: Sweep,
        pack: &(dyn Fn(usize, &mut [f32]) + Sync),
        work: &PanelWork,
    ) {
        let fitting = (STRIP_BYTES_PER_TASK / (4 * strip_length)).max(1);
        let own_rows = if right_bytes > CACHED_BYTES { OWN_ROWS_UNCACHED } else { OWN_ROWS_CACHED };
        let own = fitting.min(own_rows / self.isa.rows());
        let enough = TASKS_PER_THREAD * self.threads.count();
        if strips / own >= enough {
            return self.threads.for_each(strips.div_ceil(own), |task| {
                let run = task * own..strips.min((task + 1) * own);
                let mut packed = self.buffers.take(own * strip_length);
                run.clone().zip(packed.chunks_mut(strip_length)).for_each(|(strip, part)| pack(strip, part));
                (0..panels).for_each(|panel| work(panel, run.clone(), &packed));
            });
        }
        let mut packed = self.buffers.take(strips * strip_length);
        self.threads.for_chunks(&mut packed, strip_length, |start, part| pack(start / strip_length, part));
        let blocks = strips.div_ceil(fitting).max((enough / 2).div_ceil(panels)).min(strips);
        self.threads.for_each(blocks * panels, |task| {
            let first = strips * (task / panels) / blocks;
            let end = strips * (task / panels + 1) / blocks;
            work(task % panels, first..end, &packed[first * strip_length..]);
        });
    }

    /// Multiplies `[rows, depth]` by `right`, into some columns of `sink`.
    ///
    /// `left` writes some steps of the row of an index. They start and end at a multiple of `unit`, or at `depth`.
    pub fn multiply(
        &self,
        left: impl Fn(usize, Range<usize>, &mut StripWriter) + Sync,
        unit: usize,
        right: Panels,
        [rows, depth]: [usize; 2],
        columns: Range<usize>,
        sink: &Sink,
    ) {
        // A single strip reads each panel once, however deep it is.
        let slices = if rows > self.isa.rows() { depth.div_ceil(DEEPEST_SLICE) } else { 1 };
        let length = depth.div_ceil(slices).next_multiple_of(unit);
        for first in (0..depth).step_by(length) {
            let steps = first..depth.min(first + length);
            self.multiply_steps(
                #[inline(always)]
                |row, writer| left(row, steps.clone(), writer),
                right,
                [rows, depth],
                steps.clone(),
                columns.clone(),
                &sink.for_slice(first == 0, steps.end == depth),
            );
        }
    }

    /// The same for some steps of the depth, which are all that `left` writes.
    fn multiply_steps(
        &self,
        left: impl Fn(usize, &mut StripWriter) + Sync,
        right: Panels,
        [rows, whole_depth]: [usize; 2],
        steps: Range<usize>,
        columns: Range<usize>,
        sink: &Sink,
    ) {
        let height = self.isa.strip_height(rows);
        let depth = steps.len();
        let rows_of = |strip: usize| strip * height..rows.min((strip + 1) * height);
        let sweep = Sweep {
            strips: rows.div_ceil(height),
            strip_length: Strip::length(height, depth),
            panels: columns.len().div_ceil(PANEL),
            right_bytes: right.dtype.bytes(depth * columns.len()),
        };
        let fixed_point = if rows == 1 { self.isa.fixed_point(right.dtype, depth) } else { None };
        let pack = |strip: usize, packed: &mut [f32]| {
            let rows = rows_of(strip);
            self.isa.vectorized(
                #[inline(always)]
                || {
                    for row in rows.clone() {
                        left(row, &mut StripWriter::new(packed, rows.len(), row - rows.start));
                    }
                },
            );
            if let Some(way) = fixed_point {
                (way.encode)(packed, depth);
            }
        };
        self.sweep(sweep, &pack, &|panel, strips, packed| {
            let mut right = right.steps(panel * whole_depth + steps.start, depth);
            let stored = right;
            let shares = strips.len();
            let mut tile = Tile::new();
            let mut widened = None;
            if self.isa.widens_first(right.dtype, strips.len() * height) {
                let floats = widened.insert(self.buffers.take(depth * PANEL));
                self.isa.widen(right, floats.as_chunks_mut().0);
                right = Panels::of_floats(floats);
            }
            let columns = columns.start + panel * PANEL..columns.end.min(columns.start + (panel + 1) * PANEL);
            for (share, (rows, packed)) in
                strips.map(rows_of).zip(packed.chunks(sweep.strip_length)).enumerate()
            {
                let upcoming = stored.upcoming(whole_depth, share, shares);
                let places: [usize; super::MAX_ROWS] = std::array::from_fn(|row| rows.start + row);
                sink.prefetch(rows.clone(), columns.start);
                match fixed_point {
                    Some(way) => (way.multiply)(packed, right.bytes, &mut tile.0[0]),
                    None => self.isa.tile(Strip::new(packed, rows.len(), depth), right, upcoming, &mut tile),
                }
                // SAFETY: a sweep visits each strip of each panel once.
                unsafe { sink.store(&mut tile, &places[..rows.len()], columns.clone()) };
            }
        });
    }

    /// Multiplies the rows of `left` by `right`, into all of `sink`.
    pub fn multiply_rows(&self, left: &[f32], depth: usize, right: Panels, sink: &Sink) {
        self.multiply(
            #[inline(always)]
            |row, steps, writer| writer.push(&left[row * depth..][steps]),
            CHUNK,
            right,
            [left.len() / depth, depth],
            0..sink.width(),
            sink,
        );
    }
}

/// Takes a panel, a run of strips, and their packed form.
type PanelWork<'a> = dyn Fn(usize, Range<usize>, &[f32]) + Sync + 'a;
