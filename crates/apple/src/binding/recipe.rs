//! All that it takes to load a program, and what is to become of its entry in Apple's cache.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anekit_mil::device::Source;
use anekit_mil::{Bytes, Fault, Result};

use super::{Framework, budget};
use crate::{Route, Settings};

/// The size of a weight file that holds no blob.
const BLOB_HEADER: usize = 64;

pub struct Recipe {
    pub framework: &'static Framework,
    pub settings: Settings,
    pub route: Route,
    pub source: Source,
    was_compiled: AtomicBool,
    purges: AtomicBool,
}

impl Recipe {
    pub fn new(framework: &'static Framework, settings: &Settings, route: Route, source: &Source) -> Self {
        Self {
            framework,
            settings: settings.clone(),
            route,
            source: source.clone(),
            was_compiled: false.into(),
            purges: settings.purge.into(),
        }
    }

    pub fn weights(&self) -> Option<&Bytes> {
        let weights = &self.source.weights;
        (weights.len() > BLOB_HEADER).then_some(weights)
    }

    pub fn was_compiled(&self) -> bool {
        self.was_compiled.load(Relaxed)
    }

    pub fn purges(&self) -> bool {
        self.purges.load(Relaxed)
    }

    pub fn purge_on_unload(&self) {
        self.purges.store(true, Relaxed);
    }

    /// Runs a route's steps for a program that Apple's cache lacks. What compiles but does not load is purged,
    /// unless it only lacks room, so that the next try need not compile it again.
    pub fn compile_and_load<T>(
        &self,
        compile: impl FnOnce() -> Result<()>,
        load: impl FnOnce() -> Result<T>,
        purge: impl FnOnce(),
    ) -> Result<T> {
        budget::compile(compile)?;
        self.was_compiled.store(true, Relaxed);
        load().inspect_err(|error| {
            if error.fault() != Some(Fault::Full) {
                purge();
            }
        })
    }
}
