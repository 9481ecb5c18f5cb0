//! Everything that a model remembers from one call to the next.

mod engine_cache;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anekit_mil::{Error, Result, Tensor, TensorType, invalid};
pub use engine_cache::EngineCache;

use crate::any::AnySurface;

/// The states of one conversation or stream, by name. They start as zeros.
///
/// A state lies wherever the op that uses it runs, and in that device's layout, so that no call copies it. A clone is
/// another conversation that goes on from the same point. To go back in one, call with earlier positions again.
#[derive(Clone)]
pub struct Session<S = AnySurface> {
    carried: HashMap<String, Tensor>,
    on_host: anekit_cpu::States,
    names_on_host: HashSet<String>,
    /// Clones share these until one of them writes.
    on_engine: HashMap<String, Arc<EngineCache<S>>>,
}

impl<S> Default for Session<S> {
    fn default() -> Self {
        Self {
            carried: HashMap::new(),
            on_host: anekit_cpu::States::default(),
            names_on_host: HashSet::new(),
            on_engine: HashMap::new(),
        }
    }
}

impl<S> Session<S> {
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

    /// The CPU's caches, for a function that uses those of these names.
    pub(crate) fn host_caches(&mut self, names: &[String]) -> Result<&mut anekit_cpu::States> {
        for name in names {
            if self.on_engine.contains_key(name) {
                return Err(changed_sides(name));
            }
            if !self.names_on_host.contains(name) {
                self.names_on_host.insert(name.clone());
            }
        }
        Ok(&mut self.on_host)
    }

    /// One of the engine's caches, unless it has not been used yet.
    pub(crate) fn engine_cache(&mut self, name: &str) -> Result<Option<&mut Arc<EngineCache<S>>>> {
        if self.names_on_host.contains(name) {
            return Err(changed_sides(name));
        }
        Ok(self.on_engine.get_mut(name))
    }

    pub(crate) fn set_engine_cache(&mut self, name: &str, cache: EngineCache<S>) {
        self.on_engine.insert(name.into(), Arc::new(cache));
    }
}

fn changed_sides(name: &str) -> Error {
    invalid!(
        "the state `{name}` is on the engine for one shape of the inputs and on the host for another; keep to one \
         shape, or reset the model between them"
    )
}
