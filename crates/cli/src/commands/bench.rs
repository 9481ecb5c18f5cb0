//! `anekit bench`.

use std::path::PathBuf;

use anekit::{BenchOptions, Suite};

use crate::console::print_line;
use crate::failure::{Failure, Outcome};
use crate::report::ReportFlag;
use crate::settings::{Settings, given};

#[derive(clap::Args)]
pub struct Arguments {
    /// dispatch, matmul, peak, sram, compile, power, coreml or models [default: all]
    #[arg(value_name = "SUITE")]
    suites: Vec<Suite>,
    /// Use small workloads and few samples, to see in seconds that everything works
    #[arg(long)]
    quick: bool,
    /// In the coreml suite, time the calls that Core ML makes to _ANEClient
    #[arg(long)]
    trace: bool,
    /// Keep the coreml suite's model at this new path
    #[arg(long, value_name = "FILE.mlpackage")]
    package: Option<PathBuf>,
    #[command(flatten)]
    report: ReportFlag,
}

pub fn run(arguments: Arguments, settings: &Settings) -> Outcome {
    let report = arguments.report.claim(&[])?;
    let wanted = BenchOptions::new().quick(arguments.quick).trace(arguments.trace);
    let wanted = given(wanted, arguments.package, BenchOptions::package);
    let benchmark =
        anekit::bench(&settings.options(), &arguments.suites.into_iter().fold(wanted, BenchOptions::suite))?;
    // Minutes of results must outlive a report that cannot be written, and a reader who leaves early.
    let saved = report.save(|| benchmark.to_html());
    let printed = if settings.json { print_line(benchmark.to_json()) } else { print_line(&benchmark) };
    if let Some(first) = benchmark.failures().next() {
        return Err(Failure::System(format!(
            "failed benchmarks: {}; the first is {} ({}): {}",
            benchmark.failures().count(),
            first.suite,
            first.name,
            first.error.as_deref().unwrap_or_default()
        )));
    }
    saved.and(printed)
}
