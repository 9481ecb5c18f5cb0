//! Autorelease pools and exception handlers, which Rust threads do not have of their own.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::panic::AssertUnwindSafe;

use anekit_mil::{Error, Result};
use objc2::rc::{Retained, autoreleasepool};
use objc2::{Message, exception};

/// Runs Objective-C calls in a pool. An exception becomes an error that says what we could not do.
pub fn call<T>(action: &str, calls: impl FnOnce() -> Result<T>) -> Result<T> {
    autoreleasepool(|_| {
        exception::catch(AssertUnwindSafe(calls)).unwrap_or_else(|exception| {
            let reason = exception.map_or("no reason given".into(), |exception| exception.to_string());
            let message = format!(
                "cannot {action}: Apple's runtime raised an exception ({reason}); \
                 this version of macOS may have changed its private interface"
            );
            Err(Error::system(message))
        })
    })
}

/// An object that outlives the pool it was made in. Freeing it may autorelease, so that gets a pool too.
pub struct Kept<T: Message>(ManuallyDrop<Retained<T>>);

impl<T: Message> Kept<T> {
    pub fn new(object: Retained<T>) -> Self {
        Self(ManuallyDrop::new(object))
    }
}

impl<T: Message> Deref for Kept<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Message> Drop for Kept<T> {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let object = unsafe { ManuallyDrop::take(&mut self.0) };
        // A destructor has nobody to report to.
        let _ = call("release an object", || {
            drop(object);
            Ok(())
        });
    }
}
