//! A page, built part by part.

use minijinja::{Value, context};

use crate::render::render;
use crate::{Axis, Bar, Colour, Series, bars, plot};

/// A longer table is folded, so that the charts stay in sight.
const MOST_OPEN_ROWS: usize = 16;

pub struct Page {
    kind: String,
    subject: String,
    parts: Vec<Value>,
}

impl Page {
    /// Starts a page of some kind, such as "Check", about a model or a machine.
    pub fn new(kind: &str, subject: &str) -> Self {
        Self { kind: kind.into(), subject: subject.into(), parts: Vec::new() }
    }

    fn with(mut self, part: Value) -> Self {
        self.parts.push(part);
        self
    }

    pub fn verdict(self, ok: bool, text: &str) -> Self {
        self.with(context! { kind => "verdict", ok, text })
    }

    pub fn heading(self, text: &str) -> Self {
        self.with(context! { kind => "heading", text })
    }

    pub fn paragraph(self, text: &str) -> Self {
        self.with(context! { kind => "paragraph", text })
    }

    /// Large figures side by side, each over its label.
    pub fn figures(self, figures: &[(String, String)]) -> Self {
        let card = |(figure, label): &(String, String)| context! { figure => figure.as_str(), label => label.as_str() };
        let cards: Vec<_> = figures.iter().map(card).collect();
        self.with(context! { kind => "figures", cards })
    }

    /// A table, without the columns that are empty. With no rows it is left out.
    pub fn table(self, caption: &str, columns: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        let rows: Vec<_> = rows.into_iter().collect();
        let is_open = rows.len() <= MOST_OPEN_ROWS;
        self.foldable_table(caption, columns, &rows, is_open)
    }

    pub fn foldable_table(self, caption: &str, names: &[&str], rows: &[Vec<String>], is_open: bool) -> Self {
        if rows.is_empty() {
            return self;
        }
        let mut columns = Vec::new();
        for (index, &name) in names.iter().enumerate() {
            let cells: Vec<_> =
                rows.iter().filter_map(|row| row.get(index)).filter(|cell| !cell.is_empty()).collect();
            if !cells.is_empty() {
                let is_numeric =
                    cells.iter().all(|cell| cell.trim_end_matches(['%', '×']).parse::<f64>().is_ok());
                columns.push(context! { index, name, is_numeric });
            }
        }
        self.with(context! { kind => "table", caption, is_open, columns, rows => rows.to_vec() })
    }

    pub fn plot(self, x: Axis, y: Axis, series: &[Series]) -> Self {
        if plot::shown(x, y, series).is_empty() {
            return self.paragraph("There is nothing to draw.");
        }
        self.chart(plot::plot(x, y, series, 230.0))
    }

    /// Bars whose heights are their values.
    pub fn columns(self, unit: &str, bars: &[Bar], key: &[(Colour, String)]) -> Self {
        self.chart(bars::columns(unit, bars, key))
    }

    /// Bars end to end, whose lengths are their values.
    pub fn strip(self, label: &str, bars: &[Bar], key: &[(Colour, String)]) -> Self {
        self.chart(bars::strip(label, bars, key))
    }

    fn chart(self, chart: Value) -> Self {
        self.with(context! { kind => "chart", chart })
    }

    pub fn finish(self) -> String {
        let Self { kind, subject, parts } = self;
        render("page.html", context! { kind, subject, parts, version => env!("CARGO_PKG_VERSION") })
    }
}
