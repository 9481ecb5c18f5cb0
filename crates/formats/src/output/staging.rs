//! Where content is kept until it is whole: a hidden folder beside its place, so that a rename can move it there.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

const PREFIX: &str = ".anekit-";
const RANDOM_LETTERS: usize = 6;
/// In a staging folder, the new file or folder.
pub(super) const CONTENT: &str = "new";
/// In a staging folder, the list of files that the content makes obsolete.
pub(super) const OBSOLETE: &str = "obsolete";
/// Ends the names of the half-written files of earlier releases.
const PARTIAL: &str = ".anekit-partial";

/// Removed when it is dropped. It is locked until then, which tells it from one that a killed process left.
pub(super) struct Staging {
    folder: TempDir,
    _lock: File,
}

impl Staging {
    pub fn within(parent: &Path) -> io::Result<Self> {
        sweep(parent);
        loop {
            let folder =
                tempfile::Builder::new().prefix(PREFIX).rand_bytes(RANDOM_LETTERS).tempdir_in(parent)?;
            let handle = File::open(&folder);
            // Where there are no locks, nobody can sweep either.
            let _ = handle.as_ref().map(File::lock);
            // Another process may have swept it away in the instant before it was locked.
            if folder.path().exists() {
                return Ok(Self { folder, _lock: handle? });
            }
        }
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn content(&self) -> PathBuf {
        self.path().join(CONTENT)
    }
}

/// Removes from a folder what killed processes left half written. Whatever cannot be removed harms nothing.
pub fn sweep(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let path = entry.path();
        if is_unfinished(&entry)
            && let Ok(handle) = File::open(&path)
            && handle.try_lock().is_ok()
        {
            let _ = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
        }
    }
}

/// Whether this is content that anekit is writing or was writing, going by its name and by what it holds.
pub(super) fn is_unfinished(entry: &fs::DirEntry) -> bool {
    let (Ok(name), Ok(kind)) = (entry.file_name().into_string(), entry.file_type()) else { return false };
    if kind.is_file() {
        return name.ends_with(PARTIAL);
    }
    let is_random = |rest: &str| rest.len() == RANDOM_LETTERS && rest.chars().all(char::is_alphanumeric);
    let is_staged = |inner: fs::DirEntry| inner.file_name() == CONTENT || inner.file_name() == OBSOLETE;
    kind.is_dir()
        && name.strip_prefix(PREFIX).is_some_and(is_random)
        && fs::read_dir(entry.path()).is_ok_and(|listing| listing.flatten().all(is_staged))
}

/// Makes a new file, and returns when its content is on the disk.
pub(super) fn create(
    path: &Path,
    fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> io::Result<()> {
    let mut file = BufWriter::new(File::create_new(path)?);
    fill(&mut file)?;
    file.flush()?;
    file.get_ref().sync_all()
}

/// Puts the renames in a folder on the disk.
pub(super) fn sync_folder(folder: &Path) {
    // Some network file systems cannot. The files themselves are whole all the same.
    let _ = File::open(folder).and_then(|handle| handle.sync_all());
}
