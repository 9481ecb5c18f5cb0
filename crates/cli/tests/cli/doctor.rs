//! `anekit doctor` without an engine.

use crate::support::anekit;

#[test]
#[cfg(not(target_os = "macos"))]
fn it_says_why_there_is_no_engine() {
    let report = anekit("doctor").json();
    assert_eq!(report["ane_available"], false);
    assert!(report["reason"].as_str().unwrap().contains("needs an Apple silicon Mac"));
    assert!(anekit("doctor --classes").exits(0).stdout.contains("needs an Apple silicon Mac"));
}

#[test]
fn the_simulator_passes_the_published_probes_and_is_named_as_such() {
    let report =
        anekit("doctor --device sim --chip m1 --only special-values,sums,port-order,hardware-time").json();
    let checks = report["checks"].as_array().unwrap();
    let [order, values, sums, time] = &checks[checks.len() - 4..] else { unreachable!() };
    for check in [order, values, sums] {
        assert!(
            check["status"] == "passed" && check["detail"].as_str().unwrap().starts_with("simulated"),
            "{check}"
        );
    }
    assert_eq!(time["status"], "skipped");
}

#[test]
fn the_simulator_answers_the_questions_about_arithmetic_and_no_others() {
    let report =
        anekit("doctor --device sim --only weight-scale,read-output,shared-surfaces,shared-weights").json();
    let checks = report["checks"].as_array().unwrap();
    let [scale, output, surfaces, weights] = &checks[checks.len() - 4..] else { unreachable!() };
    let [scale, output] = [scale, output].map(|check| check["detail"].as_str().unwrap());
    assert!(scale.starts_with("simulated") && scale.matches("before the sum").count() == 3, "{scale}");
    assert!(output.starts_with("simulated") && output.ends_with("identity it is right"), "{output}");
    assert_eq!([&surfaces["status"], &weights["status"]], ["skipped"; 2]);
}

#[test]
fn the_simulator_gets_every_form_right() {
    for chip in ["m1", "m3", "m6"] {
        let report = anekit("doctor --device sim --only forms --chip").arg(chip).json();
        let check = report["checks"].as_array().unwrap().last().unwrap();
        assert_eq!(check["status"], "passed", "{check}");
    }
}
