//! A benchmark run as text and JSON.

use std::fmt;

use anekit_report::significant;

use super::{BenchResult, Benchmark};
use crate::Device;

impl Benchmark {
    /// One JSON object with every field.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("all keys are strings")
    }

    /// Where the figures come from.
    pub(super) fn origin(&self) -> String {
        let origin = match self.device {
            Device::Sim => format!("estimated for an {}, not measured", self.chip),
            Device::Cpu => "measured on the cpu".into(),
            _ => format!("measured on the Neural Engine of an {}", self.chip),
        };
        origin + if self.quick { ", with the small workloads of a quick run" } else { "" }
    }

    pub(super) fn columns(&self) -> [&'static str; 6] {
        let [figure, spread] =
            if self.measured { ["median", "10% to 90%"] } else { ["estimate", "interval"] };
        ["", "size", figure, spread, if self.measured { "rate" } else { "estimated rate" }, ""]
    }

    pub(super) fn suites(&self) -> impl Iterator<Item = &[BenchResult]> {
        self.results.chunk_by(|result, next| result.suite == next.suite)
    }
}

impl BenchResult {
    /// One text for each of [`Benchmark::columns`].
    pub(super) fn cells(&self) -> [String; 6] {
        let number =
            |number: f64| if number.fract() == 0.0 { format!("{number}") } else { significant(number) };
        let quantity = |amount: Option<f64>, unit: Option<&str>| {
            amount.zip(unit).map(|(amount, unit)| format!("{} {unit}", number(amount))).unwrap_or_default()
        };
        let spread = self.low.zip(self.high).filter(|(low, high)| low < high);
        let remark = match (&self.error, &self.skipped) {
            (Some(error), _) => format!("FAILED: {error}"),
            (None, Some(reason)) => format!("skipped: {reason}"),
            (None, None) => self.note.clone().unwrap_or_default(),
        };
        [
            self.name.clone(),
            quantity(
                self.size,
                self.size_unit
                    .map(|unit| if self.size == Some(1.0) { unit.trim_end_matches('s') } else { unit }),
            ),
            quantity(self.median, self.unit),
            spread.map(|(low, high)| format!("{} to {}", number(low), number(high))).unwrap_or_default(),
            quantity(self.rate, self.rate_unit),
            remark,
        ]
    }
}

impl fmt::Display for Benchmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.origin())?;
        for results in self.suites() {
            let mut rows = vec![self.columns().map(String::from)];
            rows[0][0] = results[0].suite.to_string();
            rows.extend(results.iter().map(BenchResult::cells));
            rows[1..].iter_mut().for_each(|row| row[0].insert_str(0, "  "));
            let is_used = |column: &usize| rows[1..].iter().any(|row| !row[*column].is_empty());
            let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
            let columns: Vec<_> =
                (0..rows[0].len()).filter(is_used).map(|column| (column, width(column))).collect();
            writeln!(f)?;
            for row in &rows {
                let cells = columns.iter().map(|&(column, width)| match column {
                    1..=4 => format!("{:>width$}  ", row[column]),
                    _ => format!("{:width$}  ", row[column]),
                });
                write!(f, "\n{}", cells.collect::<String>().trim_end())?;
            }
        }
        Ok(())
    }
}
