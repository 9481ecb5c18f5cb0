//! `anekit bench`.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::anekit;

/// Runs every suite, and gives the results and the report.
fn quick_run(device: &str) -> (Vec<Value>, String) {
    let folder = tempfile::tempdir().unwrap();
    let printed =
        anekit("bench --quick --report r.html --threads 1 --device").arg(device).within(&folder).json();
    let results = printed["results"].as_array().unwrap().clone();
    let suites: BTreeSet<_> = results.iter().map(|result| result["suite"].as_str().unwrap()).collect();
    assert_eq!(Vec::from_iter(suites).join(" "), "compile coreml dispatch matmul models peak power sram");
    for result in &results {
        assert!(result["device"] == device && result["measured"] == (device != "sim"), "{result}");
        match ["low", "median", "high"].map(|field| result[field].as_f64()) {
            [Some(low), Some(median), Some(high)] => {
                assert!(0.0 < low && low <= median && median <= high, "{result}")
            }
            _ => assert!(result["skipped"].is_string() || result["note"].is_string(), "{result}"),
        }
    }
    (results, std::fs::read_to_string(folder.path().join("r.html")).unwrap())
}

fn figures<'a>(results: &'a [Value], suite: &'a str) -> impl Iterator<Item = &'a Value> {
    results.iter().filter(move |result| result["suite"] == suite && result["median"].is_number())
}

#[test]
fn every_suite_runs_on_the_cpu_or_says_why_not() {
    let (results, html) = quick_run("cpu");
    for (suite, count) in
        [("dispatch", 1), ("matmul", 8), ("peak", 4), ("compile", 2), ("power", 0), ("models", 6)]
    {
        assert_eq!(
            figures(&results, suite).filter(|result| result["samples"].as_u64() >= Some(3)).count(),
            count,
            "{suite}"
        );
    }
    for result in figures(&results, "matmul") {
        let [size, ms, tflops] = ["size", "median", "rate"].map(|field| result[field].as_f64().unwrap());
        assert!((2.0 * size.powi(3) / ms / 1e9 / tflops - 1.0).abs() < 1e-9, "{result}");
    }
    assert!(
        html.contains("measured on the cpu")
            && html.contains("Roofline")
            && html.contains("published by others")
    );
}

#[test]
fn figures_on_sim_are_marked_as_estimates_everywhere() {
    let (results, html) = quick_run("sim");
    assert!(results.iter().all(|result| result["samples"] == 0));
    assert_eq!(figures(&results, "models").count(), 6);
    assert!(html.contains("estimated for an m4, not measured") && html.contains("estimated TFLOPS"));
    let text = anekit("bench dispatch --device sim --chip m1").exits(0).stdout;
    assert!(text.starts_with("estimated for an m1, not measured") && !text.contains("median"), "{text}");
}

#[test]
fn refuses_what_it_would_have_to_ignore() {
    assert!(anekit("bench fast").exits(2).stderr.contains("dispatch, matmul"));
    anekit("bench peak --trace").fails(2, &["--trace", "coreml"]);
    anekit("bench peak --weights fp16").fails(2, &["--weights", "models"]);
    anekit("bench --shape x=1").fails(2, &["--shape"]);
    anekit("bench coreml --device cpu --package .").fails(2, &["exists"]);
}
