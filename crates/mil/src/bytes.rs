//! Shared, immutable bytes, so that a tensor can be a window on a mapped file.

use std::ops::{Deref, Range};
use std::sync::Arc;

#[derive(Clone)]
pub struct Bytes {
    owner: Arc<dyn AsRef<[u8]> + Send + Sync>,
    range: Range<usize>,
}

struct Elements<T>(Vec<T>);

impl<T: bytemuck::Pod> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Bytes {
    pub fn new(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let range = 0..owner.as_ref().len();
        Self { owner: Arc::new(owner), range }
    }

    pub fn from_elements<T: bytemuck::Pod + Send + Sync>(elements: Vec<T>) -> Self {
        Self::new(Elements(elements))
    }

    /// `length` bytes from `start`, or `None` if they run past the end.
    pub fn window(&self, start: usize, length: usize) -> Option<Self> {
        let end = start.checked_add(length).filter(|&end| end <= self.len())?;
        Some(Self { owner: self.owner.clone(), range: self.range.start + start..self.range.start + end })
    }

    /// These bytes at an address that is a multiple of `alignment` (at most 8), copied only if need be.
    pub(crate) fn aligned(self, alignment: usize) -> Self {
        if self.as_ptr().addr().is_multiple_of(alignment) {
            return self;
        }
        let mut words = vec![0u64; self.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut words)[..self.len()].copy_from_slice(&self);
        Self { range: 0..self.len(), ..Self::from_elements(words) }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &(*self.owner).as_ref()[self.range.clone()]
    }
}

impl std::fmt::Debug for Bytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes", self.len())
    }
}
