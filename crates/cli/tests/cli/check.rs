//! `anekit check`.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Fixture, anekit};

/// Saves a program whose function begins on line 3, and whose ops follow one to a line.
pub fn program(inputs: &str, ops: &[&str]) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mon modèle.mil");
    let text =
        format!("program(1.3)\n{{\nfunc main<ios18>({inputs}) {{\n{};\n}} -> (y);\n}}\n", ops.join(";\n"));
    fs::write(&path, text.replace("half[", "tensor<fp16, [").replace("]#", "]>")).unwrap();
    (folder, path)
}

/// The `rule`, `chip`, `name` and `line` of the findings of one severity.
fn findings(answer: &Value, severity: &str) -> Value {
    let findings =
        answer["findings"].as_array().unwrap().iter().filter(|found| found["severity"] == severity);
    findings.map(|found| json!([found["rule"], found["chip"], found["name"], found["line"]])).collect()
}

#[test]
fn shows_every_error_at_its_line_for_each_chip() {
    let ops = ["half[1, 20000]# wave = sin(x = x)", "half[1, 20000]# y = tan(x = wave)"];
    let (folder, path) = program("half[1, 20000]# x", &ops);
    let answer = anekit("check --as-is --chip m2,m4 --json").arg(&path).exits(1).json();
    let expected = json!([
        ["R-DIM", "m2", "x", 3],
        ["R-DIM", "m2", "wave", 4],
        ["R-TRIG", "m2", "wave", 4],
        ["R-DIM", "m2", "y", 5],
        ["R-OP", "m2", "y", 5],
        ["R-OP", "m4", "y", 5],
    ]);
    assert_eq!((&answer["ok"], findings(&answer, "error")), (&json!(false), expected));

    let report = folder.path().join("report.html");
    let text = anekit("check --as-is --chip m2,m4 --report").arg(&report).arg(&path).exits(1).stdout;
    let diagnostic = "mon modèle.mil:4\n  |\n4 | tensor<fp16, [1, 20000]> wave = sin(x = x);\n";
    for part in [
        "error[R-TRIG]: sin `wave`",
        diagnostic,
        "= chips: m2, m4",
        "= fix: pass a table in",
        "fails on m2, m4",
    ] {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
    assert!(fs::read_to_string(report).unwrap().contains("<td>R-TRIG</td>"));
}

#[test]
fn says_what_lowering_repairs_and_leaves_without_the_weights() {
    let blob = |shape, at| {
        format!(r#"half[{shape}]#(BLOBFILE(path = string("@model_path/w.bin"), offset = uint64({at})))"#)
    };
    let conv = format!(
        "half[1, 8, 4, 4]# a = conv(x = x, weight = {}, bias = {})",
        blob("8, 8, 1, 1", 64),
        blob("8", 256)
    );
    let (_folder, path) = program("half[1, 8, 4, 4]# x", &[&conv, "half[1, 8, 4, 4]# y = tan(x = a)"]);
    let as_is = anekit("check --as-is --json").arg(&path).exits(1).json();
    assert_eq!(findings(&as_is, "error"), json!([["R-OP", "m4", "y", 5]]));
    let lowered = anekit("check --placement engine").arg(&path).json();
    let notes = findings(&lowered, "note");
    assert!(notes.as_array().unwrap().contains(&json!(["R-MAC-RANGE", "m4", "a", 4])), "{notes}");
    let last = lowered["findings"].as_array().unwrap().last().unwrap();
    assert!(last["message"].as_str().unwrap().starts_with("tan `y`: stays on the host, because"), "{last}");
    assert_eq!((&lowered["ok"], &lowered["plans"][0]["dispatches"]), (&json!(true), &json!(1)));
}

#[test]
fn ill_formed_ops_are_errors_at_their_lines() {
    let ops = [
        "half[7, 7]# a = reshape(x = x, shape = tensor<int32, [2]>([7, 7]))",
        "half[1, 1, 32, 32]# y = conv(x = x, weight = half[1, 2, 1, 1]#([1, 1]))",
    ];
    let (_folder, path) = program("half[1, 3, 32, 32]# x", &ops);
    for flags in ["check --json", "check --json --as-is"] {
        let answer = anekit(flags).arg(&path).exits(1).json();
        assert_eq!(findings(&answer, "error"), json!([["TYPE", "m4", "a", 4], ["TYPE", "m4", "y", 5]]));
        let message = answer["findings"][0]["message"].as_str().unwrap();
        assert!(message.contains("[1, 3, 32, 32]") && message.contains("[7, 7]"), "{message}");
    }
    for dimension in [0, -3] {
        let (_folder, path) = program(&format!("half[{dimension}]# x"), &["half[0]# y = relu(x = x)"]);
        let answer = anekit("check --as-is --json").arg(&path).exits(1).json();
        let first = &answer["findings"][0];
        assert_eq!((&first["rule"], &first["line"]), (&json!("R-ZERO-DIM"), &json!(3)));
    }
    let (_folder, path) = program("half[1]# x", &["this is no op"]);
    anekit("check").arg(&path).fails(2, &["line 4"]);
}

#[test]
fn checks_a_language_model_and_its_compiled_folder() {
    let model = Fixture::named("llama").folder;
    let folder = tempfile::tempdir().unwrap();
    let answer = anekit("check --chip m1,m5").arg(&model).json();
    assert!(findings(&answer, "note").to_string().contains("model.embed_tokens"));
    assert_eq!(answer["plans"].as_array().unwrap().len(), 4);
    let compiled = folder.path().join("compiled");
    anekit("compile --chip m1").arg(&model).arg("-o").arg(&compiled).exits(0);
    assert_eq!(findings(&anekit("check --chip m1,m5").arg(&compiled).json(), "error"), json!([]));
}
