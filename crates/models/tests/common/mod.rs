#![allow(dead_code, reason = "each test file uses only some of these")]

use std::fs;
use std::path::{Path, PathBuf};

use anekit_mil::{ErrorKind, Result};
use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

/// What transformers computes for a fixture.
#[derive(Deserialize)]
pub struct Expected {
    pub text: String,
    pub tokens: Vec<u32>,
    pub logprobs: Vec<f64>,
    pub prompt: String,
    pub prompt_tokens: Vec<u32>,
    pub greedy: Vec<u32>,
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/models").join(name)
}

pub fn fixtures() -> Vec<(PathBuf, Expected)> {
    let expected = |folder: &Path| serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap());
    let folders = fixture("").read_dir().unwrap().flatten().map(|entry| entry.path());
    let all: Vec<_> = folders.map(|folder| (folder.clone(), expected(&folder).unwrap())).collect();
    assert!(all.len() >= 10);
    all
}

pub fn copy_of(name: &str) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in fixture(name).read_dir().unwrap().flatten() {
        fs::write(copy.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    copy
}

/// A copy of a fixture, with these keys set in one of its files.
pub fn edited(name: &str, file: &str, changes: Value) -> TempDir {
    let copy = copy_of(name);
    edit(&copy.path().join(file), |keys| keys.extend(changes.as_object().unwrap().clone()));
    copy
}

pub fn edit(path: &Path, change: impl FnOnce(&mut serde_json::Map<String, Value>)) {
    let mut keys = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    change(&mut keys);
    fs::write(path, Value::Object(keys).to_string()).unwrap();
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, text: &str) {
    let Err(error) = result else { panic!("expected an error with {text:?}") };
    assert!(error.kind() == ErrorKind::Input && error.to_string().contains(text), "{text:?} in {error:?}");
    assert_eq!(error.to_string().lines().count(), 1, "{error}");
}
