//! The sections of a page that show each layer's error and headroom.

use anekit_report::{Axis, Colour, Mark, Page, Point, Series, significant};

/// How one layer's result on the engine compares with the CPU's.
pub struct Accuracy {
    pub name: String,
    pub op: String,
    /// Relative to the size of the CPU's result.
    pub error: f64,
    /// How many times larger its values could be before they overflow.
    pub headroom: f64,
    /// Why it diverges, if it does.
    pub cause: Option<String>,
}

pub fn add_accuracy(page: Page, layers: &[Accuracy]) -> Page {
    let errors = dots(layers, |layer| if layer.error.is_nan() { 1.0 } else { layer.error.clamp(1e-7, 1.0) });
    let mut headrooms = dots(layers, |layer| layer.headroom);
    headrooms.push(Series::limit("overflow".into(), Colour::Grey, [(0.0, 1.0), (layers.len() as f64, 1.0)]));
    let order = Axis::linear("layers, in the order in which they run");
    let columns = ["Layer", "Op", "Error", "Headroom", "Cause"];
    page.heading("Error by layer")
        .paragraph("Against the CPU's fp32 result. An error below 1e-7 or above 1 is drawn at that limit.")
        .plot(order, Axis::logarithmic("relative error", 10.0), &errors)
        .heading("Headroom by layer")
        .paragraph("How many times larger a layer's values could be before they overflow.")
        .plot(order, Axis::logarithmic("headroom", 10.0), &headrooms)
        .table("Error and headroom of each layer", &columns, layers.iter().map(row))
}

/// One series for the layers that agree, and one for those that diverge.
fn dots(layers: &[Accuracy], value: fn(&Accuracy) -> f64) -> Vec<Series> {
    let series =
        |label: &str, colour| Series { label: label.into(), colour, mark: Mark::Dots, points: Vec::new() };
    let mut agreeing = series("agrees", Colour::Blue);
    let mut diverging = series("diverges", Colour::Red);
    for (index, layer) in layers.iter().enumerate() {
        let [error, headroom] = [layer.error, layer.headroom].map(significant);
        let tip = format!("{} ({}): error {error}, headroom {headroom}×", layer.name, layer.op);
        let series = if layer.cause.is_some() { &mut diverging } else { &mut agreeing };
        series.points.push(Point { x: (index + 1) as f64, y: value(layer), tip });
    }
    vec![agreeing, diverging]
}

fn row(layer: &Accuracy) -> Vec<String> {
    let headroom = format!("{}×", significant(layer.headroom));
    let cause = layer.cause.clone().unwrap_or_default();
    vec![layer.name.clone(), layer.op.clone(), significant(layer.error), headroom, cause]
}
