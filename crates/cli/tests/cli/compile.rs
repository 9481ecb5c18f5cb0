use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use tempfile::TempDir;

use crate::support::{Anekit, Fixture, anekit, copy_folder, fixture, snapshot};

fn tempdir() -> TempDir {
    TempDir::new().unwrap()
}

fn compile(fixture: &Fixture, output: &Path) -> Anekit {
    anekit("compile --chip m1").arg(&fixture.folder).arg("--output").arg(output)
}

#[test]
fn json_describes_the_folder() {
    let scratch = tempdir();
    let plan = compile(&Fixture::named("llama"), scratch.path()).words("--layers-per-program 1").json();
    assert_eq!(plan["chip"], "m1");
    assert!(scratch.path().join("plan.json").is_file());
    let programs = plan["programs"].as_array().unwrap();
    assert!(programs.len() >= 3);
    let mut weight_bytes = 0;
    for program in programs {
        let folder = scratch.path().join(program.as_str().unwrap());
        assert!(fs::read_to_string(folder.join("model.mil")).unwrap().starts_with("program(1.3)"));
        weight_bytes += folder.join("weights/weight.bin").metadata().unwrap().len();
    }
    assert_eq!(plan["resident_weight_bytes"], weight_bytes);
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
        let fixture = Fixture::named(name);
        let scratch = tempdir();
        let written = scratch.path().join("mon modèle");
        let moved = scratch.path().join("déjà compilé (2)");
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
    let fixture = Fixture::named("llama");
    let scratch = tempdir();
    compile(&fixture, scratch.path()).exits(0);
    fixture.greedy().model(scratch.path()).words("--device sim --chip m4").fails(2, &["for m1", "--chip"]);
}

#[test]
fn other_files_are_never_overwritten() {
    let scratch = tempdir();
    let notes = scratch.path().join("notes.txt");
    fs::write(&notes, "mine").unwrap();
    compile(&Fixture::named("llama"), scratch.path()).fails(2, &["new or empty folder"]);
    assert_eq!(fs::read_to_string(notes).unwrap(), "mine");
}

#[test]
fn compiling_again_replaces_only_what_was_written() {
    let llama = Fixture::named("llama");
    let fresh = tempdir();
    let current = tempdir();
    let older = tempdir();
    compile(&llama, current.path()).words("--layers-per-program 1").exits(0);
    copy_folder(&fixture("plans/v1-language"), older.path());
    let compile_graph = |output: &Path| anekit("compile -o").arg(output).arg(fixture("plans/graph.mil"));
    compile_graph(fresh.path()).exits(0);

    let mine = ["notes.txt", "host/notes.txt", "programs/notes.txt", "programs/001/weights/notes.txt"];
    let add_mine = |folder: &Path| {
        for path in mine.map(|name| folder.join(name)) {
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, "mine")).unwrap();
        }
    };
    add_mine(fresh.path());
    for folder in [current.path(), older.path()] {
        add_mine(folder);
        compile_graph(folder).exits(0);
        assert!(snapshot(folder) == snapshot(fresh.path()), "{:?}", snapshot(folder).keys());
    }

    fs::write(fresh.path().join("config.json"), "mine").unwrap();
    let before = snapshot(fresh.path());
    compile(&llama, fresh.path()).fails(2, &["config.json", "did not write"]);
    assert!(snapshot(fresh.path()) == before);
}

#[test]
fn the_working_folder_can_be_the_destination() {
    let scratch = tempdir();
    let inode = scratch.path().metadata().unwrap().ino();
    for _ in 0..2 {
        compile(&Fixture::named("llama"), ".".as_ref()).within(&scratch).exits(0);
    }
    assert!(scratch.path().metadata().unwrap().ino() == inode && scratch.path().join("plan.json").is_file());
}

#[test]
fn a_killed_compile_leaves_a_whole_folder_and_the_next_clears_up() {
    let llama = Fixture::named("llama");
    let scratch = tempdir();
    let folder = scratch.path().join("out");
    let hidden = || {
        let entries = [scratch.path(), &folder].into_iter().flat_map(fs::read_dir).flatten().flatten();
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(".anekit-")).count()
    };
    // The first round has no folder yet.
    for _ in 0..2 {
        let mut child = compile(&llama, &folder).spawn();
        while hidden() == 0 && child.try_wait().unwrap().is_none() {}
        child.kill().and_then(|()| child.wait()).unwrap();
        if folder.exists() {
            assert_eq!(
                llama.greedy().model(&folder).words("--device cpu").json()["tokens"],
                llama.expected["greedy"]
            );
        }
        compile(&llama, &folder).exits(0);
        assert_eq!(hidden(), 0);
    }
}

#[test]
fn a_damaged_file_is_named_but_settings_may_be_edited() {
    let llama = Fixture::named("llama");
    let scratch = tempdir();
    compile(&llama, scratch.path()).exits(0);
    let generate = |device| llama.greedy().model(scratch.path()).arg("--device").arg(device);
    for name in
        ["programs/000/weights/weight.bin", "programs/000/model.mil", "host/weights.bin", "tokenizer.json"]
    {
        let path = scratch.path().join(name);
        let whole = fs::read(&path).unwrap();
        let mut damaged = whole.clone();
        damaged[whole.len() / 2..][..1500].fill(0);
        fs::write(&path, damaged).unwrap();
        for device in ["cpu", "sim"] {
            generate(device).fails(2, &[name, "is damaged"]);
        }
        fs::write(&path, whole).unwrap();
    }
    fs::write(scratch.path().join("generation_config.json"), "{}").unwrap();
    assert_eq!(generate("sim").json()["tokens"], llama.expected["greedy"]);
}
