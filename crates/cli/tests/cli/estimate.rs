//! `anekit estimate`.

use std::fs;

use crate::support::{Fixture, anekit};

const RELU: &str = "program(1.3) { func main<ios18>(tensor<fp16, [1, 1, 4096, 4096]> x) {
    tensor<fp16, [1, 1, 4096, 4096]> y = relu(x = x)[name = string(\"y\")];
} -> (y); }";

#[test]
fn predicts_a_published_program_as_it_is_written() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("relu.mil"), RELU).unwrap();
    let estimate = |flags| anekit("estimate relu.mil --as-is --chip m4").words(flags).within(&folder);
    // ANEForge timed this at 8.86 ms.
    let copied = estimate("--route e5rt --host-copy").json();
    let [ms, low, high] = ["ms", "ms_low", "ms_high"].map(|field| copied[field].as_f64().unwrap());
    assert!(low < ms && ms < high && (low..high).contains(&8.86), "{copied}");
    assert!(copied["millijoules"].as_f64().unwrap() > 0.0);
    assert_eq!((&copied["bound"], &copied["layers"][0]["name"]), (&"host".into(), &"y".into()));
    assert_eq!(estimate("").json()["bound"], "activation stream");
    assert!(estimate("").exits(0).stdout.contains("estimated, not measured"));
}

#[test]
fn writes_a_report_or_says_at_once_why_it_cannot() {
    let folder = tempfile::tempdir().unwrap();
    let estimate = |report| {
        anekit("estimate").arg(Fixture::named("gpt2").folder).arg("--report").arg(report).within(&folder)
    };
    assert_eq!(estimate("mon résumé.html").json()["prefill"]["entry"], "prefill");
    let html = fs::read_to_string(folder.path().join("mon résumé.html")).unwrap();
    assert!(["Placement by layer", "Time by layer", "Roofline"].iter().all(|heading| html.contains(heading)));
    estimate("absent/report.html").fails(2, &["folder does not exist"]);
    estimate(".").fails(2, &["it is a folder"]);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn training_flags_need_train() {
    assert_eq!(anekit("estimate tiny --train --seq 32 --batch 2").json()["tokens"], 64);
    assert!(anekit("estimate tiny --seq 32").exits(2).stderr.contains("--train"));
    assert!(anekit("estimate tiny --route fast").exits(2).stderr.contains("in-memory, e5rt"));
    anekit("estimate tiny --train --seq 0").fails(2, &["--seq"]);
}
