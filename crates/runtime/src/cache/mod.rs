//! Plans, the ranges in which they were checked, first-run verdicts, rejected ops, converted and shared weights and the digests
//! of weights, kept between runs.
//!
//! Each entry is one file, named after what it depends on. It is written beside its place and then renamed, so
//! processes need no lock to share the cache, and it carries a checksum, so a damaged one is just a miss.

mod container;
mod digests;
pub(crate) mod pool;
mod tensors;

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anekit_formats::output;
use anekit_mil::{self as mil, Bytes, Error, invalid};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::tensors::TensorCache;
pub(crate) use self::tensors::is_weight;
use crate::{Result, Settings};

const DEFAULT_LIMIT: u64 = 8 << 30;
/// Bounds the time that listing the folder takes, however small the entries.
const MOST_ENTRIES: usize = 4096;
const ENTRY: &str = "anekit-entry";

/// The cache on disk: `$ANEKIT_CACHE_DIR`, or else `anekit` in the user's cache folder.
///
/// It stays within `$ANEKIT_CACHE_LIMIT`, such as `500M` or `20G`, by dropping what was used least recently.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: PathBuf,
    limit: u64,
}

/// Something in the [`Cache`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CacheEntry {
    /// `plan`, `ranges`, `verdict`, `rejections`, `refusal`, `weights`, `statistics` or `digests`.
    pub kind: String,
    /// What it holds, in a few words.
    pub description: String,
    /// Its file.
    pub path: PathBuf,
    /// The size of that file.
    pub bytes: u64,
}

/// The name of an entry: its kind, and a digest of all that it depends on. That includes the build, so no release
/// inherits another's vetoes or verdicts.
pub(crate) struct Key(String);

impl Key {
    fn kind(&self) -> &str {
        self.0.split('-').next().unwrap_or_default()
    }

    pub(crate) fn new(kind: &str, parts: &[&str]) -> Self {
        Self(format!("{kind}-{}.{ENTRY}", &digest(parts)[..32]))
    }
}

/// A digest of some texts and of this build.
pub(crate) fn digest(parts: &[&str]) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in [anekit_compiler::FINGERPRINT].iter().chain(parts) {
        // With its length, no part can run into the next.
        hasher.update(&part.len().to_le_bytes()).update(part.as_bytes());
    }
    hasher.finalize().to_hex().to_string()
}

fn variable(name: &str) -> Option<std::ffi::OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

fn parse_size(text: &str) -> Option<u64> {
    let text = text.trim().to_uppercase();
    let number = text.trim_end_matches(['I', 'B']);
    let unit =
        ["K", "M", "G", "T"].iter().position(|unit| number.ends_with(unit)).map_or(0, |index| index + 1);
    let count: f64 = number[..number.len() - unit.min(1)].trim().parse().ok()?;
    (count >= 0.0).then(|| (count * 1024f64.powi(unit as i32)) as u64)
}

