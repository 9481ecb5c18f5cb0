//! The published timings, each with the work of the program that it describes.

use anekit_mil::Function;

use crate::Chip;
use crate::estimate::{Machine, Published, Route, Work, work};

const WORKLOAD_COLUMNS: [&str; 12] = [
    "kind",
    "batch",
    "cin",
    "cout",
    "height",
    "width",
    "kernel",
    "stride",
    "pad",
    "depth",
    "activation",
    "dtype",
];

pub struct Measurement {
    /// What was run, whatever the chip and the route.
    pub workload: String,
    pub chip: Chip,
    pub ms: f64,
    pub watts: Option<f64>,
    /// How the program was called, if the time includes that.
    dispatch: Option<Route>,
    copied_bytes: f64,
    /// Each different op's work, and how many ops have it.
    work: Vec<(Work, f64)>,
}

impl Measurement {
    pub fn predicted_ms(&self, machine: &Machine) -> f64 {
        let ops: f64 = self.work.iter().map(|(work, count)| count * machine.time(work).ms).sum();
        let dispatch_ms = self.dispatch.map_or(0.0, |route| machine.dispatch_ms(route));
        dispatch_ms + machine.copy_ms(self.copied_bytes) + ops
    }

    /// The power over the measured time, so that an error in time is not counted twice.
    pub fn predicted_watts(&self, machine: &Machine) -> f64 {
        let macs = self.work.iter().map(|(work, count)| count * work.macs).sum();
        let bytes = self.work.iter().map(|(work, count)| count * machine.time(work).bytes).sum();
        machine.millijoules(self.ms, macs, bytes) / self.ms
    }
}

pub fn steady() -> Vec<Measurement> {
    Published::steady_with_parts().map(|row| row.measurement()).collect()
}

/// Adds the work of each op of `function`, so many times.
fn tally(distinct: &mut Vec<(Work, f64)>, function: &Function, times: f64) {
    let ops: Vec<_> = function.computations().collect();
    let works = work(function, &ops, &function.body.outputs);
    for work in works.into_iter().filter(|work| work.tasks > 0) {
        match distinct.iter_mut().find(|(known, _)| *known == work) {
            Some((_, count)) => *count += times,
            None => distinct.push((work, times)),
        }
    }
}

impl Published {
    fn measurement(&self) -> Measurement {
        let depth = self.count_or("depth", 1);
        let function = self.program(depth).unwrap();
        let mut work = Vec::new();
        if self.text("stat") == "slope" {
            tally(&mut work, &self.program(depth + 1).unwrap(), 1.0);
            tally(&mut work, &function, -1.0);
            work.retain(|&(_, count)| count != 0.0);
        } else {
            tally(&mut work, &function, 1.0);
        }
        let ports = function.body.inputs.iter().chain(&function.body.outputs).map(|&port| function.ty(port));
        let port_bytes: usize = ports.map(|ty| ty.dtype.bytes(ty.count())).sum();
        let route = if self.text("route") == "e5rt" { Route::E5rt } else { Route::InMemory };
        Measurement {
            workload: WORKLOAD_COLUMNS.map(|column| self.text(column)).join(" "),
            chip: self.chip(),
            ms: self.ms(),
            watts: self.text("ane_watts").parse().ok(),
            dispatch: self.is_whole_call().then_some(route),
            copied_bytes: if self.text("host_copy") == "yes" { port_bytes as f64 } else { 0.0 },
            work,
        }
    }
}
