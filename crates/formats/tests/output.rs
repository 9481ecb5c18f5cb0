//! Destinations, in the states that killed processes and other people leave them in.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use anekit_formats::files;
use anekit_formats::output::{File, Folder, Inputs, Kind, finish_update};
use tempfile::TempDir;

/// A folder whose file `list` names what was written in it.
const LISTED: Kind = Kind {
    name: "a listed folder",
    setting: &anekit_mil::Setting::new("out"),
    own_files: |folder| {
        Some(fs::read_to_string(folder.join("list")).ok()?.lines().map(String::from).collect())
    },
};

fn with_files(files: &[(&str, &str)]) -> TempDir {
    let root = TempDir::new().unwrap();
    for (name, content) in files {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    root
}

/// Each file as `name=content`, and each empty folder as `name/`.
fn tree(folder: &Path) -> Vec<String> {
    let mut lines = Vec::new();
    for entry in fs::read_dir(folder).unwrap().flatten() {
        let name = entry.file_name().into_string().unwrap();
        if !entry.file_type().unwrap().is_dir() {
            lines.push(format!("{name}={}", fs::read_to_string(entry.path()).unwrap_or_default()));
        } else if tree(&entry.path()).is_empty() {
            lines.push(format!("{name}/"));
        } else {
            lines.extend(tree(&entry.path()).iter().map(|line| format!("{name}/{line}")));
        }
    }
    lines.sort();
    lines
}

fn no_inputs() -> Inputs {
    Inputs::watch(None::<&Path>)
}

fn replace(path: &Path, files: &[(&str, &str)]) -> anekit_mil::Result<()> {
    let mut folder = Folder::claim(path, &LISTED, &no_inputs())?;
    let mut draft = folder.draft()?;
    files.iter().try_for_each(|(name, content)| draft.write(name, content.as_bytes()))?;
    folder.replace(draft)
}

#[test]
fn a_file_that_is_read_after_the_claim_is_an_input_too() {
    let root = with_files(&[("weights", "mine")]);
    let path = root.path().join("weights");
    let file = File::claim(&path, "--output", no_inputs()).unwrap();
    files::map(&path).unwrap();
    assert!(file.write(b"lost").unwrap_err().to_string().contains("which is an input"));
    drop(file);

    fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
    File::claim(&path, "--output", no_inputs()).unwrap().write(b"new").unwrap();
    assert_eq!(tree(root.path()), ["weights=new"]);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn leftovers_go_but_a_live_draft_and_lookalikes_stay() {
    let leftovers = [(".anekit-a1B2c3/new/x", ""), (".anekit-000000/new", ""), (".anekit-partial", "")];
    let lookalikes = [(".anekit-config/notes", "mine"), (".anekit-mine/new", "mine")];
    let root = with_files(&[&leftovers[..], &lookalikes].concat());
    let mut live = Folder::claim(&root.path().join("live"), &LISTED, &no_inputs()).unwrap();
    let mut draft = live.draft().unwrap();
    draft.write("a", b"1").unwrap();
    File::claim(&root.path().join("file"), "--output", no_inputs()).unwrap().write(b"2").unwrap();
    live.add(draft).unwrap();
    assert_eq!(
        tree(root.path()),
        [".anekit-config/notes=mine", ".anekit-mine/new=mine", "file=2", "live/a=1"]
    );
}

#[test]
fn an_update_that_was_killed_halfway_is_finished() {
    let root = with_files(&[
        ("moved", "new"),
        ("sub/waiting", "old"),
        ("gone/obsolete", "old"),
        (".anekit-ready/new/sub/waiting", "new"),
        (".anekit-ready/obsolete", r#"["gone/obsolete", "removed already"]"#),
    ]);
    finish_update(root.path()).unwrap();
    assert_eq!(tree(root.path()), ["moved=new", "sub/waiting=new"]);
}

#[test]
fn a_manifest_cannot_reach_outside_its_folder() {
    let root = with_files(&[("outside/file", "mine"), ("out/old", "")]);
    let out = root.path().join("out");
    let list =
        format!("list\nold\n../outside/file\nlink/file\n{}", root.path().join("outside/file").display());
    fs::write(out.join("list"), list).unwrap();
    symlink("../outside", out.join("link")).unwrap();
    assert!(replace(&out, &[("link/file", "lost")]).unwrap_err().to_string().contains("did not write"));
    replace(&out, &[("list", "list")]).unwrap();
    assert_eq!(tree(root.path()), ["out/link=", "out/list=list", "outside/file=mine"]);
}

#[test]
fn a_dropped_draft_leaves_nothing_and_a_claim_keeps_others_out() {
    let root = with_files(&[("out/list", "list")]);
    for name in ["out", "new/deep/out"] {
        let mut folder = Folder::claim(&root.path().join(name), &LISTED, &no_inputs()).unwrap();
        folder.create().unwrap();
        folder.draft().unwrap().write("list", b"lost").unwrap();
        assert!(replace(&root.path().join(name), &[]).unwrap_err().to_string().contains("another process"));
    }
    assert_eq!(tree(root.path()), ["out/list=list"]);
}
