//! An estimate as sections of a page: totals, placement, time by layer and a roofline.

use anekit_report::{Axis, Bar, Colour, Mark, Page, Point, Series, roof, significant};

use super::{Bound, Estimate, LayerEstimate};

const SLOWEST_LAYERS: usize = 5;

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

pub fn add_estimate(page: Page, estimate: &Estimate) -> Page {
    let mut page = page.paragraph(&format!(
        "Times and energies are estimates for an {}, from a model fitted to published timings. None is measured.",
        estimate.chip
    ));
    for section in [totals, placement, times, roofline] {
        page = section(page, estimate);
    }
    page
}

fn totals(page: Page, estimate: &Estimate) -> Page {
    let time = |call: &Estimate| {
        let [ms, low, high] = [call.ms, call.ms_low, call.ms_high].map(significant);
        (format!("{ms} ms"), format!("{}; {low} to {high}", call.subject()))
    };
    let mut figures = vec![time(estimate)];
    figures.extend(estimate.decode.as_deref().map(time));
    figures.extend(estimate.prefill.as_deref().map(time));
    figures.push((format!("{} mJ", significant(estimate.millijoules)), "on the engine's rail".into()));
    figures.push((estimate.bound.to_string(), "takes most of the time".into()));
    if estimate.weight_bytes > 0 {
        let label = format!("to stream {} MB of weights", significant(estimate.weight_bytes as f64 / 1e6));
        figures.push((format!("{} ms", significant(estimate.weight_stream_ms)), label));
    }
    let part = |(bound, ms)| Bar {
        value: ms,
        colour: colour(bound),
        tip: format!("{bound} {} ms", significant(ms)),
    };
    let parts: Vec<_> = estimate.breakdown.iter().map(part).collect();
    let key: Vec<_> = parts.iter().map(|part| (part.colour, part.tip.clone())).collect();
    page.figures(&figures).strip("time by bound", &parts, &key)
}

fn placement(page: Page, estimate: &Estimate) -> Page {
    let Estimate { layers, steps, dispatches, .. } = estimate;
    let cell = |layer: &LayerEstimate| Bar {
        value: 1.0,
        colour: if layer.host_reason.is_some() { Colour::Orange } else { Colour::Blue },
        tip: format!("{} ({}): {}", layer.name, layer.op, steps[layer.step].name()),
    };
    let on_host =
        |layer: &LayerEstimate| Some(vec![layer.name.clone(), layer.op.clone(), layer.host_reason.clone()?]);
    let on_host: Vec<_> = layers.iter().filter_map(on_host).collect();
    let step_rows = steps.iter().map(|step| {
        vec![step.name(), step.bound.to_string(), significant(step.ms), significant(step.millijoules)]
    });
    let key = [(Colour::Blue, "engine".into()), (Colour::Orange, "host".into())];
    page.heading("Placement by layer")
        .paragraph(&format!(
            "Layers on the engine: {} of {}. Dispatches: {dispatches}.",
            layers.len() - on_host.len(),
            layers.len()
        ))
        .strip("placement by layer", &layers.iter().map(cell).collect::<Vec<_>>(), &key)
        .table("Layers on the host", &["Layer", "Op", "Why"], on_host)
        .foldable_table("Steps", &["Step", "Bound", "ms", "mJ"], &step_rows.collect::<Vec<_>>(), false)
}

fn times(page: Page, estimate: &Estimate) -> Page {
    let bar = |layer: &LayerEstimate| Bar { value: layer.ms, colour: colour(layer.bound), tip: tip(layer) };
    let row = |layer: &LayerEstimate| {
        let step = estimate.steps[layer.step].name();
        let share = format!("{:.1}%", 100.0 * layer.ms / estimate.ms);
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
    page.heading("Time by layer")
        .columns("estimated ms", &estimate.layers.iter().map(bar).collect::<Vec<_>>(), &key)
        .table(
            "Slowest layers",
            &columns,
            estimate.slowest_layers().into_iter().take(SLOWEST_LAYERS).map(row),
        )
        .foldable_table("All layers", &columns, &estimate.layers.iter().map(row).collect::<Vec<_>>(), false)
}

fn roofline(page: Page, estimate: &Estimate) -> Page {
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
    let tflops = estimate.chip_tflops;
    let gb_per_s = estimate.chip_gb_per_s;
    let label = format!("fitted roof: {} TFLOPS, {} GB/s", significant(tflops), significant(gb_per_s));
    series.push(roof(label, tflops, gb_per_s, series.iter().flat_map(|series| &series.points)));
    page.heading("Roofline").paragraph("Each layer that multiplies on the engine and reads memory.").plot(
        Axis::logarithmic("operations for each byte of memory traffic", 10.0),
        Axis::logarithmic("estimated TFLOPS", 10.0),
        &series,
    )
}
