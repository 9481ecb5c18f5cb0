//! Reading and writing whole files, with errors that name them.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::UNIX_EPOCH;

use anekit_mil::text::{self, MAX_TEXT_BYTES};
use anekit_mil::{Bytes, Context, Error, Program, Result, blob, ensure, invalid, verify};

const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/";

/// Reads UTF-8, or UTF-16 with a byte order mark. The mark is dropped, and CRLF becomes LF.
pub fn read_text(path: &Path) -> Result<String> {
    let failed = |error| Error::file("read", path, error);
    let check_size = |size: u64| {
        let limit = MAX_TEXT_BYTES >> 20;
        ensure!(size <= MAX_TEXT_BYTES as u64, "{} is over {limit} MiB, the limit for text", path.display());
        Ok::<_, Error>(())
    };
    check_size(metadata(path)?.len())?;
    // A pipe has no size beforehand, so the reading is bounded too.
    let mut bytes = Vec::new();
    let file = File::open(path).map_err(failed)?;
    file.take(MAX_TEXT_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(failed)?;
    check_size(bytes.len() as u64)?;
    refuse_lfs_pointer(path, &bytes)?;
    let text = decode(bytes).at(|| path.display())?;
    Ok(if text.contains('\r') { text.replace("\r\n", "\n") } else { text })
}

fn decode(mut bytes: Vec<u8>) -> Result<String> {
    match &bytes[..] {
        [0xFF, 0xFE, units @ ..] => return decode_utf16(units, u16::from_le_bytes),
        [0xFE, 0xFF, units @ ..] => return decode_utf16(units, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, ..] => drop(bytes.drain(..3)),
        _ => {}
    }
    String::from_utf8(bytes)
        .map_err(|error| undecodable(&error.as_bytes()[..error.utf8_error().valid_up_to()], "UTF-8"))
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String> {
    let (pairs, rest) = bytes.as_chunks();
    let mut text = String::new();
    for letter in char::decode_utf16(pairs.iter().copied().map(unit)) {
        text.push(letter.map_err(|_| undecodable(text.as_bytes(), "UTF-16"))?);
    }
    if rest.is_empty() { Ok(text) } else { Err(undecodable(text.as_bytes(), "UTF-16")) }
}

fn undecodable(valid: &[u8], encoding: &str) -> Error {
    let line = 1 + valid.iter().filter(|&&byte| byte == b'\n').count();
    invalid!("line {line} is not valid {encoding}; save the file as UTF-8 text")
}

/// Maps a file into memory, read-only.
pub fn map(path: &Path) -> Result<Bytes> {
    let metadata = metadata(path)?;
    ensure!(metadata.is_file(), "{} is not a regular file; copy its content into one", path.display());
    let file = File::open(path).map_err(|error| Error::file("read", path, error))?;
    if metadata.len() == 0 {
        return Ok(Bytes::new([]));
    }
    // SAFETY: the mapping is read-only, and we replace files only by renaming, which leaves it intact.
    // Like every reader of mapped weights, we rely on other programs not to rewrite them in place.
    let mapping = unsafe { memmap2::Mmap::map(&file) }.map_err(|error| Error::file("map", path, error))?;
    refuse_lfs_pointer(path, &mapping)?;
    Ok(Bytes::stamped(mapping, stamp(&file)))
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

fn metadata(path: &Path) -> Result<fs::Metadata> {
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

/// Writes a file so that a reader sees either its old content or all of the new.
pub fn write_atomically(path: &Path, content: &[u8]) -> Result<()> {
    let write = || {
        // The umask narrows this mode, as it does for any new file.
        let mode = Permissions::from_mode(0o666);
        let mut file = tempfile::Builder::new().permissions(mode).tempfile_in(folder_of(path))?;
        file.write_all(content)?;
        file.as_file().sync_data()?;
        file.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().map_err(|error| Error::file("write", path, error))
}

/// Reads a MIL program with its weights, and verifies it.
pub fn load_mil(path: &Path) -> Result<Program> {
    let load = |source: &str| {
        let mut program = text::parse(source)?;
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
