//! What a `linear` was seen to multiply.

use anekit_mil::{Bytes, DType, Tensor};
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, s};

/// The share of the mean input that is left to a correction of the bias. The sample's mean is not every text's.
const CORRECTED: f32 = 0.9;
/// The rows of a covariance that one product makes.
const BAND: usize = 256;

#[derive(Clone, Default)]
pub struct Inputs {
    /// Each is `[rows, depth]`, as [`prepared`](Self::prepared) makes it.
    pub pieces: Vec<Tensor>,
    /// The mapped file that they lie in, among other weights' pieces. Reading one maps its neighbours too.
    pub file: Option<Bytes>,
    /// The length of the longest row before that, over the typical one's.
    pub peak: f32,
}

/// For each column of a weight.
pub struct Moments {
    pub means: Vec<f32>,
    /// What an error costs, relative to the typical column's. One that was quiet in the sample may not always be.
    pub importance: Vec<f32>,
    /// The typical column's variance.
    pub typical: f32,
}

impl Inputs {
    /// A language model's first token can be a thousand times as large as the others without mattering more, so no
    /// row counts for more than a few times the typical one. Also gives the [peak](Self::peak).
    pub fn prepared(input: &Tensor) -> (Tensor, f32) {
        let width = input.ty().width();
        let mut floats = input.to_f32().into_owned();
        let length = |row: &[f32]| row.iter().map(|x| x * x).sum::<f32>().sqrt();
        let lengths: Vec<_> = floats.chunks(width).map(length).collect();
        let typical = median(&lengths);
        let peak = lengths.iter().fold(0f32, |peak, length| peak.max(length / typical));
        let limit = 3.0 * typical;
        for (row, length) in floats.chunks_mut(width).zip(lengths).filter(|&(_, length)| length > limit) {
            row.iter_mut().for_each(|x| *x *= limit / length);
        }
        (Tensor::new([input.ty().rows(), width], floats).cast(DType::Bf16), peak)
    }

    pub(super) fn count(&self) -> usize {
        self.pieces.iter().map(|piece| piece.shape()[0]).sum()
    }

    /// Visits every row, and leaves none in memory.
    fn for_rows(&self, mut visit: impl FnMut(&[f32])) {
        for piece in &self.pieces {
            let mut row = vec![0.0; piece.ty().width()];
            for index in 0..piece.shape()[0] {
                piece.read_f32(index * row.len(), &mut row);
                visit(&row);
            }
        }
        self.file.iter().for_each(Bytes::release);
    }

    /// `None` if there is nothing to learn from them.
    pub(super) fn moments(&self) -> Option<Moments> {
        let depth = self.pieces.first()?.ty().width();
        let share = (self.count() as f32).recip();
        let mut means = vec![0.0; depth];
        let mut squares = vec![0.0; depth];
        self.for_rows(|row| {
            for ((mean, square), x) in means.iter_mut().zip(&mut squares).zip(row) {
                *mean += share * x;
                *square += share * x * x;
            }
        });
        let spread = |(square, mean): (&f32, &f32)| (square - CORRECTED * mean * mean).max(0.0);
        let spreads: Vec<_> = squares.iter().zip(&means).map(spread).collect();
        let typical = median(&spreads);
        let importance: Vec<_> = spreads.iter().map(|spread| spread / typical + 0.1).collect();
        let is_usable = typical.is_normal() && importance.iter().all(|cost| cost.is_finite());
        is_usable.then_some(Moments { means, importance, typical })
    }

    /// How some columns vary together, in the units of their importance. It is symmetric, so only the upper half is filled.
    pub(super) fn covariance(&self, moments: &Moments, columns: &[usize]) -> Array2<f32> {
        let unit = (moments.typical * self.count() as f32).sqrt().recip();
        // Taking this much of the mean from each row takes `CORRECTED` of its square from their products.
        let centring = 1.0 - (1.0 - CORRECTED).sqrt();
        let mut rows = Vec::with_capacity(self.count() * columns.len());
        self.for_rows(|row| {
            rows.extend(
                columns.iter().map(|&column| (row[column] - centring * moments.means[column]) * unit),
            );
        });
        let rows = Array2::from_shape_vec((self.count(), columns.len()), rows)
            .expect("each row has all the columns");
        let mut covariance = Array2::zeros((columns.len(), columns.len()));
        for first in (0..columns.len()).step_by(BAND) {
            let end = columns.len().min(first + BAND);
            let mut band = covariance.slice_mut(s![first..end, first..]);
            general_mat_mul(
                1.0,
                &rows.slice(s![.., first..end]).t(),
                &rows.slice(s![.., first..]),
                0.0,
                &mut band,
            );
        }
        covariance
    }
}

fn median(numbers: &[f32]) -> f32 {
    *numbers.to_vec().select_nth_unstable_by(numbers.len() / 2, f32::total_cmp).1
}
