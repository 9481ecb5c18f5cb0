//! Fingerprints the sources that decide a plan, so that no build finds another's plans in the cache.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

fn hash(path: &Path, hasher: &mut DefaultHasher) {
    match std::fs::read_dir(path) {
        Ok(listing) => {
            let mut paths: Vec<_> = listing.flatten().map(|entry| entry.path()).collect();
            paths.sort();
            for path in paths.iter() {
                hash(path, hasher);
            }
        }
        Err(_) => std::fs::read(path).ok().hash(hasher),
    }
}

fn main() {
    let mut hasher = DefaultHasher::new();
    // A packaged crate has no neighbour, but then its version fixes the neighbour's.
    for folder in ["src", "data", "../mil/src"].map(Path::new).into_iter().filter(|folder| folder.is_dir()) {
        println!("cargo::rerun-if-changed={}", folder.display());
        hash(folder, &mut hasher);
    }
    println!("cargo::rustc-env=SOURCE_FINGERPRINT={:x}", hasher.finish());
}
