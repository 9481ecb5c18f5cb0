//! A folder that anekit writes, in which it replaces or removes only the files that it wrote before.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anekit_mil::{Error, Result, Setting, bail, ensure, invalid};

use super::inputs::{Inputs, resolve};
use super::staging::{self, Staging, sweep};
use super::update::{finish_update, stays_inside, update};
use crate::files::{folder_of, is_listed};

/// Paths of files, relative to their folder.
pub type Names = BTreeSet<String>;

/// One kind of folder that anekit writes.
pub struct Kind {
    /// Such as "a training run".
    pub name: &'static str,
    /// What messages call the destination.
    pub setting: &'static Setting,
    /// The files that anekit wrote in a folder, or `None` if the folder is not of this kind.
    pub own_files: fn(&Path) -> Option<Names>,
}

pub struct Folder {
    kind: &'static Kind,
    /// As the user wrote it, for messages.
    path: PathBuf,
    /// Without links or `..`.
    place: PathBuf,
    ours: Names,
    lock: Option<File>,
    /// The folders that had to be made, the innermost first. They go again if nothing is written.
    made: Vec<PathBuf>,
}

impl Folder {
    /// Takes a folder that is new, empty or of this kind, and keeps other processes out of it.
    pub fn claim(path: &Path, kind: &'static Kind, inputs: &Inputs) -> Result<Self> {
        let place = resolve(path);
        inputs.refuse_same(path, kind.setting)?;
        ensure!(!path.as_os_str().is_empty(), "the path is empty; name a folder with {}", kind.setting);
        ensure!(
            place.is_dir() || !is_listed(&place),
            "{} is a file; name a folder with {}",
            path.display(),
            kind.setting
        );
        let mut folder =
            Self { kind, path: path.into(), place, ours: Names::new(), lock: None, made: Vec::new() };
        if folder.place.exists() {
            folder.lock()?;
            finish_update(&folder.place)?;
        }
        match (kind.own_files)(&folder.place) {
            // Earlier releases let such a folder lie inside its model, and it must still be possible to go on there.
            Some(ours) => folder.ours = ours,
            None => {
                inputs.refuse_inside(path, kind.setting)?;
                folder.refuse_strangers()?;
            }
        }
        sweep(&folder.place);
        sweep(folder_of(&folder.place));
        Ok(folder)
    }

