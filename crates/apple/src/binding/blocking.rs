//! A request without a completion handler, whose evaluation blocks until the outputs are written or time is up.

use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use anekit_mil::{Error, Result};
use objc2::rc::Retained;

use super::classes::RequestObject;
use super::lock;
use super::model::Loaded;
use super::pool::Kept;
use super::surface::Claim;
use super::watchdog::Call;

pub struct Blocking {
    shared: Arc<Shared>,
    call: Call,
    has_succeeded: bool,
}

/// What the caller and the watchdog's helper both reach.
struct Shared {
    object: Kept<RequestObject>,
    /// The helper holds the lock for as long as the engine works.
    in_flight: Mutex<InFlight>,
}

// SAFETY: a request object belongs to no thread, and is only changed under the lock.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

#[derive(Default)]
struct InFlight {
    /// Empty between evaluations, and kept so that an evaluation allocates nothing.
    claims: Vec<Claim>,
    loaded: Option<Arc<Loaded>>,
}

impl InFlight {
    fn clear(&mut self) {
        self.loaded = None;
        self.claims.clear();
    }
}

impl Shared {
    fn evaluate(&self) -> Result<()> {
        let mut in_flight = lock(&self.in_flight);
        // The caller may have given up before this began.
        let Some(loaded) = &in_flight.loaded else { return Ok(()) };
        // SAFETY: the lock gives sole use of the request, and each of its surfaces is claimed.
        let outcome = unsafe { loaded.evaluate(&self.object) };
        in_flight.clear();
        outcome
    }

    /// The lock on what is in flight, unless the engine is at work on it.
    fn lock_if_idle(&self) -> Option<MutexGuard<'_, InFlight>> {
        match self.in_flight.try_lock() {
            Ok(in_flight) => Some(in_flight),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

impl Blocking {
    pub fn new(object: Retained<RequestObject>) -> Self {
        let shared = Arc::new(Shared { object: Kept::new(object), in_flight: Mutex::default() });
        let for_helper = shared.clone();
        Self { shared, call: Arc::new(move || for_helper.evaluate()), has_succeeded: false }
    }

    /// The request object, if its last evaluation succeeded, so that the engine is done with it.
    pub fn finished(&self) -> Option<&RequestObject> {
        self.has_succeeded.then_some(&self.shared.object)
    }

    /// After a timeout, the surfaces stay claimed and the program loaded until the engine does answer.
    pub fn run(
        &mut self,
        loaded: Arc<Loaded>,
        claim: impl FnOnce(&mut Vec<Claim>) -> Result<()>,
    ) -> Result<()> {
        loaded.watchdog.check()?;
        let mut in_flight = self.shared.lock_if_idle().ok_or_else(|| {
            Error::system(
                "the Neural Engine has still not answered this request's last run; wait, or start again",
            )
        })?;
        claim(&mut in_flight.claims)?;
        in_flight.loaded = Some(loaded.clone());
        drop(in_flight);

        let outcome = loaded.watchdog.call(loaded.timeout, self.call.clone());
        self.has_succeeded = outcome.is_ok();
        // A call that never began has not given its claims back.
        if let Some(mut in_flight) = self.shared.lock_if_idle() {
            in_flight.clear();
        }
        outcome
    }
}
