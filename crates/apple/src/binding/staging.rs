//! The folder from which Apple's compiler reads a program.
//!
//! It is named after the program's content, so every thread and process that loads an equal program uses
//! the same folder. A lock file beside it says who does. The system frees the lock of a process that is
//! killed, so a folder whose lock is free can be swept away.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Once;

use anekit_mil::blob::WEIGHT_FILE;
use anekit_mil::{Error, Result};

const LOCK_EXTENSION: &str = "anekit-lock";

/// The in-memory route's folder, which unloading deletes, so that its users take turns.
pub struct Folder(PathBuf);

/// Sole use of a staging folder. Dropping it removes the folder and the lock file.
pub struct Staging<'a> {
    folder: &'a Path,
    _lock: File,
}

impl Folder {
    /// We delete this folder, so it must plainly belong to this one program.
    pub fn new(path: PathBuf, identifier: &str) -> Result<Self> {
        if path.is_absolute() && path.file_name().is_some_and(|name| name == identifier) {
            static SWEPT: Once = Once::new();
            SWEPT.call_once(|| path.parent().into_iter().for_each(sweep_in));
            return Ok(Self(path));
        }
        Err(Error::system(format!(
            "Apple's runtime wants the program in {path:?}, which is not named after its identifier \
             {identifier:?}; this version of macOS has changed its private interface"
        )))
    }

    /// Waits for any other user of the folder.
    pub fn lock(&self) -> Result<Staging<'_>> {
        Ok(Staging { folder: &self.0, _lock: lock(&self.0, File::lock)? })
    }
}

/// A share in the client's folder, which stays while any process has the program loaded.
pub struct Lease {
    folder: PathBuf,
    lock: File,
}

impl Lease {
    pub fn new(key: &str, text: &str, weights: Option<&[u8]>) -> Result<Self> {
        static SWEPT: Once = Once::new();
        SWEPT.call_once(sweep);
        let folder = std::env::temp_dir().join(format!("anekit-{key}"));
        let lease = Self { lock: lock(&folder, File::lock_shared)?, folder };
        write(&lease.folder, text, weights).and(Ok(lease))
    }

    pub fn path(&self) -> &Path {
        &self.folder
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let _ = self.lock.unlock();
        remove_if_free(&self.folder);
    }
}

/// Removes the folders that killed processes left in the temporary folder.
pub fn sweep() {
    sweep_in(&std::env::temp_dir());
}

fn sweep_in(parent: &Path) {
    let paths = fs::read_dir(parent).into_iter().flatten().flatten().map(|entry| entry.path());
    for lock in paths.filter(|path| path.extension().is_some_and(|extension| extension == LOCK_EXTENSION)) {
        remove_if_free(&lock.with_extension(""));
    }
}

fn remove_if_free(folder: &Path) {
    let Ok(lock) = File::open(folder.with_added_extension(LOCK_EXTENSION)) else { return };
    if lock.try_lock().is_ok() && lock.metadata().is_ok_and(|metadata| metadata.nlink() > 0) {
        remove(folder);
    }
}

/// The folder may never have been made, and what cannot be removed does not spoil a program.
fn remove(folder: &Path) {
    let _ = fs::remove_dir_all(folder);
    let _ = fs::remove_file(folder.with_added_extension(LOCK_EXTENSION));
}

/// Each file appears whole, as another process may be compiling from the folder.
fn write(folder: &Path, text: &str, weights: Option<&[u8]>) -> Result<()> {
    for (name, content) in
        [("model.mil", text.as_bytes())].into_iter().chain(weights.map(|weights| (WEIGHT_FILE, weights)))
    {
        let path = folder.join(name);
        if fs::read(&path).is_ok_and(|present| present == content) {
            continue;
        }
        let partial = path.with_added_extension(std::process::id().to_string());
        fs::create_dir_all(path.parent().unwrap_or(folder))
            .and_then(|()| fs::write(&partial, content))
            .and_then(|()| fs::rename(&partial, &path))
            .map_err(|error| failure("write", &path, error))?;
    }
    Ok(())
}

fn lock(folder: &Path, take: fn(&File) -> io::Result<()>) -> Result<File> {
    let path = folder.with_added_extension(LOCK_EXTENSION);
    let locked = || loop {
        let file = File::options().create(true).append(true).open(&path)?;
        match take(&file) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            locked => locked?,
        }
        // The holder we waited for has deleted its file, and a lock on that keeps nobody out.
        if file.metadata()?.nlink() > 0 {
            return Ok(file);
        }
    };
    locked().map_err(|error| failure("lock", &path, error))
}

impl Staging<'_> {
    /// Writes the program, in place of anything that a killed process left behind.
    pub fn write(&self, text: &str, weights: Option<&[u8]>) -> Result<()> {
        match fs::remove_dir_all(self.folder) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(failure("clear", self.folder, error)),
            _ => write(self.folder, text, weights),
        }
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        remove(self.folder);
    }
}

fn failure(action: &str, path: &Path, error: io::Error) -> Error {
    Error::system(format!(
        "cannot {action} {}: {error}; Apple's compiler needs a writable temporary folder with room for twice \
         the weights",
        path.display()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refuses_a_folder_that_is_not_the_programs_own() {
        assert!(Folder::new("/tmp/AB_CD".into(), "AB_CD").is_ok());
        for (path, identifier) in [("/tmp", "AB_CD"), ("AB_CD", "AB_CD"), ("/tmp/", ""), ("/tmp/..", "..")] {
            assert!(Folder::new(path.into(), identifier).is_err(), "{path}");
        }
    }

    #[test]
    fn sweeping_spares_folders_in_use_and_those_of_others() {
        let root = tempfile::tempdir().unwrap();
        let [live, dead, foreign] = ["AB", "CD", "EF"].map(|name| Folder(root.path().join(name)));
        let _staging = live.lock().unwrap();
        drop(lock(&dead.0, File::lock).unwrap());
        [&live, &dead, &foreign].iter().for_each(|folder| write(&folder.0, "text", None).unwrap());
        sweep_in(root.path());
        assert_eq!([&live, &dead, &foreign].map(|folder| folder.0.exists()), [true, false, true]);
    }

    #[test]
    fn replaces_leftovers_and_leaves_nothing() {
        let root = tempfile::tempdir().unwrap();
        let folder = Folder::new(root.path().join("AB"), "AB").unwrap();
        fs::create_dir_all(folder.0.join("leftover")).unwrap();
        let staging = folder.lock().unwrap();
        staging.write("text", None).unwrap();
        let names: Vec<_> =
            fs::read_dir(&folder.0).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(names, ["model.mil"]);
        drop(staging);
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
    }
}
