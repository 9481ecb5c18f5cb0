//! Compiled folders, including those that earlier releases wrote.

use std::fs;
use std::sync::{Arc, Mutex};

use anekit::{Device, Event, LanguageModel, Model, Prompt, Tensor, VerifyOptions, compile};

use crate::language::{expected, greedy};
use crate::{cpu, fixture, message, sim};

#[test]
fn version_1_plans_still_load() {
    let expected = expected("mistral");
    for options in [cpu(), sim("m1")] {
        // In the first, `attention` names its caches. The second writes them with `cache_write`.
        for name in ["plans/v1-language", "plans/v1-cache-write"] {
            let mut model = LanguageModel::load(fixture(name), &options).unwrap();
            let generation = model.generate(&Prompt::raw(&expected.prompt), &greedy(32)).unwrap();
            assert_eq!(generation.tokens, expected.greedy, "{name}");
        }
        for name in ["plans/v1-graph", "plans/v1-checksums"] {
            let mut model = Model::load(fixture(name), &options).unwrap();
            let outputs = model.run(&[("rows", Tensor::from_i32(&[2], vec![2, 0]).unwrap())]).unwrap();
            assert_eq!(outputs["y"].to_f32(), [11.0, 0.0, 3.0, 0.0]);
        }
    }
}

#[test]
fn a_version_3_plan_of_several_functions_still_loads() {
    let expected = expected("qwen2");
    for options in [cpu(), sim("m1")] {
        let mut model = LanguageModel::load(fixture("plans/v3-functions"), &options).unwrap();
        let generation = model.generate(&Prompt::raw(&expected.prompt), &greedy(32)).unwrap();
        assert_eq!(generation.tokens, expected.greedy);
        assert!(model.plan().is_none_or(|plan| plan.programs.len() == 2 && plan.entries.len() == 2));
    }
}

/// In both, `h = x * [[1, 2], [3, 4]]`. The first gives that, for 1 row or for 3. The second multiplies again the rows of
/// `h` that start with a positive number, and was compiled on a sample of 3 rows that had 2 such.
#[test]
fn version_5_plans_of_several_shapes_and_of_stages_still_load() -> anekit::Result<()> {
    let cases: [(&str, &[f32], &[f32]); 4] = [
        ("v5-shapes", &[1.0, 1.0], &[4.0, 6.0]),
        ("v5-shapes", &[1.0, 0.0, -1.0, 0.0, 0.0, 1.0], &[1.0, 2.0, -1.0, -2.0, 3.0, 4.0]),
        ("v5-stages", &[1.0, 0.0, -1.0, 0.0, 0.0, 1.0], &[7.0, 10.0, 15.0, 22.0]),
        ("v5-stages", &[-1.0, 0.0, 1.0, 1.0], &[22.0, 32.0]),
    ];
    for options in [cpu(), cpu().device(Device::Sim)] {
        for (name, x, expected) in cases {
            let mut model = Model::load(fixture(&format!("plans/{name}")), &options)?;
            let outputs = model.run(&[("x", Tensor::from_f32(&[x.len() / 2, 2], x.into())?)])?;
            assert_eq!(outputs["y"].to_f32(), expected, "{name}");
            assert_eq!(outputs.engine_mac_fraction(), f64::from(model.device() == Device::Sim), "{name}");
        }
    }
    Ok(())
}

/// The fixture's `log` has no epsilon, which Apple's compiler has since been seen to refuse.
#[test]
fn a_plan_with_a_refused_form_is_lowered_again_from_its_graph() -> anekit::Result<()> {
    let folder = fixture("plans/v1-refused");
    let notes = Arc::new(Mutex::new(Vec::new()));
    let heard = notes.clone();
    let options = cpu().device(Device::Sim).on_event(move |event| {
        if let Event::Note(note) = event {
            heard.lock().unwrap().push(note.to_string());
        }
    });
    let mut model = Model::load(&folder, &options)?;
    let plan = model.plan().unwrap();
    assert_eq!((plan.chip, plan.entries[0].dispatches), ("m2".parse()?, 1));
    let x = Tensor::from_f32(&[1, 1, 12], (1..=12).map(|number| number as f32).collect())?;
    for (actual, largest) in
        model.run(&[("x", x.clone())])?["y"].to_f32().into_iter().zip([10f32, 11.0, 12.0])
    {
        assert!((actual - largest.ln()).abs() < 0.005, "{actual} for the log of {largest}");
    }
    assert!(notes.lock().unwrap()[0].contains("R-EPSILON"), "{notes:?}");

    let check = anekit::check(&folder, &[], &options)?;
    assert!(check.ok() && check.to_string().contains("lowered again"), "{check}");
    let found = anekit::verify(&folder, &options, &VerifyOptions::new().input("x", x))?;
    assert!(found.ok() && found.dispatches == 1, "{found}");
    Ok(())
}

#[test]
fn check_notes_the_forms_that_an_earlier_release_emitted_without_a_witness() -> anekit::Result<()> {
    let check = anekit::check(fixture("plans/v1-language"), &[], &sim("m1"))?;
    let is_noted = |finding: &anekit::Finding| {
        finding.rule == "UNWITNESSED" && finding.message.contains("real_div(x=scalar, y)")
    };
    assert!(check.ok() && check.findings.iter().any(is_noted), "{check}");
    Ok(())
}

#[test]
fn compiling_replaces_only_an_earlier_plan() {
    let (folder, source) = (tempfile::tempdir().unwrap(), fixture("plans/graph.mil"));
    compile(&source, folder.path(), &sim("m1")).unwrap();
    compile(&source, folder.path(), &sim("m4")).unwrap();
    assert!(message(Model::load(folder.path(), &sim("m1"))).contains("compiled for m4"));
    fs::write(folder.path().join("notes.txt"), "mine").unwrap();
    compile(&source, folder.path(), &sim("m4")).unwrap();
    fs::write(folder.path().join("plan.json"), "{}").unwrap();
    assert!(message(compile(&source, folder.path(), &sim("m4"))).contains("choose a new or empty folder"));
    assert_eq!(fs::read(folder.path().join("notes.txt")).unwrap(), b"mine");
}

#[test]
fn no_change_to_a_number_in_the_manifest_causes_a_panic() {
    let folder = tempfile::tempdir().unwrap();
    compile(fixture("plans/graph.mil"), folder.path(), &sim("m4")).unwrap();
    let path = folder.path().join("plan.json");
    let manifest = fs::read_to_string(&path).unwrap();
    let mut refusals = Vec::new();
    // A checksum is only ever compared, and has many digits.
    let checksums = manifest.find("\"files\"").unwrap()..manifest.find("\"entries\"").unwrap();
    let digits = manifest.match_indices(|letter: char| letter.is_ascii_digit());
    for (at, _) in digits.filter(|(at, _)| !checksums.contains(at)) {
        for number in ["0", "7", "99999999999"] {
            fs::write(&path, [&manifest[..at], number, &manifest[at + 1..]].concat()).unwrap();
            let input = [("rows", Tensor::from_i32(&[2], vec![2, 0]).unwrap())];
            refusals
                .extend(Model::load(folder.path(), &sim("m4")).and_then(|mut model| model.run(&input)).err());
        }
    }
    assert!(refusals.iter().any(|refusal| refusal.to_string().contains("format version 7")));
    assert!(refusals.iter().any(|refusal| refusal.to_string().contains("is damaged")));
}
