//! Shared events, by which the GPU and the engine wait for each other without the host.

use anekit_mil::{Error, Result};
use objc2::rc::Retained;
use objc2::runtime::AnyObject;
use objc2::{Message, msg_send, sel};
use objc2_foundation::NSArray;

use super::classes::{SharedEvents, SignalEvent, WaitEvent};
use super::failure::missing;
use super::pool::{self, Kept};

pub struct Events {
    event: Kept<AnyObject>,
    wait: u64,
    signal: u64,
}

// SAFETY: shared events exist to be used from several threads.
unsafe impl Send for Events {}
// SAFETY: as above.
unsafe impl Sync for Events {}

impl Events {
    pub fn new(event: &AnyObject, wait: u64, signal: u64) -> Result<Self> {
        if !event.class().responds_to(sel!(eventPort)) {
            return Err(Error::input(
                "this event has no port for the engine, as under Metal's validation layer; turn that off",
            ));
        }
        Ok(Self { event: Kept::new(event.retain()), wait, signal })
    }

    /// Needs a framework that has events, and an autorelease pool.
    pub fn object(&self) -> Result<Retained<SharedEvents>> {
        // SAFETY: the classes are verified, and the event has a port.
        let object = || unsafe {
            let wait = WaitEvent::with(self.wait, &self.event, 0)?;
            let signal = SignalEvent::with(self.signal, 0, 0, &self.event)?;
            SharedEvents::with(&NSArray::from_slice(&[&*signal]), &NSArray::from_slice(&[&*wait]))
        };
        object().ok_or_else(|| missing("shared event"))
    }

    /// Signals from the host after a failure, so that the GPU does not wait for ever.
    pub fn release_waiters(&self) {
        let _ = pool::call("signal a shared event", || {
            // SAFETY: both kinds of shared event have this public method.
            let (): () = unsafe { msg_send![&*self.event, setSignaledValue: self.signal] };
            Ok(())
        });
    }
}
