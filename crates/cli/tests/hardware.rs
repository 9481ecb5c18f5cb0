//! Tests for a Mac. All but the first need a Neural Engine, and this runs them:
//!
//! `cargo test --release -p anekit-cli --test hardware -- --include-ignored --test-threads 1`
#![cfg(any(target_os = "macos", ane_standin))]

#[expect(dead_code, reason = "the other test binaries use the rest")]
mod support;

use support::{Fixture, anekit};

#[test]
fn every_selector_has_the_types_that_we_expect() {
    let report = anekit("doctor --classes --device cpu").json();
    let checks = report["checks"].as_array().unwrap();
    let methods: Vec<_> = checks.iter().filter(|check| check["name"] != "engine").collect();
    assert!(methods.len() > 30 && methods.iter().all(|check| check["status"] == "passed"), "{methods:#?}");
    assert!(report["classes"].as_array().unwrap().iter().any(|class| class["name"] == "_ANEClient"));
}

#[test]
#[ignore = "needs a Neural Engine"]
fn both_routes_generate_the_tokens_of_transformers() {
    for (name, runtime) in
        [("llama", "in-memory"), ("qwen3", "in-memory"), ("gpt2", "client"), ("llama", "client")]
    {
        let fixture = Fixture::named(name);
        let result = fixture
            .greedy()
            .model(&fixture.folder)
            .words("--device ane --placement engine --runtime")
            .arg(runtime)
            .json();
        assert_eq!(
            (&result["device"], &result["tokens"]),
            (&"ane".into(), &fixture.expected["greedy"]),
            "{name}"
        );
    }
}

#[test]
#[ignore = "needs a Neural Engine"]
fn the_doctor_finds_nothing_wrong_and_names_no_folder() {
    // The stand-in has tests of its own for a thousand cycles, which take a minute.
    let quick: Vec<_> = anekit::doctor::experiments().filter(|name| !name.starts_with("cycles")).collect();
    let only = if cfg!(ane_standin) { format!("--only {}", quick.join(",")) } else { String::new() };
    let report = anekit("doctor").words(&only).exits(0).stdout;
    println!("{report}");
    assert!(report.contains("passed  handler-client") && report.contains("loaded-at-once"));
    assert!(!report.contains(&*std::env::temp_dir().to_string_lossy()));
}
