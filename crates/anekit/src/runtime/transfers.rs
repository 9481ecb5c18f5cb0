//! Where each value of one call is, and its moves between the host and the engine's surfaces.

use std::collections::{HashMap, HashSet};

use anekit_compiler::plan::{Binding, View};
use anekit_mil::device::Surface;
use anekit_mil::{Result, Tensor, invalid};

use super::slot::Slot;
use crate::tensor::convert_faithfully;

pub struct Transfers<'a, S> {
    slots: &'a mut [Slot<S>],
    on_host: HashMap<String, Tensor>,
    on_engine: HashMap<String, Vec<usize>>,
    /// The slots that hold this call's values.
    current: HashSet<usize>,
    /// The plan watches for overflow, so that a trainer can skip the step.
    is_training: bool,
    /// The plan is called once for each token, with some inputs that stay the same.
    has_caches: bool,
    pub overflowed: bool,
}

impl<'a, S: Surface> Transfers<'a, S> {
    pub fn new(slots: &'a mut [Slot<S>], inputs: HashMap<String, Tensor>) -> Self {
        let is_training = slots.iter().any(|slot| slot.binding.view == View::Peak);
        let has_caches = slots.iter().any(|slot| matches!(slot.binding.view, View::Cache { .. }));
        Self {
            has_caches,
            slots,
            on_host: inputs,
            on_engine: HashMap::new(),
            current: HashSet::new(),
            is_training,
            overflowed: false,
        }
    }

    pub fn view(&self, slot: usize) -> &View {
        &self.slots[slot].binding.view
    }

    pub fn has(&self, name: &str) -> bool {
        self.on_host.contains_key(name) || self.on_engine.contains_key(name)
    }

    pub fn set(&mut self, name: &str, value: Tensor) {
        self.on_host.insert(name.into(), value);
    }

    /// A value on the host, read from the engine's surfaces the first time that it is needed.
    pub fn get(&mut self, name: &str) -> Result<Tensor> {
        if let Some(mut tiles) = self.on_engine.remove(name) {
            tiles.sort_by_key(|&slot| match self.view(slot) {
                View::Channels { first_channel, .. } => *first_channel,
                _ => 0,
            });
            let parts = tiles.iter().map(|&slot| self.slots[slot].read()).collect::<Result<Vec<_>>>()?;
            let ty = self.slots[tiles[0]].binding.value.ty.clone();
            let value = Tensor::concat(&parts, 1).reshape(ty.shape);
            self.set(name, if ty.dtype.is_float() { value } else { value.cast(ty.dtype) });
        }
        self.on_host.get(name).cloned().ok_or_else(|| invalid!("the plan reads `{name}` before it is made"))
    }

    /// Makes an input slot ready for a dispatch.
    pub fn fill(&mut self, slot: usize) -> Result<()> {
        if !self.current.insert(slot) {
            return Ok(());
        }
        let Binding { view, value, port } = self.slots[slot].binding.clone();
        if let View::Cache { positions } = view {
            return self.get(&positions).and_then(|positions| self.slots[slot].vacate(&positions));
        }
        let value = self.get(&value.name)?;
        if self.has_caches {
            return self.slots[slot].keep(value);
        } else if !self.is_training {
            return self.slots[slot].write(&value);
        }
        // A scaled gradient can outgrow fp16 on the host too.
        let converted = convert_faithfully(&value, port.ty.dtype).unwrap_or_else(|_| {
            self.overflowed = true;
            value.cast(port.ty.dtype)
        });
        self.slots[slot].write(&converted)
    }

    /// Takes note of what a dispatch left in an output slot.
    pub fn collect(&mut self, slot: usize) -> Result<()> {
        self.current.insert(slot);
        let Binding { view, value, .. } = self.slots[slot].binding.clone();
        match view {
            View::Peak => {
                self.overflowed |= self.slots[slot].read()?.to_f32().iter().any(|peak| !peak.is_finite())
            }
            View::CacheUpdate { positions } => {
                let positions = self.get(&positions)?;
                let columns = self.slots[slot].read_lanes(positions.count())?;
                let is_cache = |binding: &Binding| {
                    matches!(binding.view, View::Cache { .. }) && binding.value.name == value.name
                };
                for cache in self.slots.iter_mut().filter(|slot| is_cache(&slot.binding)) {
                    cache.store(&positions, &columns)?;
                }
            }
            _ => self.on_engine.entry(value.name).or_default().push(slot),
        }
        Ok(())
    }
}
