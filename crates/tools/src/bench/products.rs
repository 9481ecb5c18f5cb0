//! The suites that sweep products: `matmul`, `peak` and `sram`.

use anekit_compiler::estimate::{is_in_notch, rated_tops};

use super::knee::{self, Sample};
use super::timing::Spread;
use super::workload::{Form, Supply, Workload};
use super::{BenchResult, Device, Run};

/// A sweep leaves out the points that would take longer than this for one call.
const LONGEST_CALL_MS: f64 = 2500.0;

pub const SWEEP_POSITIONS: usize = 64;
pub const PEAK_CHANNELS: usize = 512;
pub const PEAK_POSITIONS: usize = 4096;

impl Run {
    /// Times each workload, from small to large, and gives the results of the curve.
    fn sweep(&mut self, name: &str, unit: &'static str, points: &[(f64, Workload)]) -> &mut [BenchResult] {
        let first = self.results.len();
        let mut ms_per_operation = 0.0;
        let refusal = self.refusal(points[points.len() - 1].1);
        for &(size, workload) in points {
            let expected_ms = ms_per_operation * workload.operations();
            if let Some(refusal) = &refusal {
                self.add(name).skip(refusal);
                break;
            } else if expected_ms > LONGEST_CALL_MS && self.device() != Device::Sim {
                self.add(name)
                    .at(size, unit)
                    .skip(format!("one call would take about {:.0} s", expected_ms / 1e3));
                continue;
            }

            let time = self.time(workload);
            let rate_unit = if workload.weights == Supply::Int8 { "TOPS" } else { "TFLOPS" };
            let result = self.add(name).at(size, unit).figure("ms", time);
            result.per_second(workload.operations() / 1e12, rate_unit).intensity = Some(workload.intensity());
            ms_per_operation = result.median.map_or(ms_per_operation, |ms| ms / workload.operations());
        }
        &mut self.results[first..]
    }

    pub(super) fn matmul(&mut self) {
        let sizes: &[usize] =
            if self.settings.quick { &[128, 256] } else { &[128, 256, 512, 1024, 2048, 4096] };
        for (form, op) in [(Form::Matmul, "matmul"), (Form::Conv, "1x1 conv")] {
            for (weights, supply) in [(Supply::Constant, "constant"), (Supply::Runtime, "runtime")] {
                let point =
                    |&size| (size as f64, Workload { form, weights, ..Workload::conv(size, size, 1) });
                self.sweep(
                    &format!("{op}, {supply} weights"),
                    "cubed",
                    &Vec::from_iter(sizes.iter().map(point)),
                );
            }
        }
    }

    /// The chain that has given the highest published rates. A CPU reaches its peak on a narrower one.
    pub(super) fn peak_workload(&self, depth: usize) -> Workload {
        match self.device() {
            _ if self.settings.quick => Workload::conv(128, 64, depth.min(8)),
            Device::Cpu => Workload::conv(PEAK_CHANNELS, 512, depth),
            _ => Workload::conv(PEAK_CHANNELS, PEAK_POSITIONS, depth),
        }
    }

    pub(super) fn peak(&mut self) {
        let depths: &[usize] = if self.settings.quick { &[1, 8] } else { &[1, 4, 16, 64, 128, 256] };
        let rated = if self.device() == Device::Cpu { None } else { rated_tops(self.chip) };
        for (weights, name) in [(Supply::Constant, "fp16"), (Supply::Int8, "int8 weights and activations")] {
            let point = |&depth| (depth as f64, Workload { weights, ..self.peak_workload(depth) });
            let results = self.sweep(name, "layers", &Vec::from_iter(depths.iter().map(point)));
            for result in results {
                if let Some((rate, rated)) = result.rate.zip(rated) {
                    result.remark(format!("{:.0}% of Apple's rated {rated} TOPS", 100.0 * rate / rated));
                }
            }
        }
    }

    pub(super) fn sram(&mut self) {
        let quick = self.settings.quick;
        let channels: &[usize] = if quick {
            &[64, 96, 128, 192, 256, 384]
        } else {
            // 2896 and 4096 channels are in the notch, and their neighbours are not.
            &[512, 768, 1024, 1280, 1536, 2048, 2560, 2896, 3072, 3584, 4096, 4608, 5120, 6144]
        };
        let positions: &[usize] = if quick {
            &[64, 128, 192, 256, 384, 512]
        } else {
            &[512, 1024, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 32768]
        };
        let width = if quick { 64 } else { 256 };
        let depth = if quick { 2 } else { 8 };
        let weights = channels.iter().map(|&channels| Workload::conv(channels, SWEEP_POSITIONS, 1));
        self.working_set(
            "weights",
            weights.map(|workload| (workload.weight_bytes() / 1e6, workload)).collect(),
        );
        let activations = positions.iter().map(|&positions| Workload::conv(width, positions, depth));
        self.working_set(
            "activations",
            activations.map(|workload| (workload.activation_bytes() / 1e6, workload)).collect(),
        );
    }

    fn working_set(&mut self, name: &str, points: Vec<(f64, Workload)>) {
        let has_notch = self.device() != Device::Cpu;
        let sample = |(result, (size, workload)): (&BenchResult, &(f64, Workload))| {
            let is_in_notch = has_notch && is_in_notch(workload.channels, workload.channels);
            Some(Sample { size: *size, ms: result.median?, is_in_notch })
        };
        let samples: Vec<_> =
            self.sweep(name, "MB", &points).iter().zip(&points).filter_map(sample).collect();
        let knee_name = format!("knee in {name}");
        let Some(findings) = knee::analyse(&samples) else {
            return self.add(&knee_name).skip("too few sizes were timed");
        };
        match findings.knee {
            Some(knee::Knee { between, slowdown }) => {
                let figure = Spread::derived((between[0] * between[1]).sqrt(), between);
                self.add(&knee_name)
                    .figure("MB", Ok(figure))
                    .remark(format!("beyond it, a byte costs {slowdown:.1} times as much"))
            }
            None => {
                self.add(&knee_name).remark(format!("none up to {:.1} MB", samples[samples.len() - 1].size))
            }
        };
        for (size, slowdown) in findings.notches {
            let result = self
                .add("1 MiB notch")
                .at(size, "MB")
                .figure("times", Ok(Spread::derived(slowdown, [slowdown; 2])));
            result.remark("its time over that of the curve through the other sizes");
        }
    }
}
