//! One repository in the cache, laid out as `huggingface_hub` lays it out.
//!
//! `blobs/<etag>` holds content, `snapshots/<commit>/<file>` links to it, `refs/<revision>` names a commit
//! and `.no_exist/<commit>/<file>` records that a commit lacks a file.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use anekit_formats::output;
use anekit_mil::{Error, Result};

use super::id::is_commit;
use crate::json::Keys;

#[derive(Clone, Copy, PartialEq)]
pub enum Knowledge {
    Present,
    Absent,
    Unknown,
}

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, repository: &str) -> Self {
        let name = format!("models--{}", repository.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// The commit that a revision named when it was last looked up.
    pub fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        is_commit(text.trim()).then(|| text.trim().into())
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = with_parent(self.folder.join("refs").join(revision))?;
        output::replace(&path, |file| file.write_all(commit.as_bytes()))
            .map_err(|error| unwritable(&path, error))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The files that a snapshot has, at its top and one folder down.
    pub fn files(&self, commit: &str) -> Vec<String> {
        let snapshot = self.snapshot(commit);
        let within =
            |folder: &Path| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let paths =
            within(&snapshot).flat_map(|path| within(&path).chain([path.clone()]).collect::<Vec<_>>());
        let relative = |path: PathBuf| Some(path.strip_prefix(&snapshot).ok()?.to_str()?.into());
        paths.filter(|path| path.is_file()).filter_map(relative).collect()
    }

    pub fn knowledge(&self, commit: &str, file: &str) -> Knowledge {
        if self.snapshot(commit).join(file).is_file() {
            Knowledge::Present
        } else if self.absence_marker(commit, file).is_file() || self.listing_lacks(commit, file) {
            Knowledge::Absent
        } else {
            Knowledge::Unknown
        }
    }

    /// Python's `snapshot_download` leaves a list of the commit's files rather than markers.
    fn listing_lacks(&self, commit: &str, file: &str) -> bool {
        let Ok(Keys(listing)) = Keys::read(&self.folder.join("trees").join(format!("{commit}.json"))) else {
            return false;
        };
        let listed = listing.get("files").and_then(|files| files.as_object());
        listing.get("format_version").is_some_and(|version| version == 1)
            && listed.is_some_and(|files| !files.contains_key(file))
    }

    fn absence_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    pub fn mark_absent(&self, commit: &str, file: &str) -> Result<()> {
        let path = with_parent(self.absence_marker(commit, file))?;
        fs::write(&path, []).map_err(|error| unwritable(&path, error))
    }

    /// Where a blob belongs, in a folder that now exists.
    pub fn blob(&self, etag: &str) -> Result<PathBuf> {
        with_parent(self.folder.join("blobs").join(etag))
    }

    /// Keeps other processes from a blob until the result is dropped.
    pub fn lock(&self, etag: &str, before_waiting: impl FnOnce()) -> Result<File> {
        let path = with_parent(self.locks.join(format!("{etag}.lock")))?;
        let lock = || {
            let file = File::options().create(true).append(true).open(&path)?;
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => {
                    before_waiting();
                    file.lock()?;
                }
                Err(TryLockError::Error(error)) => return Err(error),
            }
            Ok(file)
        };
        lock().map_err(|error| unwritable(&path, error))
    }

    /// Puts a blob, whose lock the caller holds, into a snapshot.
    pub fn link(&self, commit: &str, file: &str, etag: &str) -> Result<()> {
        let path = with_parent(self.snapshot(commit).join(file))?;
        let blob = self.blob(etag)?;
        let target = format!("{}blobs/{etag}", "../".repeat(2 + file.matches('/').count()));
        if path.is_symlink() && !path.exists() {
            fs::remove_file(&path).map_err(|error| unwritable(&path, error))?;
        }
        match std::os::unix::fs::symlink(target, &path) {
            Ok(()) => Ok(()),
            Err(_) if path.is_file() => Ok(()),
            // On a file system without links, the snapshot holds the content itself, as with Python.
            Err(_) => fs::rename(blob, &path).map_err(|error| unwritable(&path, error)),
        }
    }
}

fn with_parent(path: PathBuf) -> Result<PathBuf> {
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(|error| unwritable(&path, error))?;
    Ok(path)
}

pub fn unwritable(path: &Path, error: std::io::Error) -> Error {
    Error::system(format!(
        "cannot write {}: {error}; set HF_HOME to a writable folder with room",
        path.display()
    ))
}
