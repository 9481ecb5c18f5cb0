//! Rearranges operands into the order in which the tile loop reads them.

use super::PANEL;

/// A strip is cut into chunks of this depth, `[chunk][row][CHUNK]`: packing is then plain copying, and
/// the rows lie at offsets that the compiler knows.
pub const CHUNK: usize = 64;

/// A few packed rows of a left operand.
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    floats: &'a [f32],
    rows: usize,
    depth: usize,
}

impl<'a> Strip<'a> {
    pub fn length(rows: usize, depth: usize) -> usize {
        rows * depth.next_multiple_of(CHUNK)
    }

    pub fn new(packed: &'a [f32], rows: usize, depth: usize) -> Self {
        Self { floats: &packed[..Self::length(rows, depth)], rows, depth }
    }

    pub fn pack<'r>(
        packed: &'a mut [f32],
        rows: usize,
        depth: usize,
        source: impl Fn(usize) -> &'r [f32],
    ) -> Self {
        let target = packed.as_chunks_mut::<CHUNK>().0;
        for row in 0..rows {
            let (whole, rest) = source(row)[..depth].as_chunks::<CHUNK>();
            whole.iter().enumerate().for_each(|(chunk, floats)| target[chunk * rows + row] = *floats);
            if !rest.is_empty() {
                target[whole.len() * rows + row][..rest.len()].copy_from_slice(rest);
            }
        }
        Self::new(packed, rows, depth)
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn depth(&self) -> usize {
        self.depth
    }

    pub fn as_ptr(&self) -> *const f32 {
        self.floats.as_ptr()
    }
}

/// The elements in a packed right operand.
pub fn packed_length(depth: usize, columns: usize) -> usize {
    depth * columns.next_multiple_of(PANEL)
}

/// Fills the panel that starts at element `start` of the packed form of a `[columns, depth]` matrix.
pub fn pack_panel<T: Copy + Default>(matrix: &[T], start: usize, panel: &mut [T]) {
    let steps = panel.as_chunks_mut::<PANEL>().0;
    let depth = steps.len();
    let (columns, first) = (matrix.len() / depth, start / depth);
    let width = PANEL.min(columns - first);
    if width < PANEL {
        steps.fill([T::default(); PANEL]);
    }
    for (chunk, steps) in steps.chunks_mut(CHUNK).enumerate() {
        for column in 0..width {
            let source = &matrix[(first + column) * depth + chunk * CHUNK..];
            steps.iter_mut().zip(source).for_each(|(step, &element)| step[column] = element);
        }
    }
}
