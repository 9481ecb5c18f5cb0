//! Everything that a model remembers from one call to the next.

mod engine_cache;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anekit_compiler::plan::Named;
use anekit_mil::device::Surface;
use anekit_mil::module::Caches;
use anekit_mil::{Context, Result, Tensor, TensorType, ensure};
pub use engine_cache::EngineCache;

use crate::any::AnySurface;

/// The states of one conversation or stream, by name. They start as zeros.
///
/// A state lies wherever the op that uses it runs, and in that device's layout, so that no call copies it. If a plan
/// has that op on the other side, the state moves. A clone is another conversation that goes on from the same point. To
/// go back in one, call with earlier positions again.
#[derive(Clone)]
pub struct Session<S = AnySurface> {
    carried: HashMap<String, Tensor>,
    on_host: anekit_cpu::States,
    names_on_host: HashSet<String>,
    /// Clones share these until one of them writes.
    on_engine: HashMap<String, Arc<EngineCache<S>>>,
    /// The caches that no op has used yet on either side.
    unplaced: Caches,
    /// In training on an engine, how large each product has lately been. Their scales follow from this.
    pub recent_magnitudes: Vec<f32>,
}

impl<S> Default for Session<S> {
    fn default() -> Self {
        Self {
            carried: HashMap::new(),
            on_host: anekit_cpu::States::default(),
            names_on_host: HashSet::new(),
            on_engine: HashMap::new(),
            unplaced: Caches::new(),
            recent_magnitudes: Vec::new(),
        }
    }
}

impl<S: Surface> Session<S> {
    /// Sets every state to zeros.
    pub fn reset(&mut self) {
        *self = Self::default();
    }

    /// A carried state. One whose shape follows the inputs' starts again when that changes.
    pub(crate) fn carried(&self, name: &str, ty: &TensorType) -> Tensor {
        match self.carried.get(name) {
            Some(content) if content.ty() == ty => content.clone(),
            _ => Tensor::zeros(ty.clone()),
        }
    }

    pub(crate) fn carry(&mut self, name: &str, content: Tensor) {
        self.carried.insert(name.into(), content);
    }

    /// A session whose caches hold this much already.
    pub fn with_caches(caches: &Caches) -> Self {
        Self { unplaced: caches.clone(), ..Self::default() }
    }

    /// A copy of what the caches hold, wherever they are.
    pub fn caches(&self) -> Result<Caches> {
        let mut caches = self.unplaced.clone();
        for name in &self.names_on_host {
            caches.extend(self.on_host.rows(name).map(|rows| (name.clone(), rows)));
        }
        for (name, cache) in &self.on_engine {
            caches.insert(name.clone(), cache.rows()?);
        }
        Ok(caches)
    }

    /// Gives their contents to some caches that have been [taken](Self::take_cache).
    pub fn put_caches(&mut self, caches: Caches) {
        self.unplaced.extend(caches);
    }

    /// Takes a cache from wherever it is.
    pub fn take_cache(&mut self, name: &str) -> Result<Option<Tensor>> {
        if self.names_on_host.remove(name) {
            let rows = self.on_host.rows(name);
            self.on_host.remove(name);
            return Ok(rows);
        }
        match self.on_engine.remove(name) {
            Some(cache) => cache.rows().map(Some),
            None => Ok(self.unplaced.remove(name)),
        }
    }

    /// The CPU's caches, for a function that uses these.
    pub(crate) fn host_caches(&mut self, caches: &[Named]) -> Result<&mut anekit_cpu::States> {
        for Named { name, ty } in caches {
            if self.names_on_host.contains(name) {
                continue;
            }
            if let Some(rows) = self.take_cache(name)? {
                check_fit(&rows, ty.rows(), ty.width()).at(|| format!("the state `{name}`"))?;
                self.on_host.insert(name, ty, &rows);
            }
            self.names_on_host.insert(name.clone());
        }
        Ok(&mut self.on_host)
    }

    /// One of the caches that are on the engine.
    pub(crate) fn engine_cache(&mut self, name: &str) -> Option<&mut Arc<EngineCache<S>>> {
        self.on_engine.get_mut(name)
    }

    pub(crate) fn set_engine_cache(&mut self, name: &str, cache: EngineCache<S>) {
        self.on_engine.insert(name.into(), Arc::new(cache));
    }
}

fn check_fit(rows: &Tensor, slots: usize, channels: usize) -> Result<()> {
    ensure!(
        rows.ty().width() == channels && rows.shape()[0] <= slots,
        "its shape follows that of the inputs; keep to one shape, or reset the model between them"
    );
    Ok(())
}
