//! Lists and removes the models in the cache, which other tools share.
//!
//! An id is only ever compared with the folders that are there, so none can lead out of the cache.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use anekit_mil::{Error, Result, bail, ensure};

use super::gguf;
use super::settings::Settings;

/// Starts the name of each model's folder. Data sets and spaces have other beginnings.
const MODEL_PREFIX: &str = "models--";
const BLOBS: &str = "blobs";
const SNAPSHOTS: &str = "snapshots";

pub struct Inventory {
    folder: PathBuf,
}

pub struct StoredModel {
    pub id: String,
    pub folder: PathBuf,
    /// Of all its revisions, with any unfinished downloads.
    pub bytes: u64,
    /// The name and the size of each of its GGUF files.
    pub gguf_files: BTreeSet<(String, u64)>,
}

/// A model, or with a tag some of its GGUF files.
struct Selection<'a> {
    id: &'a str,
    folder: PathBuf,
    tag: Option<&'a str>,
}

impl Inventory {
    pub fn open() -> Result<Self> {
        Ok(Self { folder: Settings::from_variables(|name| std::env::var_os(name))?.cache })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// In the order of their ids.
    pub fn models(&self) -> Result<Vec<StoredModel>> {
        self.model_folders()?.into_iter().map(|(id, folder)| describe(id, folder)).collect()
    }

    /// Removes what each id names, and gives the bytes that this freed. If one is refused, nothing is removed.
    pub fn remove<'a>(&self, ids: &'a [String]) -> Result<Vec<(&'a str, u64)>> {
        let selections = ids.iter().map(|id| self.select(id)).collect::<Result<Vec<_>>>()?;
        let mut removed = Vec::new();
        for selection in selections {
            // An earlier id may have named the whole model.
            if selection.folder.exists() {
                removed.push((selection.id, self.remove_selection(&selection)?));
            }
        }
        Ok(removed)
    }

    fn model_folders(&self) -> Result<BTreeSet<(String, PathBuf)>> {
        let with_id = |folder: PathBuf| {
            let id = folder.file_name()?.to_str()?.strip_prefix(MODEL_PREFIX)?.replace("--", "/");
            folder.is_dir().then_some((id, folder))
        };
        Ok(entries(&self.folder)?.into_iter().filter_map(with_id).collect())
    }

    fn select<'a>(&self, id: &'a str) -> Result<Selection<'a>> {
        ensure!(!id.contains('@'), "{id:?} names a revision, but all are removed together; leave that out");
        let (repository, tag) = match id.split_once(':') {
            Some((repository, tag)) => (repository, Some(tag)),
            None => (id, None),
        };
        let Some((_, folder)) = self.model_folders()?.into_iter().find(|(known, _)| known == repository)
        else {
            bail!(
                "there is no model {repository:?} in {}; `anekit models` lists the ids",
                self.folder.display()
            );
        };
        ensure!(
            !folder.is_symlink() && !folder.join(SNAPSHOTS).is_symlink() && !folder.join(BLOBS).is_symlink(),
            "the files of {repository:?} are behind a link at {}, which may lead out of the cache; remove them yourself",
            folder.display()
        );
        ensure!(
            !self.is_downloading(&folder)?,
            "another process is downloading {repository:?}; wait for it, or stop it"
        );
        if let Some(tag) = tag {
            ensure!(
                files_under(&folder.join(SNAPSHOTS))?.iter().any(|file| has_tag(file, tag)),
                "{repository:?} has no GGUF file with the tag {tag:?}; `anekit models` lists its files"
            );
        }
        Ok(Selection { id, folder, tag })
    }

    fn is_downloading(&self, model: &Path) -> Result<bool> {
        let locks = self.folder.join(".locks").join(model.file_name().unwrap_or_default());
        let is_held = |lock: File| matches!(lock.try_lock(), Err(TryLockError::WouldBlock));
        Ok(entries(&locks)?.iter().any(|lock| File::open(lock).is_ok_and(is_held)))
    }

    fn remove_selection(&self, Selection { folder, tag, .. }: &Selection) -> Result<u64> {
        let files = match tag {
            Some(tag) => tagged_files(folder, tag)?,
            None => files_under(folder)?,
        };
        let contents: BTreeSet<_> = files.iter().filter_map(|file| file.canonicalize().ok()).collect();
        let mut freed = 0;
        for file in &files {
            freed += remove_file(file)?;
        }
        if tag.is_none() {
            fs::remove_dir_all(folder).map_err(|error| unremovable(folder, error))?;
        }
        Ok(freed + self.release_shared(contents)?)
    }

    /// Python's client may keep a blob in a store that all repositories link to. This removes those of `contents`
    /// that are in that store and have no link left.
    fn release_shared(&self, mut contents: BTreeSet<PathBuf>) -> Result<u64> {
        let Ok(cache) = self.folder.canonicalize() else { return Ok(0) };
        contents.retain(|content| content.starts_with(cache.join(BLOBS)));
        if contents.is_empty() {
            return Ok(0);
        }
        for repository in entries(&cache)?.iter().filter(|entry| entry.is_dir()) {
            for blob in entries(&repository.join(BLOBS))?.iter().filter_map(|blob| blob.canonicalize().ok()) {
                contents.remove(&blob);
            }
        }
        let mut freed = 0;
        for content in contents {
            freed += remove_file(&content)?;
            let list_of_links = content.with_added_extension("refs");
            if list_of_links.exists() {
                remove_file(&list_of_links)?;
            }
        }
        Ok(freed)
    }
}

