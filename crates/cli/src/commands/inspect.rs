//! `anekit inspect`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anekit::{BlobInfo, CheckpointInfo, Content, E5, FunctionInfo, Hwx, ModelInfo, ValueInfo};
use indicatif::HumanBytes;
use serde_json::json;

use crate::console::{print, print_line};
use crate::escapes;
use crate::failure::Outcome;
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Arguments {
    /// A .mil, .mlmodelc, .mlpackage, .mlmodel, .onnx or .gguf model, an MLX or Hugging Face folder, a weight file, an HWX file, or an E5 file or bundle
    file: PathBuf,
    /// Write the model as MIL text
    #[arg(long)]
    print: bool,
}

pub fn run(arguments: Arguments, settings: &Settings) -> Outcome {
    if arguments.print && !settings.json {
        return print(anekit::mil_text(&arguments.file)?);
    }
    let inspection = anekit::inspect(&arguments.file)?;
    if settings.json {
        let mut object = json!(inspection);
        if arguments.print {
            object["text"] = anekit::mil_text(&arguments.file)?.into();
        }
        return print_line(object);
    }
    let mut lines = vec![format!("format: {}", inspection.format)];
    match &inspection.content {
        Content::Model(model) => describe_model(model, &mut lines),
        Content::Checkpoint(checkpoint) => describe_checkpoint(checkpoint, &mut lines),
        Content::Weights { blobs, .. } => describe_blobs(blobs, &mut lines),
        Content::Hwx(hwx) => describe_hwx(hwx, &mut lines),
        Content::E5(e5) => describe_e5(e5, &mut lines),
        _ => {}
    }
    // Names come from the file, and must not be able to start a line of their own.
    lines.iter().try_for_each(|line| print_line(escapes::name(line)))
}

fn describe_model(model: &ModelInfo, lines: &mut Vec<String>) {
    lines.extend(
        model
            .build_info
            .iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(key, value)| format!("{key}: {value}")),
    );
    if model.stages > 1 {
        lines.push(format!("pipeline of {} programs", model.stages));
    }
    lines.push(format!("weights: {}", HumanBytes(model.weight_bytes as u64)));
    lines.extend(model.missing_files.iter().map(|file| format!("missing weight file: {file}")));
    for function in &model.functions {
        let is_default = model.functions.len() > 1 && model.default_function.as_ref() == Some(&function.name);
        describe_function(function, is_default, lines);
    }
    lines.extend(model.problems.iter().map(|problem| format!("problem: {problem}")));
}

fn describe_function(function: &FunctionInfo, is_default: bool, lines: &mut Vec<String>) {
    lines.push(format!(
        "function {} ({}{})",
        function.name,
        function.opset,
        if is_default { ", the default" } else { "" }
    ));
    lines.extend(
        function
            .inputs
            .iter()
            .map(|input| describe_value(if input.state { "state " } else { "input " }, input)),
    );
    lines.extend(function.outputs.iter().map(|output| describe_value("output", output)));
    if !function.class_labels.is_empty() {
        lines.push(format!("  classes: {}", function.class_labels.len()));
    }
    lines.push(format!("  operations: {}", function.operations));
    let mut counts: Vec<_> = function.op_counts.iter().collect();
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    lines.extend(counts.into_iter().map(|(kind, count)| format!("  {count:>8}  {kind}")));
}

fn describe_value(role: &str, value: &ValueInfo) -> String {
    let mut line = format!("  {role} {}: {}", value.name, value.dtype);
    if let Some(shape) = &value.shape {
        let dims: Vec<_> =
            shape.iter().map(|dim| dim.map_or("?".into(), |extent| extent.to_string())).collect();
        line += &format!(" [{}]", dims.join(", "));
    }
    line.extend(value.image.map(|channels| format!(", {channels} image")));
    line.extend(value.allowed_shapes.iter().map(|shapes| format!(", which may be {shapes}")));
    line.extend(value.default_shape.iter().map(|shape| format!(", by default {shape:?}")));
    line
}

