//! `anekit compile`.

use std::path::PathBuf;

use anekit::EntrySummary;
use serde_json::{Map, json};

use crate::console::print_line;
use crate::failure::Outcome;
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Arguments {
    /// A .mil file, or a Hugging Face id or folder
    model: PathBuf,
    /// The folder to write
    #[arg(long, short, value_name = "DIR")]
    output: PathBuf,
    /// Keep a MIL program as it is written, without lowering
    #[arg(long)]
    as_is: bool,
}

pub fn run(arguments: Arguments, settings: &Settings) -> Outcome {
    let plan =
        anekit::compile(&arguments.model, &arguments.output, &settings.options().as_is(arguments.as_is))?;
    if settings.json {
        let entries: Map<_, _> =
            plan.entries.iter().map(|entry| (entry.name.clone(), describe(entry))).collect();
        return print_line(
            json!({"chip": plan.chip.to_string(), "programs": plan.programs, "entries": entries}),
        );
    }
    print_line(format_args!(
        "wrote {} for {}; programs: {}",
        arguments.output.display(),
        plan.chip,
        plan.programs.len()
    ))?;
    for entry in &plan.entries {
        let share = 100.0 * entry.engine_mac_fraction;
        print_line(format_args!(
            "{}: {share:.1}% of multiply-adds on the engine; dispatches: {}",
            entry.name, entry.dispatches
        ))?;
        for op in &entry.host_ops {
            print_line(format_args!("  on the host: {} ({}): {}", op.name, op.op, op.reason))?;
        }
    }
    Ok(())
}

fn describe(entry: &EntrySummary) -> serde_json::Value {
    let host_ops: Vec<_> =
        entry.host_ops.iter().map(|op| json!({"name": op.name, "op": op.op, "reason": op.reason})).collect();
    json!({"dispatches": entry.dispatches, "engine_mac_fraction": entry.engine_mac_fraction, "host_ops": host_ops})
}
