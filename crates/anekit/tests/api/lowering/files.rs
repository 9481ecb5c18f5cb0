//! The graphs of the file tests, whose lowered text `anekit-compiler` compares, give the CPU's numbers too.

use std::path::Path;

use anekit::{Result, VerifyOptions};
use anekit_mil::{blob, text};

use super::{CHIPS, sim};
use crate::fixture;

/// Saves a graph with seeded numbers for its missing weights.
fn save_with_weights(graph: &Path, folder: &Path) {
    let mut program = anekit_formats::coreml::open_for_analysis(graph).unwrap().program;
    let weights = blob::store(&mut program, "weights.bin", |tensor| tensor.count() > 16);
    std::fs::write(folder.join("weights.bin"), &*weights).unwrap();
    std::fs::write(folder.join("model.mil"), text::print(&program)).unwrap();
}

#[test]
fn sim_agrees_with_cpu_on_every_chip() -> Result<()> {
    let mut compared = 0;
    for entry in std::fs::read_dir(fixture("lowering")).unwrap() {
        let (graph, folder) = (entry.unwrap().path(), tempfile::tempdir().unwrap());
        let name = graph.file_name().unwrap().to_str().unwrap();
        // Cached attention and gradients only run inside a language model or a trainer, which have their own tests.
        if !name.ends_with(".mil") || name.starts_with("layer-") || name.starts_with("training-") {
            continue;
        }
        save_with_weights(&graph, folder.path());
        for chip in CHIPS {
            let settings = VerifyOptions::new().tolerance(0.004);
            let found = anekit::verify(folder.path().join("model.mil"), &sim(chip), &settings)?;
            assert!(found.ok(), "{name}: {found}");
            // Some graphs are too long for the older chips.
            assert!(found.dispatches == 1 || chip < "m4", "{name}: {found}");
            compared += found.dispatches;
        }
    }
    assert!(compared > 300, "{compared}");
    Ok(())
}

#[test]
fn check_notes_a_form_without_a_witness() -> Result<()> {
    let check = anekit::check(fixture("lowering/conv-deep-groups.mil"), &[], &sim("m4"))?;
    let note = check.findings.iter().find(|finding| finding.rule == "UNWITNESSED").expect("a note");
    assert!(check.ok() && note.severity == anekit::Severity::Note, "{check}");
    assert_eq!((note.name.as_str(), note.op.as_deref(), note.line), ("y", Some("conv"), Some(4)));
    assert!(check.to_string().contains("conv with terms above 28800"), "{check}");
    Ok(())
}
