//! The folder from which Apple's compiler reads a program.
//!
//! The runtime names it after the program's content, so every thread and process that loads an equal
//! program uses the same folder, and unloading deletes it. A lock file beside it makes them take turns.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anekit_mil::blob::WEIGHT_FILE;
use anekit_mil::{Error, Result};

pub struct Folder(PathBuf);

/// Sole use of a staging folder. Dropping it removes the folder and the lock file.
pub struct Staging<'a> {
    folder: &'a Path,
    lock_path: PathBuf,
    _lock: File,
}

impl Folder {
    /// We delete this folder, so it must plainly belong to this one program.
    pub fn new(path: PathBuf, identifier: &str) -> Result<Self> {
        if path.is_absolute() && path.file_name().is_some_and(|name| name == identifier) {
            return Ok(Self(path));
        }
        Err(Error::system(format!(
            "Apple's runtime wants the program in {path:?}, which is not named after its identifier \
             {identifier:?}; this version of macOS has changed its private interface"
        )))
    }

    /// Waits for any other user of the folder. The system frees the lock of a process that is killed.
    pub fn lock(&self) -> Result<Staging<'_>> {
        let lock_path = self.0.with_added_extension("lock");
        let lock = lock(&lock_path).map_err(|error| failure("lock", &lock_path, error))?;
        Ok(Staging { folder: &self.0, lock_path, _lock: lock })
    }
}

fn lock(path: &Path) -> io::Result<File> {
    loop {
        let file = File::options().create(true).append(true).open(path)?;
        match file.lock() {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            locked => locked?,
        }
        // The holder we waited for has deleted its file, and a lock on that keeps nobody out.
        if file.metadata()?.nlink() > 0 {
            return Ok(file);
        }
    }
}

impl Staging<'_> {
    /// Writes the program, in place of anything that a killed process left behind.
    pub fn write(&self, text: &str, weights: Option<&[u8]>) -> Result<()> {
        match fs::remove_dir_all(self.folder) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return Err(failure("clear", self.folder, error));
            }
            _ => self.write_file("model.mil", text.as_bytes())?,
        }
        weights.map_or(Ok(()), |weights| self.write_file(WEIGHT_FILE, weights))
    }

    fn write_file(&self, name: &str, content: &[u8]) -> Result<()> {
        let path = self.folder.join(name);
        fs::create_dir_all(path.parent().unwrap_or(self.folder))
            .and_then(|()| fs::write(&path, content))
            .map_err(|error| failure("write", &path, error))
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        // The folder may never have been made, and what cannot be removed does not spoil the program.
        let _ = fs::remove_dir_all(self.folder);
        let _ = fs::remove_file(&self.lock_path);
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
