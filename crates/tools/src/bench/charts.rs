//! A benchmark run as a page: each suite's curves, beside the published results for the chip.

use anekit_compiler::estimate::{Machine, Published, rated_tops};
use anekit_report::{Axis, Colour, Mark, Page, Point, Series, roof, significant};
use anekit_runtime::Wrapper;

use super::products::{PEAK_CHANNELS, PEAK_POSITIONS, SWEEP_POSITIONS};
use super::workload::{Supply, Workload};
use super::{BenchResult, Benchmark, Suite};

const COLOURS: [Colour; 4] = [Colour::Blue, Colour::Green, Colour::Purple, Colour::Red];

impl Benchmark {
    /// A self-contained page with each suite's curves and table, and a roofline.
    pub fn to_html(&self) -> String {
        let failures = self.failures().count();
        let verdict = match failures {
            0 => format!("Every figure is {}. Every output was checked.", self.origin()),
            _ => format!("Failures: {failures}. Every other figure is {}.", self.origin()),
        };
        let mut page = Page::new("Benchmarks", &self.device.to_string()).verdict(failures == 0, &verdict);
        for results in self.suites() {
            let suite = results[0].suite;
            let heading = format!("{suite}{}", if self.measured { "" } else { " (estimated)" });
            let rows = results.iter().map(|result| result.cells().into());
            page =
                self.curves(page.heading(&heading), suite, results).table("Results", &self.columns(), rows);
        }
        self.roofline(page).finish()
    }

    fn label(&self, unit: &str) -> String {
        format!("{}{unit}", if self.measured { "" } else { "estimated " })
    }

    fn curves(&self, page: Page, suite: Suite, results: &[BenchResult]) -> Page {
        let (across, up) = match suite {
            Suite::Dispatch => ("requests in flight", "calls/s"),
            Suite::Matmul => ("size of each side", "TFLOPS"),
            Suite::Peak => ("layers", "TFLOPS, or TOPS for int8"),
            Suite::Sram => ("working set in MB", "TFLOPS"),
            _ => return page,
        };
        let curve = |(results, colour): (&[BenchResult], _)| {
            let points = results.iter().filter_map(|result| point(result, result.size?)).collect();
            Series { label: results[0].name.clone(), colour, mark: Mark::Curve, points }
        };
        let curves = results.chunk_by(|result, next| result.name == next.name);
        let curves =
            curves.filter(|results| results.iter().any(|result| result.size.and(result.rate).is_some()));
        let mut series: Vec<_> = curves.zip(COLOURS).map(curve).collect();
        if series.is_empty() {
            return page;
        }
        series.push(self.published(|workload| match (suite, workload.depth) {
            (Suite::Matmul, 1) if workload.positions == workload.channels => Some(workload.channels as f64),
            (Suite::Peak, depth)
                if (workload.channels, workload.positions) == (PEAK_CHANNELS, PEAK_POSITIONS) =>
            {
                Some(depth as f64)
            }
            (Suite::Sram, 1) if workload.positions == SWEEP_POSITIONS => Some(workload.weight_bytes() / 1e6),
            _ => None,
        }));
        if suite == Suite::Peak
            && let Some(rated) = rated_tops(*self.chip.inner())
        {
            let label = format!("Apple's rated {rated} TOPS for the {}", self.chip);
            series.push(Series::limit(label, Colour::Grey, [(1.0, rated), (256.0, rated)]));
        }
        let up = self.label(up);
        let up = if suite == Suite::Dispatch { Axis::linear(&up) } else { Axis::logarithmic(&up, 10.0) };
        page.plot(Axis::logarithmic(across, 2.0), up, &series)
    }

    fn roofline(&self, page: Page) -> Page {
        let of_suite = |(suite, colour): (Suite, Colour)| {
            let results = self.results.iter().filter(|result| result.suite == suite);
            let points = results.filter_map(|result| point(result, result.intensity?)).collect();
            Series { label: suite.to_string(), colour, mark: Mark::Dots, points }
        };
        let mut series: Vec<_> =
            [Suite::Matmul, Suite::Peak, Suite::Sram].into_iter().zip(COLOURS).map(of_suite).collect();
        if series.iter().all(|series| series.points.is_empty()) {
            return page;
        }
        series.push(self.published(|workload| Some(workload.intensity())));
        let machine = Machine::of(*self.chip.inner());
        let tflops = machine.tflops();
        let gb_per_s = machine.gb_per_s();
        let label = format!(
            "fitted fp16 roof of the {}: {} TFLOPS, {} GB/s",
            self.chip,
            significant(tflops),
            significant(gb_per_s)
        );
        series.push(roof(label, tflops, gb_per_s, series.iter().flat_map(|series| &series.points)));
        page.heading("Roofline").plot(
            Axis::logarithmic("operations for each byte of weights, input and output", 10.0),
            Axis::logarithmic(&self.label("TFLOPS, or TOPS for int8"), 10.0),
            &series,
        )
    }

    /// The published square products on chips of this generation, of those that `place` puts on the chart.
    fn published(&self, place: impl Fn(&Workload) -> Option<f64>) -> Series {
        let generation = self.chip.inner().generation();
        let point = |row: Published| {
            let workload = as_workload(&row)?;
            let copies = if row.text("host_copy") == "yes" { ", with the host's copies" } else { "" };
            let what = ["chip", "kind", "dtype", "source"].map(|column| row.text(column)).join(", ");
            let tip = format!("{what}: {} ms{copies}", row.ms());
            Some(Point { x: place(&workload)?, y: workload.operations() / row.ms() / 1e9, tip })
        };
        Series {
            label: format!("published by others for the engine of M{generation} chips"),
            colour: Colour::Orange,
            mark: Mark::Rings,
            points: Published::steady()
                .filter(|row| row.chip().generation() == generation)
                .filter_map(point)
                .collect(),
        }
    }
}

fn point(result: &BenchResult, x: f64) -> Option<Point> {
    let [name, size, time, _, rate, _] = result.cells();
    Some(Point { x, y: result.rate?, tip: format!("{name}, {size}: {time}, {rate}") })
}

fn as_workload(row: &Published) -> Option<Workload> {
    let [inputs, outputs, height, width, depth] =
        ["cin", "cout", "height", "width", "depth"].map(|column| row.count_or(column, 1));
    let weights = match row.text("dtype") {
        "fp16" => Supply::Constant,
        "w8a8" => Supply::Int8,
        _ => return None,
    };
    let is_product = ["matmul", "conv1x1"].iter().any(|kind| row.text("kind").starts_with(kind));
    (is_product && inputs == outputs)
        .then(|| Workload { weights, ..Workload::conv(inputs, height * width, depth) })
}