impl Cache {
    /// Finds the cache, and clears away whatever a killed process left half written.
    pub fn open() -> Result<Self> {
        let home = |under: &str| std::env::home_dir().map(|home| home.join(under));
        let usual = if cfg!(target_os = "macos") {
            home("Library/Caches")
        } else {
            variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| home(".cache"))
        };
        let folder =
            variable("ANEKIT_CACHE_DIR").map(PathBuf::from).or(usual.map(|usual| usual.join("anekit")));
        let folder =
            folder.ok_or_else(|| invalid!("there is no home folder for the cache; set ANEKIT_CACHE_DIR"))?;
        let limit = variable("ANEKIT_CACHE_LIMIT").map_or(Ok(DEFAULT_LIMIT), |text| {
            parse_size(&text.to_string_lossy()).ok_or_else(|| {
                invalid!("ANEKIT_CACHE_LIMIT must be a size such as 500M or 20G, not {text:?}")
            })
        })?;
        output::sweep(&folder);
        Ok(Self { folder, limit })
    }

    /// The cache that loading uses, if any.
    pub(crate) fn for_loading(settings: &Settings) -> mil::Result<Option<Self>> {
        let is_homeless = std::env::home_dir().is_none() && variable("ANEKIT_CACHE_DIR").is_none();
        if settings.no_cache || is_homeless {
            return Ok(None);
        }
        Self::open().map(Some).map_err(|error| invalid!("{error}"))
    }

    /// Where the cache is. The folder may not exist yet.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The most bytes that it holds.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// Its entries, the most recently used first.
    pub fn entries(&self) -> Result<Vec<CacheEntry>> {
        let entry = |(path, metadata): (PathBuf, fs::Metadata)| CacheEntry {
            kind: path.file_name().unwrap_or_default().to_string_lossy().split('-').take(1).collect(),
            description: container::description(&path)
                .unwrap_or_else(|| "damaged; it will be made again".into()),
            bytes: metadata.len(),
            path,
        };
        Ok(self.files()?.into_iter().map(entry).collect())
    }

    /// Removes every entry, and no other file. Models that are loaded go on working.
    pub fn clear(&self) -> Result<()> {
        anekit_apple::sweep();
        Ok(self.files()?.iter().try_for_each(|(path, _)| remove(path))?)
    }

    fn files(&self) -> mil::Result<Vec<(PathBuf, fs::Metadata)>> {
        let listing = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            listing => listing.map_err(|error| Error::file("read the cache in", &self.folder, error))?,
        };
        let ours =
            listing.flatten().filter(|entry| entry.path().extension().is_some_and(|found| found == ENTRY));
        let mut files: Vec<_> =
            ours.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?))).collect();
        files.sort_by_key(|(_, metadata)| std::cmp::Reverse((metadata.mtime(), metadata.mtime_nsec())));
        Ok(files)
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, key: &Key) -> Option<(T, Vec<Bytes>)> {
        container::read(&self.folder.join(&key.0))
    }

    /// Stores an entry. That it cannot be stored only costs time later, so it is a note and no error.
    pub(crate) fn put(
        &self,
        key: &Key,
        description: &str,
        content: &impl Serialize,
        parts: &[Bytes],
        settings: &Settings,
    ) {
        let size: u64 = parts.iter().map(|part| part.len() as u64).sum();
        if size >= self.limit {
            if self.limit > 0 {
                settings.note(format!(
                    "the {} would take {} MB, more than ANEKIT_CACHE_LIMIT, and cannot be cached",
                    key.kind(),
                    size.div_ceil(1 << 20)
                ));
            }
            return;
        }
        let write = || {
            fs::create_dir_all(&self.folder)?;
            output::replace(&self.folder.join(&key.0), |file| {
                // An entry holds a model's weights, which may be private.
                let _ = file.get_ref().set_permissions(fs::Permissions::from_mode(0o600));
                container::write(file.get_ref(), description, content, parts)
            })
        };
        let written = write().map_err(|error| Error::file("write to the cache in", &self.folder, error));
        if let Err(error) = written.and_then(|()| self.trim()) {
            settings.note(format!("{error}; going on without it. ANEKIT_CACHE_DIR moves it"));
        }
    }

    fn trim(&self) -> mil::Result<()> {
        let mut total = 0;
        for (index, (path, metadata)) in self.files()?.into_iter().enumerate() {
            total += metadata.len();
            if total > self.limit || index >= MOST_ENTRIES {
                remove(&path)?;
                total -= metadata.len();
            }
        }
        Ok(())
    }
}

fn remove(path: &Path) -> mil::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::file("remove", path, error)),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn sizes_take_binary_units() {
        let sizes = ["0", "1234", "2k", "1.5 MiB", "20GB", "lots", "-1", "G"].map(parse_size);
        assert_eq!(sizes, [Some(0), Some(1234), Some(2048), Some(3 << 19), Some(20 << 30), None, None, None]);
    }

    #[test]
    fn the_least_recently_used_entry_goes_first() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: folder.path().into(), limit: 2500 };
        let keys = ["a", "b", "c"].map(|name| Key::new("plan", &[name]));
        let age = |key: &Key, seconds| {
            let then = SystemTime::now() - std::time::Duration::from_secs(seconds);
            File::open(folder.path().join(&key.0)).unwrap().set_modified(then).unwrap();
        };
        let put = |key| cache.put(key, "", &0, &[Bytes::new([0; 1000])], &Settings::default());
        keys[..2].iter().zip([20, 10]).for_each(|(key, seconds)| {
            put(key);
            age(key, seconds);
        });
        assert!(cache.get::<u8>(&keys[0]).is_some());
        put(&keys[2]);
        assert_eq!(keys.each_ref().map(|key| cache.get::<u8>(key).is_some()), [true, false, true]);
    }
}
