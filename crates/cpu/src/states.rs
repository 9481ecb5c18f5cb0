//! What a function keeps from one call to the next: caches of keys and values, and recurrent states.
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

    /// The slots of a cache up to the last that has been written, as `[slots, channels]`.
    pub fn rows(&self, name: &str) -> Option<Tensor> {
        let cache = self.0.get(name)?;
        let [.., width] = cache.layout.shape();
        Some(Tensor::new([cache.filled, width], cache.first_rows(cache.filled)))
    }

    /// Makes a cache of type `ty` whose first slots hold `rows`, which must fit.
    pub fn insert(&mut self, name: &str, ty: &TensorType, rows: &Tensor) {
        self.remove(name);
        self.in_layout(name, CacheLayout::new(ty, Packing::Rows, 1)).fill(&rows.to_f32());
    }

    /// All the slots of a recurrent state, one after another, for a caller that writes none past the first `written`.
    pub(crate) fn slots(&mut self, name: &str, ty: &TensorType, written: usize) -> &mut [f32] {
        let cache = self.in_layout(name, CacheLayout::new(ty, Packing::Rows, 1));
        cache.filled = cache.filled.max(written);
        &mut cache.floats
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    /// The cache of this name, repacked if it has another layout. One of another size starts again as zeros.
    pub(crate) fn in_layout(&mut self, name: &str, layout: CacheLayout) -> &mut Cache {
        let known = self.0.get(name);
        if known.is_none_or(|known| known.layout != layout) {
            let mut cache = Cache { layout, floats: AlignedFloats::zeros(layout.length()), filled: 0 };
            if let Some(known) = known.filter(|known| known.layout.shape() == layout.shape()) {
                cache.fill(&known.first_rows(known.filled));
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
    /// Not at all: `[slot][channel]`.
    Rows,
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

    fn head_length(&self) -> usize {
        match self.packing {
            Packing::Keys => packed_length(self.head_size, self.slots),
            Packing::Values => packed_length(self.slots, self.head_size),
            Packing::Rows => self.slots * self.head_size,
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
            Packing::Rows => slot * self.head_size + channel,
        }
    }
}

#[derive(Clone)]
pub struct Cache {
    layout: CacheLayout,
    floats: AlignedFloats,
    /// The rows from here on, counted through all the items, have never been written.
    filled: usize,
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
        let [items, _, width] = self.layout.shape();
        let rows_per_item = slots.len() / items;
        for (index, row) in rows.chunks_exact(width).enumerate() {
            if let Some(slot) = slots[index] {
                self.write_row(index / rows_per_item, slot, row);
            }
        }
    }

    /// Stores the first rows of the state.
    fn fill(&mut self, rows: &[f32]) {
        let [_, slots, width] = self.layout.shape();
        for (index, row) in rows.chunks_exact(width).enumerate() {
            self.write_row(index / slots, index % slots, row);
        }
    }

    fn write_row(&mut self, item: usize, slot: usize, row: &[f32]) {
        let layout = self.layout;
        self.filled = self.filled.max(item * layout.slots + slot + 1);
        for (head, channels) in row.chunks_exact(layout.head_size).enumerate() {
            let packed = &mut self.floats[layout.head_start(item, head)..];
            for (channel, &number) in channels.iter().enumerate() {
                packed[layout.place(slot, channel)] = number;
            }
        }
    }

    /// The numbers in the order of the state's own shape.
    pub fn to_rows(&self) -> Vec<f32> {
        self.first_rows(self.layout.items * self.layout.slots)
    }

    fn first_rows(&self, count: usize) -> Vec<f32> {
        let layout = self.layout;
        let mut rows = Vec::new();
        for index in 0..count {
            for head in 0..layout.heads {
                let packed = self.head(index / layout.slots, head);
                let slot = index % layout.slots;
                rows.extend((0..layout.head_size).map(|channel| packed[layout.place(slot, channel)]));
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
