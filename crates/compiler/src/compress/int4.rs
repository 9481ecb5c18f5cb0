//! 4-bit indices into one table of 16 numbers, which is the form that the chip streams.
//!
//! One table fits a whole matrix badly, so its rows and columns are first brought to a common scale, which
//! elementwise ops on the product's input and result undo. Rows' scales and the table are then fitted in turn,
//! to the least squared error in the product's result. Where the inputs are known, rounding has [`Feedback`].

use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::{Bytes, DType, Result, Tensor, TensorType, f16};
use ndarray::Array2;

use super::feedback::{Feedback, Levels};
use super::statistics::{Inputs, Moments};
use super::table::{Histogram, fit_table};
use super::{Replacement, Stored, storable};

/// The most rows that the table is fitted to.
const SAMPLE_ROWS: usize = 256;
/// Errors are passed on within groups of at most so many columns. The work grows with their square.
const GROUP: usize = 2560;
/// A short text shows inputs to vary together more than they do. Of one with so many tokens, half is believed.
const DOUBT: f32 = 2000.0;
/// The outputs that are rounded side by side.
const BATCH: usize = 256;

/// Rounds to fp16, since the engine and fp16 graphs will.
fn half(number: f32) -> f32 {
    f16::from_f32(number).to_f32()
}

/// The factor for each input that gives important columns more of the table's range, and loud ones less.
fn input_factors(weight: &Tensor, importance: &[f32]) -> Vec<f32> {
    let mut row = vec![0.0; importance.len()];
    let mut loudness = vec![1e-6; importance.len()];
    for output in 0..weight.shape()[0] {
        weight.read_f32(output * row.len(), &mut row);
        let factor = row.iter().map(|x| x * x).sum::<f32>().max(1e-30).recip();
        for (sum, x) in loudness.iter_mut().zip(&row) {
            *sum += x * x * factor;
        }
    }
    let logs: Vec<_> = loudness
        .iter()
        .zip(importance)
        .map(|(loudness, importance)| 0.25 * (loudness / importance).ln())
        .collect();
    let mean = logs.iter().sum::<f32>() / logs.len() as f32;
    logs.iter().map(|log| half((log - mean).exp().clamp(1.0 / 64.0, 4.0))).collect()
}

/// A weight with its rows and columns brought to the scale of its table.
struct Scaled<'a> {
    weight: &'a Tensor,
    input_factors: Vec<f32>,
    output_factors: Vec<f32>,
    levels: Levels,
}

impl Scaled<'_> {
    /// Some of an output's weights, from column `first` on.
    fn read(&self, output: usize, first: usize, target: &mut [f32]) {
        self.weight.read_f32(output * self.input_factors.len() + first, target);
        let output_factor = self.output_factors[output].max(f32::MIN_POSITIVE);
        for (weight, factor) in target.iter_mut().zip(&self.input_factors[first..]) {
            *weight /= factor * output_factor;
        }
    }

    fn nearest_codes(&self) -> Vec<u8> {
        let mut codes = vec![0; self.weight.count()];
        let mut row = vec![0.0; self.input_factors.len()];
        for (output, codes) in codes.chunks_mut(row.len()).enumerate() {
            self.read(output, 0, &mut row);
            self.levels.nearest(&row, codes, &mut []);
        }
        codes
    }

    fn compensating_codes(&self, inputs: &Inputs, moments: &Moments) -> Vec<u8> {
        let depth = self.input_factors.len();
        let cost = |column: usize| moments.importance[column] * self.input_factors[column].powi(2);
        let mut codes = vec![0; self.weight.count()];
        let belief = inputs.count() as f32 / (inputs.count() as f32 + DOUBT);
        let width = depth.div_ceil(depth.div_ceil(GROUP));
        for first in (0..depth).step_by(width) {
            // The costliest are rounded first, while most others are left to make up for them.
            let mut columns = Vec::from_iter(first..depth.min(first + width));
            columns.sort_by(|&left, &right| cost(left).total_cmp(&cost(right)));
            let mut covariance = inputs.covariance(moments, &columns);
            for ((row, column), entry) in covariance.indexed_iter_mut() {
                let factors = self.input_factors[columns[row]] * self.input_factors[columns[column]];
                *entry = if row == column { cost(columns[row]) } else { *entry * factors * belief };
            }
            let feedback = Feedback::new(covariance);
            let mut row = vec![0.0; columns.len()];
            for (batch, codes) in codes.chunks_mut(BATCH * depth).enumerate() {
                let mut weights = Array2::zeros((columns.len(), codes.len() / depth));
                for (index, mut weights) in weights.columns_mut().into_iter().enumerate() {
                    self.read(batch * BATCH + index, first, &mut row);
                    weights
                        .iter_mut()
                        .zip(&columns)
                        .for_each(|(weight, column)| *weight = row[column - first]);
                }
                for (codes, chosen) in
                    codes.chunks_mut(depth).zip(feedback.round(weights, &self.levels).columns())
                {
                    columns.iter().zip(chosen).for_each(|(&column, &code)| codes[column] = code);
                }
            }
        }
        codes
    }

    /// What cancels the error that the mean input would cause.
    fn correction(&self, codes: &[u8], means: &[f32]) -> Vec<f32> {
        let means: Vec<_> =
            means.iter().zip(&self.input_factors).map(|(mean, factor)| mean * factor).collect();
        let mut row = vec![0.0; means.len()];
        let correction = |(output, codes): (usize, &[u8])| {
            self.read(output, 0, &mut row);
            let errors =
                row.iter().zip(codes).map(|(weight, &code)| weight - self.levels.0[usize::from(code & 15)]);
            self.output_factors[output] * errors.zip(&means).map(|(error, mean)| error * mean).sum::<f32>()
        };
        codes.chunks(means.len()).enumerate().map(correction).collect()
    }
}

