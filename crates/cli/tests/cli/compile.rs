use std::fs;
use std::path::Path;

use crate::support::{Anekit, Fixture, anekit};

fn compile(fixture: &Fixture, output: &Path) -> Anekit {
    anekit("compile --chip m1").arg(&fixture.folder).arg("--output").arg(output)
}

#[test]
fn json_describes_the_folder() {
    let scratch = tempfile::tempdir().unwrap();
    let plan = compile(&Fixture::named("llama"), scratch.path()).words("--layers-per-program 1").json();
    assert_eq!(plan["chip"], "m1");
    assert!(scratch.path().join("plan.json").is_file());
    let programs = plan["programs"].as_array().unwrap();
    assert!(programs.len() >= 3);
    for program in programs {
        let folder = scratch.path().join(program.as_str().unwrap());
        assert!(fs::read_to_string(folder.join("model.mil")).unwrap().starts_with("program(1.3)"));
        assert!(folder.join("weights/weight.bin").is_file());
    }
    for entry in [&plan["entries"]["prefill"], &plan["entries"]["decode"]] {
        assert_eq!(entry["dispatches"], 3, "one for each of two layers, and the output head");
        assert_eq!(entry["engine_mac_fraction"], 1.0);
        let lookup = &entry["host_ops"][0];
        assert_eq!([&lookup["name"], &lookup["op"]], ["model.embed_tokens", "gather"]);
        assert!(lookup["reason"].as_str().unwrap().contains("gather"));
    }
}

#[test]
fn a_moved_folder_with_an_awkward_name_generates_the_same_tokens() {
    for name in ["llama", "gpt2"] {
        let (fixture, scratch) = (Fixture::named(name), tempfile::tempdir().unwrap());
        let (written, moved) = (scratch.path().join("mon modèle"), scratch.path().join("déjà compilé (2)"));
        compile(&fixture, &written).exits(0);
        fs::rename(written, &moved).unwrap();
        for device in ["cpu", "sim"] {
            let result = fixture.greedy().model(&moved).arg("--device").arg(device).json();
            assert_eq!(result["tokens"], fixture.expected["greedy"], "{name} on {device}");
        }
    }
}

#[test]
fn a_folder_refuses_flags_that_it_was_not_compiled_with() {
    let (fixture, scratch) = (Fixture::named("llama"), tempfile::tempdir().unwrap());
    compile(&fixture, scratch.path()).exits(0);
    fixture.greedy().model(scratch.path()).words("--device sim --chip m4").fails(2, &["for m1", "--chip"]);
}

#[test]
fn other_files_are_never_overwritten() {
    let scratch = tempfile::tempdir().unwrap();
    let notes = scratch.path().join("notes.txt");
    fs::write(&notes, "mine").unwrap();
    compile(&Fixture::named("llama"), scratch.path()).fails(2, &["new or empty folder"]);
    assert_eq!(fs::read_to_string(notes).unwrap(), "mine");
}
