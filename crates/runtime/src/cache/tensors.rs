//! Tensors that are slow to make, such as converted weights, kept by the content of what they are made from.

use std::collections::HashSet;
use std::fmt::Write;

use anekit_cpu::Threads;
use anekit_mil::{BlobRef, Bytes, Literal, Program, Result, Tensor, TensorType, blob, text};

use super::{Cache, Key};
use crate::Settings;

/// Whether a tensor is kept out of a program's text.
pub(crate) fn is_weight(tensor: &Tensor) -> bool {
    tensor.count() > 16
}

/// The part of the cache that holds tensors.
pub struct TensorCache<'a> {
    cache: Cache,
    threads: Threads,
    settings: &'a Settings,
}

impl<'a> TensorCache<'a> {
    /// `None` if the settings ask for no cache.
    pub fn open(settings: &'a Settings) -> Result<Option<Self>> {
        let open = |cache| Self { cache, threads: Threads::new(settings.thread_count()), settings };
        Ok(Cache::for_loading(settings)?.map(open))
    }

    /// A text that only equal tensors share.
    pub fn name_tensors(&self, tensors: &[Tensor]) -> String {
        self.learn_digests(tensors);
        let mut name = String::new();
        for tensor in tensors {
            let _ = writeln!(name, "{} {}", tensor.ty(), tensor.bytes().digest());
        }
        name
    }

    /// A text that only equal programs share.
    pub fn name_program(&self, program: Program) -> String {
        self.cache.name_program(program, &self.threads, self.settings)
    }

    /// The tensors that were stored for these `sources`, or else those that `make` gives, which are then stored.
    pub fn get_or_make(
        &self,
        kind: &str,
        description: &str,
        sources: &[&str],
        make: impl FnOnce() -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let key = Key::new(kind, sources);
        if let Some(tensors) = self.get(&key) {
            return Ok(tensors);
        }
        let tensors = make()?;
        self.learn_digests(&tensors);
        let listing: Vec<_> = tensors.iter().map(|tensor| (tensor.ty(), tensor.bytes().digest())).collect();
        let parts: Vec<_> = tensors.iter().map(|tensor| tensor.bytes().clone()).collect();
        self.cache.put(&key, description, &listing, &parts, self.settings);
        // Mapped from the entry, they need no memory or temporary file of their own.
        Ok(self.get(&key).unwrap_or(tensors))
    }

    /// They come with their digests, by which plans are found.
    fn get(&self, key: &Key) -> Option<Vec<Tensor>> {
        let (listing, parts): (Vec<(TensorType, String)>, _) = self.cache.get(key)?;
        let tensor = |((ty, digest), bytes): ((TensorType, String), Bytes)| {
            bytes.assume_digest(digest);
            Tensor::from_bytes(ty, bytes).ok()
        };
        listing.into_iter().zip(parts).map(tensor).collect()
    }

    fn learn_digests(&self, tensors: &[Tensor]) {
        let contents: Vec<_> = tensors.iter().map(Tensor::bytes).collect();
        self.cache.learn_digests(&contents, &self.threads, self.settings);
    }
}

impl Cache {
    /// A program's text with each weight replaced by its digest, which is short and still says it all.
    pub(crate) fn name_program(
        &self,
        mut program: Program,
        threads: &Threads,
        settings: &Settings,
    ) -> String {
        let mut weights = Vec::new();
        for literal in blob::literals(&mut program) {
            if let Literal::Tensor(tensor) = literal
                && is_weight(tensor)
            {
                weights.push((tensor.clone(), literal));
            }
        }
        let mut seen = HashSet::new();
        let distinct =
            weights.iter().map(|(tensor, _)| tensor).filter(|tensor| seen.insert(tensor.identity()));
        let contents: Vec<_> = distinct.map(Tensor::bytes).collect();
        self.learn_digests(&contents, threads, settings);
        for (tensor, literal) in weights {
            *literal =
                Literal::Blob(BlobRef { ty: tensor.ty().clone(), path: tensor.bytes().digest(), offset: 0 });
        }
        text::print(&program)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensors_are_made_once_for_each_source_and_come_back_with_their_digests() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let settings = Settings::default();
        let cache = Cache { folder: folder.path().into(), limit: 1 << 20 };
        let cache = TensorCache { cache, threads: Threads::new(1), settings: &settings };
        let made = |number: f32| vec![Tensor::new([3], vec![number; 3]), Tensor::new([0], Vec::<i8>::new())];
        let fetch = |source: f32, number| {
            let name = cache.name_tensors(&made(source));
            cache.get_or_make("weights", "", &[&name], || Ok(made(number)))
        };
        assert_eq!(fetch(0.0, 1.0)?, made(1.0));
        let again = fetch(0.0, 2.0)?;
        assert_eq!(again, made(1.0));
        assert!(again[0].bytes().knows_digest());
        assert_eq!(again[0].bytes().digest(), made(1.0)[0].bytes().digest());
        assert_eq!(fetch(5.0, 2.0)?, made(2.0));
        Ok(())
    }
}
