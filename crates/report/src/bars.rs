//! Charts with one bar for each layer, in the order in which they run.

use minijinja::Value;

use crate::chart::{Chart, LEFT, RIGHT, TOP, WIDTH};
use crate::{Axis, Colour};

pub struct Bar {
    pub value: f64,
    pub colour: Colour,
    /// Shown when the pointer rests on the bar.
    pub tip: String,
}

/// Bars whose heights are their values.
pub fn columns(unit: &str, bars: &[Bar], key: &[(Colour, String)]) -> Value {
    const BOTTOM: f64 = 170.0;
    const WIDEST: f64 = 60.0;
    let axis = Axis::linear(unit).spanning(bars.iter().map(|bar| bar.value), BOTTOM, TOP);
    let pitch = (RIGHT - LEFT) / bars.len() as f64;
    let width = (0.85 * pitch).clamp(1.0, WIDEST);
    let mut chart = with_key(bars, key);
    chart.horizontal_grid(&axis);
    for (index, bar) in bars.iter().enumerate().filter(|(_, bar)| bar.value > 0.0) {
        let left = LEFT + (index as f64 + 0.5) * pitch - width / 2.0;
        let top = axis.position(bar.value);
        chart.bar(bar.colour, [left, top, width, BOTTOM - top], &bar.tip);
    }
    chart.caption(BOTTOM + 18.0, "layers, in the order in which they run");
    chart.finish(unit, BOTTOM + 24.0)
}

/// Bars end to end, whose lengths are their values.
pub fn strip(label: &str, bars: &[Bar], key: &[(Colour, String)]) -> Value {
    const HEIGHT: f64 = 22.0;
    let scale = WIDTH / bars.iter().map(|bar| bar.value).sum::<f64>();
    let mut chart = with_key(bars, key);
    let mut left = 0.0;
    for bar in bars.iter().filter(|bar| bar.value > 0.0) {
        let length = bar.value * scale;
        let gap = if length > 4.0 { 1.0 } else { 0.0 };
        chart.bar(bar.colour, [left, 0.0, length - gap, HEIGHT], &bar.tip);
        left += length;
    }
    chart.finish(label, HEIGHT + 2.0)
}

/// A chart whose legend has the colours that are used.
fn with_key(bars: &[Bar], key: &[(Colour, String)]) -> Chart {
    let mut chart = Chart::default();
    for (colour, label) in key {
        if bars.iter().any(|bar| bar.colour == *colour && bar.value > 0.0) {
            chart.key(*colour, label);
        }
    }
    chart
}
