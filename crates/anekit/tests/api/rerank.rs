//! Cross-encoders, against transformers' scores for the same tiny checkpoint.

use std::fs;
use std::path::Path;

use anekit::{Options, Reranker};
use serde::Deserialize;

use crate::{cpu, fixture, message, sim};

const FOLDER: &str = "encoders/cross-encoder";

#[derive(Deserialize)]
struct Expected {
    query: String,
    texts: Vec<String>,
    tokens: Vec<usize>,
    scores: Vec<f32>,
}

#[track_caller]
fn assert_matches(model: &Path, options: &Options, tolerance: f32) {
    let expected = fs::read(fixture(FOLDER).join("expected.json")).unwrap();
    let expected: Expected = serde_json::from_slice(&expected).unwrap();
    let mut reranker = Reranker::load(model, options).unwrap();
    let found = reranker.score(&expected.query, &expected.texts).unwrap();
    assert_eq!(found.iter().map(|relevance| relevance.tokens).collect::<Vec<_>>(), expected.tokens);
    for (relevance, score) in found.iter().zip(expected.scores) {
        assert!((relevance.score - score).abs() < tolerance, "{relevance:?} is not {score}");
        assert_eq!(relevance.truncated, relevance.tokens == reranker.max_tokens());
    }
    assert_eq!(reranker.score(&expected.query, &[""; 0]).unwrap(), []);
}

#[test]
fn scores_match_transformers() {
    assert_matches(&fixture(FOLDER), &cpu(), 1e-4);
    assert_matches(&fixture(FOLDER), &sim("m4"), 2e-2);
}

#[test]
fn a_compiled_folder_keeps_its_head_on_the_engine() {
    let compiled = tempfile::tempdir().unwrap();
    let plan = anekit::compile(fixture(FOLDER), &compiled, &sim("m4").shape("input_ids", &[2, 40])).unwrap();
    assert!(plan.entries[0].engine_mac_fraction > 0.99, "{plan:?}");
    assert_matches(compiled.path(), &sim("m4"), 2e-2);
}

#[test]
fn other_models_are_refused() {
    for (folder, phrase) in [
        ("encoders/bert", "has no scoring head"),
        ("models/qwen3", "has no scoring head"),
        ("models/llama", "not a text encoder"),
    ] {
        let error = message(Reranker::load(fixture(folder), &cpu()));
        assert!(error.contains(phrase), "{error}");
    }
}
