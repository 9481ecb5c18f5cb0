//! The `power` suite: the engine's own rail, at rest and at its peak rate.

use std::time::{Duration, Instant};

use anekit_tasks::engine::PowerMeter;

use super::timing::Spread;
use super::workload::Workload;
use super::{Device, Run};
use crate::Result;

const DEPTH: usize = 128;
const LOADED_INTERVALS: usize = 5;
const IDLE_INTERVALS: usize = 3;
const EFFICIENCY: &str = "TFLOPS/W";

impl Run {
    pub(super) fn power(&mut self) {
        let workload = self.peak_workload(DEPTH);
        match self.device() {
            Device::Cpu => self.add("power").skip("only the Neural Engine's rail is metered"),
            Device::Sim => self.estimated_power(workload),
            _ => match PowerMeter::start() {
                Ok(meter) => self.metered_power(meter, workload),
                Err(reason) => self.add("power").skip(reason.to_string()),
            },
        }
    }

    fn estimated_power(&mut self, workload: Workload) {
        self.add("idle").skip("the estimator only costs calls");
        let estimate = self.estimate(workload);
        let point = |figure: f64| Spread::derived(figure, [figure; 2]);
        self.add("loaded")
            .figure("W", estimate.clone().map(|estimate| point(estimate.millijoules / estimate.ms)));
        let efficiency = estimate.map(|estimate| point(workload.operations() / 1e9 / estimate.millijoules));
        self.add("efficiency").figure(EFFICIENCY, efficiency);
    }

    /// Some Macs publish their energy in batches, so an interval must be long.
    fn interval(&self) -> Duration {
        3 * self.budget()
    }

    fn metered_power(&mut self, mut meter: PowerMeter, workload: Workload) {
        let idle = self.idle_watts(&mut meter);
        let loaded = match self.loaded_readings(&mut meter, workload) {
            // Only a counter that moves under load shows that its stillness at rest means no power.
            Ok(readings) if readings.is_empty() => {
                return self.add("power").skip("this Mac's energy counters did not move under load");
            }
            loaded => loaded,
        };
        if loaded.is_ok() {
            self.add("idle").figure("W", idle);
        }
        for (index, (name, unit)) in [("loaded", "W"), ("efficiency", EFFICIENCY)].into_iter().enumerate() {
            let spread = loaded
                .clone()
                .map(|readings| Spread::of(readings.iter().map(|reading| reading[index]).collect()));
            self.add(name).figure(unit, spread);
        }
    }

    fn idle_watts(&self, meter: &mut PowerMeter) -> Result<Spread> {
        let mut rest = || {
            std::thread::sleep(self.interval());
            Ok(meter.read()?.watts().unwrap_or(0.0))
        };
        // The first interval may still be charged for the suite before.
        rest()?;
        Ok(Spread::of((0..IDLE_INTERVALS).map(|_| rest()).collect::<Result<_>>()?))
    }

    /// Watts and TFLOPS a watt. An interval in which the counters stood still joins the next.
    fn loaded_readings(&self, meter: &mut PowerMeter, workload: Workload) -> Result<Vec<[f64; 2]>> {
        let (mut loaded, case) = self.load_checked(workload)?;
        let mut readings = Vec::new();
        let mut calls = 0.0;
        let mut seconds = 0.0;
        meter.read()?;
        for _ in 0..LOADED_INTERVALS {
            let began = Instant::now();
            let before = calls;
            while calls == before || began.elapsed() < self.interval() {
                loaded.call()?;
                calls += 1.0;
            }
            let reading = meter.read()?;
            seconds += reading.duration.as_secs_f64();
            if let Some(joules) = reading.joules {
                readings.push([joules / seconds, calls * workload.operations() / 1e12 / joules]);
                calls = 0.0;
                seconds = 0.0;
            }
        }
        loaded.check(&case).and(Ok(readings))
    }
}
