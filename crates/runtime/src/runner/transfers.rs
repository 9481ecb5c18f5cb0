//! Where each value of one call is, and its moves between the host and the engine's surfaces.

use std::sync::Arc;

use anekit_compiler::plan::View;
use anekit_mil::device::Surface;
use anekit_mil::module::Purpose;
use anekit_mil::{Result, Tensor, invalid};

use super::schedule::{Port, Schedule};
use super::slot::Slot;
use super::training::Batch;
use crate::call::rows_of;
use crate::guard::Gauge;
use crate::session::EngineCache;
use crate::{Session, convert_faithfully};

pub struct Transfers<'a, 'b, S> {
    slots: &'a mut [Slot<S>],
    schedule: &'a Schedule,
    batch: &'a mut Batch<'b>,
    purpose: Purpose,
    /// For each value, its content if the host has it.
    on_host: Vec<Option<Tensor>>,
    /// For each value that the host has not read yet, the slots that hold its tiles.
    on_engine: Vec<Vec<usize>>,
    /// For each slot, whether it holds this call's value.
    is_current: Vec<bool>,
    /// How many of the values are the entry's inputs.
    inputs: usize,
    pub overflowed: bool,
    /// If the call is watched, the magnitudes that the programs returned, and those of the values that changed sides.
    pub gauges: Option<Vec<Gauge>>,
}

impl<'a, 'b, S: Surface> Transfers<'a, 'b, S> {
    pub fn new(
        slots: &'a mut [Slot<S>],
        schedule: &'a Schedule,
        inputs: &[Tensor],
        purpose: Purpose,
        is_watched: bool,
        batch: &'a mut Batch<'b>,
    ) -> Self {
        let names = &schedule.values;
        let mut on_host: Vec<_> = inputs.iter().cloned().map(Some).collect();
        on_host.resize(names.len(), None);
        Self {
            is_current: vec![false; slots.len()],
            slots,
            schedule,
            batch,
            purpose,
            on_host,
            on_engine: vec![Vec::new(); names.len()],
            inputs: inputs.len(),
            overflowed: false,
            gauges: is_watched.then(Vec::new),
        }
    }

    pub fn set(&mut self, value: usize, content: Tensor) {
        self.on_host[value] = Some(content);
    }

    /// A value on the host, read from the engine's surfaces the first time that it is needed.
    pub fn get(&mut self, value: usize) -> Result<Tensor> {
        let tiles = std::mem::take(&mut self.on_engine[value]);
        if !tiles.is_empty() {
            let content = self.read(tiles)?;
            self.watch(value, &content);
            self.on_host[value] = Some(content);
        }
        let content = self.on_host[value].clone();
        content.ok_or_else(|| invalid!("the plan reads `{}` before it is made", self.schedule.values[value]))
    }

    /// Some rows of a value of `[1, rows, ...]`. Logits are large, so no more is read from the engine than that.
    pub fn get_rows(&mut self, value: usize, first: usize, count: usize) -> Result<Tensor> {
        let mut tiles = Vec::new();
        for slot in self.on_engine[value].iter().map(|&slot| &self.slots[slot]) {
            if let View::Channels { rows, first_channel } = slot.binding.view
                && matches!(slot.binding.value.ty.shape[..], [1, own, _] if own == rows && first + count <= rows)
            {
                tiles.push((first_channel, slot.read_lanes(first, count)?.transpose()));
            }
        }
        if tiles.is_empty() {
            return rows_of(&self.get(value)?, first, count);
        }
        tiles.sort_by_key(|&(first_channel, _)| first_channel);
        let rows = Tensor::concat(&Vec::from_iter(tiles.into_iter().map(|(_, tile)| tile)), 1);
        self.watch(value, &rows);
        Ok(rows.reshape([1, count, rows.ty().width()]))
    }

    fn watch(&mut self, value: usize, content: &Tensor) {
        if let Some(gauges) = &mut self.gauges {
            gauges.extend(Gauge::of_value(&self.schedule.values[value], content));
        }
    }

