//! A run's folder, which is fit to resume whenever the process dies.
//!
//! The metrics are the first file to appear and the last to go, so they mark a folder as a run. The model
//! is written only after a checkpoint, from which it can be written again.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anekit_import::TEXT_FILES;
use anekit_mil::{Error, Result, bail, ensure};

use super::TrainingRun;
use crate::Options;

pub const CHECKPOINT: &str = "checkpoint.safetensors";
pub const METRICS: &str = "metrics.jsonl";
pub const CURVE: &str = "loss.svg";
const MODEL_FILES: [&str; 3] = ["model.safetensors", "adapter_model.safetensors", "adapter_config.json"];
/// Each file has this name until it is whole. One name is enough, since the folder is locked.
const PARTIAL: &str = ".anekit-partial";

pub struct Output {
    folder: PathBuf,
    /// Holds the lock.
    handle: File,
    is_new: bool,
}

impl Output {
    /// Locks the folder and checks that the run may have it. Nothing in it changes yet.
    pub fn claim(folder: &Path, run: &TrainingRun, options: &Options) -> Result<Self> {
        let is_new = !folder.exists();
        ensure!(is_new || folder.is_dir(), "{} is a file; name a folder with --out", folder.display());
        let failed = |error| Error::file("write into", folder, error);
        let handle = fs::create_dir_all(folder).and_then(|()| File::open(folder)).map_err(failed)?;
        match handle.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                bail!("another process is training in {}; stop it, or choose another --out", folder.display())
            }
            Err(TryLockError::Error(error)) => {
                options.note(format!("cannot lock {} ({error}); start no second run there", folder.display()))
            }
        }
        let output = Self { folder: folder.into(), handle, is_new };
        let has = |name: &str| folder.join(name).exists();
        let name = folder.display();
        if !has(METRICS) && !has(CHECKPOINT) {
            let is_litter = |entry: fs::DirEntry| {
                let name = entry.file_name();
                name == ".DS_Store" || name == "lost+found"
            };
            ensure!(
                fs::read_dir(folder).map_err(failed)?.flatten().all(is_litter),
                "{name} holds files that are not a training run; choose a new or empty folder"
            );
        } else if run.resume {
            ensure!(
                has(CHECKPOINT) || !MODEL_FILES.into_iter().any(has),
                "{name} holds a model but no {CHECKPOINT} to resume; train it further with --model {name} and \
                 another --out"
            );
        } else {
            ensure!(
                run.overwrite,
                "{name} already holds a run; continue it with --resume, replace it with --overwrite, or choose \
                 another --out"
            );
        }
        Ok(output)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Removes what a killed process left half written and, if asked, the files of an earlier run.
    pub fn clean(&self, earlier_run: bool) -> Result<()> {
        let mut names = vec![PARTIAL];
        if earlier_run {
            names.extend(MODEL_FILES.iter().chain(TEXT_FILES).chain(&[CURVE, CHECKPOINT]));
        }
        for path in names.iter().map(|name| self.folder.join(name)) {
            match fs::remove_file(&path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    return Err(Error::file("remove", &path, error));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Replaces a file with all of its new content, or leaves it as it was.
    pub fn write(&self, name: &str, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let (partial, path) = (self.folder.join(PARTIAL), self.folder.join(name));
        let write = || {
            let mut file = BufWriter::new(File::create(&partial)?);
            fill(&mut file)?;
            file.into_inner()?.sync_all()?;
            fs::rename(&partial, &path)?;
            // Some network file systems cannot sync a folder; the file itself is safe by now.
            self.handle.sync_all().or_else(|error| match error.kind() {
                io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported => Ok(()),
                _ => Err(error),
            })
        };
        write().map_err(|error| {
            // Gives a full disk its room back. If this fails too, the next run removes it.
            let _ = fs::remove_file(&partial);
            write_failure(&path, error)
        })
    }
}

pub fn write_failure(path: &Path, error: io::Error) -> Error {
    Error::system(format!(
        "cannot write {}: {error}; any earlier checkpoint is whole, so put that right and add --resume",
        path.display()
    ))
}

impl Drop for Output {
    fn drop(&mut self) {
        if self.is_new {
            // This only succeeds on an empty folder: that of a run which was refused before it began.
            let _ = fs::remove_dir(&self.folder);
        }
    }
}
