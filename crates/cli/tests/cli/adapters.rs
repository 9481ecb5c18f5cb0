//! An adapter's settings in training, and merging or compiling one. Expected values are PEFT's.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::support::{Anekit, Fixture, anekit, fixture, snapshot};
use crate::train::{Run, number};

fn merge(base: &str, adapter: &str, output: &Path) -> Anekit {
    let command = anekit("merge").model(fixture(base));
    command.arg("--adapter").arg(fixture("adapters").join(adapter)).arg("-o").arg(output)
}

/// The largest difference from the log-probabilities that PEFT gave with the adapter.
fn error_of(model: &Path, adapter: &Fixture, device: &str) -> f64 {
    let command = anekit("perplexity /dev/stdin --device").arg(device).model(model);
    let score = command.stdin(adapter.string("text")).json();
    let numbers = |list: &Value| list.as_array().unwrap().iter().map(number).collect::<Vec<_>>();
    let ours = numbers(&score["logprobs"]);
    let expected = numbers(&adapter.expected["logprobs"]);
    assert_eq!(ours.len(), expected.len());
    ours.iter().zip(expected).map(|(ours, expected)| (ours - expected).abs()).fold(0.0, f64::max)
}

#[test]
fn merged_and_compiled_models_give_the_log_probabilities_of_peft() {
    let scratch = tempfile::tempdir().unwrap();
    let merged = scratch.path().join("merged");
    for name in ["gpt2-lora", "llama-lora", "llama-rslora", "qwen3-subset"] {
        let adapter = Fixture::named(&format!("../adapters/{name}"));
        merge(&format!("models/{}", adapter.string("base")), name, &merged).exits(0);
        assert!(error_of(&merged, &adapter, "cpu") < 1e-3, "{name}");
    }

    let adapter = Fixture::named("../adapters/llama-lora");
    let compiled = scratch.path().join("compiled");
    let command = anekit("compile --context 256 --placement engine").arg(fixture("models/llama"));
    let plan = command.arg("--adapter").arg(&adapter.folder).arg("-o").arg(&compiled).json();
    assert_eq!(plan["entries"]["prefill"]["engine_mac_fraction"], 1.0);
    assert!(error_of(&compiled, &adapter, "cpu") < 1e-3);
    assert!(error_of(&compiled, &adapter, "sim") < 0.2);
}

#[test]
fn a_merge_replaces_only_an_earlier_merge() {
    let scratch = tempfile::tempdir().unwrap();
    let output = scratch.path().join("merged");
    merge("models/llama", "llama-lora", &output).exits(0);
    fs::write(output.join("README.md"), "mine").unwrap();
    let before = snapshot(scratch.path());
    merge("models/qwen3", "llama-lora", &output).fails(2, &["is the adapter's base"]);
    merge("models/llama", "llama-lora", &output).words("--weights int4").fails(2, &["cannot hold", "int4"]);
    merge("gguf/qwen3.gguf", "qwen3-subset", &output).fails(2, &["GGUF"]);
    merge("encoders/bert", "llama-lora", &output).fails(2, &["has no layer"]);
    merge("models/llama", "llama-lora", scratch.path()).fails(2, &["not a merged model"]);
    assert!(snapshot(scratch.path()) == before);
    merge("models/llama", "llama-rslora", &output).exits(0);
    assert_eq!(fs::read(output.join("README.md")).unwrap(), b"mine");
}

#[test]
fn a_frozen_model_is_trained_with_the_weights_that_it_runs_with() {
    const HELD_OUT: &str = "THE HELD-OUT QUARTER";
    let run =
        Run { model: fixture("models/llama"), ..Run::new() }.with_data("a.txt", "a".repeat(60) + HELD_OUT);
    let mut losses = Vec::new();
    for weights in ["stored", "int8", "int4"] {
        let flags = "--lora 2 --steps 3 --lr 0.01 --seq 32 --batch 1 --validation 0.25 --overwrite";
        let trained = number(&run.train(flags).arg("--weights").arg(weights).json()["validation_loss"]);
        let command = anekit("perplexity /dev/stdin --device cpu --weights").arg(weights).model(&run.model);
        let score = command.arg("--adapter").arg(run.out()).stdin(HELD_OUT).json();
        let running = number(&score["perplexity"]).ln();
        assert!((trained - running).abs() < 2e-3, "{weights}: {trained}, not {running}");
        losses.push(trained);
    }
    assert!(losses[1..].iter().all(|loss| (loss - losses[0]).abs() > 4e-3), "{losses:?}");
}

#[test]
fn settings_that_fit_no_adapter_are_refused() {
    let run = Run { model: fixture("models/gpt2"), ..Run::new() };
    for (flags, phrase) in [
        ("--lora 2 --lora-modules q_proj", "choose among `c_attn`, `c_fc`, `c_proj`"),
        ("--lora 2 --lora-modules lm_head", "in the blocks"),
        ("--lora 2 --lora-layers 1-2", "0 to 1"),
        ("--lora 2 --lora-layers 1-0", "rising ranges"),
        ("--lora 2 --lora-alpha 0", "--lora-alpha must be above 0"),
        ("--lora-layers 1", "add --lora"),
        ("--rslora", "add --lora"),
        ("--weights int8", "add --lora"),
    ] {
        let printed = run.train(flags).exits(2);
        assert!(printed.stderr.contains(phrase), "{}", printed.stderr);
        assert!(!run.out().exists());
    }
}
