//! `anekit compile`.

use std::path::PathBuf;

use anekit::EntrySummary;
use anekit_formats::output::Inputs;
use serde_json::{Map, json};

use super::AdapterFlag;
use crate::console::print_line;
use crate::escapes;
use crate::failure::Outcome;
use crate::inputs::{SampleFlag, with_samples};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Arguments {
    /// A MIL, Core ML or ONNX file, or a Hugging Face id or folder
    model: PathBuf,
    #[command(flatten)]
    adapter: AdapterFlag,
    /// The folder to write
    #[arg(long, short, value_name = "DIR")]
    output: PathBuf,
    /// Keep a MIL program as it is written, without lowering
    #[arg(long)]
    as_is: bool,
    #[command(flatten)]
    samples: SampleFlag,
    /// The same as --input
    #[arg(long, value_name = "INPUT", conflicts_with_all = ["as_is", "input"])]
    calibrate: Vec<String>,
}

pub fn run(arguments: Arguments, settings: &Settings) -> Outcome {
    let Arguments { model, output, .. } = &arguments;
    // The samples are read here, and are inputs of the library's call all the same.
    let _inputs = Inputs::watch([model]);
    let options =
        arguments.samples.options(arguments.adapter.options(settings.options()).as_is(arguments.as_is))?;
    let plan = anekit::compile(model, output, &with_samples(options, &arguments.calibrate)?)?;
    if settings.json {
        let entries: Map<_, _> =
            plan.entries.iter().map(|entry| (entry.name.clone(), describe(entry))).collect();
        return print_line(json!({
            "chip": plan.chip.to_string(),
            "programs": plan.programs,
            "entries": entries,
            "resident_weight_bytes": plan.resident_weight_bytes,
        }));
    }
    print_line(format_args!(
        "wrote {} for {}; programs: {}; resident weights: {:.1} MB",
        arguments.output.display(),
        plan.chip,
        plan.programs.len(),
        plan.resident_weight_bytes as f64 / 1e6
    ))?;
    for entry in &plan.entries {
        let share = 100.0 * entry.engine_mac_fraction;
        print_line(format_args!(
            "{}: {share:.1}% of multiply-adds on the engine; dispatches: {}",
            entry.name, entry.dispatches
        ))?;
        for op in &entry.host_ops {
            print_line(escapes::name(&format!("  on the host: {} ({}): {}", op.name, op.op, op.reason)))?;
        }
    }
    Ok(())
}

fn describe(entry: &EntrySummary) -> serde_json::Value {
    let host_ops: Vec<_> =
        entry.host_ops.iter().map(|op| json!({"name": op.name, "op": op.op, "reason": op.reason})).collect();
    json!({
        "dispatches": entry.dispatches,
        "engine_mac_fraction": entry.engine_mac_fraction,
        "host_ops": host_ops,
    })
}
