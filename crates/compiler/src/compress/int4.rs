//! 4-bit indices into one table of 16 numbers, which is the form that the chip streams.
//!
//! One table fits a whole matrix badly, so its rows and columns are first brought to a common scale, which
//! elementwise ops on the product's input and result undo. Rows' scales and the table are then fitted in turn,
//! to the least squared error in the product's result.

use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::{Bytes, DType, Result, Tensor, TensorType, f16};

use super::{Replacement, Stored, largest, storable};

type Table = [f32; 16];

/// The positive half of the best table for a normal distribution (Max, 1960), where fitting starts.
const NORMAL: [f32; 8] = [0.128, 0.388, 0.657, 0.942, 1.256, 1.618, 2.069, 2.733];
const BINS: usize = 512;
/// The most rows that the table is fitted to, and how often.
const SAMPLE_ROWS: usize = 256;
const ROUNDS: usize = 12;

/// Sums over the vectors that a `linear` was seen to multiply.
#[derive(Clone, Default)]
pub struct InputStatistics {
    count: f32,
    sums: Vec<f32>,
    squares: Vec<f32>,
}

impl InputStatistics {
    /// Adds the rows of an input. A language model's first token can be a thousand times as large as the others
    /// without mattering more, so no row counts for more than a few times the typical one.
    pub fn add(&mut self, input: &Tensor) {
        let floats = input.to_f32();
        let width = input.ty().width();
        let lengths: Vec<_> =
            floats.chunks(width).map(|row| row.iter().map(|x| x * x).sum::<f32>().sqrt()).collect();
        let limit = 3.0 * median(&lengths);
        self.count += lengths.len() as f32;
        self.sums.resize(width, 0.0);
        self.squares.resize(width, 0.0);
        for (row, length) in floats.chunks(width).zip(lengths) {
            let factor = if length > limit { limit / length } else { 1.0 };
            for ((sum, square), x) in self.sums.iter_mut().zip(&mut self.squares).zip(row) {
                (*sum, *square) = (*sum + x * factor, *square + (x * factor).powi(2));
            }
        }
    }

    /// The form in which they can be stored: the count, the sums and the squares.
    pub fn to_tensor(&self) -> Tensor {
        Tensor::new([1 + 2 * self.sums.len()], [&[self.count], &self.sums[..], &self.squares].concat())
    }

    /// `None` if they saw no input.
    pub fn from_tensor(tensor: &Tensor) -> Option<Self> {
        let numbers = tensor.to_f32();
        let (&count, both) = numbers.split_first()?;
        let (sums, squares) = both.split_at(both.len() / 2);
        (count > 0.0).then(|| Self { count, sums: sums.into(), squares: squares.into() })
    }

    fn means(&self) -> Vec<f32> {
        self.sums.iter().map(|sum| sum / self.count).collect()
    }

    /// What an error in each column costs, relative to the typical one. The mean input's part is corrected
    /// afterwards, and a column that was quiet in the sample may not always be.
    fn importance(&self) -> Option<Vec<f32>> {
        let spread = |(square, mean): (&f32, f32)| (square / self.count - 0.9 * mean * mean).max(0.0);
        let spreads: Vec<_> = self.squares.iter().zip(self.means()).map(spread).collect();
        let typical = median(&spreads);
        let is_usable = typical.is_normal() && spreads.iter().all(|spread| (spread / typical).is_finite());
        is_usable.then(|| spreads.iter().map(|spread| spread / typical + 0.1).collect())
    }
}

fn median(numbers: &[f32]) -> f32 {
    *numbers.to_vec().select_nth_unstable_by(numbers.len() / 2, f32::total_cmp).1
}

/// A row's weights by value: running totals of their cost, and of cost times value.
struct Histogram {
    largest: f32,
    totals: Vec<[f32; 2]>,
}

impl Histogram {
    fn of(row: &[f32], costs: &[f32]) -> Result<Self> {
        let mut histogram = Self { largest: largest(row)?.max(1e-30), totals: vec![[0.0; 2]; BINS + 1] };
        let density = BINS as f32 / 2.0 / histogram.largest;
        for (&weight, &cost) in row.iter().zip(costs) {
            let bin = &mut histogram.totals
                [1 + ((weight * density + BINS as f32 / 2.0) as i32 as usize).min(BINS - 1)];
            *bin = [bin[0] + cost, bin[1] + cost * weight / histogram.largest];
        }
        let mut total = [0.0; 2];
        for bin in &mut histogram.totals {
            total = [total[0] + bin[0], total[1] + bin[1]];
            *bin = total;
        }
        Ok(histogram)
    }

    /// The totals of the weights nearest to each entry. Values and `scale` are fractions of the largest.
    fn cells(&self, table: &Table, scale: f32) -> [[f32; 2]; 16] {
        let mut cells = [[0.0; 2]; 16];
        let mut below = [0.0; 2];
        for (code, cell) in cells.iter_mut().enumerate() {
            let edge = table.get(code + 1).map_or(1.0, |next| (table[code] + next) / 2.0 * scale);
            let total =
                self.totals[(((edge + 1.0) * BINS as f32 / 2.0 + 0.5) as i32).clamp(0, BINS as i32) as usize];
            (*cell, below) = ([total[0] - below[0], total[1] - below[1]], total);
        }
        cells
    }

