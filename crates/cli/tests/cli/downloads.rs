//! `anekit models`, on a cache of the test's own.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Anekit, anekit, snapshot};

struct Home(TempDir);

impl Home {
    /// `owner/plain` has 1100 bytes, and `owner/gguf` has 15,000.
    fn new() -> Self {
        let home = Self(tempfile::tempdir().unwrap());
        home.add("models--owner--plain", "old/model.safetensors", "weights", 1000);
        home.add("models--owner--plain", "new/model.safetensors", "weights", 1000);
        home.add("models--owner--plain", "new/config.json", "config", 100);
        home.add("models--owner--gguf", "new/m-q4_k_m-00001-of-00002.gguf", "first", 1000);
        home.add("models--owner--gguf", "new/m-q4_k_m-00002-of-00002.gguf", "second", 2000);
        home.add("models--owner--gguf", "new/m.F16.gguf", "half", 4000);
        home.add("models--owner--gguf", "new/m.BF16.gguf", "brain", 8000);
        home.add("datasets--owner--plain", "new/rows.csv", "rows", 7);
        home
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn write(&self, path: &str, bytes: usize) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), vec![0; bytes]).unwrap();
    }

    fn link(&self, path: &str, target: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        symlink(target, self.path(path)).unwrap();
    }

    fn add(&self, repository: &str, file: &str, blob: &str, bytes: usize) {
        self.write(&format!("hub/{repository}/blobs/{blob}"), bytes);
        self.link(&format!("hub/{repository}/snapshots/{file}"), &format!("../../blobs/{blob}"));
    }

    fn models(&self, words: &str) -> Anekit {
        anekit("models").words(words).without_inherited_env().env("HF_HOME", self.0.path())
    }

    fn sizes(&self) -> Value {
        let listed = self.models("").json();
        listed["models"]
            .as_array()
            .unwrap()
            .iter()
            .map(|model| json!([model["id"], model["bytes"]]))
            .collect()
    }

    fn freed_by(&self, ids: &str) -> Value {
        self.models("remove").words(ids).json()["freed_bytes"].clone()
    }
}

#[test]
fn the_list_counts_each_blob_once() {
    let home = Home::new();
    assert_eq!(home.sizes(), json!([["owner/gguf", 15000], ["owner/plain", 1100]]));
    let text = home.models("list").exits(0).stdout;
    assert!(text.contains("1.07 KiB  owner/plain") && text.contains("3.91 KiB    m.F16.gguf"), "{text}");
    assert_eq!(Home(tempfile::tempdir().unwrap()).sizes(), json!([]));
}

#[test]
fn only_the_named_model_goes() {
    let home = Home::new();
    home.write("outside/mine", 5);
    home.link("hub/models--owner--plain/snapshots/new/folder", "../../../../outside");
    home.link("hub/models--owner--plain/snapshots/new/file", "../../../../outside/mine");
    let mut expected = snapshot(home.0.path());
    expected.retain(|path, _| !path.starts_with("hub/models--owner--plain"));
    let text = home.models("remove owner/plain owner/plain").exits(0).stdout;
    assert_eq!(text, "removed owner/plain, which freed 1.07 KiB\n");
    assert!(snapshot(home.0.path()) == expected);
}

#[test]
fn a_tag_names_just_its_files() {
    let home = Home::new();
    home.add("models--owner--gguf", "old/renamed.gguf", "second", 2000);
    assert_eq!(home.freed_by("owner/gguf:Q4_K_M"), 1000);
    assert_eq!(home.freed_by("owner/gguf:f16"), 4000);
    assert_eq!(
        home.models("").json()["models"][0]["gguf_files"],
        json!([{"name": "m.BF16.gguf", "bytes": 8000}, {"name": "renamed.gguf", "bytes": 2000}])
    );
}

#[test]
fn a_shared_blob_goes_with_its_last_model() {
    let home = Home::new();
    home.write("hub/blobs/ab/abcd", 50_000);
    for name in ["plain", "gguf"] {
        home.link(&format!("hub/models--owner--{name}/blobs/shared"), "../../blobs/ab/abcd");
    }
    assert_eq!(home.freed_by("owner/plain"), 1100);
    assert_eq!(home.freed_by("owner/gguf"), 65_000);
    assert!(!home.path("hub/blobs/ab/abcd").exists());
}

#[test]
fn one_bad_id_keeps_everything() {
    let home = Home::new();
    home.write("outside/mine", 5);
    home.link("hub/models--owner--moved", "../outside");
    home.write("hub/.locks/models--owner--gguf/half.lock", 0);
    let before = snapshot(home.0.path());
    let refuses = |id, phrase| home.models("remove owner/plain").arg(id).fails(2, &[phrase]);
    for id in ["owner/other", "owner", "", "..", "../outside", "owner--plain", "owner/plain/../gguf"] {
        refuses(id, "there is no model");
    }
    refuses("owner/gguf:Q8_0", "no GGUF file");
    refuses("owner/gguf:", "no GGUF file");
    refuses("owner/gguf@new", "revision");
    refuses("owner/moved", "behind a link");
    let lock = fs::File::open(home.path("hub/.locks/models--owner--gguf/half.lock")).unwrap();
    lock.lock().unwrap();
    refuses("owner/gguf", "is downloading");
    assert!(snapshot(home.0.path()) == before);
}