fn describe_checkpoint(checkpoint: &CheckpointInfo, lines: &mut Vec<String>) {
    let CheckpointInfo { architecture, parameters, weight_bytes, .. } = checkpoint;
    lines.extend(architecture.iter().map(|name| format!("architecture: {name}")));
    let bits = 8.0 * *weight_bytes as f64 / (*parameters).max(1) as f64;
    lines.push(format!("weights: {parameters} in {}, {bits:.2} bits each", HumanBytes(*weight_bytes as u64)));
    let mut by_type = BTreeMap::<_, (usize, usize)>::new();
    for tensor in &checkpoint.tensors {
        let (count, bytes) = by_type.entry(&tensor.dtype).or_default();
        *count += 1;
        *bytes += tensor.bytes.unwrap_or(0);
    }
    lines.extend(
        by_type
            .iter()
            .map(|(dtype, (count, bytes))| format!("  {count:>6} in {dtype}: {}", HumanBytes(*bytes as u64))),
    );
    lines.push("settings:".into());
    lines.extend(checkpoint.metadata.iter().map(|(key, value)| format!("  {key}: {value}")));
    lines.extend(checkpoint.problems.iter().map(|problem| format!("problem: {problem}")));
}

fn describe_blobs(blobs: &[BlobInfo], lines: &mut Vec<String>) {
    lines.push(format!("blobs: {}, {}", blobs.len(), HumanBytes(blobs.iter().map(|blob| blob.bytes).sum())));
    lines.push(format!("{:>12}  {:<6} {:>12} {:>12}", "offset", "type", "elements", "bytes"));
    for BlobInfo { offset, dtype, elements, bytes, .. } in blobs {
        let elements = elements.map_or("?".into(), |count| count.to_string());
        lines.push(format!("{offset:>12}  {dtype:<6} {elements:>12} {bytes:>12}"));
    }
}

fn describe_hwx(hwx: &Hwx, lines: &mut Vec<String>) {
    lines.extend([format!("chip: {}", hwx.chip), format!("compiler: {}", hwx.compiler)]);
    for port in &hwx.ports {
        lines.push(format!(
            "{} {}: {} {:?}, strides {:?}, {} bytes",
            port.direction, port.name, port.dtype, port.shape, port.strides, port.bytes
        ));
    }
    for segment in &hwx.segments {
        lines.push(format!(
            "segment {} at {:#x}: {} bytes, {} in the file",
            segment.name, segment.address, segment.bytes, segment.file_bytes
        ));
        lines.extend(
            segment.sections.iter().map(|section| {
                format!("  {} at {:#x}: {} bytes", section.name, section.address, section.bytes)
            }),
        );
    }
    for (index, task) in hwx.tasks.iter().enumerate() {
        let extents = task
            .input
            .zip(task.output)
            .map(|(input, output)| format!(", {input:?} to {output:?} (channels, height, width)"));
        lines.push(format!(
            "task {index} at {:#x}: {} bytes{}",
            task.offset,
            task.bytes,
            extents.unwrap_or_default()
        ));
        for run in &task.registers {
            let set = run.values.iter().filter(|&&value| value != 0).count();
            lines.push(format!(
                "  {:#07x} {}: {} words, {set} not zero",
                run.address,
                run.unit.unwrap_or("registers"),
                run.values.len()
            ));
        }
    }
}

fn describe_e5(e5: &E5, lines: &mut Vec<String>) {
    lines.push("read without a schema, by a reader that has never met a real E5 file".into());
    lines.extend(e5.build_info.iter().map(|(key, value)| format!("{key}: {value}")));
    lines.push(format!("dispatches: {}", e5.dispatches.len()));
    lines.extend(
        e5.dispatches
            .iter()
            .map(|dispatch| format!("  {} {}: {}", dispatch.function, dispatch.index, dispatch.kind)),
    );
    lines.push(format!("tables: {}; strings: {}", e5.tables, e5.strings.len()));
    lines.extend(e5.strings.iter().map(|text| format!("  {text}")));
}
