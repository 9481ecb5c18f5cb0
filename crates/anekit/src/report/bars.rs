//! Charts with one bar for each layer, in the order in which they run.

use super::plot::{Axis, LEFT, RIGHT, TOP, WIDTH, horizontal_grid, svg};
use super::{Colour, Page, escape, legend};

pub struct Bar {
    pub value: f64,
    pub colour: Colour,
    /// Shown when the pointer rests on the bar.
    pub tip: String,
}

impl Page {
    /// Bars whose heights are their values.
    pub(super) fn columns(self, unit: &str, bars: &[Bar], key: &[(Colour, String)]) -> Self {
        const BOTTOM: f64 = 170.0;
        const WIDEST: f64 = 60.0;
        let axis = Axis::linear(unit).spanning(bars.iter().map(|bar| bar.value), BOTTOM, TOP);
        let pitch = (RIGHT - LEFT) / bars.len() as f64;
        let width = (0.85 * pitch).clamp(1.0, WIDEST);
        let column = |(index, bar): (usize, &Bar)| {
            let top = axis.position(bar.value);
            rectangle(bar, [LEFT + (index as f64 + 0.5) * pitch - width / 2.0, top, width, BOTTOM - top])
        };
        let columns: String =
            bars.iter().enumerate().filter(|(_, bar)| bar.value > 0.0).map(column).collect();
        let caption = format!(
            "<text x=\"{}\" y=\"{}\" text-anchor=\"middle\">layers, in the order in which they run</text>",
            (LEFT + RIGHT) / 2.0,
            BOTTOM + 18.0
        );
        self.raw(svg(unit, BOTTOM + 24.0, &(horizontal_grid(&axis) + &columns + &caption))).key(bars, key)
    }

    /// Bars end to end, whose lengths are their values.
    pub(super) fn strip(self, label: &str, bars: &[Bar], key: &[(Colour, String)]) -> Self {
        const HEIGHT: f64 = 22.0;
        let scale = WIDTH / bars.iter().map(|bar| bar.value).sum::<f64>();
        let mut left = 0.0;
        let mut cells = String::new();
        for bar in bars.iter().filter(|bar| bar.value > 0.0) {
            let length = bar.value * scale;
            cells += &rectangle(bar, [left, 0.0, if length > 4.0 { length - 1.0 } else { length }, HEIGHT]);
            left += length;
        }
        self.raw(svg(label, HEIGHT + 2.0, &cells)).key(bars, key)
    }

    fn key(self, bars: &[Bar], key: &[(Colour, String)]) -> Self {
        let used =
            key.iter().filter(|(colour, _)| bars.iter().any(|bar| bar.colour == *colour && bar.value > 0.0));
        self.raw(legend(used.map(|(colour, label)| (*colour, label.as_str()))))
    }
}

fn rectangle(bar: &Bar, [x, y, width, height]: [f64; 4]) -> String {
    format!(
        "<rect class=\"{}\" x=\"{x:.2}\" y=\"{y:.1}\" width=\"{width:.2}\" height=\"{height:.1}\"><title>{}</title></rect>\n",
        bar.colour.class(),
        escape(&bar.tip)
    )
}
