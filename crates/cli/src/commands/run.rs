//! `anekit run`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anekit::{Device, Model, Options, Samples, Tensor};
use serde_json::{Map, json};

use super::AdapterFlag;
use crate::console::print_line;
use crate::failure::Outcome;
use crate::profile::ProfileFlag;
use crate::settings::{Settings, given};
use crate::{arrays, escapes, inputs, output};

const VALUES_SHOWN: usize = 8;

#[derive(clap::Args)]
pub struct Arguments {
    /// A .mil, .onnx, .mlpackage, .mlmodelc or .mlmodel, or a folder written by compile
    model: PathBuf,
    #[command(flatten)]
    adapter: AdapterFlag,
    /// FILE.npz, NAME=FILE.npy, or NAME=FILE.png or .jpg for an image input; repeatable
    #[arg(long, short, value_name = "INPUT")]
    input: Vec<String>,
    /// Write the outputs to this file
    #[arg(long, short, value_name = "FILE.npz")]
    output: Option<PathBuf>,
    /// Give the MIL to the device as it is written, without lowering
    #[arg(long)]
    as_is: bool,
    /// Run this many times and report the median time
    #[arg(long, value_name = "N", default_value = "1")]
    repeat: NonZeroUsize,
    /// Where the numbers of the model's random ops begin [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    #[command(flatten)]
    profile: ProfileFlag,
}

pub fn run(arguments: Arguments, settings: &Settings) -> Outcome {
    let output = output::claim(arguments.output.as_deref(), "--output", &[&arguments.model])?;
    let inputs = inputs::read(&arguments.input)?;
    let inputs = inputs.named();
    let options =
        arguments.profile.options(arguments.adapter.options(settings.options()).as_is(arguments.as_is));
    let options = given(options, arguments.seed, Options::seed);
    // This keeps compiling and checking out of the timed calls.
    let mut model = Model::load(&arguments.model, &options.samples(Samples::arrays([inputs.clone()])))?;
    let mut warnings = Vec::new();
    let mut times = Vec::new();
    let (outputs, timings) = arguments.profile.watch(|| {
        loop {
            let started = Instant::now();
            let outputs = model.run(&inputs);
            times.push(started.elapsed().as_secs_f64() * 1e3);
            warnings.extend(outputs.iter().flat_map(|outputs| outputs.warnings().to_vec()));
            if outputs.is_err() || times.len() == arguments.repeat.get() {
                break outputs;
            }
        }
    });
    let outputs = outputs?;
    if let Some(timings) = &timings {
        timings.show(model.device());
    }
    times.sort_by(f64::total_cmp);
    let median_ms = (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2.0;
    if let Some(file) = &output {
        arrays::write_npz(file, outputs.iter())?;
    }
    if settings.json {
        warnings.dedup();
        let described: Map<_, _> = outputs
            .iter()
            .map(|(name, tensor)| (name.into(), describe(tensor, arguments.output.is_none())))
            .collect();
        let mut result = json!({
            "device": model.device().to_string(),
            "outputs": described,
            "median_ms": median_ms,
            "warnings": warnings,
            "engine_mac_fraction": outputs.engine_mac_fraction(),
        });
        if let Some(timings) = &timings {
            result["profile"] = timings.json();
        }
        if !model.class_labels().is_empty() {
            result["class_labels"] = json!(model.class_labels());
        }
        return print_line(result);
    }
    for (name, tensor) in outputs.iter() {
        let values = tensor.to_f32();
        let shown: Vec<_> = values.iter().take(VALUES_SHOWN).map(f32::to_string).collect();
        let more = if values.len() > VALUES_SHOWN { ", ..." } else { "" };
        print_line(format_args!(
            "{}: {} {:?} = {}{more}",
            escapes::name(name),
            tensor.dtype(),
            tensor.shape(),
            shown.join(", ")
        ))?;
    }
    let caveat = if model.device() == Device::Sim { " (the simulator's time, not the chip's)" } else { "" };
    print_line(format_args!("{median_ms:.3} ms on {}{caveat}", model.device()))
}

fn describe(tensor: &Tensor, with_values: bool) -> serde_json::Value {
    let mut description = json!({"dtype": tensor.dtype().to_string(), "shape": tensor.shape()});
    if with_values {
        // JSON has no infinity or NaN, so those are spelt as strings.
        let number = |value: f64| {
            if value.is_finite() { json!(value) } else { json!(value.to_string().to_lowercase()) }
        };
        description["values"] = tensor.to_f64().into_iter().map(number).collect();
    }
    description
}