    fn read(&self, mut tiles: Vec<usize>) -> Result<Tensor> {
        tiles.sort_by_key(|&slot| match self.slots[slot].binding.view {
            View::Channels { first_channel, .. } => first_channel,
            _ => 0,
        });
        let parts = tiles.iter().map(|&slot| self.slots[slot].read()).collect::<Result<Vec<_>>>()?;
        let ty = &self.slots[tiles[0]].binding.value.ty;
        let content = Tensor::concat(&parts, 1).reshape(ty.shape.clone());
        Ok(if ty.dtype.is_float() { content } else { content.cast(ty.dtype) })
    }

    /// Whether a value is an output, and not one that is still being added up.
    pub fn will_return(&self, value: usize) -> bool {
        self.schedule.output_type(value).is_some() && !(self.batch.leaves_sums && self.schedule.is_sum(value))
    }

    /// Reads an output before it is asked for.
    pub fn read_ahead(&mut self, value: usize) -> Result<()> {
        let dtype = self.schedule.output_type(value).expect("it is an output");
        self.on_host[value] = Some(self.get(value)?.cast(dtype));
        Ok(())
    }

    pub fn must_fill(&self, port: &Port) -> bool {
        let slot = &self.slots[port.slot];
        !self.is_current[port.slot] && slot.binding.view != View::State && !self.batch.finds_ready(slot)
    }

    /// Makes an input ready for a dispatch.
    pub fn fill(&mut self, port: &Port, session: &mut Session<S>) -> Result<()> {
        if !self.must_fill(port) {
            return Ok(());
        }
        self.is_current[port.slot] = true;
        if self.slots[port.slot].binding.view == View::Scales {
            return self.batch.write_scales(&mut self.slots[port.slot]);
        }
        let content = self.get(port.value)?;
        if port.value >= self.inputs && self.slots[port.slot].binding.view != View::Saturated {
            self.watch(port.value, &content);
        }
        let slot = &mut self.slots[port.slot];
        if let View::Cache { .. } = slot.binding.view {
            return cache(session, &slot.binding.value.name)?.vacate(&content);
        }
        match self.purpose {
            Purpose::Graph => slot.write(&content),
            Purpose::Language | Purpose::Speech => slot.keep(content),
            Purpose::Training => {
                // A scaled gradient can outgrow fp16 on the host too.
                let dtype = slot.binding.port.ty.dtype;
                let converted = convert_faithfully(&content, dtype);
                self.overflowed |= converted.is_err();
                slot.write(&converted.unwrap_or_else(|_| content.cast(dtype)))
            }
        }
    }

    /// Takes note of what a dispatch left in an output.
    pub fn collect(&mut self, port: &Port, session: &mut Session<S>) -> Result<()> {
        self.is_current[port.slot] = true;
        match &self.slots[port.slot].binding.view {
            View::Peaks { values } => {
                if let Some(gauges) = &mut self.gauges {
                    let peaks = self.slots[port.slot].read()?;
                    let sizes = peaks.to_f32();
                    gauges.extend(
                        values.iter().zip(&*sizes).map(|(name, size)| Gauge::of_peak(name, size.abs())),
                    );
                }
            }
            View::Peak => {
                let peaks = self.slots[port.slot].read()?;
                self.overflowed |= peaks.to_f32().iter().any(|peak| !peak.is_finite());
            }
            View::Magnitudes => self.batch.read_magnitudes(&self.slots[port.slot])?,
            View::CacheUpdate { .. } => {
                let positions = self.get(port.value)?;
                let slot = &self.slots[port.slot];
                let columns = slot.read_lanes(0, positions.count())?;
                cache(session, &slot.binding.value.name)?.store(&positions, &columns)?;
            }
            View::State => cache(session, &self.slots[port.slot].binding.value.name)?.note_filled(),
            _ => self.on_engine[port.value].push(port.slot),
        }
        Ok(())
    }
}

/// The runner has made each of the plan's caches the session's own.
fn cache<'a, S: Surface>(session: &'a mut Session<S>, name: &str) -> Result<&'a mut EngineCache<S>> {
    let cache = session.engine_cache(name).and_then(Arc::get_mut);
    cache.ok_or_else(|| invalid!("the plan writes the cache `{name}`, which none of its programs reads"))
}
