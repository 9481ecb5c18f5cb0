//! A request with a completion handler, which makes its evaluation return at once.

use std::sync::{Arc, Mutex};

use anekit_mil::Result;
use anekit_mil::device::Listener;
use block2::RcBlock;
use objc2::rc::Retained;
use objc2::runtime::Bool;
use objc2_foundation::NSError;

use super::classes::RequestObject;
use super::events::Events;
use super::failure::{RUN, explain};
use super::lock;
use super::model::Loaded;
use super::pool::{self, Kept};
use super::surface::Claim;

pub struct Queued {
    object: Kept<RequestObject>,
    shared: Arc<Shared>,
    /// Nothing says that the runtime copies the block, so we keep it too.
    _handler: RcBlock<dyn Fn(Bool, *mut NSError)>,
}

/// What the handler and the submitter both reach.
struct Shared {
    in_flight: Mutex<InFlight>,
    events: Option<Events>,
}

#[derive(Default)]
struct InFlight {
    claims: Vec<Claim>,
    running: Option<(Arc<Loaded>, Arc<dyn Listener>, u64)>,
}

impl Shared {
    /// Ends the evaluation, unless that has happened: a refused request may have had its handler called too.
    fn finish(&self, has_failed: bool) -> Option<(Arc<dyn Listener>, u64)> {
        let mut in_flight = lock(&self.in_flight);
        let (_loaded, listener, ticket) = in_flight.running.take()?;
        in_flight.claims.clear();
        if has_failed && let Some(events) = &self.events {
            events.release_waiters();
        }
        Some((listener, ticket))
    }
}

impl Queued {
    /// Needs a framework that has handlers, and an autorelease pool.
    pub fn new(object: Retained<RequestObject>, events: Option<Events>) -> Self {
        let shared = Arc::new(Shared { in_flight: Mutex::default(), events });
        let for_handler = shared.clone();
        let handler = RcBlock::new(move |succeeded: Bool, error: *mut NSError| {
            // The listener may free the request and this block with it, so nothing of the block is used after.
            let shared = for_handler.clone();
            let outcome = if succeeded.as_bool() {
                Ok(())
            } else {
                // SAFETY: the error is nil or lives until the handler returns.
                pool::call(RUN, || Err(unsafe { explain(RUN, error) }))
            };
            if let Some((listener, ticket)) = shared.finish(outcome.is_err()) {
                listener.finished(ticket, outcome);
            }
        });
        // SAFETY: the method is verified, and all that the block holds may be used on any thread.
        unsafe { object.set_handler(&handler) };
        Self { object: Kept::new(object), shared, _handler: handler }
    }

    pub fn object(&self) -> &RequestObject {
        &self.object
    }

    pub fn has_events(&self) -> bool {
        self.shared.events.is_some()
    }

    pub fn is_in_flight(&self) -> bool {
        lock(&self.shared.in_flight).running.is_some()
    }

    pub fn start(
        &mut self,
        loaded: Arc<Loaded>,
        listener: Arc<dyn Listener>,
        ticket: u64,
        claim: impl FnOnce(&mut Vec<Claim>) -> Result<()>,
    ) -> Result<()> {
        {
            let mut in_flight = lock(&self.shared.in_flight);
            claim(&mut in_flight.claims)?;
            in_flight.running = Some((loaded.clone(), listener, ticket));
        }
        // SAFETY: the surfaces stay claimed until the evaluation ends, and a request in flight is never freed.
        match unsafe { loaded.evaluate(&self.object) } {
            Err(refusal) if self.shared.finish(true).is_some() => Err(refusal),
            _ => Ok(()),
        }
    }
}
