//! Rounds a weight's columns one after another, each so as to make up for the errors of those before it.
//!
//! Where two inputs vary together, an error in one's weight can be cancelled in the other's. This is the rounding of
//! GPTQ (Frantar and others, 2022), in the form that needs no inverse (Chee and others, 2023).

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, Axis, s};

/// Columns are taken so many at a time, so that most of the work is products of matrices.
const STEP: usize = 16;
const FACTORING_STEP: usize = 64;

/// Row `k` says how much of each later column's error is added to column `k`.
pub struct Feedback(Array2<f32>);

impl Feedback {
    /// Factors a positive definite covariance, by Cholesky's method. Only its upper half is read.
    pub fn new(mut matrix: Array2<f32>) -> Self {
        let size = matrix.nrows();
        let diagonal = matrix.diag().to_vec();
        for first in (0..size).step_by(FACTORING_STEP) {
            let end = size.min(first + FACTORING_STEP);
            let (done, mut rows) = matrix.slice_mut(s![..end, first..]).split_at(Axis(0), first);
            general_mat_mul(-1.0, &done.slice(s![.., ..end - first]).t(), &done, 1.0, &mut rows);
            let floats = matrix.as_slice_mut().expect("it is in row order");
            for index in first..end {
                let (row, later) = floats[index * size..end * size].split_at_mut(size);
                // Rounding must not make a pivot vanish.
                let pivot = row[index].max(1e-6 * diagonal[index]).sqrt();
                row[..index].fill(0.0);
                row[index] = pivot;
                row[index + 1..].iter_mut().for_each(|entry| *entry /= pivot);
                for (other, later) in (index + 1..).zip(later.chunks_mut(size)) {
                    add_multiple(&mut later[other..], -row[other], &row[other..]);
                }
            }
        }
        for (index, mut row) in matrix.rows_mut().into_iter().enumerate() {
            let pivot = row[index];
            row /= pivot;
        }
        Self(matrix)
    }

    /// Codes for `weights`, which is `[columns, outputs]`, from the last column to the first.
    pub fn round(&self, mut weights: Array2<f32>, levels: &Levels) -> Array2<u8> {
        let (columns, outputs) = weights.dim();
        let mut codes = Array2::zeros((columns, outputs));
        let mut rounded = vec![0.0; outputs];
        // A column that is done holds its errors.
        for first in (0..columns).step_by(STEP).rev() {
            let end = columns.min(first + STEP);
            let mut targets = weights.slice(s![first..end, ..]).to_owned();
            general_mat_mul(
                1.0,
                &self.0.slice(s![first..end, end..]),
                &weights.slice(s![end.., ..]),
                1.0,
                &mut targets,
            );
            let errors = weights.as_slice_mut().expect("it is in row order");
            let targets = targets.as_slice_mut().expect("it is in row order");
            for (column, target) in (first..end).zip(targets.chunks_mut(outputs)).rev() {
                for later in column + 1..end {
                    add_multiple(target, self.0[[column, later]], &errors[later * outputs..]);
                }
                levels.nearest(
                    target,
                    codes.row_mut(column).into_slice().expect("it is a row"),
                    &mut rounded,
                );
                add_multiple(&mut errors[column * outputs..], -1.0, &rounded);
            }
        }
        codes
    }
}

fn add_multiple(target: &mut [f32], factor: f32, source: &[f32]) {
    target.iter_mut().zip(source).for_each(|(target, source)| *target += factor * source);
}

/// The 16 numbers that codes stand for, in ascending order.
pub struct Levels(pub [f32; 16]);

impl Levels {
    /// The nearest level to each number, and its code. Comparing with every edge vectorises, where a search would not.
    pub fn nearest(&self, numbers: &[f32], codes: &mut [u8], rounded: &mut [f32]) {
        let levels = self.0;
        let edges: [f32; 15] = std::array::from_fn(|code| (levels[code] + levels[code + 1]) / 2.0);
        for (code, number) in codes.iter_mut().zip(numbers) {
            *code = edges.iter().map(|edge| u32::from(number > edge)).sum::<u32>() as u8;
        }
        for (rounded, &code) in rounded.iter_mut().zip(&*codes) {
            *rounded = levels[usize::from(code & 15)];
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    /// GPTQ as its paper states it, in f64: each error is spread by a row of the inverse, which then loses that column.
    fn plainly(covariance: &Array2<f32>, weights: &[f32], levels: &Levels) -> Vec<u8> {
        let size = weights.len();
        let mut inverse = covariance.mapv(f64::from);
        for pivot in 0..size {
            let before = inverse.clone();
            let divisor = before[[pivot, pivot]];
            for ((row, column), entry) in inverse.indexed_iter_mut() {
                *entry = match (row == pivot, column == pivot) {
                    (true, true) => 1.0 / divisor,
                    (true, false) => *entry / divisor,
                    (false, true) => -*entry / divisor,
                    (false, false) => *entry - before[[row, pivot]] * before[[pivot, column]] / divisor,
                };
            }
        }
        let mut weights: Vec<_> = weights.iter().map(|&weight| f64::from(weight)).collect();
        let mut codes = vec![0; size];
        for column in (0..size).rev() {
            let distance = |code: &usize| (f64::from(levels.0[*code]) - weights[column]).abs();
            let code = (0..16).min_by(|left, right| distance(left).total_cmp(&distance(right))).unwrap();
            codes[column] = code as u8;
            let error = weights[column] - f64::from(levels.0[code]);
            let row = inverse.row(column).to_owned();
            weights.iter_mut().zip(&row).for_each(|(weight, entry)| *weight -= error * entry / row[column]);
            inverse.indexed_iter_mut().for_each(|((i, j), entry)| *entry -= row[i] * row[j] / row[column]);
        }
        codes
    }

    #[test]
    fn the_blocked_form_picks_the_codes_of_the_plain_one() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        let levels = Levels(std::array::from_fn(|code| (code as f32 - 7.5) / 7.0));
        for size in [1, 15, 70] {
            let inputs = Array2::from_shape_simple_fn((size / 2 + 1, size), || rng.random_range(-1.0..1.0));
            let covariance =
                inputs.t().dot(&inputs).as_standard_layout().into_owned() + Array2::<f32>::eye(size);
            let weights = Array2::from_shape_simple_fn((size, 3), || rng.random_range(-1.0..1.0));
            let codes = Feedback::new(covariance.clone()).round(weights.clone(), &levels);
            for (codes, weights) in codes.columns().into_iter().zip(weights.columns()) {
                assert_eq!(codes.to_vec(), plainly(&covariance, &weights.to_vec(), &levels));
            }
        }
    }
}
