//! `anekit verify`.

use std::path::PathBuf;

use anekit::VerifyOptions;

use super::AdapterFlag;
use crate::console::print_line;
use crate::failure::{Failure, Outcome};
use crate::report::ReportFlag;
use crate::settings::{Settings, given};

#[derive(clap::Args)]
pub struct Arguments {
    /// A MIL, Core ML or ONNX file, a Hugging Face id or folder, or a compiled folder
    model: PathBuf,
    #[command(flatten)]
    adapter: AdapterFlag,
    /// FILE.npz or NAME=FILE.npy, repeatable; for a language model, a text file or the text; for a speech model, a
    /// sound file [default: seeded]
    #[arg(long, short, value_name = "INPUT")]
    input: Vec<String>,
    /// The text that a language model reads [default: a built-in paragraph]
    #[arg(long, conflicts_with = "input")]
    text: Option<String>,
    /// Chooses the inputs of a graph that is given none
    #[arg(long, conflicts_with_all = ["input", "text"])]
    seed: Option<u64>,
    /// The relative error that an output may have [default: 0.05]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    tolerance: Option<f64>,
    /// Give the MIL to the engine as it is written, without lowering
    #[arg(long)]
    as_is: bool,
    #[command(flatten)]
    report: ReportFlag,
}

pub fn run(arguments: Arguments, settings: &Settings) -> Outcome {
    let report = arguments.report.claim(&[&arguments.model])?;
    let mut asked = given(VerifyOptions::new(), arguments.text, VerifyOptions::text);
    asked = given(asked, arguments.seed, VerifyOptions::seed);
    asked = given(asked, arguments.tolerance, VerifyOptions::tolerance);
    if let Some(audio) = crate::inputs::audio(&arguments.input)? {
        asked = asked.audio(audio)?;
    } else if let Some(text) = crate::inputs::text(&arguments.input)? {
        asked = asked.text(text);
    } else {
        let inputs = crate::inputs::read(&arguments.input)?;
        asked = inputs.named().into_iter().fold(asked, |asked, (name, tensor)| asked.input(name, tensor));
    }
    let found = anekit::verify(
        &arguments.model,
        &arguments.adapter.options(settings.options()).as_is(arguments.as_is),
        &asked,
    )?;
    report.save(|| found.to_html())?;
    Failure::unless_yes(
        found.ok(),
        print_line(if settings.json { found.to_json() } else { found.to_string() }),
    )
}