fn describe(id: String, folder: PathBuf) -> Result<StoredModel> {
    let size = |file: &Path| file.metadata().ok().filter(fs::Metadata::is_file).map(|found| found.len());
    // Many links may lead to one blob.
    let contents: BTreeSet<_> =
        files_under(&folder)?.iter().filter_map(|file| file.canonicalize().ok()).collect();
    let bytes = contents.iter().filter_map(|content| size(content)).sum();
    let mut gguf_files = BTreeSet::new();
    for file in files_under(&folder.join(SNAPSHOTS))? {
        if file.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf"))
            && let (Some(name), Some(bytes)) = (file.file_name(), size(&file))
        {
            gguf_files.insert((name.to_string_lossy().into(), bytes));
        }
    }
    Ok(StoredModel { id, folder, bytes, gguf_files })
}

/// The GGUF files with this tag in a model's snapshots, and then the blobs that only those link to.
fn tagged_files(model: &Path, tag: &str) -> Result<Vec<PathBuf>> {
    let (mut files, kept): (Vec<_>, Vec<_>) =
        files_under(&model.join(SNAPSHOTS))?.into_iter().partition(|file| has_tag(file, tag));
    let blobs = |links: &[PathBuf]| -> BTreeSet<_> {
        let blob = |link| Some(model.join(BLOBS).join(fs::read_link(link).ok()?.file_name()?));
        links.iter().filter_map(blob).filter(|blob| blob.is_file()).collect()
    };
    files.extend(&blobs(&files) - &blobs(&kept));
    Ok(files)
}

fn has_tag(file: &Path, tag: &str) -> bool {
    gguf::has_tag(&file.to_string_lossy(), tag)
}

/// What is in a folder, or nothing if there is no such folder.
fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    match paths {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        paths => paths.map_err(|error| Error::file("read", folder, error)),
    }
}

/// The files and the links at any depth. No link is followed.
fn files_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in entries(folder)? {
        if path.is_dir() && !path.is_symlink() {
            files.extend(files_under(&path)?);
        } else {
            files.push(path);
        }
    }
    Ok(files)
}

/// Gives the bytes that are freed, which for a link are none.
fn remove_file(path: &Path) -> Result<u64> {
    let found = path.symlink_metadata().map_err(|error| unremovable(path, error))?;
    fs::remove_file(path).map_err(|error| unremovable(path, error))?;
    Ok(if found.is_file() { found.len() } else { 0 })
}

fn unremovable(path: &Path, error: io::Error) -> Error {
    Error::system(format!("cannot remove {}: {error}; check who may write to the cache", path.display()))
}
