//! The shapes of one chart, in the coordinates of its picture.

use minijinja::{Value, context};

use crate::axis::Scale;

pub const WIDTH: f64 = 920.0;
pub const LEFT: f64 = 64.0;
pub const RIGHT: f64 = WIDTH - 24.0;
pub const TOP: f64 = 10.0;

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

#[derive(Default)]
pub struct Chart {
    rules: Vec<Value>,
    labels: Vec<Value>,
    bars: Vec<Value>,
    lines: Vec<Value>,
    dots: Vec<Value>,
    legend: Vec<Value>,
}

fn short(coordinate: f64) -> String {
    format!("{coordinate:.2}")
}

impl Chart {
    fn rule(&mut self, from: (f64, f64), to: (f64, f64)) {
        let [x1, y1, x2, y2] = [from.0, from.1, to.0, to.1].map(short);
        self.rules.push(context! { x1, y1, x2, y2 });
    }

    fn label(&mut self, x: f64, y: f64, anchor: &str, text: &str) {
        self.labels.push(context! { x => short(x), y => short(y), anchor, text });
    }

    /// A line of text in the middle, below the drawing.
    pub fn caption(&mut self, y: f64, text: &str) {
        self.label((LEFT + RIGHT) / 2.0, y, "middle", text);
    }

    /// The rules and labels of the vertical axis.
    pub fn horizontal_grid(&mut self, scale: &Scale) {
        for (y, text) in scale.labelled_ticks() {
            self.rule((LEFT, y), (RIGHT, y));
            self.label(LEFT - 6.0, y + 4.0, "end", &text);
        }
        let y = short(scale.middle());
        self.labels
            .push(context! { x => 11, y, anchor => "middle", text => scale.label(), is_upright => true });
    }

    /// The rules and labels of the horizontal axis.
    pub fn vertical_grid(&mut self, scale: &Scale, bottom: f64) {
        for (x, text) in scale.labelled_ticks() {
            self.rule((x, TOP), (x, bottom));
            self.label(x, bottom + 16.0, "middle", &text);
        }
        self.caption(bottom + 34.0, scale.label());
    }

    pub fn bar(&mut self, colour: Colour, rectangle: [f64; 4], tip: &str) {
        let [x, y, width, height] = rectangle.map(short);
        self.bars.push(context! { colour => colour.class(), x, y, width, height, tip });
    }

    pub fn line(&mut self, colour: Colour, corners: &[(f64, f64)], is_dashed: bool) {
        let points: String = corners.iter().map(|(x, y)| format!("{x:.1},{y:.1} ")).collect();
        self.lines.push(context! { colour => colour.class(), points, is_dashed });
    }

    pub fn dot(&mut self, colour: Colour, (x, y): (f64, f64), is_hollow: bool, tip: &str) {
        self.dots.push(context! { colour => colour.class(), x => short(x), y => short(y), is_hollow, tip });
    }

    pub fn key(&mut self, colour: Colour, label: &str) {
        self.legend.push(context! { colour => colour.class(), label });
    }

    /// `label` says what the chart shows, for those who cannot see it.
    pub fn finish(self, label: &str, height: f64) -> Value {
        let Self { rules, labels, bars, lines, dots, legend } = self;
        context! { label, width => WIDTH as u32, height => height as u32, rules, labels, bars, lines, dots, legend }
    }
}
