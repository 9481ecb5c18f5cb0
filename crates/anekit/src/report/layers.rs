//! The sections about a model's layers: placement, time, roofline, error and headroom.

use super::bars::Bar;
use super::plot::{Axis, Mark, Point, Series, roof};
use super::{Colour, Page, significant};
use crate::{Bound, Estimate, LayerEstimate};

const SLOWEST_LAYERS: usize = 5;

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

fn colour(bound: Bound) -> Colour {
    match bound {
        Bound::Arithmetic => Colour::Blue,
        Bound::WeightStream => Colour::Green,
        Bound::ActivationStream => Colour::Purple,
        Bound::Dispatch => Colour::Grey,
        Bound::Host => Colour::Orange,
    }
}

fn tip(layer: &LayerEstimate) -> String {
    format!("{} ({}): {} ms, {}", layer.name, layer.op, significant(layer.ms), layer.bound)
}

impl Page {
    pub fn estimate(self, estimate: &Estimate) -> Self {
        self.paragraph(&format!(
            "Times and energies are estimates for an {}, from a model fitted to published timings. None is measured.",
            estimate.chip
        ))
        .totals(estimate)
        .placement(estimate)
        .times(estimate)
        .roofline(estimate)
    }

    fn totals(self, estimate: &Estimate) -> Self {
        let time = |call: &Estimate| {
            let [ms, low, high] = [call.ms, call.ms_low, call.ms_high].map(significant);
            (format!("{ms} ms"), format!("{}; {low} to {high}", call.subject()))
        };
        let mut figures = vec![time(estimate)];
        figures.extend(estimate.prefill.as_deref().map(time));
        figures.push((format!("{} mJ", significant(estimate.millijoules)), "on the engine's rail".into()));
        figures.push((estimate.bound.to_string(), "takes most of the time".into()));
        if estimate.weight_bytes > 0 {
            let label =
                format!("to stream {} MB of weights", significant(estimate.weight_bytes as f64 / 1e6));
            figures.push((format!("{} ms", significant(estimate.weight_stream_ms)), label));
        }
        let part = |(bound, ms)| Bar {
            value: ms,
            colour: colour(bound),
            tip: format!("{bound} {} ms", significant(ms)),
        };
        let parts: Vec<_> = estimate.breakdown.iter().map(part).collect();
        let key: Vec<_> = parts.iter().map(|part| (part.colour, part.tip.clone())).collect();
        self.figures(&figures).strip("time by bound", &parts, &key)
    }

    fn placement(self, estimate: &Estimate) -> Self {
        let Estimate { layers, steps, dispatches, .. } = estimate;
        let cell = |layer: &LayerEstimate| Bar {
            value: 1.0,
            colour: if layer.host_reason.is_some() { Colour::Orange } else { Colour::Blue },
            tip: format!("{} ({}): {}", layer.name, layer.op, steps[layer.step].name()),
        };
        let on_host = |layer: &LayerEstimate| {
            Some(vec![layer.name.clone(), layer.op.clone(), layer.host_reason.clone()?])
        };
        let on_host: Vec<_> = layers.iter().filter_map(on_host).collect();
        let step_rows = steps.iter().map(|step| {
            vec![step.name(), step.bound.to_string(), significant(step.ms), significant(step.millijoules)]
        });
        let key = [(Colour::Blue, "engine".into()), (Colour::Orange, "host".into())];
        self.heading("Placement by layer")
            .paragraph(&format!(
                "Layers on the engine: {} of {}. Dispatches: {dispatches}.",
                layers.len() - on_host.len(),
                layers.len()
            ))
            .strip("placement by layer", &layers.iter().map(cell).collect::<Vec<_>>(), &key)
            .table("Layers on the host", &["Layer", "Op", "Why"], on_host)
            .foldable_table("Steps", &["Step", "Bound", "ms", "mJ"], &step_rows.collect::<Vec<_>>(), false)
    }

