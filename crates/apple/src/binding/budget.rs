//! Keeps a process within Apple's limits: how many programs are loaded, how many were compiled, and how soon
//! after a failure the compiler is asked again.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use anekit_mil::{Error, Fault, Result};

use super::lock;
use crate::{Limits, Usage};

/// Others retry a load that found the engine full after this long.
const RETRY_DELAY: Duration = Duration::from_millis(100);

static MODELS: Mutex<Vec<Weak<dyn Evictable>>> = Mutex::new(Vec::new());
static LAST_FAILURE: Mutex<Option<Instant>> = Mutex::new(None);
static LOADED: AtomicUsize = AtomicUsize::new(0);
static COMPILES: AtomicUsize = AtomicUsize::new(0);
static EVICTIONS: AtomicUsize = AtomicUsize::new(0);

pub fn usage() -> Usage {
    let backoff = Limits::current().map_or(Duration::ZERO, |limits| limits.backoff);
    Usage {
        loaded: LOADED.load(Relaxed),
        compiles: COMPILES.load(Relaxed),
        evictions: EVICTIONS.load(Relaxed),
        backoff: lock(&LAST_FAILURE)
            .map_or(Duration::ZERO, |failure| backoff.saturating_sub(failure.elapsed())),
    }
}

/// A program that can be unloaded to make room for another.
pub trait Evictable: Send + Sync {
    /// Larger for a more recent use.
    fn last_use(&self) -> u64;

    /// Unloads it unless it is running, pinned or unloaded already, and says whether it did.
    fn unload_if_idle(&self) -> bool;
}

/// Counts one loaded program, until dropped.
pub struct Permit(());

impl Drop for Permit {
    fn drop(&mut self) {
        LOADED.fetch_sub(1, Relaxed);
    }
}

/// The right to compile and load. One thread has it at a time, as compiles at once are reported to fail.
pub struct LoadLock {
    models: MutexGuard<'static, Vec<Weak<dyn Evictable>>>,
    pub limits: Limits,
}

impl LoadLock {
    pub fn take() -> Result<Self> {
        Ok(Self { limits: Limits::current()?, models: lock(&MODELS) })
    }

    pub fn register(&mut self, model: Arc<dyn Evictable>) {
        self.models.retain(|model| model.strong_count() > 0);
        self.models.push(Arc::downgrade(&model));
    }

    /// Runs `load` with room made for it, and makes more if the engine is full all the same.
    pub fn load_with_permit<T>(&self, load: impl Fn() -> Result<T>) -> Result<(T, Permit)> {
        while LOADED.load(Relaxed) >= self.limits.loaded {
            if !self.evict() {
                let message = format!(
                    "all {} programs that may be loaded are running or pinned; close a model, or raise \
                     ANEKIT_MAX_LOADED",
                    self.limits.loaded
                );
                return Err(Error::system(message).with_fault(Some(Fault::Full)));
            }
        }
        let mut has_waited = false;
        let mut has_crashed = false;
        loop {
            let error = match load() {
                Ok(loaded) => {
                    LOADED.fetch_add(1, Relaxed);
                    return Ok((loaded, Permit(())));
                }
                Err(error) => error,
            };
            match error.fault() {
                Some(Fault::Full) if self.evict() => {}
                Some(Fault::Full) if !has_waited => {
                    has_waited = true;
                    std::thread::sleep(RETRY_DELAY);
                }
                // The compiler serves the whole Mac, so the job that crashed it may not have been ours.
                Some(Fault::Crashed) if !has_crashed => has_crashed = true,
                _ => return Err(error),
            }
        }
    }

    /// Unloads the program that has been idle longest and is not pinned. It is loaded again when next used.
    fn evict(&self) -> bool {
        let mut models: Vec<_> = self.models.iter().filter_map(Weak::upgrade).collect();
        models.sort_by_cached_key(|model| model.last_use());
        let has_evicted = models.iter().any(|model| model.unload_if_idle());
        if has_evicted {
            EVICTIONS.fetch_add(1, Relaxed);
        }
        has_evicted
    }
}

/// Runs `compile` if the budget allows, once the compiler has had time to recover. The caller must hold the [`LoadLock`].
pub fn compile(compile: impl FnOnce() -> Result<()>) -> Result<()> {
    let Usage { compiles, backoff, .. } = usage();
    let budget = Limits::current()?.compiles;
    if compiles >= budget {
        return Err(Error::system(format!(
            "this process has spent its budget of {budget} compiles, and Apple's compiler is reported to fail \
             after about 119; start it again, or raise ANEKIT_MAX_COMPILES"
        )));
    }
    std::thread::sleep(backoff);
    COMPILES.fetch_add(1, Relaxed);
    compile().inspect_err(|error| {
        if matches!(error.fault(), Some(Fault::Rejected | Fault::Crashed)) {
            *lock(&LAST_FAILURE) = Some(Instant::now());
        }
    })
}
