//! The timings that others have published, as `data/README.md` describes them.

use std::collections::HashMap;

use crate::Chip;

const TABLE: &str = include_str!("../../data/measurements.csv");

/// One row of the table.
pub struct Published(HashMap<&'static str, &'static str>);

impl Published {
    /// The timings of whole calls that are not flagged as noisy.
    pub fn steady() -> impl Iterator<Item = Self> {
        Self::steady_with_parts().filter(Self::is_whole_call)
    }

    /// Those, and the timings of a part of a call.
    pub(super) fn steady_with_parts() -> impl Iterator<Item = Self> {
        let mut lines = TABLE.lines().map(|line| line.split(','));
        let header = lines.next().expect("the table has a header");
        let rows = lines.map(move |cells| Self(header.clone().zip(cells).collect()));
        rows.filter(|row| !row.text("flag").contains("noisy"))
    }

    pub(super) fn is_whole_call(&self) -> bool {
        !matches!(self.text("stat"), "slope" | "engine")
    }

    pub fn text(&self, column: &str) -> &'static str {
        self.0[column]
    }

    pub fn count_or(&self, column: &str, default: usize) -> usize {
        self.text(column).parse().unwrap_or(default)
    }

    pub fn chip(&self) -> Chip {
        self.text("chip").parse().expect("the fit reads every chip")
    }

    pub fn ms(&self) -> f64 {
        self.text("ms").parse().expect("the fit reads every time")
    }
}

/// Apple's figure for one engine, in trillions of operations a second. The M4's counts int8; later chips have none.
pub fn rated_tops(chip: Chip) -> Option<f64> {
    [11.0, 15.8, 15.8, 38.0].get(usize::from(chip.generation()) - 1).copied()
}
