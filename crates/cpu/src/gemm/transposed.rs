//! Products whose left operand lies the other way round, as in a weight's gradient.

use std::ops::Range;

use super::{CHUNK, MAX_ROWS, Machine, PANEL, Panels, Sink, Strip, Tile, Upcoming, transpose};

/// The rows that a task takes. They are whole strips on any instruction set, and whole cache lines of the operand.
const BLOCK: usize = 96;
/// Beyond this, a block's strips would not stay in the second-level cache beside the right operand.
const DEEPEST: usize = 1024;
const CACHE_LINE_FLOATS: usize = 16;

impl Machine {
    /// Whether there are blocks enough to keep the threads evenly busy.
    pub fn suits_transposed(&self, rows: usize, depth: usize) -> bool {
        depth <= DEEPEST && rows >= 4 * BLOCK * self.threads.count()
    }

    /// Multiplies the transpose of `left`, which is `[depth, rows]`, by `right`. Each task turns its own rows into
    /// strips, so no transposed copy passes through memory.
    pub fn multiply_transposed(&self, left: &[f32], depth: usize, right: Panels, sink: &Sink) {
        let rows = left.len() / depth;
        let row_bytes = rows * size_of::<f32>();
        let height = self.isa.rows();
        let strip_length = Strip::length(height, depth);
        self.threads.for_each(rows.div_ceil(BLOCK), |block| {
            let own = block * BLOCK..rows.min((block + 1) * BLOCK);
            let strips = own.len().div_ceil(height);
            let rows_of =
                |strip: usize| own.start + strip * height..own.end.min(own.start + (strip + 1) * height);
            let mut packed = self.buffers.take(strips * strip_length);
            pack_strips(left, rows, own.clone(), height, &mut packed);
            let mut tile = Tile::new();
            for first in (0..sink.width()).step_by(PANEL) {
                let panel = right.steps(first / PANEL * depth, depth);
                let columns = first..sink.width().min(first + PANEL);
                for (strip, packed) in packed.chunks(strip_length).enumerate() {
                    let rows = rows_of(strip);
                    let places: [usize; MAX_ROWS] = std::array::from_fn(|row| rows.start + row);
                    sink.prefetch(rows.clone(), first);
                    // A panel's first tile requests one cache line of each step of the next block.
                    let line = first / PANEL * CACHE_LINE_FLOATS;
                    let upcoming = if strip == 0 && line < BLOCK {
                        Upcoming::new(left.as_ptr().wrapping_add(own.end + line), row_bytes)
                    } else {
                        panel.upcoming(depth, strip, strips)
                    };
                    self.isa.tile(Strip::new(packed, rows.len(), depth), panel, upcoming, &mut tile);
                    // SAFETY: each task has its own rows.
                    unsafe { sink.store(&mut tile, &places[..rows.len()], columns.clone()) };
                }
            }
        });
    }
}

/// Packs some columns of a matrix whose rows are `width` long, as strips of `height` rows.
fn pack_strips(matrix: &[f32], width: usize, columns: Range<usize>, height: usize, packed: &mut [f32]) {
    let depth = matrix.len() / width;
    let mut turned = [0.0; BLOCK * CHUNK];
    for step in (0..depth).step_by(CHUNK) {
        let block = [CHUNK.min(depth - step), columns.len()];
        transpose(&matrix[step * width + columns.start..], width, block, &mut turned, CHUNK);
        let strips = packed.chunks_mut(Strip::length(height, depth));
        for (strip, chunk) in strips.zip(turned[..columns.len() * CHUNK].chunks(height * CHUNK)) {
            strip[step / CHUNK * chunk.len()..][..chunk.len()].copy_from_slice(chunk);
        }
    }
}
