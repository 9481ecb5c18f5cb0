//! The operands of an attention, each as its kernel reads it: from a tensor or from a cache, and broadcast.

use std::borrow::Cow;
use std::ops::Deref;

use anekit_mil::ops::Call;
use anekit_mil::ops::transformer::{Attention, CacheWrite, InPlaceWrites, cache_slots, every_slot};
use anekit_mil::{Result, Tensor, ValueId, invalid, shape};

use crate::buffers::Buffer;
use crate::gemm::{Machine, MatrixView};
use crate::states::{Cache, CacheLayout, Packing, States};
use crate::view::merged_axes;

/// A `cache_write` that no attention does in place.
pub fn cache_write(call: &Call, states: &mut States) -> Result<Tensor> {
    let name = &call.function[call.id("cache")?].name;
    let ty = call.ty("cache")?;
    // Any layout will do, so the one that an attention has chosen stays.
    let known = states.get(name).map(Cache::layout).filter(|layout| layout.shape()[..] == ty.shape);
    let cache = states.in_layout(name, known.unwrap_or(CacheLayout::new(ty, Packing::Values, 1)));
    let Some(write) = CacheWrite::of(call.op) else {
        let x = call.tensor("x")?;
        cache.write(&x.to_f32(), &every_slot(ty));
        return Ok(x.clone());
    };
    store(call, write, cache)?;
    Ok(Tensor::new(ty.shape.clone(), cache.to_rows()))
}

fn store(call: &Call, write: CacheWrite, cache: &mut Cache) -> Result<()> {
    let [_, capacity, _] = cache.layout().shape();
    let slots = cache_slots(call.value(write.slots)?, capacity)?;
    cache.write(&call.value(write.x)?.to_f32(), &slots);
    Ok(())
}

/// Finds an operand's own matrix for each of a batch that it is broadcast to.
pub struct Broadcast {
    batch: Vec<usize>,
    strides: Vec<isize>,
}

impl Broadcast {
    /// All but the last `inner` axes of `shape` are the operand's batch.
    pub fn new(shape: &[usize], inner: usize, batch: &[usize]) -> Self {
        let own = &shape[..shape.len().saturating_sub(inner)];
        let (batch, strides) =
            merged_axes(batch.iter().copied().zip(shape::broadcast_strides(own, batch.len())));
        Self { batch, strides }
    }

    pub fn index(&self, item: usize) -> usize {
        shape::offset(item, &self.batch, &self.strides) as usize
    }
}

/// The keys or the values of an attention, before they are read.
pub struct Source {
    value: ValueId,
    packing: Packing,
    /// The state that holds them, if one does.
    cache: Option<ValueId>,
}

impl Source {
    /// Does the write that makes the operand `name`, if it is done in place.
    pub fn prepare(
        call: &Call,
        name: &str,
        packing: Packing,
        attention: &Attention,
        writes: &InPlaceWrites,
        states: &mut States,
    ) -> Result<Self> {
        let value = call.id(name)?;
        let write = writes.get(value);
        let state = write.map_or(value, |write| write.cache);
        if !call.function[state].ty.is_state() {
            return Ok(Self { value, packing, cache: None });
        }
        let layout = CacheLayout::new(call.function.ty(state), packing, attention.key_heads);
        let cache = states.in_layout(&call.function[state].name, layout);
        if let Some(write) = write {
            store(call, write, cache)?;
        }
        Ok(Self { value, packing, cache: Some(state) })
    }

    pub fn heads<'a>(&self, call: &Call<'a>, attention: &Attention, states: &'a States) -> Result<Heads<'a>> {
        let ty = call.function.ty(self.value);
        let storage = match self.cache {
            Some(state) => {
                let name = &call.function[state].name;
                Storage::Cache(states.get(name).ok_or_else(|| invalid!("there is no state `{name}`"))?)
            }
            None => Storage::Rows(call.value(self.value)?.to_f32()),
        };
        Ok(Heads {
            storage,
            packing: self.packing,
            broadcast: Broadcast::new(&ty.shape, 2, &attention.batch),
            rows: attention.keys,
            width: ty.width(),
            head_size: ty.width() / attention.key_heads,
        })
    }
}

enum Storage<'a> {
    Cache(&'a Cache),
    Rows(Cow<'a, [f32]>),
}

/// Keys or values, head by head.
pub struct Heads<'a> {
    storage: Storage<'a>,
    packing: Packing,
    broadcast: Broadcast,
    rows: usize,
    width: usize,
    head_size: usize,
}

impl Heads<'_> {
    pub fn is_cache(&self) -> bool {
        matches!(self.storage, Storage::Cache(_))
    }

    /// One head as it lies, unless that is in a cache.
    pub fn rows(&self, item: usize, head: usize) -> Option<MatrixView<'_>> {
        let Storage::Rows(floats) = &self.storage else { return None };
        let floats = &floats[self.broadcast.index(item) * self.rows * self.width + head * self.head_size..];
        Some(MatrixView { floats, rows: self.rows, columns: self.head_size, stride: self.width })
    }

    /// One head in its [`Packing`], which is work unless it lies in a cache.
    pub fn packed(&self, machine: &Machine, item: usize, head: usize) -> Packed<'_> {
        if let Storage::Cache(cache) = &self.storage {
            return Packed::Stored(cache.head(self.broadcast.index(item), head));
        }
        let matrix = self.rows(item, head).expect("it is not in a cache");
        Packed::Made(match self.packing {
            Packing::Keys => machine.pack_transposed(matrix),
            Packing::Values | Packing::Rows => machine.pack_upright(matrix),
        })
    }
}

pub enum Packed<'a> {
    Stored(&'a [f32]),
    Made(Buffer),
}

impl Deref for Packed<'_> {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match self {
            Self::Stored(floats) => floats,
            Self::Made(buffer) => buffer,
        }
    }
}

/// What is added to the scores, as rows of one number for each key.
pub struct Mask<'a> {
    floats: Cow<'a, [f32]>,
    broadcast: Broadcast,
    keys: usize,
}

impl<'a> Mask<'a> {
    pub fn of(call: &Call<'a>, attention: &Attention) -> Result<Option<Self>> {
        if !call.has("mask") {
            return Ok(None);
        }
        let mask = call.tensor("mask")?;
        let keys = attention.keys;
        let floats = if mask.ty().width() == keys {
            mask.to_f32()
        } else {
            mask.to_f32().iter().flat_map(|&number| std::iter::repeat_n(number, keys)).collect()
        };
        let scores = attention.score_shape();
        Ok(Some(Self {
            floats,
            broadcast: Broadcast::new(mask.shape(), 1, &scores[..scores.len() - 1]),
            keys,
        }))
    }

    /// `row` counts through `[item][head][query]`.
    pub fn row(&self, row: usize) -> &[f32] {
        &self.floats[self.broadcast.index(row) * self.keys..][..self.keys]
    }
}
