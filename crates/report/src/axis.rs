//! Axes, and their ticks at round numbers.

use crate::significant;

const MOST_TICKS: usize = 10;
/// A linear axis has at most this many steps between its least and its greatest value.
const MOST_STEPS: f64 = 5.0;

#[derive(Clone, Copy)]
pub struct Axis<'a> {
    pub(crate) label: &'a str,
    spacing: Spacing,
}

#[derive(Clone, Copy)]
enum Spacing {
    FromZero,
    /// Linear, over just the values, and at least this wide.
    Fitted {
        narrowest: f64,
    },
    /// Ticks are at powers of the base.
    Logarithmic {
        base: f64,
    },
}

/// An axis that has been fitted to its values and laid between two coordinates.
pub struct Scale<'a> {
    axis: Axis<'a>,
    ticks: Vec<f64>,
    from: f64,
    to: f64,
}

impl<'a> Axis<'a> {
    pub fn linear(label: &'a str) -> Self {
        Self { label, spacing: Spacing::FromZero }
    }

    pub fn fitted(label: &'a str, narrowest: f64) -> Self {
        Self { label, spacing: Spacing::Fitted { narrowest } }
    }

    pub fn logarithmic(label: &'a str, base: f64) -> Self {
        Self { label, spacing: Spacing::Logarithmic { base } }
    }

    fn is_logarithmic(self) -> bool {
        matches!(self.spacing, Spacing::Logarithmic { .. })
    }

    pub(crate) fn can_show(self, value: f64) -> bool {
        value.is_finite() && (value > 0.0 || !self.is_logarithmic())
    }

    pub(crate) fn spanning(self, values: impl Iterator<Item = f64>, from: f64, to: f64) -> Scale<'a> {
        let mut least = f64::MAX;
        let mut most = 0f64;
        for value in values.filter(|&value| self.can_show(value)) {
            least = least.min(value);
            most = most.max(value);
        }
        if most == 0.0 {
            least = least.min(1.0);
            most = 1.0;
        }
        let ticks = match self.spacing {
            Spacing::FromZero => even_ticks(0.0, most),
            // Far from zero, a narrow range is lost in rounding.
            Spacing::Fitted { narrowest } => {
                even_ticks(least, most.max(least + narrowest).max(least * 1.001))
            }
            Spacing::Logarithmic { base } => powers(base, least, most),
        };
        Scale { axis: self, ticks, from, to }
    }
}

/// Ticks 1, 2 or 5 times a power of ten apart.
fn even_ticks(least: f64, most: f64) -> Vec<f64> {
    let range = most - least;
    let decade = 10f64.powf((range / MOST_STEPS).log10().floor());
    let mut steps = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * decade);
    let step = steps.find(|step| range / step <= MOST_STEPS).unwrap_or(10.0 * decade);
    let first = (least / step).floor() as i64;
    let last = (most / step).ceil() as i64;
    (first..=last).map(|tick| tick as f64 * step).collect()
}

fn powers(base: f64, least: f64, most: f64) -> Vec<f64> {
    // The margin keeps an exact power from being rounded outward.
    let first = (least.log(base) + 1e-9).floor() as i32;
    let span = ((most.log(base) - 1e-9).ceil() as i32 - first).max(1) as usize;
    let step = span.div_ceil(MOST_TICKS);
    (0..=span.div_ceil(step)).map(|tick| base.powi(first + (tick * step) as i32)).collect()
}

impl Scale<'_> {
    pub fn label(&self) -> &str {
        self.axis.label
    }

    pub fn middle(&self) -> f64 {
        (self.from + self.to) / 2.0
    }

    pub fn position(&self, value: f64) -> f64 {
        let mut numbers = [value, self.ticks[0], self.ticks[self.ticks.len() - 1]];
        if self.axis.is_logarithmic() {
            numbers = numbers.map(f64::ln);
        }
        let [value, first, last] = numbers;
        self.from + (self.to - self.from) * (value - first) / (last - first)
    }

    pub fn labelled_ticks(&self) -> impl Iterator<Item = (f64, String)> {
        self.ticks.iter().map(|&tick| (self.position(tick), self.spell(tick)))
    }

    fn spell(&self, tick: f64) -> String {
        if let Spacing::Fitted { .. } = self.axis.spacing {
            // These ticks may differ only in a late digit.
            let step = self.ticks[1] - self.ticks[0];
            let decimals = (-(step * 1.01).log10().floor()).max(0.0) as usize;
            return format!("{tick:.decimals$}");
        }
        match significant(tick) {
            text if text.contains('e') => format!("{tick:.0e}"),
            text if text.contains('.') => text.trim_end_matches('0').trim_end_matches('.').into(),
            text => text,
        }
    }
}
