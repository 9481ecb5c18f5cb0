//! The one copy loop behind slices, transposes and broadcasts.

use crate::shape;

/// The side of the squares in which a transpose is copied, so that both ends stay in cache.
const BLOCK: usize = 16;

/// The elements at `start` plus index times `strides`, for each index of `shape` in row-major order.
pub fn gather<T: bytemuck::Pod>(source: &[T], shape: &[usize], start: usize, strides: &[isize]) -> Vec<T> {
    let count = shape.iter().product();
    let mut target = vec![T::zeroed(); count];
    let (mut outer, mut strides): (Vec<usize>, Vec<isize>) =
        shape.iter().zip(strides).filter(|(extent, _)| **extent != 1).unzip();
    let mut innermost = || outer.pop().zip(strides.pop()).unwrap_or((1, 1));
    let (width, step) = innermost();
    let (height, row_step) = innermost();
    for (index, plane) in target.chunks_exact_mut((height * width).max(1)).enumerate() {
        let first = start as isize + shape::offset(index, &outer, &strides);
        let at =
            |row: usize, column: usize| (first + row as isize * row_step + column as isize * step) as usize;
        if step == 1 {
            plane
                .chunks_exact_mut(width)
                .enumerate()
                .for_each(|(row, target)| target.copy_from_slice(&source[at(row, 0)..][..width]));
            continue;
        }
        for top in (0..height).step_by(BLOCK) {
            for left in (0..width).step_by(BLOCK) {
                if row_step == 1 && top + BLOCK <= height && left + BLOCK <= width {
                    let columns: [&[T; BLOCK]; BLOCK] = std::array::from_fn(|column| {
                        source[at(top, left + column)..].first_chunk().expect("in bounds")
                    });
                    for row in 0..BLOCK {
                        plane[(top + row) * width + left..][..BLOCK]
                            .copy_from_slice(&columns.map(|column| column[row]));
                    }
                    continue;
                }
                for row in top..height.min(top + BLOCK) {
                    (left..width.min(left + BLOCK))
                        .for_each(|column| plane[row * width + column] = source[at(row, column)]);
                }
            }
        }
    }
    target
}

#[cfg(test)]
mod tests {
    use rand::seq::SliceRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn agrees_with_indexing_each_element() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        for _ in 0..200 {
            let shape: Vec<usize> = (0..random.random_range(0..4))
                .map(|_| [0, 1, 3, 16, 35][random.random_range(0..5)])
                .collect();
            let source: Vec<u32> = (0..shape.iter().product::<usize>() as u32).collect();
            let mut axes: Vec<_> = shape.iter().copied().zip(shape::strides(&shape)).collect();
            axes.shuffle(&mut random);
            let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
            let expected = (0..source.len()).map(|index| shape::offset(index, &shape, &strides) as u32);
            assert!(gather(&source, &shape, 0, &strides).into_iter().eq(expected), "{shape:?} {strides:?}");
        }
    }
}
