//! The public API, on `cpu` and `sim`.

mod adapters;

mod compiled;
mod compressed;
mod coreml;
mod embed;
mod engine;
mod estimate;
mod families;
mod guard;
mod interface;
mod language;
mod logprobs;
mod lowering;
mod onnx;
mod passes;
mod quantised;
mod range;
mod rerank;
mod samples;
mod speech;
mod structured;
mod training;
mod verify;

use std::path::PathBuf;

use anekit::{Device, Options, Placement};

fn fixture(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(path)
}

fn cpu() -> Options {
    Options::new().device(Device::Cpu).threads(2)
}

fn sim(chip: &str) -> Options {
    cpu().device(Device::Sim).chip(chip.parse().unwrap()).placement(Placement::Engine)
}

fn message<T>(result: anekit::Result<T>) -> String {
    result.err().expect("an error").to_string()
}
