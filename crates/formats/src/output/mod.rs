//! The one way to write. A destination is a [`File`] or a [`Folder`].
//!
//! Neither may be one of the call's [`Inputs`], and neither changes until its new content is whole.

mod folder;
mod inputs;
mod staging;
mod update;

use std::fmt::Display;
use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anekit_mil::{Error, Result, ensure, message};

pub use folder::{Draft, Folder, Kind, Names};
pub use inputs::{Inputs, note_input};
pub use staging::sweep;
pub use update::finish_update;

use crate::files::folder_of;
use staging::Staging;

/// A file that a user has named. Claim it before anything is read, so that it learns of every input.
pub struct File {
    path: PathBuf,
    /// What messages call the path, in the front end's own words.
    label: &'static str,
    inputs: Inputs,
}

impl File {
    /// Refuses a path that will not do, before any long work. Messages call the path by its `label`.
    pub fn claim(path: &Path, label: &'static str, inputs: Inputs) -> Result<Self> {
        let file = Self { path: path.into(), label, inputs };
        file.check()?;
        Ok(file)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn check(&self) -> Result<()> {
        let path = self.path.as_path();
        let setting = &self.label;
        self.inputs.refuse_same(path, setting)?;
        self.inputs.refuse_inside(path, setting)?;
        let name = path.display();
        ensure!(!path.is_dir(), "cannot write {name}: it is a folder; name a file with {setting}");
        ensure!(
            folder_of(path).is_dir(),
            "cannot write {name}: its folder does not exist; make that, or choose another {setting}"
        );
        Ok(())
    }

    pub fn write(&self, content: &[u8]) -> Result<()> {
        // The model's readers have found more inputs since the claim.
        self.check()?;
        let written = if is_stream(&self.path) {
            fs::File::options().append(true).open(&self.path).and_then(|mut stream| stream.write_all(content))
        } else {
            replace(&self.path, |file| file.write_all(content))
        };
        written.map_err(|error| failure(&self.path, error, &self.label))
    }
}

/// Makes a folder that a user has named for some [`File`]s, unless it exists.
pub fn make_folder(path: &Path, label: &'static str, inputs: &Inputs) -> Result<()> {
    inputs.refuse_inside(path, &label)?;
    ensure!(path.is_dir() || !path.exists(), "{} is a file; name a folder with {label}", path.display());
    fs::create_dir_all(path).map_err(|error| failure(path, error, &label))
}

/// Whether a path is a device or a pipe, which must be written into and never replaced.
fn is_stream(path: &Path) -> bool {
    // `/dev/stdout` leads to an ordinary file when the shell redirects it to one.
    let is_descriptor = ["/dev", "/dev/fd", "/proc/self/fd"].map(Path::new).contains(&folder_of(path));
    path.metadata().is_ok_and(|metadata| is_descriptor || !metadata.is_file())
}

/// Gives a file all of its new content, or leaves it as it was. This alone is for the files of caches, which no
/// user names.
pub fn replace(path: &Path, fill: impl FnOnce(&mut BufWriter<fs::File>) -> io::Result<()>) -> io::Result<()> {
    let staging = Staging::within(folder_of(path))?;
    staging::create(&staging.content(), fill)?;
    if let Ok(old) = path.metadata() {
        // A private file stays private, where the file system has such a thing.
        let _ = fs::set_permissions(staging.content(), old.permissions());
    }
    fs::rename(staging.content(), path)
}

fn failure(path: &Path, error: io::Error, setting: &dyn Display) -> Error {
    use io::ErrorKind::*;
    let way_out = match error.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => "make room, or choose",
        _ => "choose",
    };
    // The error's own text may name the staging folder, which means nothing to the user.
    let cause = match error.raw_os_error() {
        Some(_) => error.to_string(),
        None if error.kind() == Other => error.to_string(),
        None => error.kind().to_string(),
    };
    let failed = Error::file("write", path, io::Error::new(error.kind(), cause));
    let advice = message!("{failed}; {way_out} another {setting}");
    failed.with_message(advice)
}
