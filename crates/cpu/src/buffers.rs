//! Reused memory for activations. A dropped buffer is the next one handed out, while it is still in cache.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anekit_mil::{Bytes, DType, Tensor, TensorType};

use crate::memory::ask_for_huge_pages;

const CACHE_LINE_FLOATS: usize = 16;
const HUGE_PAGE_FLOATS: usize = (2 << 20) / 4;

/// Spare allocations, by the logarithm of their size. Sizes are powers of two; pages that are never written cost nothing.
#[derive(Clone)]
pub struct Buffers(Arc<[Mutex<Vec<Vec<f32>>>; usize::BITS as usize]>);

impl Default for Buffers {
    fn default() -> Self {
        Self(Arc::new(std::array::from_fn(|_| Mutex::default())))
    }
}

impl Buffers {
    /// Those that hold `length` floats.
    fn spare(&self, length: usize) -> MutexGuard<'_, Vec<Vec<f32>>> {
        self.0[length.next_power_of_two().ilog2() as usize].lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Room for a tensor of any type.
    pub fn take_for(&self, ty: &TensorType) -> Buffer {
        self.take(ty.dtype.bytes(ty.count()).div_ceil(4))
    }

    /// `length` floats on a cache line, holding whatever their last user left.
    pub fn take(&self, length: usize) -> Buffer {
        let capacity = length.next_power_of_two();
        let alignment = if capacity >= HUGE_PAGE_FLOATS { HUGE_PAGE_FLOATS } else { CACHE_LINE_FLOATS };
        let spare = self.spare(length).pop();
        let floats = spare.unwrap_or_else(|| allocate(capacity, alignment));
        // Threads divide a tensor in order. Centred, one of any length leaves each core mostly the lines that it had.
        let margin = (capacity - length) / 2 / CACHE_LINE_FLOATS * CACHE_LINE_FLOATS;
        Buffer {
            start: floats.as_ptr().align_offset(4 * alignment) + margin,
            floats,
            length,
            home: self.clone(),
        }
    }
}

fn allocate(capacity: usize, alignment: usize) -> Vec<f32> {
    let mut floats = vec![0f32; capacity + alignment];
    let start = floats.as_ptr().align_offset(4 * alignment);
    ask_for_huge_pages(&mut floats[start..][..capacity]);
    floats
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

    /// The first `count` elements, as another type.
    pub fn elements<T: bytemuck::Pod>(&mut self, count: usize) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut bytemuck::cast_slice_mut::<f32, u8>(self)[..count * size_of::<T>()])
    }

    pub fn into_typed(self, ty: &TensorType) -> Tensor {
        let bytes = Bytes::new(self).window(0, ty.dtype.bytes(ty.count()));
        bytes
            .and_then(|bytes| Tensor::from_bytes(ty.clone(), bytes).ok())
            .expect("it was taken for this type")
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
        self.home.spare(self.length).push(floats);
    }
}
