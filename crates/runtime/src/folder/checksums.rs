//! The checksums by which a damaged folder is told from a whole one.

use std::collections::BTreeMap;
use std::path::Path;

use anekit_cpu::Threads;
use anekit_formats::files;
use anekit_mil::{Bytes, Result, ensure};

use super::MANIFEST;
use crate::Settings;
use crate::cache::Cache;

/// Each file that was written beside the manifest, with its BLAKE3 unless it is one that users may edit.
pub type Checksums = BTreeMap<String, Option<String>>;

/// Checks the files, and gives their contents by name.
///
/// The cache remembers the checksum of a file for as long as the file does not change, so only a first start
/// reads the weights.
pub fn verify<'a>(
    folder: &Path,
    checksums: &'a Checksums,
    settings: &Settings,
) -> Result<BTreeMap<&'a str, Bytes>> {
    let mut contents = BTreeMap::new();
    for (name, checksum) in checksums {
        if checksum.is_some() {
            let path = folder.join(name);
            ensure!(path.exists(), "{} is missing; compile the model again", path.display());
            contents.insert(name.as_str(), files::map(&path)?);
        }
    }
    if contents.is_empty() {
        return Ok(contents);
    }
    let threads = Threads::new(settings.thread_count());
    let all: Vec<_> = contents.values().collect();
    match Cache::for_loading(settings)? {
        Some(cache) => cache.learn_digests(&all, &threads, settings),
        None => threads.for_each(all.len(), |index| drop(all[index].digest())),
    }
    for (&name, content) in &contents {
        ensure!(
            checksums[name] == Some(content.digest()),
            "{} is damaged: its checksum is not the one in {MANIFEST}; compile the model again, or if you edited \
             the file, set its checksum there to null",
            folder.join(name).display()
        );
    }
    Ok(contents)
}
