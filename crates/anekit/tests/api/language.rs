//! Small random checkpoints of every family, against what transformers computed for them.

use std::ops::ControlFlow;

use anekit::{Finish, GenerateOptions, LanguageModel, Options, Prompt};

use crate::{cpu, fixture, message, sim};

pub const RECURRENT: [&str; 2] = ["lfm2", "qwen3_5"];

#[derive(serde::Deserialize)]
pub struct Expected {
    pub text: String,
    pub logprobs: Vec<f32>,
    pub prompt: String,
    pub greedy: Vec<u32>,
}

pub fn expected(name: &str) -> Expected {
    serde_json::from_slice(&std::fs::read(fixture("models").join(name).join("expected.json")).unwrap())
        .unwrap()
}

pub fn greedy(tokens: usize) -> GenerateOptions {
    GenerateOptions::new().temperature(0.0).ignore_eos(true).max_tokens(tokens)
}

fn load(name: &str, options: &Options) -> LanguageModel {
    LanguageModel::load(fixture("models").join(name), options).unwrap()
}

/// A copy of a model that allows a longer context.
pub fn with_positions(name: &str, positions: usize) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in fixture("models").join(name).read_dir().unwrap().flatten() {
        std::fs::write(folder.path().join(entry.file_name()), std::fs::read(entry.path()).unwrap()).unwrap();
    }
    let path = folder.path().join("config.json");
    let mut config: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let text = if config["text_config"].is_object() { &mut config["text_config"] } else { &mut config };
    text["max_position_embeddings"] = positions.into();
    std::fs::write(&path, config.to_string()).unwrap();
    folder
}

pub fn mean_distance(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).abs()).sum::<f32>()
        / actual.len() as f32
}

#[test]
fn every_family_matches_transformers() {
    let names: Vec<_> =
        std::fs::read_dir(fixture("models")).unwrap().flatten().map(|entry| entry.file_name()).collect();
    assert!(names.len() >= 5);
    for name in names.iter().map(|name| name.to_str().unwrap()) {
        let expected = expected(name);
        for (options, tolerance) in
            [(cpu(), 1e-4), (sim("m1").layers_per_program(1), 0.03), (sim("m4"), 0.03)]
        {
            let mut model = load(name, &options);
            let distance =
                mean_distance(&model.score(&expected.text, None).unwrap().logprobs, &expected.logprobs);
            assert!(distance < tolerance, "{name}, {options:?}: {distance}");
            // This also overwrites the cache that scoring filled.
            assert_eq!(
                model.generate(&Prompt::raw(&expected.prompt), &greedy(32)).unwrap().tokens,
                expected.greedy,
                "{name}, {options:?}"
            );
            // The host runs a recurrence.
            let least = if RECURRENT.contains(&name) { 0.95 } else { 1.0 };
            for entry in model.plan().iter().flat_map(|plan| &plan.entries) {
                assert!(entry.engine_mac_fraction >= least, "{name}, {options:?}: {entry:?}");
            }
        }
    }
}

#[test]
fn a_reused_cache_gives_what_a_fresh_one_does() {
    let text = expected("mistral").text;
    for options in [cpu(), sim("m4")] {
        let mut used = load("mistral", &options);
        for prompt in [&text[..65], &text[..90], &text[..30], &text[..30], &text[5..70]].map(Prompt::raw) {
            let fresh = load("mistral", &options).generate(&prompt, &greedy(4)).unwrap();
            assert_eq!(used.generate(&prompt, &greedy(4)).unwrap().tokens, fresh.tokens);
        }
    }
}

#[test]
fn a_long_text_is_scored_in_overlapping_windows() {
    let Expected { text, logprobs, .. } = expected("llama");
    for (options, tolerance) in [(cpu(), 1e-4), (sim("m4"), 0.03)] {
        let mut model = load("llama", &options.context(40));
        let scored = model.score(&text, None).unwrap().logprobs;
        assert_eq!(scored.len(), logprobs.len());
        assert!(mean_distance(&scored[..40], &logprobs[..40]) < tolerance);
        let second_window = model.score(&text[20..61], None).unwrap().logprobs;
        assert!(mean_distance(&scored[40..60], &second_window[20..]) < 1e-4);
    }
}

#[test]
fn generation_ends_at_the_context_or_when_asked() {
    let mut model = load("llama", &cpu().context(16));
    let full = model.generate(&Prompt::raw("0123456789"), &greedy(100)).unwrap();
    assert_eq!((full.finish, full.tokens.len()), (Finish::Context, 7));
    let stopped = model.stream(&Prompt::raw("0"), &greedy(15), |_| ControlFlow::Break(())).unwrap();
    assert_eq!(stopped.finish, Finish::Stopped);
    let refusal = message(model.generate(&Prompt::raw("x".repeat(17)), &greedy(1)));
    assert!(["17 tokens", "holds 16", "`context`"].iter().all(|part| refusal.contains(part)), "{refusal}");
}

#[test]
fn a_seed_repeats_a_sample() {
    let mut model = load("llama", &cpu());
    let mut sample =
        |seed| model.generate(&Prompt::user("Hi"), &greedy(16).temperature(2.0).seed(seed)).unwrap().tokens;
    assert_eq!(sample(1), sample(1));
    assert_ne!(sample(1), sample(2));
}

#[test]
fn a_context_too_long_for_the_engine_moves_only_attention_to_the_host() {
    const CONTEXT: usize = 20_000;
    let folder = with_positions("llama", CONTEXT);
    let expected = expected("llama");
    let mut model = LanguageModel::load(folder.path(), &sim("m1").context(CONTEXT)).unwrap();
    let logprobs = model.score(&expected.text, None).unwrap().logprobs;
    assert!(mean_distance(&logprobs, &expected.logprobs) < 0.03);
    assert_eq!(model.generate(&Prompt::raw(&expected.prompt), &greedy(32)).unwrap().tokens, expected.greedy);
    for entry in &model.plan().unwrap().entries {
        let host_ops: Vec<_> = entry.host_ops.iter().map(|op| op.op.as_str()).collect();
        assert!(host_ops.contains(&"attention") && !host_ops.contains(&"linear"), "{host_ops:?}");
    }
}
