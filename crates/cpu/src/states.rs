//! What a function keeps from one call to the next.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};

/// The contents of states, by name, in the layout that their kernel wants. They start as zeros.
///
/// A clone is a copy: writing to one does not change the other.
#[derive(Clone, Default)]
pub struct States(pub(crate) HashMap<String, AlignedFloats>);

/// Floats that start on a cache line.
///
/// An over-aligned element type would be simpler, but its zeros would be written. These come from the system
/// untouched, so the part of a cache that no conversation reaches takes no memory.
pub struct AlignedFloats {
    floats: Vec<f32>,
    start: usize,
    length: usize,
}

impl AlignedFloats {
    pub fn zeros(length: usize) -> Self {
        const LINE_BYTES: usize = 64;
        let floats = vec![0f32; length + LINE_BYTES / size_of::<f32>()];
        let start = floats.as_ptr().align_offset(LINE_BYTES);
        Self { floats, start, length }
    }
}

/// The copy has another address, and so may need another `start`.
impl Clone for AlignedFloats {
    fn clone(&self) -> Self {
        let mut copy = Self::zeros(self.length);
        copy.copy_from_slice(self);
        copy
    }
}

impl Deref for AlignedFloats {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.floats[self.start..][..self.length]
    }
}

impl DerefMut for AlignedFloats {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.floats[self.start..][..self.length]
    }
}
