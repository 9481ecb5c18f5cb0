//! Fits one table of 16 numbers to a matrix, with a scale for each row.

use anekit_mil::Result;

use super::largest;

pub type Table = [f32; 16];

/// The positive half of the best table for a normal distribution (Max, 1960), where fitting starts.
const NORMAL: [f32; 8] = [0.128, 0.388, 0.657, 0.942, 1.256, 1.618, 2.069, 2.733];
const BINS: usize = 512;
const ROUNDS: usize = 12;

/// A row's weights by value: running totals of their cost, and of cost times value.
pub struct Histogram {
    pub largest: f32,
    totals: Vec<[f32; 2]>,
}

impl Histogram {
    pub fn of(row: &[f32], costs: &[f32]) -> Result<Self> {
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
    pub fn best_scale(&self, table: &Table) -> f32 {
        let starts = std::iter::successors(Some(1.15 / table[15].min(-table[0]).max(0.1)), |scale| {
            Some(scale * 0.965)
        });
        let fits = starts.take(44).map(|scale| self.refit(table, scale));
        fits.max_by(|left, right| left.1.total_cmp(&right.1)).map_or(1.0, |(scale, _)| scale)
    }
}

/// Lloyd's algorithm, with each row's scale chosen anew in every few rounds.
pub fn fit_table(rows: &[Histogram]) -> Table {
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
