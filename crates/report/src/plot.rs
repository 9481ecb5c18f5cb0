//! Points and lines against two axes.

use minijinja::{Value, context};

use crate::chart::{Chart, LEFT, RIGHT, TOP};
use crate::render::render;
use crate::{Axis, Colour};

pub struct Point {
    pub x: f64,
    pub y: f64,
    pub tip: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mark {
    Dots,
    /// For other people's figures.
    Rings,
    /// Dots joined by a line.
    Curve,
    /// A line alone.
    Line,
    /// A dashed line alone.
    Limit,
}

pub struct Series {
    pub label: String,
    pub colour: Colour,
    pub mark: Mark,
    pub points: Vec<Point>,
}

impl Series {
    pub fn limit(label: String, colour: Colour, corners: impl IntoIterator<Item = (f64, f64)>) -> Self {
        let points = corners.into_iter().map(|(x, y)| Point { x, y, tip: String::new() }).collect();
        Self { label, colour, mark: Mark::Limit, points }
    }
}

/// A plot as a file of its own.
pub fn picture(x: Axis, y: Axis, series: &[Series]) -> String {
    render("picture.html", context! { chart => plot(x, y, series, 380.0) })
}

/// Points that an axis cannot show, such as 0 on a logarithmic one, are left out.
pub fn shown<'a>(x: Axis, y: Axis, series: impl IntoIterator<Item = &'a Series>) -> Vec<&'a Point> {
    let points = series.into_iter().flat_map(|series| &series.points);
    points.filter(|point| x.can_show(point.x) && y.can_show(point.y)).collect()
}

/// `bottom` is where the horizontal axis lies.
pub fn plot(x: Axis, y: Axis, all_series: &[Series], bottom: f64) -> Value {
    let all = shown(x, y, all_series);
    let across = x.spanning(all.iter().map(|point| point.x), LEFT, RIGHT);
    let up = y.spanning(all.iter().map(|point| point.y), bottom, TOP);
    let mut chart = Chart::default();
    chart.horizontal_grid(&up);
    chart.vertical_grid(&across, bottom);
    for series in all_series {
        let points = shown(x, y, [series]);
        if points.is_empty() {
            continue;
        }
        let places: Vec<_> =
            points.iter().map(|point| (across.position(point.x), up.position(point.y))).collect();
        if let Mark::Curve | Mark::Line | Mark::Limit = series.mark {
            chart.line(series.colour, &places, series.mark == Mark::Limit);
        }
        if let Mark::Curve | Mark::Dots | Mark::Rings = series.mark {
            for (point, &place) in points.iter().zip(&places) {
                chart.dot(series.colour, place, series.mark == Mark::Rings, &point.tip);
            }
        }
        chart.key(series.colour, &series.label);
    }
    chart.finish(&format!("{} against {}", y.label, x.label), bottom + 40.0)
}

/// The most that a chip can reach at each intensity, in TFLOPS against operations a byte, wide enough for `points`.
pub fn roof<'a>(
    label: String,
    tflops: f64,
    gb_per_s: f64,
    points: impl Iterator<Item = &'a Point>,
) -> Series {
    let ridge = tflops * 1e3 / gb_per_s;
    let intensities = points.map(|point| point.x).filter(|x| x.is_finite() && *x > 0.0);
    let (least, most) =
        intensities.fold((ridge / 2.0, ridge * 2.0), |(least, most), x| (x.min(least), x.max(most)));
    let [least, most] = [least.log10().floor(), most.log10().ceil()].map(|power| 10f64.powf(power));
    Series::limit(label, Colour::Grey, [(least, least * gb_per_s / 1e3), (ridge, tflops), (most, tflops)])
}