    fn times(self, estimate: &Estimate) -> Self {
        let bar =
            |layer: &LayerEstimate| Bar { value: layer.ms, colour: colour(layer.bound), tip: tip(layer) };
        let row = |layer: &LayerEstimate| {
            let (step, share) =
                (estimate.steps[layer.step].name(), format!("{:.1}%", 100.0 * layer.ms / estimate.ms));
            vec![
                layer.name.clone(),
                layer.op.clone(),
                step,
                layer.bound.to_string(),
                significant(layer.ms),
                share,
            ]
        };
        let columns = ["Layer", "Op", "Step", "Bound", "ms", "Share"];
        let key = Bound::ALL.map(|bound| (colour(bound), bound.to_string()));
        self.heading("Time by layer")
            .columns("estimated ms", &estimate.layers.iter().map(bar).collect::<Vec<_>>(), &key)
            .table(
                "Slowest layers",
                &columns,
                estimate.slowest_layers().into_iter().take(SLOWEST_LAYERS).map(row),
            )
            .foldable_table(
                "All layers",
                &columns,
                &estimate.layers.iter().map(row).collect::<Vec<_>>(),
                false,
            )
    }

    fn roofline(self, estimate: &Estimate) -> Self {
        let point = |layer: &LayerEstimate| {
            let operations = 2.0 * layer.macs as f64;
            Point { x: operations / layer.bytes as f64, y: operations / layer.ms / 1e9, tip: tip(layer) }
        };
        let of_bound = |bound| {
            let layers = estimate.layers.iter().filter(|layer| layer.bound == bound && layer.bytes > 0);
            Series {
                label: bound.to_string(),
                colour: colour(bound),
                mark: Mark::Dots,
                points: layers.map(point).collect(),
            }
        };
        let mut series = Vec::from(Bound::ALL.map(of_bound));
        let (tflops, gb_per_s) = (estimate.chip_tflops, estimate.chip_gb_per_s);
        let label = format!("fitted roof: {} TFLOPS, {} GB/s", significant(tflops), significant(gb_per_s));
        series.push(roof(label, tflops, gb_per_s, series.iter().flat_map(|series| &series.points)));
        self.heading("Roofline").paragraph("Each layer that multiplies on the engine and reads memory.").plot(
            Axis::logarithmic("operations for each byte of memory traffic", 10.0),
            Axis::logarithmic("estimated TFLOPS", 10.0),
            &series,
        )
    }

    pub fn accuracy(self, layers: &[Accuracy]) -> Self {
        let dots = |value: &dyn Fn(&Accuracy) -> f64| {
            Vec::from([(false, "agrees", Colour::Blue), (true, "diverges", Colour::Red)].map(
                |(diverges, label, colour)| {
                    let chosen =
                        layers.iter().zip(1..).filter(|(layer, _)| layer.cause.is_some() == diverges);
                    let point = |(layer, number): (&Accuracy, u32)| {
                        let [error, headroom] = [layer.error, layer.headroom].map(significant);
                        let tip =
                            format!("{} ({}): error {error}, headroom {headroom}×", layer.name, layer.op);
                        Point { x: number.into(), y: value(layer), tip }
                    };
                    Series {
                        label: label.into(),
                        colour,
                        mark: Mark::Dots,
                        points: chosen.map(point).collect(),
                    }
                },
            ))
        };
        let mut headrooms = dots(&|layer| layer.headroom);
        headrooms.push(Series::limit(
            "overflow".into(),
            Colour::Grey,
            [(0.0, 1.0), (layers.len() as f64, 1.0)],
        ));
        let rows = layers.iter().map(|layer| {
            let (error, headroom) = (significant(layer.error), format!("{}×", significant(layer.headroom)));
            vec![
                layer.name.clone(),
                layer.op.clone(),
                error,
                headroom,
                layer.cause.clone().unwrap_or_default(),
            ]
        });
        let order = Axis::linear("layers, in the order in which they run");
        let errors = dots(&|layer| if layer.error.is_nan() { 1.0 } else { layer.error.clamp(1e-7, 1.0) });
        self.heading("Error by layer")
            .paragraph(
                "Against the CPU's fp32 result. An error below 1e-7 or above 1 is drawn at that limit.",
            )
            .plot(order, Axis::logarithmic("relative error", 10.0), &errors)
            .heading("Headroom by layer")
            .paragraph("How many times larger a layer's values could be before they overflow.")
            .plot(order, Axis::logarithmic("headroom", 10.0), &headrooms)
            .table("Error and headroom of each layer", &["Layer", "Op", "Error", "Headroom", "Cause"], rows)
    }
}
