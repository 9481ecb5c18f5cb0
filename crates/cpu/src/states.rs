//! What a function keeps from one call to the next: caches of keys and values.
//!
//! A cache is stored as the packed right operand of the product that reads it, so attention never copies it.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};

use anekit_mil::{Tensor, TensorType};

use crate::gemm::{PANEL, packed_length};

/// The contents of states, by name, in the layout that their kernel wants. They start as zeros.
///
/// A clone is a copy: writing to one does not change the other.
#[derive(Clone, Default)]
pub struct States(HashMap<String, Cache>);

impl States {
    pub(crate) fn get(&self, name: &str) -> Option<&Cache> {
        self.0.get(name)
    }

    /// The slots of a cache up to the last that is not zero, as `[slots, channels]`.
    pub fn rows(&self, name: &str) -> Option<Tensor> {
        let cache = self.0.get(name)?;
        let [.., width] = cache.layout.shape();
        let mut numbers = cache.to_rows();
        let rows = numbers.iter().rposition(|&number| number != 0.0).map_or(0, |last| last / width + 1);
        numbers.truncate(rows * width);
        Some(Tensor::new([rows, width], numbers))
    }

    /// Makes a cache of type `ty` whose first slots hold `rows`, which must fit.
    pub fn insert(&mut self, name: &str, ty: &TensorType, rows: &Tensor) {
        self.remove(name);
        let mut numbers = rows.to_f32().into_owned();
        numbers.resize(ty.count(), 0.0);
        let layout = CacheLayout::new(ty, Packing::Values, 1);
        self.in_layout(name, layout).write(&numbers, &layout.every_slot());
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    /// The cache of this name, repacked if it has another layout. One of another size starts again as zeros.
    pub(crate) fn in_layout(&mut self, name: &str, layout: CacheLayout) -> &mut Cache {
        let known = self.0.get(name);
        if known.is_none_or(|known| known.layout != layout) {
            let mut cache = Cache { layout, floats: AlignedFloats::zeros(layout.length()) };
            if let Some(known) = known.filter(|known| known.layout.shape() == layout.shape()) {
                cache.write(&known.to_rows(), &layout.every_slot());
            }
            self.0.insert(name.into(), cache);
        }
        self.0.get_mut(name).expect("it was there, or has just been made")
    }
}

/// How one head of keys or of values is packed.
#[derive(Clone, Copy, PartialEq)]
pub enum Packing {
    /// Panels of slots: `[slot / PANEL][channel][slot % PANEL]`.
    Keys,
    /// Panels of channels: `[channel / PANEL][slot][channel % PANEL]`.
    Values,
}

/// A cache is `[item][head]` of packed heads.
#[derive(Clone, Copy, PartialEq)]
pub struct CacheLayout {
    packing: Packing,
    items: usize,
    slots: usize,
    heads: usize,
    head_size: usize,
}

impl CacheLayout {
    /// For a state of `[batch.., slots, heads * head size]`.
    pub fn new(ty: &TensorType, packing: Packing, heads: usize) -> Self {
        let slots = ty.shape[ty.rank() - 2];
        Self { packing, items: ty.rows() / slots, slots, heads, head_size: ty.width() / heads }
    }

    /// The shape of the state.
    pub fn shape(&self) -> [usize; 3] {
        [self.items, self.slots, self.heads * self.head_size]
    }

    fn every_slot(&self) -> Vec<Option<usize>> {
        (0..self.items).flat_map(|_| 0..self.slots).map(Some).collect()
    }

    fn head_length(&self) -> usize {
        match self.packing {
            Packing::Keys => packed_length(self.head_size, self.slots),
            Packing::Values => packed_length(self.slots, self.head_size),
        }
    }

    fn length(&self) -> usize {
        self.items * self.heads * self.head_length()
    }

    fn head_start(&self, item: usize, head: usize) -> usize {
        (item * self.heads + head) * self.head_length()
    }

    /// Where a number lies within its head.
    #[inline(always)]
    fn place(&self, slot: usize, channel: usize) -> usize {
        match self.packing {
            Packing::Keys => (slot / PANEL * self.head_size + channel) * PANEL + slot % PANEL,
            Packing::Values => (channel / PANEL * self.slots + slot) * PANEL + channel % PANEL,
        }
    }
}

#[derive(Clone)]
pub struct Cache {
    layout: CacheLayout,
    floats: AlignedFloats,
}

impl Cache {
    pub fn layout(&self) -> CacheLayout {
        self.layout
    }

    pub fn head(&self, item: usize, head: usize) -> &[f32] {
        &self.floats[self.layout.head_start(item, head)..][..self.layout.head_length()]
    }

    /// Stores each of `rows`, `[items, rows, width]`, in its slot if it has one.
    pub fn write(&mut self, rows: &[f32], slots: &[Option<usize>]) {
        let layout = self.layout;
        let rows_per_item = slots.len() / layout.items;
        for (index, row) in rows.chunks_exact(layout.heads * layout.head_size).enumerate() {
            let Some(slot) = slots[index] else { continue };
            for (head, channels) in row.chunks_exact(layout.head_size).enumerate() {
                let packed = &mut self.floats[layout.head_start(index / rows_per_item, head)..];
                for (channel, &number) in channels.iter().enumerate() {
                    packed[layout.place(slot, channel)] = number;
                }
            }
        }
    }

    /// The numbers in the order of the state's own shape.
    pub fn to_rows(&self) -> Vec<f32> {
        let layout = self.layout;
        let mut rows = Vec::new();
        for item in 0..layout.items {
            for slot in 0..layout.slots {
                for head in 0..layout.heads {
                    let packed = self.head(item, head);
                    rows.extend((0..layout.head_size).map(|channel| packed[layout.place(slot, channel)]));
                }
            }
        }
        rows
    }
}

/// Floats that start on a cache line.
///
/// An over-aligned element type would be simpler, but its zeros would be written. These come from the system
/// untouched, so the part of a cache that no conversation reaches takes no memory.
struct AlignedFloats {
    floats: Vec<f32>,
    start: usize,
    length: usize,
}

impl AlignedFloats {
    fn zeros(length: usize) -> Self {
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
