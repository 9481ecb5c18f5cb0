//! The loss curve, as an SVG picture.

use anekit_report::{Axis, Colour, Mark, Point, Series, picture};

use super::metrics::Record;

/// A longer run is drawn as this many means of neighbouring steps.
const MOST_POINTS: usize = 700;
/// More dots than this would hide their line.
const MOST_DOTS: usize = 30;
/// A range of losses narrower than this is noise, and is not to fill the picture.
const NARROWEST_RANGE: f64 = 0.05;

/// `first_validation_loss` is that of step 0, which has no record.
pub fn draw(records: &[Record], first_validation_loss: Option<f32>) -> String {
    let steps: Vec<_> = records.iter().filter_map(|record| point(record.step, record.loss)).collect();
    let training = steps.chunks(steps.len().div_ceil(MOST_POINTS).max(1)).map(mean).collect();
    let later = records.iter().filter_map(|record| point(record.step, record.validation_loss));
    let validation = point(0, first_validation_loss).into_iter().chain(later).collect();
    let curves =
        [series("training", Colour::Blue, training), series("validation", Colour::Orange, validation)];
    picture(Axis::linear("step"), Axis::fitted("loss, in nats per token", NARROWEST_RANGE), &curves)
}

fn point(step: usize, loss: Option<f32>) -> Option<Point> {
    let loss = loss.filter(|loss| loss.is_finite())?;
    Some(Point { x: step as f64, y: loss.into(), tip: format!("step {step}: {loss:.3}") })
}

fn mean(points: &[Point]) -> Point {
    let count = points.len() as f64;
    let x = points.iter().map(|point| point.x).sum::<f64>() / count;
    let y = points.iter().map(|point| point.y).sum::<f64>() / count;
    Point { x, y, tip: format!("step {x:.0}: {y:.3}") }
}

fn series(name: &str, colour: Colour, points: Vec<Point>) -> Series {
    let last = points.last().map_or(f64::NAN, |point| point.y);
    let mark = if points.len() <= MOST_DOTS { Mark::Curve } else { Mark::Line };
    Series { label: format!("{name} {last:.3}"), colour, mark, points }
}
