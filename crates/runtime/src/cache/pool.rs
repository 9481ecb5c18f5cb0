//! The weights that the plans of one model have in common, stored once however many shapes it is given.
//!
//! The first plan's weight files go into the pool whole, so it maps them as they are. A later plan names those files, or
//! the blobs in them, by their digests, and holds only what is new.

use std::collections::HashMap;

use anekit_mil::{Bytes, blob, spool};
use serde::{Deserialize, Serialize};

use super::{Cache, Key};
use crate::Settings;

/// A smaller file stays with its plan, ...
pub const LEAST_FILE: usize = 1 << 20;
/// ... as does a smaller blob.
const LEAST_BLOB: usize = 16 << 10;
/// A pool gets another entry for each plan that has large weights which are new to it, as other scales make them.
const MOST_ENTRIES: usize = 64;

/// A run of a file's bytes.
#[derive(Serialize, Deserialize)]
pub enum Piece {
    /// One of the parts of the plan's own entry.
    Own(usize),
    /// By its digest.
    Pooled(String),
}

/// Where the bytes with a digest are among the parts of one of the pool's entries.
#[derive(Serialize, Deserialize)]
struct Listed {
    digest: String,
    part: usize,
    start: usize,
    length: usize,
}

pub struct Pool<'a> {
    cache: &'a Cache,
    model: &'a str,
    entries: usize,
    known: HashMap<String, Bytes>,
    /// What the next entry is to hold.
    new_parts: Vec<Bytes>,
    new_listing: Vec<Listed>,
}

impl<'a> Pool<'a> {
    /// `model` is the same for all of one model's shapes.
    pub fn open(cache: &'a Cache, model: &'a str) -> Self {
        let mut pool = Self {
            cache,
            model,
            entries: 0,
            known: HashMap::new(),
            new_parts: Vec::new(),
            new_listing: Vec::new(),
        };
        while let Some((listing, parts)) = cache.get::<Vec<Listed>>(&pool.next_key()) {
            for Listed { digest, part, start, length } in listing {
                pool.known.extend(
                    parts.get(part).and_then(|part| part.window(start, length)).map(|bytes| (digest, bytes)),
                );
            }
            pool.entries += 1;
        }
        pool
    }

    fn next_key(&self) -> Key {
        Key::new("weights", &["pool", self.model, &self.entries.to_string()])
    }

    /// The pieces of a weight file, of which those that the pool will not have are added to `own`.
    pub fn add(&mut self, file: &Bytes, own: &mut Vec<Bytes>) -> Vec<Piece> {
        if file.len() < LEAST_FILE {
            return vec![Piece::own(file.clone(), own)];
        }
        if self.known.contains_key(&file.digest()) {
            return vec![Piece::Pooled(file.digest())];
        }
        let blobs = large_blobs(file);
        let is_pooled = |pool: &Self, blob: &Bytes| pool.known.contains_key(&blob.digest());
        let pooled: usize =
            blobs.iter().filter(|(_, blob)| is_pooled(self, blob)).map(|(_, blob)| blob.len()).sum();
        let has_room = self.entries < MOST_ENTRIES;
        if 2 * pooled < file.len() && has_room {
            self.take_in(file, &blobs);
            return vec![Piece::Pooled(file.digest())];
        }
        let mut pieces = Vec::new();
        let between = |start: usize, end: usize| file.window(start, end - start).expect("blobs are in order");
        let mut end = 0;
        for (start, blob) in blobs {
            if blob.len() >= LEAST_FILE && has_room && !is_pooled(self, &blob) {
                self.take_in(&blob, &[]);
            }
            if is_pooled(self, &blob) {
                pieces.extend([Piece::own(between(end, start), own), Piece::Pooled(blob.digest())]);
                end = start + blob.len();
            }
        }
        pieces.push(Piece::own(between(end, file.len()), own));
        pieces
    }

    /// Adds some bytes to the next entry, and lists them with the blobs that are in them.
    fn take_in(&mut self, whole: &Bytes, blobs: &[(usize, Bytes)]) {
        for (start, bytes) in [(0, whole.clone())].iter().chain(blobs) {
            let (digest, part) = (bytes.digest(), self.new_parts.len());
            self.new_listing.push(Listed {
                digest: digest.clone(),
                part,
                start: *start,
                length: bytes.len(),
            });
            self.known.insert(digest, bytes.clone());
        }
        self.new_parts.push(whole.clone());
    }

    pub fn save(self, settings: &Settings) {
        if !self.new_parts.is_empty() {
            let description = "that the plans of one model share";
            self.cache.put(&self.next_key(), description, &self.new_listing, &self.new_parts, settings);
        }
    }

    /// `None` if the pool has lost a piece.
    pub fn file(&self, pieces: &[Piece], own: &[Bytes]) -> Option<Bytes> {
        let bytes = |piece: &Piece| match piece {
            Piece::Own(part) => own.get(*part),
            Piece::Pooled(digest) => self.known.get(digest),
        };
        let pieces = pieces.iter().map(bytes).collect::<Option<Vec<_>>>()?;
        if let [whole] = pieces[..] {
            return Some(whole.clone());
        }
        let length = pieces.iter().map(|piece| piece.len()).sum();
        spool(length, |file| pieces.iter().try_for_each(|piece| piece.stream(|run| file.write_all(run)))).ok()
    }
}

impl Piece {
    /// Separate programs may share their weights, so bytes that are there already are not added again.
    pub fn own(bytes: Bytes, own: &mut Vec<Bytes>) -> Self {
        Self::Own(own.iter().position(|known| std::ptr::eq(&**known, &*bytes)).unwrap_or_else(|| {
            own.push(bytes);
            own.len() - 1
        }))
    }
}

/// The data of each, with where it starts.
fn large_blobs(file: &Bytes) -> Vec<(usize, Bytes)> {
    let records = blob::list(file).unwrap_or_default().into_iter();
    let blobs = records.filter_map(|record| record.data(file).ok()).filter(|data| data.len() >= LEAST_BLOB);
    blobs.map(|data| (data.as_ptr().addr() - file.as_ptr().addr(), data)).collect()
}
