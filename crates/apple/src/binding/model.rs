//! A program on either route. It can be unloaded to make room, and is then loaded again when next used.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anekit_mil::device::Source;
use anekit_mil::{Error, Result};

use super::budget::{self, Evictable, LoadLock, Permit};
use super::classes::RequestObject;
use super::failure::{LOAD, RUN, attempt};
use super::property::Property;
use super::recipe::Recipe;
use super::resident::Resident;
use super::watchdog::Watchdog;
use super::{Framework, client, in_memory, lock, pool};
use crate::{Route, Settings};

/// How many requests of one program Apple's runtime holds in flight, where it does not say.
const USUAL_QUEUE_DEPTH: usize = 127;

static LOADS: Watchdog = Watchdog::new("compile and load the program", "ANEKIT_COMPILE_TIMEOUT");
static UNLOADS: Watchdog = Watchdog::new("unload the program", "ANEKIT_TIMEOUT");

/// Whoever holds one keeps the program from being unloaded.
pub struct Loaded {
    /// Only `drop` takes it.
    resident: Option<Box<dyn Resident>>,
    /// Watches the program's blocking evaluations.
    pub watchdog: Watchdog,
    pub timeout: Duration,
    _permit: Permit,
}

impl Loaded {
    /// Loads the program, and gives its attributes too.
    fn new(recipe: &Arc<Recipe>, load_lock: &LoadLock) -> Result<(Arc<Self>, Property)> {
        let load = || {
            LOADS.check()?;
            let recipe = recipe.clone();
            // A compile first waits out our own back-off, which is no delay of Apple's.
            let timeout = load_lock.limits.compile_timeout.saturating_add(budget::usage().backoff);
            LOADS.call_once(timeout, move || match recipe.route {
                Route::InMemory => in_memory::load(recipe),
                Route::Client => client::load(recipe),
            })
        };
        let (resident, permit) = load_lock.load_with_permit(load)?;
        let loaded = Self {
            resident: Some(resident),
            watchdog: Watchdog::new(RUN, "ANEKIT_TIMEOUT"),
            timeout: load_lock.limits.timeout,
            _permit: permit,
        };
        let attributes = pool::call("read the program's ports", || {
            Ok(loaded
                .resident()
                .attributes()
                .map_or(Property::Other, |attributes| Property::read(&attributes)))
        })?;
        Ok((Arc::new(loaded), attributes))
    }

    fn resident(&self) -> &dyn Resident {
        self.resident.as_deref().expect("only drop takes it")
    }

    /// Blocks until the outputs are written, unless the request has a handler.
    ///
    /// # Safety
    ///
    /// As for [`Resident::evaluate`].
    pub unsafe fn evaluate(&self, request: &RequestObject) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        attempt(RUN, |error| unsafe { self.resident().evaluate(request, error) })
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        let resident = self.resident.take();
        // Behind an unload that hangs, a model's other programs do not each wait as long again.
        let timeout = if UNLOADS.check().is_ok() { self.timeout } else { Duration::ZERO };
        // A destructor has nobody to report to.
        let _ = UNLOADS.call_once(timeout, move || {
            drop(resident);
            Ok(())
        });
    }
}

pub struct Model {
    pub(super) recipe: Arc<Recipe>,
    attributes: Property,
    queue_depth: usize,
    loaded: Mutex<Option<Arc<Loaded>>>,
    last_use: AtomicU64,
}

fn now() -> u64 {
    static USES: AtomicU64 = AtomicU64::new(0);
    USES.fetch_add(1, Relaxed)
}

impl Model {
    pub(super) fn load(
        framework: &'static Framework,
        settings: &Settings,
        route: Route,
        source: &Source,
    ) -> Result<Arc<Self>> {
        let recipe = Arc::new(Recipe::new(framework, settings, route, source));
        let mut load_lock = LoadLock::take()?;
        let (loaded, attributes) = Loaded::new(&recipe, &load_lock)?;
        let reported = if framework.tells_queue_depth {
            // SAFETY: the method is verified, and a pool is in place.
            pool::call(LOAD, || Ok(unsafe { loaded.resident().queue_depth() }))?
        } else {
            0
        };
        let queue_depth =
            usize::try_from(reported).ok().filter(|&depth| depth > 0).unwrap_or(USUAL_QUEUE_DEPTH);
        let model = Arc::new(Self {
            recipe,
            attributes,
            queue_depth,
            loaded: Mutex::new(Some(loaded)),
            last_use: now().into(),
        });
        load_lock.register(model.clone());
        Ok(model)
    }

    pub fn attributes(&self) -> &Property {
        &self.attributes
    }

    pub fn queue_depth(&self) -> usize {
        self.queue_depth
    }

    pub fn hold(&self) -> Result<Arc<Loaded>> {
        self.last_use.store(now(), Relaxed);
        let present = || lock(&self.loaded).clone();
        if let Some(loaded) = present() {
            return Ok(loaded);
        }
        let load_lock = LoadLock::take()?;
        if let Some(loaded) = present() {
            return Ok(loaded);
        }
        let (loaded, attributes) = Loaded::new(&self.recipe, &load_lock)?;
        if !attributes.has_same_ports(&self.attributes) {
            return Err(Error::system(
                "a program came back with other ports after it was unloaded; load the model again",
            ));
        }
        *lock(&self.loaded) = Some(loaded.clone());
        Ok(loaded)
    }
}

impl Evictable for Model {
    fn last_use(&self) -> u64 {
        self.last_use.load(Relaxed)
    }

    fn unload_if_idle(&self) -> bool {
        let idle = lock(&self.loaded).take_if(|loaded| Arc::strong_count(loaded) == 1);
        idle.is_some()
    }
}
