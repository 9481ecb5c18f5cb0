//! The `coreml` suite: one program through Core ML's public interface, and directly.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anekit_apple::{CoreMlModel, Trace};
use anekit_formats::coreml::write_package;
use anekit_mil::Error;
use anekit_tasks::internal::ReadOptions;

use super::timing::{self, Spread};
use super::workload::Workload;
use super::{Device, Run};
use crate::Result;
use crate::names::{DEVICE_ANE, TRACE};

impl Run {
    /// Enough work for Core ML to prefer the engine, and little enough for the cost of a call to show.
    fn compared_workload(&self) -> Workload {
        if self.settings.quick { Workload::conv(64, 64, 2) } else { Workload::conv(512, 64, 32) }
    }

    pub(super) fn keep_package(&self, path: &Path) -> Result<()> {
        write_package(&self.compared_workload().case()?.program(), path)?;
        self.options.settings().note(format!("wrote {}", path.display()));
        Ok(())
    }

    pub(super) fn coreml(&mut self) {
        const CORE_ML: &str = "through Core ML";
        match self.device() {
            Device::Cpu => {
                let reason = format_args!("it compares two routes to the Neural Engine; use {DEVICE_ANE}");
                let reason = self.options.settings().spelt(reason);
                return self.add(CORE_ML).skip(&reason);
            }
            Device::Sim => return self.add(CORE_ML).skip("the estimator has no model of Core ML"),
            _ => {}
        }
        let workload = self.compared_workload();
        let direct = self.time(workload);
        let trace = self.settings.trace.then(Trace::start);
        let public = self.through_core_ml(workload);
        let calls = trace.map(|trace| trace.map(Trace::finish));
        self.add("direct").figure("ms", direct.clone()).per_second(1.0, "calls/s");
        let caveat =
            format_args!("Core ML may choose the CPU; with {TRACE}, an evaluation shows that it did not");
        let caveat = self.options.settings().spelt(caveat);
        let result = self.add(CORE_ML).figure("ms", public.clone()).per_second(1.0, "calls/s");
        result.remark(&caveat);
        if let (Ok(direct), Ok(public)) = (direct, public) {
            let saved = Spread::derived(
                public.median - direct.median,
                [public.low - direct.high, public.high - direct.low],
            );
            self.add("saved by the direct route").figure("ms", Ok(saved));
        }
        match calls {
            Some(Ok(calls)) => self.list_calls(calls),
            Some(Err(reason)) => self.add("trace").skip(reason.to_string()),
            None => {}
        }
    }

    fn through_core_ml(&self, workload: Workload) -> Result<Spread> {
        let case = workload.case()?;
        let folder =
            tempfile::tempdir().map_err(|error| Error::file("write in", &std::env::temp_dir(), error))?;
        let package = folder.path().join("anekit-bench.mlpackage");
        write_package(&case.program(), &package)?;
        let (name, input) = &case.inputs[0];
        let model = CoreMlModel::load(&package, name, input)?;
        case.check(&model.predict()?.output("y")?)?;
        timing::time(self.budget(), || Ok(model.predict().map(drop)?))
    }

    fn list_calls(&mut self, calls: Vec<(String, Duration)>) {
        if calls.is_empty() {
            self.add("trace").remark("Core ML called none of the traced methods of _ANEClient");
        }
        let mut by_selector = BTreeMap::<_, Vec<_>>::new();
        for (selector, time) in calls {
            by_selector.entry(selector).or_default().push(time.as_secs_f64() * 1e3);
        }
        for (selector, times) in by_selector {
            let count = times.len();
            self.add(&format!("-[_ANEClient {selector}]"))
                .figure("ms", Ok(Spread::of(times)))
                .remark(format!("calls: {count}"));
        }
    }
}
