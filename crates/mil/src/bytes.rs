//! Shared, immutable bytes, so that a tensor can be a window on a mapped file.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ops::{Deref, Range};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use memmap2::{Mmap, UncheckedAdvice};

use crate::derived::Derivation;

/// A pass over a file holds this many of its bytes in memory at a time.
const PIECE: usize = 16 << 20;
/// Fewer bytes would cost more to map again than they take.
const WORTH_RELEASING: usize = 256 << 10;

#[derive(Clone)]
pub struct Bytes {
    owner: Arc<Owner<dyn Content>>,
    range: Range<usize>,
    _derivation: Option<Arc<Derivation>>,
}

struct Owner<T: ?Sized> {
    /// Names the file that the content is, as it was when it was mapped.
    stamp: Option<String>,
    /// The digests that are known, by the start and end of their window.
    digests: Mutex<BTreeMap<(usize, usize), String>>,
    content: T,
}

trait Content: Send + Sync {
    fn bytes(&self) -> &[u8];

    fn release(&self, _range: Range<usize>) {}

    fn is_lent(&self) -> bool {
        false
    }
}

struct Lent<T>(T);

impl<T: AsRef<[u8]> + Send + Sync> Content for Lent<T> {
    fn bytes(&self) -> &[u8] {
        self.0.as_ref()
    }

    fn is_lent(&self) -> bool {
        true
    }
}

struct InMemory<T>(T);

impl<T: AsRef<[u8]> + Send + Sync> Content for InMemory<T> {
    fn bytes(&self) -> &[u8] {
        self.0.as_ref()
    }
}

impl Content for Mmap {
    fn bytes(&self) -> &[u8] {
        self
    }

    fn release(&self, range: Range<usize>) {
        // SAFETY: the mapping is a read-only one of a file, so a page that is read again comes back the same.
        // Advice that is not taken only costs memory.
        let _ = unsafe { self.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, range.len()) };
    }
}

struct Elements<T>(Vec<T>);

impl<T: bytemuck::Pod> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Bytes {
    pub fn new(content: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self::of(InMemory(content), None)
    }

    /// A caller's memory, which may change once its call has returned. What outlasts the call must hold a copy.
    pub fn lent(content: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self::of(Lent(content), None)
    }

    /// These bytes, or a copy if they are [lent](Self::lent).
    pub(crate) fn kept(&self) -> Self {
        if self.owner.content.is_lent() { self.copied() } else { self.clone() }
    }

    /// A file's content. No other content may ever have the same `stamp`.
    pub fn mapped(file: Mmap, stamp: Option<String>) -> Self {
        Self::of(file, stamp)
    }

    fn of(content: impl Content + 'static, stamp: Option<String>) -> Self {
        let range = 0..content.bytes().len();
        Self {
            owner: Arc::new(Owner { stamp, digests: Mutex::default(), content }),
            range,
            _derivation: None,
        }
    }

    pub fn from_elements<T: bytemuck::Pod + Send + Sync>(elements: Vec<T>) -> Self {
        Self::new(Elements(elements))
    }

    /// `length` bytes from `start`, or `None` if they run past the end.
    pub fn window(&self, start: usize, length: usize) -> Option<Self> {
        let end = start.checked_add(length).filter(|&end| end <= self.len())?;
        Some(Self { range: self.range.start + start..self.range.start + end, ..self.clone() })
    }

    /// The same bytes, which keep the record of how they were made alive.
    pub(crate) fn holding(&self, derivation: &Arc<Derivation>) -> Self {
        Self { _derivation: Some(derivation.clone()), ..self.clone() }
    }

    /// Lets the pages of a mapped file go from this process's memory, until they are next read.
    pub fn release(&self) {
        if self.len() >= WORTH_RELEASING {
            self.owner.content.release(self.range.clone());
        }
    }

    /// Reads the bytes once from first to last, and [releases](Self::release) them on the way.
    pub fn stream<E>(&self, mut visit: impl FnMut(&[u8]) -> Result<(), E>) -> Result<(), E> {
        for start in (0..self.len()).step_by(PIECE) {
            let piece = self.window(start, PIECE.min(self.len() - start)).expect("it ends with the bytes");
            visit(&piece)?;
            piece.release();
        }
        Ok(())
    }

    /// A name for this part of a stamped file, which takes no reading and holds between processes.
    pub fn stamp(&self) -> Option<String> {
        Some(format!("{} {:?}", self.owner.stamp.as_ref()?, self.range))
    }

    /// A name that only equal bytes share. They are hashed once at most.
    pub fn digest(&self) -> String {
        if let Some(known) = self.digests().get(&(self.range.start, self.range.end)) {
            return known.clone();
        }
        let mut hasher = blake3::Hasher::new();
        let Ok(()) = self.stream(|piece| {
            hasher.update(piece);
            Ok::<_, Infallible>(())
        });
        let digest = hasher.finalize().to_hex().to_string();
        self.assume_digest(digest.clone());
        digest
    }

    pub fn knows_digest(&self) -> bool {
        self.digests().contains_key(&(self.range.start, self.range.end))
    }

    /// Takes a digest that was stored for these bytes, so that they need not be read.
    pub fn assume_digest(&self, digest: String) {
        self.digests().insert((self.range.start, self.range.end), digest);
    }

    fn digests(&self) -> MutexGuard<'_, BTreeMap<(usize, usize), String>> {
        self.owner.digests.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// These bytes at an address that is a multiple of `alignment` (at most 8), copied only if need be.
    pub(crate) fn aligned(self, alignment: usize) -> Self {
        if self.as_ptr().addr().is_multiple_of(alignment) {
            return self;
        }
        self.copied()
    }

    fn copied(&self) -> Self {
        let mut words = vec![0u64; self.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut words)[..self.len()].copy_from_slice(self);
        Self { range: 0..self.len(), ..Self::from_elements(words) }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.owner.content.bytes()[self.range.clone()]
    }
}

impl std::fmt::Debug for Bytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes", self.len())
    }
}
