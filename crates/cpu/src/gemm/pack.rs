//! Rearranges operands into the order in which the tile loop reads them.

use anekit_mil::Tensor;

use super::{PANEL, transpose};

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

/// Writes one row of a strip, from its start on.
pub struct StripWriter<'a> {
    chunks: &'a mut [[f32; CHUNK]],
    rows: usize,
    /// The chunk and the place in it that come next.
    chunk: usize,
    offset: usize,
}

impl<'a> StripWriter<'a> {
    #[inline(always)]
    pub fn new(packed: &'a mut [f32], rows: usize, row: usize) -> Self {
        Self { chunks: packed.as_chunks_mut().0, rows, chunk: row, offset: 0 }
    }

    #[inline(always)]
    pub fn push(&mut self, mut floats: &[f32]) {
        while !floats.is_empty() {
            if self.offset == 0
                && let Some((whole, rest)) = floats.split_first_chunk()
            {
                self.chunks[self.chunk] = *whole;
                floats = rest;
                self.chunk += self.rows;
                continue;
            }
            let part = self.advance(floats.len());
            part.copy_from_slice(&floats[..part.len()]);
            floats = &floats[part.len()..];
        }
    }

    #[inline(always)]
    pub fn push_zeros(&mut self, mut count: usize) {
        while count > 0 {
            let part = self.advance(count);
            part.fill(0.0);
            count -= part.len();
        }
    }

    /// The next floats, up to the end of their chunk.
    #[inline(always)]
    fn advance(&mut self, most: usize) -> &mut [f32] {
        let chunk = self.chunk;
        let part = self.offset..CHUNK.min(self.offset + most);
        self.offset = part.end % CHUNK;
        self.chunk += part.end / CHUNK * self.rows;
        &mut self.chunks[chunk][part]
    }
}

/// The elements in a packed right operand.
pub fn packed_length(depth: usize, columns: usize) -> usize {
    depth * columns.next_multiple_of(PANEL)
}

/// Fills a panel, in the matrix's own type, with some rows of a matrix whose rows are `depth` long.
pub fn pack_panel(matrix: &Tensor, depth: usize, rows: std::ops::Range<usize>, panel: &mut [u8]) {
    let dtype = matrix.dtype();
    let elements = rows.start * depth..rows.end * depth;
    if dtype.bits() >= 8 {
        let source = &matrix.bytes()[dtype.bytes(elements.start)..dtype.bytes(elements.end)];
        return match dtype.bits() {
            8 => transpose_rows::<u8>(source, panel, |word| word as u8),
            16 => transpose_rows::<u16>(source, panel, |word| word as u16),
            _ => transpose_rows::<u32>(source, panel, |word| word),
        };
    }
    let pairs = &matrix.bytes()[elements.start / 2..elements.end.div_ceil(2)];
    let codes: Vec<_> = pairs.iter().map(|pair| [pair & 15, pair >> 4]).collect();
    let mut steps = vec![[0; PANEL]; depth];
    let codes = &codes.as_flattened()[elements.start % 2..][..elements.len()];
    transpose_rows::<u8>(codes, steps.as_flattened_mut(), |word| word as u8);
    // This puts eight codes where `nibble_place` has them: the first four in low halves, and the others above them.
    for (target, codes) in panel.as_chunks_mut::<4>().0.iter_mut().zip(steps.as_flattened().as_chunks().0) {
        let eight = u64::from_le_bytes(*codes);
        *target = ((eight | eight >> 28) as u32).to_le_bytes();
    }
}

/// Transposes at most [`PANEL`] rows. Where it can, it moves whole words and then splits them.
fn transpose_rows<T: bytemuck::Pod>(source: &[u8], panel: &mut [u8], low_bits: impl Fn(u32) -> T) {
    let steps = bytemuck::cast_slice_mut::<u8, T>(panel).as_chunks_mut::<PANEL>().0;
    let depth = steps.len();
    let per_word = 4 / size_of::<T>();
    let rows = source.len() / size_of::<T>() / depth;
    let words =
        if depth.is_multiple_of(per_word) { bytemuck::try_cast_slice::<u8, f32>(source).ok() } else { None };
    let Some(words) = words else {
        steps.fill([T::zeroed(); PANEL]);
        for (column, row) in bytemuck::cast_slice::<u8, T>(source).chunks(depth).enumerate() {
            steps.iter_mut().zip(row).for_each(|(step, &element)| step[column] = element);
        }
        return;
    };
    let mut transposed = [[0f32; PANEL]; CHUNK];
    for (chunk, steps) in steps.chunks_mut(CHUNK * per_word).enumerate() {
        let block = [rows, steps.len() / per_word];
        transpose(&words[chunk * CHUNK..], depth / per_word, block, transposed.as_flattened_mut(), PANEL);
        for (steps, line) in steps.chunks_exact_mut(per_word).zip(&transposed) {
            for (part, step) in steps.iter_mut().enumerate() {
                let shift = 8 * size_of::<T>() * part;
                step.iter_mut().zip(line).for_each(|(code, word)| *code = low_bits(word.to_bits() >> shift));
            }
        }
    }
}
