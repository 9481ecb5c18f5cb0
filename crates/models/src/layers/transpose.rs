//! Transposes weight matrices straight from a mapped file, however its data is aligned.

use std::ops::Range;

use anekit_mil::Bytes;
use bytemuck::Pod;

/// The side of a square that stays in the first-level cache while it is turned.
const TILE: usize = 32;

/// Turns `columns` of a row-major matrix of `T`, `width` elements wide, into rows.
pub fn transpose<T: Pod + Send + Sync>(source: &[u8], width: usize, columns: Range<usize>) -> Bytes {
    let size = size_of::<T>();
    let height = source.len() / size / width;
    let mut target = vec![T::zeroed(); columns.len() * height];
    let mut tile = [[T::zeroed(); TILE]; TILE];
    for (band, left) in target.chunks_mut(TILE * height).zip(columns.step_by(TILE)) {
        let length = band.len() / height * size;
        for top in (0..height).step_by(TILE) {
            let rows = top..height.min(top + TILE);
            for (line, row) in tile.iter_mut().zip(rows.clone()) {
                bytemuck::cast_slice_mut(line)[..length]
                    .copy_from_slice(&source[(row * width + left) * size..][..length]);
            }
            for (turned, column) in band.chunks_exact_mut(height).zip(0..TILE) {
                turned[rows.clone()]
                    .iter_mut()
                    .zip(&tile)
                    .for_each(|(element, line)| *element = line[column]);
            }
        }
    }
    Bytes::from_elements(target)
}

#[cfg(test)]
mod tests {
    use anekit_mil::Tensor;

    #[test]
    fn agrees_with_the_plain_transpose_on_ragged_misaligned_parts() {
        let matrix = Tensor::new([70, 150], (0..70 * 150).collect::<Vec<i32>>());
        let shifted = [&[0], &matrix.bytes()[..]].concat();
        for columns in [0..150, 50..100, 149..150] {
            let expected = matrix.narrow(1, columns.start, columns.len()).transpose();
            assert_eq!(*super::transpose::<u32>(&shifted[1..], 150, columns), **expected.bytes());
        }
    }
}
