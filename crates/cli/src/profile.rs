//! `--profile`.

use std::time::{Duration, Instant};

use anekit::{Device, OpTime, Options, Profile};
use serde_json::json;

use crate::console::say;
use crate::escapes;

const NAMES_SHOWN: usize = 10;

#[derive(clap::Args)]
pub struct ProfileFlag {
    /// Show the time spent in each kind of op, and the slowest ops
    #[arg(long)]
    profile: bool,
    #[arg(skip)]
    record: Profile,
}

/// What was recorded during some work.
pub struct Timings {
    by_op: Vec<OpTime>,
    by_name: Vec<OpTime>,
    total: Duration,
}

impl ProfileFlag {
    pub fn options(&self, options: Options) -> Options {
        if self.profile { options.profile(&self.record) } else { options }
    }

    /// Does the work, and gives its timings if they were asked for.
    pub fn watch<T>(&self, work: impl FnOnce() -> T) -> (T, Option<Timings>) {
        self.record.clear();
        let started = Instant::now();
        let result = work();
        let total = started.elapsed();
        if !self.profile {
            return (result, None);
        }
        let timings = Timings { by_op: self.record.by_op(), by_name: self.record.by_name(), total };
        (result, Some(timings))
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

impl Timings {
    fn rest(&self) -> Duration {
        self.total.saturating_sub(self.by_op.iter().map(|entry| entry.time).sum())
    }

    pub fn json(&self) -> serde_json::Value {
        let kind =
            |entry: &OpTime| json!({"op": entry.op, "calls": entry.calls, "ms": milliseconds(entry.time)});
        let layer = |entry: &OpTime| json!({"name": entry.name, "op": entry.op, "calls": entry.calls, "ms": milliseconds(entry.time)});
        json!({
            "total_ms": milliseconds(self.total),
            "other_ms": milliseconds(self.rest()),
            "ops": Vec::from_iter(self.by_op.iter().map(kind)),
            "layers": Vec::from_iter(self.by_name.iter().map(layer)),
        })
    }

    /// Prints the tables on stderr, apart from the command's result.
    pub fn show(&self, device: Device) {
        let row = |time: Duration, calls: &dyn std::fmt::Display, label: &str| {
            let share = 100.0 * time.as_secs_f64() / self.total.as_secs_f64().max(1e-9);
            say(format_args!(
                "{:>11.3} {share:>5.1}% {calls:>8}  {}",
                milliseconds(time),
                escapes::name(label)
            ));
        };
        say(format_args!("{:>11} {:>6} {:>8}  op", "ms", "share", "calls"));
        self.by_op.iter().for_each(|entry| row(entry.time, &entry.calls, &entry.op));
        let rest = match device {
            Device::Cpu => "(between ops)",
            Device::Sim => "(simulated programs, in the simulator's time; copies)",
            _ => "(programs on the engine; copies)",
        };
        row(self.rest(), &"", rest);
        if !self.by_name.is_empty() {
            say("slowest:");
        }
        for entry in self.by_name.iter().take(NAMES_SHOWN) {
            row(entry.time, &entry.calls, &format!("{} {}", entry.op, entry.name));
        }
    }
}
