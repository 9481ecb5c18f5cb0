//! Reused memory for activations. A dropped buffer is the next one handed out, while it is still in cache.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anekit_mil::{Bytes, DType, Tensor, TensorType};

const CACHE_LINE_FLOATS: usize = 16;

/// Spare allocations by size. Sizes are powers of two; pages that are never written cost nothing.
#[derive(Clone, Default)]
pub struct Buffers(Arc<Mutex<HashMap<usize, Vec<Vec<f32>>>>>);

impl Buffers {
    fn spare(&self) -> MutexGuard<'_, HashMap<usize, Vec<Vec<f32>>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `length` floats on a cache line, holding whatever their last user left.
    pub fn take(&self, length: usize) -> Buffer {
        let size = length.next_power_of_two() + CACHE_LINE_FLOATS;
        let spare = self.spare().get_mut(&size).and_then(Vec::pop);
        let floats = spare.unwrap_or_else(|| vec![0.0; size]);
        Buffer {
            start: floats.as_ptr().align_offset(4 * CACHE_LINE_FLOATS),
            floats,
            length,
            home: self.clone(),
        }
    }
}

pub struct Buffer {
    floats: Vec<f32>,
    start: usize,
    length: usize,
    home: Buffers,
}

impl Buffer {
    pub fn into_tensor(self, shape: &[usize]) -> Tensor {
        Tensor::from_bytes(TensorType::new(DType::Fp32, shape), Bytes::new(self))
            .expect("the buffer was taken for this shape")
    }
}

impl Deref for Buffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.floats[self.start..][..self.length]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.floats[self.start..][..self.length]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let floats = std::mem::take(&mut self.floats);
        self.home.spare().entry(floats.len()).or_default().push(floats);
    }
}
