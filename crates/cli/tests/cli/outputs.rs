//! No flag that names a destination can destroy an input.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use tempfile::TempDir;

use crate::run::npy;
use crate::support::{anekit, copy_folder, fixture, snapshot};

/// Every flag that takes a path is either here or a destination, so a new one cannot go untested.
const READ_ONLY: [&str; 12] = [
    "model",
    "adapter",
    "embed",
    "rerank",
    "transcribe",
    "file",
    "data",
    "validation-data",
    "embed-adapter",
    "rerank-adapter",
    "tokenizer",
    "schema",
];

/// For each destination, command lines that work and the paths that each reads.
const CASES: &[(&str, &str, &str, &[&str])] = &[
    ("run", "output", "g.mil --input rows=rows.npy --device cpu", &["g.mil", "rows.npy"]),
    ("run", "output", "plan --input rows=rows.npy --device cpu", &["plan"]),
    // Only the model's reader knows of its weights.
    ("run", "output", "weighty/model.mil --input x=x.npy --device cpu", &["weighty/weights/weight.bin"]),
    ("embed", "output", "--model bert --file text.txt --device cpu", &["bert", "text.txt"]),
    ("transcribe", "output", "tone.wav --model whisper --device cpu", &["tone.wav", "whisper"]),
    ("transcribe", "output-dir", "tone.wav --model whisper --device cpu", &["tone.wav", "whisper"]),
    ("check", "report", "g.mil", &["g.mil"]),
    ("check", "report", "weighty/model.mil", &["weighty/weights/weight.bin"]),
    ("estimate", "report", "plan", &["plan"]),
    ("estimate", "report", "config.json --train", &["config.json"]),
    ("verify", "report", "g.mil --input rows=rows.npy --device sim", &["g.mil", "rows.npy"]),
    ("compile", "output", "g.mil --calibrate rows=rows.npy", &["g.mil", "rows.npy"]),
    ("compile", "output", "llama --adapter lora", &["llama", "lora"]),
    ("merge", "output", "--model llama --adapter lora", &["llama", "lora"]),
    (
        "train",
        "out",
        "--model config.json --data text.txt --steps 1 --overwrite",
        &["config.json", "text.txt"],
    ),
    ("train", "out", "--model llama --data text.txt --steps 1 --seq 8 --overwrite", &["llama"]),
    ("train", "out", "--model config.json --tokenizer llama --data text.txt --steps 1 --resume", &["llama"]),
    // These read no file of the user's.
    ("bench", "report", "", &[]),
    ("bench", "package", "", &[]),
    ("doctor", "output", "", &[]),
];

fn workspace() -> TempDir {
    let scratch = TempDir::new().unwrap();
    let at = |name: &str| scratch.path().join(name);
    for (from, to) in [
        ("models/llama", "llama"),
        ("adapters/llama-lora", "lora"),
        ("encoders/bert", "bert"),
        ("plans/v1-graph", "plan"),
        ("speech/whisper", "whisper"),
    ] {
        copy_folder(&fixture(from), &at(to));
    }
    let files = [
        ("plans/graph.mil", "g.mil"),
        ("checkpoints/config.json", "config.json"),
        ("checkpoints/data.txt", "text.txt"),
        ("speech/tone.wav", "tone.wav"),
    ];
    for (from, to) in files {
        fs::copy(fixture(from), at(to)).unwrap();
    }
    fs::write(at("rows.npy"), npy("'<f4'", "2,", &[2.0, 0.0])).unwrap();
    fs::write(at("x.npy"), npy("'<f4'", "1, 20", &[1.0; 20])).unwrap();

    // Compiling moves constants of this size into a weight file.
    let ty = "tensor<fp16, [1, 20]>";
    let weights = format!("[[{}1]]", "0, ".repeat(19));
    let program = format!(
        "program(1.3) {{ func main<ios18>({ty} x) {{ {ty} y = add(x = x, y = {ty}({weights})); }} -> (y); }}"
    );
    fs::write(at("w.mil"), program).unwrap();
    anekit("compile w.mil -o w").within(&scratch).exits(0);
    let text = fs::read_to_string(at("w/host/graph.mil")).unwrap();
    fs::create_dir_all(at("weighty/weights")).unwrap();
    fs::rename(at("w/host/weights.bin"), at("weighty/weights/weight.bin")).unwrap();
    fs::write(at("weighty/model.mil"), text.replace("weights.bin", "weights/weight.bin")).unwrap();
    scratch
}