    /// The best scale for the codes that `scale` gives, and how much of the row they explain.
    fn refit(&self, table: &Table, scale: f32) -> (f32, f32) {
        let mut along = 0.0;
        let mut length = 0.0;
        for ([cost, moment], entry) in self.cells(table, scale).into_iter().zip(table) {
            (along, length) = (along + moment * entry, length + cost * entry * entry);
        }
        if along > 0.0 && length > 0.0 { (along / length, along * along / length) } else { (scale, 0.0) }
    }

    /// Tries scales from one that clips nothing to one that clips at a quarter of the largest weight.
    fn best_scale(&self, table: &Table) -> f32 {
        let starts = std::iter::successors(Some(1.15 / table[15].min(-table[0]).max(0.1)), |scale| {
            Some(scale * 0.965)
        });
        let fits = starts.take(44).map(|scale| self.refit(table, scale));
        fits.max_by(|left, right| left.1.total_cmp(&right.1)).map_or(1.0, |(scale, _)| scale)
    }
}

/// Lloyd's algorithm, with each row's scale chosen anew in every few rounds.
fn fit_table(rows: &[Histogram]) -> Table {
    let mut table: Table =
        std::array::from_fn(|code| if code < 8 { -NORMAL[7 - code] } else { NORMAL[code - 8] });
    let mut scales = vec![0.0; rows.len()];
    let most = rows.iter().fold(0f32, |most, row| most.max(row.largest));
    for round in 0..ROUNDS {
        let mut sums = [[0f64; 2]; 16];
        for (row, scale) in rows.iter().zip(&mut scales) {
            *scale = if round % 4 == 0 { row.best_scale(&table) } else { row.refit(&table, *scale).0 };
            let size = f64::from(row.largest / most).powi(2);
            for (sum, [cost, moment]) in sums.iter_mut().zip(row.cells(&table, *scale)) {
                *sum = [
                    sum[0] + size * f64::from(cost * *scale * *scale),
                    sum[1] + size * f64::from(moment * *scale),
                ];
            }
        }
        table
            .iter_mut()
            .zip(sums)
            .filter(|(_, sum)| sum[0] > 0.0)
            .for_each(|(entry, sum)| *entry = (sum[1] / sum[0]) as f32);
        table.sort_by(f32::total_cmp);
    }
    table
}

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

pub fn quantise(weight: &Tensor, statistics: Option<&InputStatistics>) -> Result<Replacement> {
    let outputs = weight.shape()[0];
    let depth = weight.count() / weight.shape()[0];
    let importance = statistics.and_then(InputStatistics::importance);
    let input_factors = importance.as_ref().map(|importance| input_factors(weight, importance));
    let factors = input_factors.clone().unwrap_or(vec![1.0; depth]);
    let importance = importance.unwrap_or(vec![1.0; depth]);
    let costs: Vec<_> =
        importance.iter().zip(&factors).map(|(importance, factor)| importance * factor * factor).collect();
    let read = |output: usize| {
        let mut row = vec![0.0; depth];
        weight.read_f32(output * depth, &mut row);
        for (weight, factor) in row.iter_mut().zip(&factors) {
            *weight /= factor;
        }
        row
    };
    let histogram = |output: usize| Histogram::of(&read(output), &costs);

    let sample = (0..outputs).step_by(outputs.div_ceil(SAMPLE_ROWS)).map(histogram);
    let table = fit_table(&sample.collect::<Result<Vec<_>>>()?);
    let scale = |output| histogram(output).map(|row| row.best_scale(&table) * row.largest);
    let scales = (0..outputs).map(scale).collect::<Result<Vec<_>>>()?;
    // The table takes the weights' size, so that the product keeps its range on the engine.
    let size =
        (scales.iter().map(|&scale| f64::from(scale).powi(2)).sum::<f64>() / outputs as f64).sqrt() as f32;
    let stored = storable(table.map(|entry| entry * size).into());
    let output_factors: Vec<_> = scales.iter().map(|scale| half(scale / size)).collect();

    let means = if input_factors.is_some() { statistics.map(InputStatistics::means) } else { None };
    let mut codes = vec![0u8; weight.count().next_multiple_of(2)];
    let mut correction = Vec::new();
    let entries = stored.to_f32();
    for (output, (codes, factor)) in codes.chunks_exact_mut(depth).zip(&output_factors).enumerate() {
        let row = read(output);
        let values: Table = std::array::from_fn(|code| entries[code] * factor);
        let edges: [f32; 15] = std::array::from_fn(|code| (values[code] + values[code + 1]) / 2.0);
        for (code, weight) in codes.iter_mut().zip(&row) {
            *code = edges.iter().map(|edge| u32::from(weight > edge)).sum::<u32>() as u8;
        }
        correction.extend(means.iter().map(|means| {
            let errors =
                row.iter().zip(&*codes).map(|(weight, &code)| weight - values[usize::from(code & 15)]);
            errors
                .zip(means.iter().zip(&factors))
                .map(|(error, (mean, factor))| error * mean * factor)
                .sum::<f32>()
        }));
    }
    let pairs: Vec<_> = codes.as_chunks().0.iter().map(|[low, high]| low | high << 4).collect();
    let codes = Tensor::from_bytes(TensorType::new(DType::UInt4, weight.shape()), Bytes::new(pairs))?;
    Ok(Replacement {
        weight: Stored::Compressed(Compressed { codes, coding: Coding::Table(stored.clone()) }),
        input_factors,
        output_factors: Some(output_factors),
        correction: means.map(|_| correction),
    })
}
