//! Bounds that hold for every input, and the power-of-two scales that follow from them.
//!
//! The engine sums products in steps of 2^-16 and overflows at 32768. So each product is scaled up until
//! its worst possible sum is half that ceiling: it can never overflow, and loses as little as it can.

use anekit_mil::{DType, Result, Tensor, ensure, f16};

/// The worst sum that a scale allows. The other half of the range absorbs rounding.
const SUM_BUDGET: f64 = 16384.0;
/// A scale and its inverse are both normal fp16 numbers.
const LARGEST_SCALE: f64 = 16384.0;

#[derive(Clone)]
pub enum Range {
    /// Each row is `unit * gain + offset` for some `unit` of length 1 at most: the result of a norm.
    Normalised { gain: Vec<f32>, offset: Vec<f32> },
    /// No magnitude is larger.
    AtMost(f64),
    /// The magnitudes in a row add up to no more.
    TotalAtMost(f64),
}

/// The largest power of two that keeps sums of up to `worst_sum` within the budget.
pub fn scale_for(worst_sum: f64) -> f64 {
    (SUM_BUDGET / worst_sum).log2().floor().exp2().min(LARGEST_SCALE)
}

/// A weight matrix, `[outputs, inputs]`, read a row at a time.
pub struct Matrix<'a> {
    tensor: &'a Tensor,
    inputs: usize,
    /// Subtracted from every row.
    centre: Vec<f32>,
}

/// A matrix's scale for some range of inputs, and the bound on its unscaled results.
pub struct Scaling {
    pub scale: f64,
    pub worst_sum: f64,
}

impl<'a> Matrix<'a> {
    pub fn new(tensor: &'a Tensor) -> Self {
        let inputs = tensor.count() / tensor.shape()[0];
        Self { tensor, inputs, centre: vec![0.0; inputs] }
    }

    /// Subtracts the mean row, which shifts all of a product's outputs by the same amount.
    pub fn centred(self) -> Self {
        let mut sums = vec![0f64; self.inputs];
        self.for_rows(0..self.outputs(), |row| {
            sums.iter_mut().zip(row).for_each(|(sum, weight)| *sum += f64::from(*weight))
        });
        Self { centre: sums.iter().map(|sum| (sum / self.outputs() as f64) as f32).collect(), ..self }
    }

    pub fn outputs(&self) -> usize {
        self.tensor.shape()[0]
    }

    fn for_rows(&self, rows: std::ops::Range<usize>, mut visit: impl FnMut(&mut [f32])) {
        let mut row = vec![0.0; self.inputs];
        for index in rows {
            self.tensor.read_f32(index * self.inputs, &mut row);
            row.iter_mut().zip(&self.centre).for_each(|(weight, centre)| *weight -= centre);
            visit(&mut row);
        }
    }

    /// Bounds every partial sum of every output, by the Cauchy-Schwarz inequality after a norm.
    pub fn scaling(&self, input: &Range) -> Result<Scaling> {
        let (mut worst_sum, mut longest) = (0f64, 0f64);
        self.for_rows(0..self.outputs(), |row| {
            let worst = match input {
                Range::AtMost(bound) => bound * sum(row, row, |weight, _| weight.abs()),
                Range::TotalAtMost(total) => {
                    total * f64::from(row.iter().fold(0f32, |largest, weight| largest.max(weight.abs())))
                }
                Range::Normalised { gain, offset } => {
                    sum(row, gain, |weight, gain| (weight * gain).powi(2)).sqrt()
                        + sum(row, offset, |weight, offset| (weight * offset).abs())
                }
            };
            let length = sum(row, row, |weight, _| weight * weight).sqrt();
            // `max` would let a NaN slip by.
            worst_sum = if (worst + length).is_nan() { f64::INFINITY } else { worst_sum.max(worst) };
            longest = longest.max(length);
        });
        // The scaled weights must fit fp16 too, even where a tiny gain keeps the sums small.
        let scale = scale_for(worst_sum.max(longest));
        ensure!(scale >= LARGEST_SCALE.recip(), "its weights are too large for fp16, or not finite");
        Ok(Scaling { scale, worst_sum })
    }

    /// Some rows, times `scale`, as fp16.
    pub fn scaled(&self, rows: std::ops::Range<usize>, scale: f64) -> Tensor {
        const BATCH: usize = 64;
        let mut halves: Vec<f16> = Vec::with_capacity(rows.len() * self.inputs);
        for first in rows.clone().step_by(BATCH) {
            let mut floats = Vec::with_capacity(BATCH * self.inputs);
            self.for_rows(first..rows.end.min(first + BATCH), |row| {
                floats.extend(row.iter().map(|weight| weight * scale as f32))
            });
            halves.extend_from_slice(
                Tensor::new([floats.len()], floats).cast(DType::Fp16).as_slice().expect("just cast"),
            );
        }
        Tensor::new([rows.len(), self.inputs], halves)
    }
}

/// Sums a term over two slices, in lanes that the compiler can vectorise.
fn sum(left: &[f32], right: &[f32], term: impl Fn(f32, f32) -> f32) -> f64 {
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<16>(), right.as_chunks::<16>());
    let mut lanes = [0f32; 16];
    for (left, right) in left.iter().zip(right) {
        (0..16).for_each(|lane| lanes[lane] += term(left[lane], right[lane]));
    }
    let rest = left_rest.iter().zip(right_rest).map(|(&left, &right)| term(left, right));
    lanes.into_iter().chain(rest).map(f64::from).sum()
}
