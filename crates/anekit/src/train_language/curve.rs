//! The loss curve, as an SVG picture.

use super::metrics::Record;

const LEFT: f64 = 64.0;
const RIGHT: f64 = 776.0;
const TOP: f64 = 48.0;
const BOTTOM: f64 = 396.0;
const TRAINING: &str = "#2563b0";
const VALIDATION: &str = "#c2570c";
/// A longer run is drawn as this many means of neighbouring steps.
const MOST_POINTS: usize = 700;

/// `first_validation_loss` is that of step 0, which has no record.
pub fn draw(records: &[Record], first_validation_loss: Option<f32>) -> String {
    let point = |step: usize, loss: Option<f32>| {
        Some((step as f64, f64::from(loss.filter(|loss| loss.is_finite())?)))
    };
    let steps: Vec<_> = records.iter().filter_map(|record| point(record.step, record.loss)).collect();
    let mean = |points: &[(f64, f64)]| {
        let count = points.len() as f64;
        points.iter().fold((0.0, 0.0), |sum, point| (sum.0 + point.0 / count, sum.1 + point.1 / count))
    };
    let training: Vec<_> = steps.chunks(steps.len().div_ceil(MOST_POINTS).max(1)).map(mean).collect();
    let later = records.iter().filter_map(|record| point(record.step, record.validation_loss));
    let validation: Vec<_> = point(0, first_validation_loss).into_iter().chain(later).collect();

    let losses = || training.iter().chain(&validation).map(|point| point.1);
    let low = losses().reduce(f64::min).unwrap_or(0.0);
    let high = losses().fold(low + 0.05, f64::max);
    let unit = round_unit(high - low);
    let (low, high) = ((low / unit).floor() * unit, (high / unit).ceil() * unit);
    let end = records.last().map_or(1, |record| record.step.max(1));
    let x = |step: f64| LEFT + (RIGHT - LEFT) * step / end as f64;
    let y = |loss: f64| BOTTOM - (BOTTOM - TOP) * (loss - low) / (high - low);
    let text = |x: f64, y: f64, anchor: &str, colour: &str, words: &str| {
        format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="{colour}">{words}</text>"#)
    };

    let mut parts = vec![
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="800" height="450" viewBox="0 0 800 450" font-family="sans-serif" font-size="13">"#.into(),
        r#"<title>Loss by step</title><rect width="800" height="450" fill="white"/>"#.into(),
        text(LEFT, 28.0, "start", "#222", "Loss, in nats per token"),
        text((LEFT + RIGHT) / 2.0, 438.0, "middle", "#555", "step"),
    ];
    let digits = (-unit.log10().floor()).max(0.0) as usize;
    for loss in (0..=((high - low) / unit).round() as usize).map(|index| low + index as f64 * unit) {
        parts.push(format!(r##"<path d="M{LEFT} {:.1}H{RIGHT}" stroke="#ddd"/>"##, y(loss)));
        parts.push(text(LEFT - 8.0, y(loss) + 4.0, "end", "#555", &format!("{loss:.digits$}")));
    }
    for step in (0..=end).step_by(round_unit(end as f64).max(1.0) as usize) {
        parts.push(text(x(step as f64), BOTTOM + 20.0, "middle", "#555", &step.to_string()));
    }
    for (points, name, colour, right) in
        [(&training, "training", TRAINING, RIGHT - 130.0), (&validation, "validation", VALIDATION, RIGHT)]
    {
        let Some((_, last)) = points.last() else { continue };
        let places: Vec<_> = points.iter().map(|&(step, loss)| (x(step), y(loss))).collect();
        let line: String = places.iter().map(|(x, y)| format!("{x:.1},{y:.1} ")).collect();
        parts
            .push(format!(r#"<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>"#));
        if places.len() <= 30 {
            let dot =
                |(x, y): &(f64, f64)| format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3.5" fill="{colour}"/>"#);
            parts.extend(places.iter().map(dot));
        }
        parts.push(text(right, 28.0, "end", colour, &format!("{name} {last:.3}")));
    }
    parts.join("\n") + "\n</svg>\n"
}

/// 1, 2 or 5 times a power of ten, such that at most eight of it span `range`.
fn round_unit(range: f64) -> f64 {
    let power = 10f64.powf((range / 8.0).log10().floor());
    [1.0, 2.0, 5.0].into_iter().find(|factor| factor * power * 8.0 >= range).unwrap_or(10.0) * power
}
