//! Self-contained HTML pages: inline styles and SVG, and no scripts. Every text given here is escaped.

mod bars;
mod layers;
mod plot;

use std::fmt::Write;

pub use layers::Accuracy;
pub use plot::{Axis, Mark, Point, Series, roof};

/// A longer table is folded, so that the charts stay in sight.
const MOST_OPEN_ROWS: usize = 16;

pub struct Page {
    html: String,
}

impl Page {
    /// Starts a page of some kind, such as "Check", about a model or a machine.
    pub fn new(kind: &str, subject: &str) -> Self {
        let (kind, subject, style) = (escape(kind), escape(subject), include_str!("style.css"));
        Self {
            html: format!(
                "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
                 <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
                 <title>{kind}: {subject}</title>\n<style>\n{style}</style>\n</head>\n<body>\n\
                 <main class=\"anekit\">\n<p class=\"kind\">anekit {} · {kind}</p>\n<h1>{subject}</h1>\n",
                env!("CARGO_PKG_VERSION")
            ),
        }
    }

    fn raw(mut self, html: impl std::fmt::Display) -> Self {
        let _ = writeln!(self.html, "{html}");
        self
    }

    pub fn verdict(self, ok: bool, text: &str) -> Self {
        self.raw(format_args!(
            "<p class=\"verdict {}\">{}</p>",
            if ok { "good" } else { "bad" },
            escape(text)
        ))
    }

    pub fn heading(self, text: &str) -> Self {
        self.raw(format_args!("<h2>{}</h2>", escape(text)))
    }

    pub fn paragraph(self, text: &str) -> Self {
        self.raw(format_args!("<p class=\"note\">{}</p>", escape(text)))
    }

    /// Large figures side by side, each over its label.
    pub fn figures(self, figures: &[(String, String)]) -> Self {
        let card = |(figure, label): &(String, String)| {
            format!("<div><b>{}</b><span>{}</span></div>", escape(figure), escape(label))
        };
        self.raw(format_args!(
            "<div class=\"figures\">{}</div>",
            figures.iter().map(card).collect::<String>()
        ))
    }

    /// A table, without the columns that are empty. With no rows it is left out.
    pub fn table(self, caption: &str, columns: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        let rows: Vec<_> = rows.into_iter().collect();
        let is_open = rows.len() <= MOST_OPEN_ROWS;
        self.foldable_table(caption, columns, &rows, is_open)
    }

    pub fn foldable_table(
        self,
        caption: &str,
        columns: &[&str],
        rows: &[Vec<String>],
        is_open: bool,
    ) -> Self {
        if rows.is_empty() {
            return self;
        }
        let is_number =
            |cell: &str| cell.is_empty() || cell.trim_end_matches(['%', '×']).parse::<f64>().is_ok();
        let is_numeric =
            |column| rows.iter().filter_map(|row| row.get(column)).all(|cell: &String| is_number(cell));
        let class = |column| match column {
            _ if rows.iter().filter_map(|row| row.get(column)).all(String::is_empty) => None,
            _ if is_numeric(column) => Some(" class=\"number\""),
            _ => Some(""),
        };
        let classes: Vec<_> = (0..columns.len()).map(class).collect();
        let line = |tag: &str, cells: &mut dyn Iterator<Item = &str>| {
            let cell = |(text, class): (&str, &Option<&str>)| {
                class.map(|class| format!("<{tag}{class}>{}</{tag}>", escape(text)))
            };
            format!("<tr>{}</tr>\n", cells.zip(&classes).filter_map(cell).collect::<String>())
        };
        let body: String = rows.iter().map(|row| line("td", &mut row.iter().map(String::as_str))).collect();
        self.raw(format_args!(
            "<details{}><summary>{} ({})</summary><table>\n{}{body}</table></details>",
            if is_open { " open" } else { "" },
            escape(caption),
            rows.len(),
            line("th", &mut columns.iter().copied())
        ))
    }

    pub fn finish(self) -> String {
        self.raw("</main>\n</body>\n</html>").html
    }
}

/// One of the colours that `style.css` defines for both light and dark.
#[derive(Clone, Copy, PartialEq)]
pub enum Colour {
    Blue,
    Orange,
    Green,
    Purple,
    Grey,
    Red,
}

impl Colour {
    fn class(self) -> &'static str {
        ["blue", "orange", "green", "purple", "grey", "red"][self as usize]
    }
}

fn legend<'a>(entries: impl IntoIterator<Item = (Colour, &'a str)>) -> String {
    let entry = |(colour, label): (Colour, &str)| {
        format!("<span><i class=\"{}\"></i>{}</span>", colour.class(), escape(label))
    };
    format!("<p class=\"legend\">{}</p>", entries.into_iter().map(entry).collect::<String>())
}

fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '&' => escaped.push_str("&amp;"),
            '<' => escaped.push_str("&lt;"),
            '>' => escaped.push_str("&gt;"),
            '"' => escaped.push_str("&quot;"),
            '\'' => escaped.push_str("&#39;"),
            _ if character.is_control() && !character.is_whitespace() => escaped.push('\u{fffd}'),
            _ => escaped.push(character),
        }
    }
    escaped
}

/// A number to three significant digits, or whole if it has more before the point.
pub fn significant(number: f64) -> String {
    match number.abs() {
        0.0 => "0".into(),
        size if !size.is_finite() => number.to_string(),
        size if !(1e-4..1e7).contains(&size) => format!("{number:.2e}"),
        size => format!("{number:.*}", (2.0 - size.log10().floor()).max(0.0) as usize),
    }
}
