//! Weights in the order that the tile loop reads. Constant ones are packed once and shared.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::{Bytes, DType, Error, Result, Tensor, TensorType};

use crate::gemm::{Machine, PANEL, Palette, Panels, pack_panel};
use crate::integers;
use crate::kernels::images::winograd;
use crate::threads::Threads;

/// How the weights of one output are laid along the depth of a panel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    /// They are `[channel][tap]`, and become `[tap][channel]` to meet a channel-last input.
    Taps(usize),
    Winograd,
    /// They are int8, and lie together this many at a time, for a product in [integers].
    Words(usize),
}

/// What is made of a weight before it is packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Conversion {
    None,
    /// It is decoded to fp32.
    Floats,
    /// So too, and it is a transposed convolution's, whose first two axes change places within each group.
    Transposed,
}

/// A weight whose first axis, once it is converted, is its outputs, in `groups` that are multiplied apart.
#[derive(Clone)]
pub struct Request {
    pub tensor: Tensor,
    pub coding: Option<Coding>,
    pub conversion: Conversion,
    pub groups: usize,
    pub order: Order,
}

/// It names the weight as the model holds it, so that every shape finds the same packed copy.
#[derive(PartialEq, Eq, Hash, Clone)]
struct Key {
    identity: (usize, TensorType),
    /// The scales or the table, if they go into the packed weights.
    decoded_by: Vec<u8>,
    conversion: Conversion,
    groups: usize,
    order: Order,
}

impl Request {
    fn key(&self) -> Key {
        let is_idle = self.conversion == Conversion::Floats && self.tensor.dtype() == DType::Fp32;
        let decoded_by = match &self.coding {
            Some(coding) if self.conversion != Conversion::None => coding.numbers().bytes().to_vec(),
            _ => Vec::new(),
        };
        Key {
            identity: self.tensor.identity(),
            decoded_by,
            conversion: if is_idle { Conversion::None } else { self.conversion },
            groups: self.groups,
            order: self.order,
        }
    }

    /// The request with its conversion done, which is the only kind that can be measured and filled.
    fn converted(&self) -> Self {
        if self.conversion == Conversion::None {
            return self.clone();
        }
        let mut tensor = match self.coding.clone() {
            Some(coding) => Compressed { codes: self.tensor.clone(), coding }.dense(),
            None => self.tensor.cast(DType::Fp32),
        };
        if self.conversion == Conversion::Transposed {
            let inputs = tensor.shape()[0] / self.groups;
            let outputs = tensor.shape()[1];
            let taps = tensor.shape()[2..].iter().product();
            let swapped = tensor.reshape([self.groups, inputs, outputs, taps]).permute(&[0, 2, 1, 3]);
            tensor = swapped.reshape([self.groups * outputs, inputs, taps]);
        }
        Self { tensor, coding: None, conversion: Conversion::None, ..*self }
    }

    fn dtype(&self) -> DType {
        let stored = self.tensor.dtype();
        if stored == DType::Fp64 || self.order == Order::Winograd { DType::Fp32 } else { stored }
    }

    fn source_depth(&self) -> usize {
        self.tensor.count() / self.tensor.shape()[0]
    }

    fn panel_bytes(&self) -> usize {
        let depth = match self.order {
            Order::Taps(_) => self.source_depth(),
            Order::Winograd => self.source_depth() / winograd::TAPS * winograd::POINTS,
            Order::Words(word_depth) => return integers::panel_bytes(self.source_depth(), word_depth),
        };
        self.dtype().bytes(depth * PANEL)
    }

    fn group_outputs(&self) -> usize {
        self.tensor.shape()[0] / self.groups
    }

    fn panels(&self) -> usize {
        self.groups * self.group_outputs().div_ceil(PANEL)
    }

    fn bytes(&self) -> usize {
        self.panels() * self.panel_bytes()
    }

    fn fill(&self, index: usize, panel: &mut [u8]) {
        let outputs = self.group_outputs();
        let depth = self.source_depth();
        let dtype = self.dtype();
        let group = index / outputs.div_ceil(PANEL);
        let first = index % outputs.div_ceil(PANEL) * PANEL;
        let rows = group * outputs + first..group * outputs + outputs.min(first + PANEL);
        if let Order::Words(word_depth) = self.order {
            let weights = &self.tensor.bytes()[rows.start * depth..rows.end * depth];
            return integers::pack_panel(weights, depth, word_depth, panel);
        }
        let pack = |target: &mut [u8]| {
            if dtype == self.tensor.dtype() {
                pack_panel(&self.tensor, depth, rows, target);
            } else {
                let converted = self.tensor.narrow(0, rows.start, rows.len()).cast(dtype);
                pack_panel(&converted, depth, 0..rows.len(), target);
            }
        };
        if self.order == Order::Taps(1) {
            return pack(panel);
        }
        let step = dtype.bytes(PANEL);
        let mut as_stored = vec![0f32; depth * step / 4];
        pack(bytemuck::cast_slice_mut(&mut as_stored));
        let Order::Taps(taps) = self.order else {
            return winograd::transform_weights(&as_stored, bytemuck::cast_slice_mut(panel));
        };
        for (index, source) in bytemuck::cast_slice::<f32, u8>(&as_stored).chunks(step).enumerate() {
            panel[(index % taps * (depth / taps) + index / taps) * step..][..step].copy_from_slice(source);
        }
    }

