//! Changes several files of a folder as one.
//!
//! The folder itself cannot be swapped for another: it may hold a user's files, or be a shell's working folder. So
//! once all the new files are whole, their staging folder is renamed to [`READY`]. From then on the update is
//! decided, and if its process dies while moving the files, the next one to come by moves the rest.

use std::fs::{self, File};
use std::io;
use std::path::{Component, Path};

use anekit_mil::{Error, Result};

use super::Names;
use super::staging::{self, CONTENT, OBSOLETE, Staging};

const READY: &str = ".anekit-ready";

/// Moves the staged files into `folder`, and removes the `obsolete` ones from it.
pub(super) fn update(folder: &Path, staging: Staging, obsolete: &Names) -> io::Result<()> {
    let list = serde_json::to_vec(obsolete)?;
    staging::create(&staging.path().join(OBSOLETE), |file| io::Write::write_all(file, &list))?;
    fs::rename(staging.path(), folder.join(READY))?;
    apply(folder)
}

/// Completes an update that a killed process began, or waits for one that is in progress.
pub fn finish_update(folder: &Path) -> Result<()> {
    let ready = folder.join(READY);
    if !is_real_folder(&ready) {
        return Ok(());
    }
    let handle = File::open(&ready);
    let _ = handle.as_ref().map(File::lock);
    if !ready.exists() {
        return Ok(());
    }
    apply(folder).map_err(|error| Error::file("finish the interrupted writing of", folder, error))
}

/// Each step may be done again, so it does not matter where an earlier try stopped.
fn apply(folder: &Path) -> io::Result<()> {
    let ready = folder.join(READY);
    if is_real_folder(&ready.join(CONTENT)) {
        move_files(&ready.join(CONTENT), folder)?;
    }
    if ready.join(OBSOLETE).exists() {
        let obsolete: Names = serde_json::from_slice(&fs::read(ready.join(OBSOLETE))?)?;
        for name in obsolete.iter().filter(|name| stays_inside(folder, name)) {
            remove(folder, Path::new(name))?;
        }
    }
    staging::sync_folder(folder);
    fs::remove_dir_all(ready)
}

fn move_files(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()? {
        let target = to.join(entry.file_name());
        if entry.file_type()?.is_dir() && is_real_folder(&target) {
            move_files(&entry.path(), &target)?;
        } else {
            fs::rename(entry.path(), target)?;
        }
    }
    Ok(())
}

/// Removes a file, and the folders that this leaves empty.
fn remove(folder: &Path, name: &Path) -> io::Result<()> {
    let path = folder.join(name);
    if path.symlink_metadata().is_ok_and(|metadata| !metadata.is_dir()) {
        fs::remove_file(path)?;
    }
    for above in folders_above(name) {
        let _ = fs::remove_dir(folder.join(above));
    }
    Ok(())
}

/// Whether a name is of a file in `folder` itself. A manifest may come from anywhere, and could name any other.
pub(super) fn stays_inside(folder: &Path, name: &str) -> bool {
    let is_passable = |above: &Path| {
        let path = folder.join(above);
        is_real_folder(&path) || path.symlink_metadata().is_err()
    };
    let name = Path::new(name);
    name.components().all(|part| matches!(part, Component::Normal(_))) && folders_above(name).all(is_passable)
}

fn folders_above(name: &Path) -> impl Iterator<Item = &Path> {
    name.ancestors().skip(1).filter(|above| !above.as_os_str().is_empty())
}

/// False for a link to a folder.
fn is_real_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}
