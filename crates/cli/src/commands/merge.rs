//! `anekit merge`.

use std::path::PathBuf;

use serde_json::json;

use crate::console::print_line;
use crate::failure::Outcome;
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Arguments {
    /// The adapter's base: a language model or a text encoder, as a Hugging Face id or folder
    #[arg(long, short)]
    model: PathBuf,
    /// A LoRA adapter, written by `anekit train --lora` or by PEFT
    #[arg(long, value_name = "DIR")]
    adapter: PathBuf,
    /// The folder to write
    #[arg(long, short, value_name = "DIR")]
    output: PathBuf,
}

pub fn run(arguments: Arguments, settings: &Settings) -> Outcome {
    let Arguments { model, adapter, output } = &arguments;
    let matrices = anekit::merge(model, adapter, output, &settings.options())?;
    if settings.json {
        return print_line(json!({"changed_matrices": matrices}));
    }
    print_line(format_args!("wrote {}; matrices changed: {matrices}", output.display()))
}