    fn matrix(&self, packed: Arc<Packed>) -> Matrix {
        let mut scales = None;
        let mut palette = Palette::UNUSED;
        let is_coded = self.coding.is_some();
        if self.conversion != Conversion::None {
            return Matrix { dtype: DType::Fp32, groups: self.groups, is_coded, packed, palette, scales };
        }
        match &self.coding {
            Some(Coding::Scales(factors)) => scales = Some(factors.to_f32().into_owned()),
            Some(Coding::Table(table)) => {
                let numbers = table.to_f32();
                palette = Palette::new(std::array::from_fn(|code| numbers[code]));
            }
            None => {}
        }
        Matrix { dtype: self.dtype(), groups: self.groups, is_coded, packed, palette, scales }
    }

    /// Packs a weight for one use.
    pub fn pack_now(&self, machine: &Machine) -> Matrix {
        let source = self.converted();
        let mut floats = machine.buffers.take(source.bytes() / 4);
        let size = source.panel_bytes();
        let bytes = bytemuck::cast_slice_mut(&mut floats);
        machine.threads.for_chunks(bytes, size, |start, panel| source.fill(start / size, panel));
        self.matrix(Arc::new(Packed { bytes: Bytes::new(floats), _source: self.tensor.clone() }))
    }
}

struct Packed {
    bytes: Bytes,
    /// Keeps the address by which the weight is known from being reused.
    _source: Tensor,
}

pub struct Matrix {
    dtype: DType,
    groups: usize,
    /// Whether the model holds the weight as codes.
    pub is_coded: bool,
    packed: Arc<Packed>,
    palette: Palette,
    /// For int8, the factor that each output's sum still needs.
    pub scales: Option<Vec<f32>>,
}

impl Matrix {
    /// The panels of a group, of a weight that was asked for as floats.
    pub fn group_floats(&self, group: usize) -> &[f32] {
        assert_eq!(self.dtype, DType::Fp32);
        bytemuck::cast_slice(self.panels(group).bytes)
    }

    pub fn panels(&self, group: usize) -> Panels<'_> {
        let size = self.packed.bytes.len() / self.groups;
        Panels {
            dtype: self.dtype,
            bytes: &self.packed.bytes[group * size..][..size],
            palette: &self.palette,
        }
    }
}

#[derive(Default)]
pub struct Weights(HashMap<Key, Arc<Packed>>);

impl Weights {
    /// The packed form of each request. Weights that nothing uses any more are forgotten.
    ///
    /// New ones go into one mapping, in order of use, so that huge pages back them and a prefetch that
    /// runs off the end of one fetches the next.
    pub fn pack(&mut self, requests: &[&Request], threads: &Threads) -> Result<Vec<Matrix>> {
        let keys: Vec<_> = requests.iter().map(|request| request.key()).collect();
        let mut wanted = HashSet::new();
        let mut new: Vec<_> = keys.iter().zip(requests).collect();
        new.retain(|(key, _)| wanted.insert(*key) && !self.0.contains_key(key));
        if !new.is_empty() {
            self.0.retain(|key, packed| Arc::strong_count(packed) > 1 || wanted.contains(key));
            let sources: Vec<_> = new.iter().map(|(_, request)| request.converted()).collect();
            for ((key, request), bytes) in new.into_iter().zip(pack_together(&sources, threads)?) {
                self.0.insert(key.clone(), Arc::new(Packed { bytes, _source: request.tensor.clone() }));
            }
        }
        Ok(requests.iter().zip(&keys).map(|(request, key)| request.matrix(self.0[key].clone())).collect())
    }
}

fn pack_together(requests: &[Request], threads: &Threads) -> Result<Vec<Bytes>> {
    let mut starts = Vec::new();
    let mut total = 0;
    for request in requests {
        starts.push(total);
        total += request.bytes().next_multiple_of(64);
    }
    let mut arena = memmap2::MmapMut::map_anon(total)
        .map_err(|error| Error::system(format!("cannot get {} MB for the weights: {error}", total >> 20)))?;
    // Only advice: without huge pages everything still works.
    #[cfg(target_os = "linux")]
    let _ = arena.advise(memmap2::Advice::HugePage);
    for (request, &start) in requests.iter().zip(&starts) {
        let size = request.panel_bytes();
        threads.for_chunks(&mut arena[start..start + request.bytes()], size, |at, panel| {
            request.fill(at / size, panel)
        });
        // Else a mapped weight would be in memory twice.
        request.tensor.bytes().release();
    }
    let arena = Bytes::new(arena);
    let window = |(request, start): (&Request, usize)| {
        arena.window(start, request.bytes()).expect("the arena holds them all")
    };
    Ok(requests.iter().zip(starts).map(window).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_converted_weight_is_packed_once_for_each_coding() -> Result<()> {
        let codes = Tensor::new([2, 3, 4], vec![1i8; 24]);
        let threads = Threads::new(1);
        let mut weights = Weights::default();
        let mut pack = |scale: f32| {
            let request = Request {
                tensor: codes.clone(),
                coding: Some(Coding::Scales(Tensor::new([2], vec![scale; 2]))),
                conversion: Conversion::Transposed,
                groups: 1,
                order: Order::Taps(4),
            };
            weights.pack(&[&request], &threads).map(|mut matrices| matrices.remove(0))
        };
        let first = pack(0.5)?;
        assert!(Arc::ptr_eq(&first.packed, &pack(0.5)?.packed));
        assert_eq!(pack(2.0)?.group_floats(0)[0], 2.0);
        Ok(())
    }
}
