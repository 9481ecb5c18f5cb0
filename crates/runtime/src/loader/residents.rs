//! The programs that a job has on the engine while a plan for it is being found.
//!
//! Each is pinned, so that a plan which does not fit fails as it loads. When a plan is given up, the programs that
//! the next one shares stay loaded, and the others leave Apple's cache, where each would hold its weights on disk.

use anekit_mil::Result;
use anekit_mil::device::{Engine, PinGuard, Source};

use crate::any::{AnyEngine, Loaded, abandon};

#[derive(Default)]
pub struct Residents(Vec<Resident>);

struct Resident {
    source: Source,
    loaded: Loaded,
    pin: PinGuard,
}

impl Resident {
    fn is(&self, source: &Source) -> bool {
        self.source.text == source.text && self.source.weights.digest() == source.weights.digest()
    }
}

impl Residents {
    /// Abandons and unloads every program that is not among `wanted`.
    pub fn keep_only(&mut self, wanted: &[Source]) {
        let is_unwanted = |resident: &mut Resident| !wanted.iter().any(|source| resident.is(source));
        for resident in self.0.extract_if(.., is_unwanted) {
            abandon(&resident.loaded.0);
        }
    }

    /// Makes `source` the plan's program at `index`, by `load` unless it is here already. Those before it must
    /// be in place.
    pub fn place(
        &mut self,
        index: usize,
        source: &Source,
        engine: &AnyEngine,
        load: impl FnOnce() -> Result<Loaded>,
    ) -> Result<&Loaded> {
        if let Some(later) = self.0[index..].iter().position(|resident| resident.is(source)) {
            self.0.swap(index, index + later);
        } else {
            let loaded = load()?;
            let pin = engine.pin(&loaded.0)?;
            self.0.insert(index, Resident { source: source.clone(), loaded, pin });
        }
        Ok(&self.0[index].loaded)
    }

    pub fn into_parts(self) -> (Vec<Loaded>, Vec<PinGuard>) {
        self.0.into_iter().map(|resident| (resident.loaded, resident.pin)).unzip()
    }
}
