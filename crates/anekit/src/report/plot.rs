//! Points and lines against two axes.

use super::{Colour, Page, escape, legend, significant};

pub(super) const WIDTH: f64 = 920.0;
pub(super) const LEFT: f64 = 64.0;
pub(super) const RIGHT: f64 = WIDTH - 24.0;
pub(super) const TOP: f64 = 10.0;
const MOST_TICKS: usize = 10;

#[derive(Clone, Copy)]
pub struct Axis<'a> {
    label: &'a str,
    /// Ticks are at powers of this. `None` is a linear axis from zero.
    base: Option<f64>,
}

/// An axis that has been fitted to its values and laid between two coordinates.
pub(super) struct Scale<'a> {
    axis: Axis<'a>,
    ticks: Vec<f64>,
    from: f64,
    to: f64,
}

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

impl<'a> Axis<'a> {
    pub fn linear(label: &'a str) -> Self {
        Self { label, base: None }
    }

    pub fn logarithmic(label: &'a str, base: f64) -> Self {
        Self { label, base: Some(base) }
    }

    fn can_show(self, value: f64) -> bool {
        value.is_finite() && (value > 0.0 || self.base.is_none())
    }

    pub(super) fn spanning(self, values: impl Iterator<Item = f64>, from: f64, to: f64) -> Scale<'a> {
        let widen = |(least, most): (f64, f64), value: f64| (least.min(value), most.max(value));
        let (least, most) = values.filter(|&value| self.can_show(value)).fold((f64::MAX, 0.0), widen);
        let (least, most) = if most > 0.0 { (least, most) } else { (1.0, 1.0) };
        let ticks = match self.base {
            Some(base) => {
                // The margin keeps an exact power from being rounded outward.
                let first = (least.log(base) + 1e-9).floor() as i32;
                let span = ((most.log(base) - 1e-9).ceil() as i32 - first).max(1) as usize;
                let step = span.div_ceil(MOST_TICKS);
                (0..=span.div_ceil(step)).map(|tick| base.powi(first + (tick * step) as i32)).collect()
            }
            None => {
                let decade = 10f64.powf((most / 5.0).log10().floor());
                let mut steps = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * decade);
                let step = steps.find(|step| most / step <= 5.0).unwrap_or(10.0 * decade);
                (0..=(most / step).ceil() as usize).map(|tick| tick as f64 * step).collect()
            }
        };
        Scale { axis: self, ticks, from, to }
    }
}

impl Scale<'_> {
    pub(super) fn position(&self, value: f64) -> f64 {
        let ends = [value, self.ticks[0], self.ticks[self.ticks.len() - 1]];
        let [value, first, last] =
            ends.map(|value| if self.axis.base.is_some() { value.ln() } else { value });
        self.from + (self.to - self.from) * (value - first) / (last - first)
    }

    fn labelled_ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let label = |tick: f64| match significant(tick) {
            text if text.contains('e') => format!("{tick:.0e}"),
            text if text.contains('.') => text.trim_end_matches('0').trim_end_matches('.').into(),
            text => text,
        };
        self.ticks.iter().map(move |&tick| (self.position(tick), label(tick)))
    }
}

impl Page {
    /// Points that an axis cannot show, such as 0 on a logarithmic one, are left out.
    pub fn plot(self, x: Axis, y: Axis, series: &[Series]) -> Self {
        const BOTTOM: f64 = 230.0;
        let is_shown = |point: &&Point| x.can_show(point.x) && y.can_show(point.y);
        let all = || series.iter().flat_map(|series| &series.points).filter(is_shown);
        if all().next().is_none() {
            return self.paragraph("There is nothing to draw.");
        }
        let across = x.spanning(all().map(|point| point.x), LEFT, RIGHT);
        let up = y.spanning(all().map(|point| point.y), BOTTOM, TOP);
        let mut body = horizontal_grid(&up) + &vertical_grid(&across, BOTTOM);
        for Series { colour, mark, points, .. } in series {
            let place = |point: &Point| (across.position(point.x), up.position(point.y));
            body += &format!("<g class=\"{}\">", colour.class());
            if let Mark::Curve | Mark::Limit = mark {
                let corners =
                    points.iter().filter(is_shown).map(place).map(|(x, y)| format!("{x:.1},{y:.1} "));
                let class = if *mark == Mark::Limit { " class=\"dashed\"" } else { "" };
                body += &format!("<polyline{class} points=\"{}\"/>", corners.collect::<String>());
            }
            for point in points.iter().filter(is_shown).filter(|_| *mark != Mark::Limit) {
                let ((x, y), tip) = (place(point), escape(&point.tip));
                let class = if *mark == Mark::Rings { " class=\"hollow\"" } else { "" };
                body += &format!(
                    "<circle{class} cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3.5\"><title>{tip}</title></circle>\n"
                );
            }
            body += "</g>";
        }
        let drawn = series.iter().filter(|series| series.points.iter().any(|point| is_shown(&point)));
        self.raw(svg(&format!("{} against {}", y.label, x.label), BOTTOM + 40.0, &body))
            .raw(legend(drawn.map(|series| (series.colour, series.label.as_str()))))
    }
}

pub(super) fn svg(label: &str, height: f64, body: &str) -> String {
    format!(
        "<svg viewBox=\"0 0 {WIDTH} {height}\" role=\"img\" aria-label=\"{}\">\n{body}</svg>",
        escape(label)
    )
}

pub(super) fn horizontal_grid(scale: &Scale) -> String {
    let rule = |(y, label): (f64, String)| {
        format!(
            "<line x1=\"{LEFT}\" x2=\"{RIGHT}\" y1=\"{y:.1}\" y2=\"{y:.1}\"/>\
             <text x=\"{}\" y=\"{:.1}\" text-anchor=\"end\">{label}</text>\n",
            LEFT - 6.0,
            y + 4.0
        )
    };
    let (middle, label) = ((scale.from + scale.to) / 2.0, escape(scale.axis.label));
    let title = format!(
        "<text transform=\"translate(11 {middle}) rotate(-90)\" text-anchor=\"middle\">{label}</text>\n"
    );
    scale.labelled_ticks().map(rule).chain([title]).collect()
}

fn vertical_grid(scale: &Scale, bottom: f64) -> String {
    let text = |x: f64, y: f64, label: &str| {
        format!("<text x=\"{x:.1}\" y=\"{y}\" text-anchor=\"middle\">{label}</text>\n")
    };
    let rule = |(x, label): (f64, String)| {
        format!("<line x1=\"{x:.1}\" x2=\"{x:.1}\" y1=\"{TOP}\" y2=\"{bottom}\"/>")
            + &text(x, bottom + 16.0, &label)
    };
    let title = text((LEFT + RIGHT) / 2.0, bottom + 34.0, &escape(scale.axis.label));
    scale.labelled_ticks().map(rule).chain([title]).collect()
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
