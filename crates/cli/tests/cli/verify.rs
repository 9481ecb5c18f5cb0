//! `anekit verify`.

use std::fs;

use serde_json::json;

use crate::check::program;
use crate::support::{Fixture, anekit};

#[test]
fn names_the_line_and_the_cause() {
    let ops = ["half[4, 64]# big = mul(x = x, y = fp16(300))", "half[4, 64]# y = mul(x = big, y = big)"];
    let (folder, path) = program("half[4, 64]# x", &ops);
    let answer = anekit("verify --as-is --json").arg(&path).exits(1).json();
    let found = &answer["first_divergence"];
    let summary =
        json!([answer["ok"], answer["device"], found["name"], found["op"], found["line"], found["cause"]]);
    assert_eq!(summary, json!([false, "sim", "y", "mul", 5, "fp16 overflow"]));
    let [big, y] = [0, 1].map(|layer| answer["layers"][layer]["headroom"].as_f64().unwrap());
    assert!((60.0..130.0).contains(&big) && y < 1.0, "{answer}");

    let report = folder.path().join("report.html");
    let text = anekit("verify --as-is --device sim --report").arg(&report).arg(&path).exits(1).stdout;
    assert!(text.contains("a simulated m4 diverges from cpu at mul `y` (line 5): fp16 overflow"), "{text}");
    assert!(fs::read_to_string(report).unwrap().contains("fp16 overflow"));
}

#[test]
fn a_language_model_reads_text() {
    let model = Fixture::named("llama").folder;
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("sample.txt");
    let text = "Once upon a time";
    fs::write(&file, text).unwrap();
    let verify = || anekit("verify --device sim").arg(&model);
    let answer = verify().arg("--input").arg(&file).json();
    assert_eq!((&answer["ok"], &answer["first_divergence"]), (&json!(true), &json!(null)));
    assert!(answer["layers"].to_string().contains("model.layers.1.mlp.down_proj"));
    assert_eq!(verify().arg("--input").arg(text).json(), answer);
    assert_eq!(verify().words("--tolerance 1e-6 --json").exits(1).json()["ok"], false);
}

#[test]
fn refuses_what_cannot_be_verified() {
    let (_folder, path) = program("half[4]# x", &["half[4]# y = relu(x = x)"]);
    let verify = |flags| anekit("verify").words(flags).arg(&path);
    verify("--device cpu").fails(2, &["--device sim"]);
    verify("--device sim --tolerance -1").fails(2, &["--tolerance"]);
    verify("--device sim --text hello").fails(2, &["only a language model takes text"]);
    verify("--device sim --input missing.txt").fails(2, &["missing.txt"]);
}