/// The table as it is stored, and the weight on its scale.
fn fit<'a>(weight: &'a Tensor, moments: Option<&Moments>) -> Result<(Tensor, Scaled<'a>)> {
    let outputs = weight.shape()[0];
    let depth = weight.count() / outputs;
    let importance = moments.map_or(vec![1.0; depth], |moments| moments.importance.clone());
    let input_factors = if moments.is_some() { input_factors(weight, &importance) } else { vec![1.0; depth] };
    let costs: Vec<_> = importance
        .iter()
        .zip(&input_factors)
        .map(|(importance, factor)| importance * factor * factor)
        .collect();
    let mut scaled =
        Scaled { weight, input_factors, output_factors: vec![1.0; outputs], levels: Levels([0.0; 16]) };
    let mut row = vec![0.0; depth];
    let mut histogram = |output: usize| {
        scaled.read(output, 0, &mut row);
        Histogram::of(&row, &costs)
    };

    let sample = (0..outputs).step_by(outputs.div_ceil(SAMPLE_ROWS)).map(&mut histogram);
    let table = fit_table(&sample.collect::<Result<Vec<_>>>()?);
    let scale = |output| histogram(output).map(|row| row.best_scale(&table) * row.largest);
    let scales = (0..outputs).map(scale).collect::<Result<Vec<_>>>()?;
    // The table takes the weights' size, so that the product keeps its range on the engine.
    let size =
        (scales.iter().map(|&scale| f64::from(scale).powi(2)).sum::<f64>() / outputs as f64).sqrt() as f32;
    let stored = storable(table.map(|entry| entry * size).into());
    stored.read_f32(0, &mut scaled.levels.0);
    scaled.output_factors = scales.iter().map(|scale| half(scale / size)).collect();
    Ok((stored, scaled))
}

pub fn quantise(weight: &Tensor, inputs: Option<&Inputs>) -> Result<Replacement> {
    let moments = inputs.and_then(Inputs::moments);
    let (table, scaled) = fit(weight, moments.as_ref())?;
    let codes = match inputs.zip(moments.as_ref()) {
        Some((inputs, moments)) => scaled.compensating_codes(inputs, moments),
        None => scaled.nearest_codes(),
    };
    let correction = moments.as_ref().map(|moments| scaled.correction(&codes, &moments.means));
    let pairs: Vec<_> = codes.chunks(2).map(|pair| pair[0] | pair.get(1).unwrap_or(&0) << 4).collect();
    let codes = Tensor::from_bytes(TensorType::new(DType::UInt4, weight.shape()), Bytes::new(pairs))?;
    Ok(Replacement {
        weight: Stored::Compressed(Compressed { codes, coding: Coding::Table(table) }),
        input_factors: moments.map(|_| scaled.input_factors),
        output_factors: Some(scaled.output_factors),
        correction,
    })
}
