//! `anekit check`.

use std::path::PathBuf;

use super::AdapterFlag;
use crate::console::print_line;
use crate::failure::{Failure, Outcome};
use crate::inputs::SampleFlag;
use crate::report::ReportFlag;
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Arguments {
    /// A MIL, Core ML or ONNX file, a Hugging Face id or folder, or a compiled folder
    model: PathBuf,
    #[command(flatten)]
    adapter: AdapterFlag,
    /// Judge the MIL as it is written, without lowering
    #[arg(long)]
    as_is: bool,
    #[command(flatten)]
    samples: SampleFlag,
    #[command(flatten)]
    report: ReportFlag,
}

pub fn run(arguments: Arguments, settings: &Settings) -> Outcome {
    let report = arguments.report.claim(&[&arguments.model])?;
    let options =
        arguments.samples.options(arguments.adapter.options(settings.options()).as_is(arguments.as_is))?;
    let check = anekit::check(&arguments.model, &settings.chip, &options)?;
    report.save(|| check.to_html())?;
    Failure::unless_yes(
        check.ok(),
        print_line(if settings.json { check.to_json() } else { check.to_string() }),
    )
}
