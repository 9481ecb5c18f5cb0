//! Reading files, with errors that name them.

mod text;

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use anekit_mil::{Bytes, Context, Error, Program, Result, blob, ensure, verify};

pub use text::{TextFile, TextReader, read_start, read_text};

use crate::output::note_input;

const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/";

/// Opens a file or a pipe as an input, which the call in progress then refuses to write over.
pub fn open(path: &Path) -> Result<File> {
    metadata(path)?;
    note_input(path);
    File::open(path).map_err(|error| Error::file("read", path, error))
}

/// Maps a file into memory, read-only.
pub fn map(path: &Path) -> Result<Bytes> {
    let metadata = metadata(path)?;
    ensure!(metadata.is_file(), "{} is not a regular file; copy its content into one", path.display());
    let file = open(path)?;
    if metadata.len() == 0 {
        return Ok(Bytes::new([]));
    }
    // SAFETY: the mapping is read-only, and we replace files only by renaming, which leaves it intact.
    // Like every reader of mapped weights, we rely on other programs not to rewrite them in place.
    let mapping = unsafe { memmap2::Mmap::map(&file) }.map_err(|error| Error::file("map", path, error))?;
    refuse_lfs_pointer(path, &mapping)?;
    Ok(Bytes::mapped(mapping, stamp(&file)))
}

/// Names this state of a file. One that has just changed gets no name: the file system's clock may be too coarse
/// to tell its next change from the last.
fn stamp(file: &File) -> Option<String> {
    const COARSEST_TICK_SECONDS: i64 = 2;
    let metadata = file.metadata().ok()?;
    let now = UNIX_EPOCH.elapsed().ok()?.as_secs() as i64;
    if now - metadata.ctime() <= COARSEST_TICK_SECONDS {
        return None;
    }
    // A program can set the time of modification, but not that of the last change.
    let times = [metadata.mtime(), metadata.mtime_nsec(), metadata.ctime(), metadata.ctime_nsec()];
    Some(format!("{} {} {} {times:?}", metadata.dev(), metadata.ino(), metadata.len()))
}

/// Fails unless there is something to read at `path`.
pub fn metadata(path: &Path) -> Result<fs::Metadata> {
    let metadata = fs::metadata(path).map_err(|error| Error::file("read", path, error))?;
    ensure!(!metadata.is_dir(), "{} is a folder; name a file", path.display());
    Ok(metadata)
}

fn refuse_lfs_pointer(path: &Path, content: &[u8]) -> Result<()> {
    ensure!(
        content.len() > 1024 || !content.starts_with(LFS_POINTER),
        "{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository",
        path.display()
    );
    Ok(())
}

/// Reads a MIL program with its weights, and verifies it.
pub fn load_mil(path: &Path) -> Result<Program> {
    let load = |source: &str| {
        let mut program = anekit_mil::text::parse(source)?;
        load_weights(&mut program, folder_of(path))?;
        program.functions.iter().try_for_each(verify)?;
        Ok(program)
    };
    load(&read_text(path)?).at(|| path.display())
}

/// Replaces a program's references to weights by tensors mapped from the files in `folder`.
pub fn load_weights(program: &mut Program, folder: &Path) -> Result<()> {
    blob::load(program, |name| {
        let weights = folder.join(name);
        ensure!(
            weights.exists(),
            "the weight file {} is missing; keep it with the program",
            weights.display()
        );
        map(&weights)
    })
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// True also for a broken link, so that an optional file which was lost is reported rather than skipped.
pub fn is_listed(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}
