//! The digests of weights, remembered for as long as their files do not change.
//!
//! Plans and verdicts go by content, so that a model can be moved or copied. Without these entries, finding them
//! would read every weight at every start.

use anekit_cpu::Threads;
use anekit_mil::Bytes;

use super::{Cache, Key};
use crate::Settings;

/// Fewer bytes are hashed in about the time that it takes to read an entry.
const WORTH_AN_ENTRY: usize = 1 << 20;

impl Cache {
    /// Makes [`Bytes::digest`] of each of `weights` cost nothing from now on.
    pub(crate) fn learn_digests(&self, weights: &[&Bytes], threads: &Threads, settings: &Settings) {
        let hash_the_rest = || threads.for_each(weights.len(), |index| drop(weights[index].digest()));
        let unknown = weights.iter().filter(|bytes| !bytes.knows_digest());
        let (in_files, stamps): (Vec<&Bytes>, Vec<String>) =
            unknown.filter_map(|&bytes| Some((bytes, bytes.stamp()?))).unzip();
        let size: usize = in_files.iter().map(|bytes| bytes.len()).sum();
        if size < WORTH_AN_ENTRY {
            return hash_the_rest();
        }
        let key = Key::new("digests", &[&stamps.join("\n")]);
        if let Some((digests, _)) = self.get::<Vec<String>>(&key) {
            for (bytes, digest) in in_files.iter().zip(digests) {
                bytes.assume_digest(digest);
            }
            return hash_the_rest();
        }
        hash_the_rest();
        let digests: Vec<_> = in_files.iter().map(|bytes| bytes.digest()).collect();
        self.put(&key, &format!("of {} MB of weights", size >> 20), &digests, &[], settings);
    }
}