/// Ways to name an input, or a place inside it.
fn aliases(scratch: &Path, input: &str) -> Vec<String> {
    let link = format!("link to {}", input.replace('/', " "));
    let _ = symlink(input, scratch.join(&link));
    let mut aliases =
        vec![input.into(), format!("bert/../{input}"), scratch.join(input).display().to_string()];
    if scratch.join(input).is_dir() {
        let inside = fs::read_dir(scratch.join(input)).unwrap().flatten().next().unwrap().file_name();
        let inside = inside.to_str().unwrap();
        aliases.extend([
            format!("{input}/{inside}"),
            format!("{input}/new"),
            format!("absent/../{link}/new"),
        ]);
    } else {
        let _ = fs::hard_link(scratch.join(input), scratch.join(format!("hard {link}")));
        aliases.push(format!("hard {link}"));
    }
    aliases.push(link);
    aliases
}

#[test]
fn every_destination_of_the_command_line_has_a_case() {
    let mut destinations = BTreeSet::new();
    let mut all = anekit_cli::command();
    all.build();
    for command in all.get_subcommands() {
        for flag in command.get_arguments().filter(|flag| flag.get_value_hint() == clap::ValueHint::AnyPath) {
            if let Some(name) = flag.get_long().filter(|name| !READ_ONLY.contains(name)) {
                destinations.insert((command.get_name(), name));
            }
        }
    }
    assert_eq!(destinations, CASES.iter().map(|case| (case.0, case.1)).collect());
}

#[test]
fn no_destination_may_be_link_to_or_lie_inside_an_input() {
    let scratch = workspace();
    for (index, (command, flag, words, inputs)) in
        CASES.iter().enumerate().filter(|(_, case)| !case.3.is_empty())
    {
        let call = |destination: &str| {
            anekit(command).words(words).arg(format!("--{flag}")).arg(destination).within(&scratch)
        };
        call(&format!("fine {index}")).exits(0);
        let aliases: Vec<_> = inputs.iter().flat_map(|input| aliases(scratch.path(), input)).collect();
        let before = snapshot(scratch.path());
        for alias in aliases {
            let printed = call(&alias).exits(2);
            let is_clear = ["which is an input", "is a file; name a folder"]
                .iter()
                .any(|cause| printed.stderr.contains(cause));
            assert!(is_clear, "{command} {words} --{flag} {alias}: {}", printed.stderr);
        }
        assert!(snapshot(scratch.path()) == before, "{command} {words} changed something");
    }
}

#[test]
fn an_input_is_safe_in_a_folder_of_ours_and_when_it_is_never_read() {
    let scratch = workspace();
    let program = fs::read_to_string(scratch.path().join("weighty/model.mil")).unwrap();
    fs::write(scratch.path().join("weighty/broken.mil"), program.replace("add(", "no_such_op(")).unwrap();
    anekit("check weighty/broken.mil --report faults.html").within(&scratch).exits(1);
    anekit("compile llama -o compiled").within(&scratch).exits(0);
    anekit("train --model config.json --data text.txt --steps 1 --out run").within(&scratch).exits(0);
    let before = snapshot(scratch.path());
    for words in [
        "compile plan/host/graph.mil --function main -o plan",
        "check weighty/broken.mil --report weighty/weights/weight.bin",
        "compile llama --calibrate compiled/config.json -o compiled",
        "train --model run/config.json --data text.txt --steps 1 --out run --overwrite",
        "train --model config.json --data run/loss.svg --steps 1 --out run --overwrite",
    ] {
        let printed = anekit(words).within(&scratch).exits(2);
        assert!(printed.stderr.contains("which is an input"), "{words}: {}", printed.stderr);
    }
    assert!(snapshot(scratch.path()) == before);
}

#[test]
fn a_failed_write_is_the_systems_fault_and_keeps_the_old_file() {
    let scratch = workspace();
    fs::write(scratch.path().join("old"), "mine").unwrap();
    let before = snapshot(scratch.path());
    for words in [
        "run g.mil --input rows=rows.npy --device cpu -o old",
        "embed hello --model bert --device cpu -o old",
        "check g.mil --report old",
        "doctor --classes -o old",
        "compile g.mil -o plan",
        "compile g.mil -o new/folder",
    ] {
        let command = anekit(words).words("--no-cache").with_file_limit(0).within(&scratch);
        command.fails(3, &["cannot write", "make room"]);
    }
    assert!(snapshot(scratch.path()) == before);
}

#[test]
fn a_device_is_written_into_and_not_replaced() {
    let printed = anekit("check --report /dev/stdout").arg(fixture("plans/graph.mil")).exits(0);
    assert!(printed.stdout.to_lowercase().starts_with("<!doctype html>"), "{}", printed.stdout);
}