    fn refuse_strangers(&self) -> Result<()> {
        let listing = match fs::read_dir(&self.place) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            listing => listing.map_err(|error| self.failure("", error))?,
        };
        let is_litter = |entry: fs::DirEntry| {
            let name = entry.file_name();
            name == ".DS_Store" || name == "lost+found" || staging::is_unfinished(&entry)
        };
        ensure!(
            listing.flatten().all(is_litter),
            "{} holds files that are not {}; choose a new or empty folder",
            self.path.display(),
            self.kind.name
        );
        Ok(())
    }

    fn lock(&mut self) -> Result<()> {
        let handle = File::open(&self.place).map_err(|error| self.failure("", error))?;
        match handle.try_lock() {
            Ok(()) => self.lock = Some(handle),
            Err(TryLockError::WouldBlock) => return Err(self.busy()),
            Err(TryLockError::Error(_)) => {}
        }
        Ok(())
    }

    fn busy(&self) -> Error {
        let path = self.path.display();
        let setting = self.kind.setting;
        invalid!("another process is writing in {path}; let it finish, or choose another {setting}")
    }

    /// False until the folder exists, and on a file system without locks.
    pub fn is_locked(&self) -> bool {
        self.lock.is_some()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn place(&self) -> &Path {
        &self.place
    }

    pub fn own_files(&self) -> &Names {
        &self.ours
    }

    /// Makes a new folder now. Otherwise it appears only with its first files.
    pub fn create(&mut self) -> Result<()> {
        if self.place.exists() {
            return Ok(());
        }
        self.make(&self.place.clone())?;
        self.lock()
    }

    fn make(&mut self, folder: &Path) -> Result<()> {
        self.made.extend(folder.ancestors().take_while(|above| !above.exists()).map(PathBuf::from));
        fs::create_dir_all(folder).map_err(|error| self.failure("", error))
    }

    /// Refuses to go on if the call has read one of the files that it may replace or remove.
    pub fn refuse_inputs(&self, inputs: &Inputs) -> Result<()> {
        self.ours.iter().try_for_each(|name| inputs.refuse_same(&self.path.join(name), self.kind.setting))
    }

    /// Refuses to go on if something of the user's is where one of these files belongs.
    pub fn refuse_clashes(&self, names: &Names) -> Result<()> {
        for name in names {
            let path = self.place.join(name);
            let is_free = !is_listed(&path) || (self.ours.contains(name) && !path.is_dir());
            if !is_free || !stays_inside(&self.place, name) {
                bail!(
                    "{} belongs where there is something that anekit did not write; move that away, or choose \
                     another {}",
                    self.path.join(name).display(),
                    self.kind.setting
                );
            }
        }
        Ok(())
    }

    pub fn draft(&mut self) -> Result<Draft> {
        let parent = if self.place.exists() { &self.place } else { folder_of(&self.place) }.to_path_buf();
        self.make(&parent)?;
        let staging = Staging::within(&parent).map_err(|error| self.failure("", error))?;
        let path = self.path.clone();
        let setting = self.kind.setting;
        Ok(Draft { staging, is_inside: parent == self.place, names: Names::new(), path, setting })
    }

    /// Moves a draft's files in, beside the files written before.
    pub fn add(&mut self, draft: Draft) -> Result<()> {
        self.commit(draft, &Names::new())
    }

    /// Moves a draft's files in, in place of all the files written before.
    pub fn replace(&mut self, draft: Draft) -> Result<()> {
        let obsolete = &self.ours - &draft.names;
        self.commit(draft, &obsolete)
    }

    fn commit(&mut self, draft: Draft, obsolete: &Names) -> Result<()> {
        if draft.is_inside {
            self.refuse_clashes(&draft.names)?;
            update(&self.place, draft.staging, obsolete).map_err(|error| self.failure("", error))?;
        } else {
            fs::rename(draft.staging.content(), &self.place).map_err(|error| match error.kind() {
                io::ErrorKind::DirectoryNotEmpty => self.busy(),
                _ => self.failure("", error),
            })?;
            staging::sync_folder(folder_of(&self.place));
        }
        self.ours = &(&self.ours - obsolete) | &draft.names;
        Ok(())
    }

    fn failure(&self, name: &str, error: io::Error) -> Error {
        super::failure(&self.path.join(name), error, self.kind.setting)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // A child that was forked meanwhile would otherwise keep the lock.
        let _ = self.lock.as_ref().map(File::unlock);
        for folder in &self.made {
            // This only succeeds on an empty one.
            let _ = fs::remove_dir(folder);
        }
    }
}

/// Files on their way into a [`Folder`]. If the draft is dropped, the folder stays as it was.
pub struct Draft {
    staging: Staging,
    /// The draft of a folder that does not exist yet is beside its place.
    is_inside: bool,
    names: Names,
    path: PathBuf,
    setting: &'static Setting,
}

impl Draft {
    pub fn names(&self) -> &Names {
        &self.names
    }

    /// Where a file is until the draft is moved in.
    pub fn place(&self, name: &str) -> PathBuf {
        self.staging.content().join(name)
    }

    pub fn write(&mut self, name: &str, content: &[u8]) -> Result<()> {
        self.fill(name, |file| file.write_all(content))
    }

    pub fn fill(&mut self, name: &str, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.make(name, |path| staging::create(path, |file| fill(file)))
    }

    /// Adds a file with the content of an earlier one, which takes no room where there are hard links.
    pub fn copy(&mut self, name: &str, earlier: &str) -> Result<()> {
        let earlier = self.place(earlier);
        let copy =
            |path: &Path| staging::create(path, |file| io::copy(&mut File::open(&earlier)?, file).map(drop));
        self.make(name, |path| fs::hard_link(&earlier, path).or_else(|_| copy(path)))
    }

    fn make(&mut self, name: &str, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        let place = self.place(name);
        let made = fs::create_dir_all(folder_of(&place)).and_then(|()| make(&place));
        made.map_err(|error| super::failure(&self.path.join(name), error, self.setting))?;
        self.names.insert(name.into());
        Ok(())
    }
}
