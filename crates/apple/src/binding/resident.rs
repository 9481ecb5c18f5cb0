//! What the two routes to the engine, `in_memory` and `client`, have in common.

use objc2::rc::Retained;
use objc2::runtime::AnyObject;

use super::classes::{ErrorSlot, RequestObject};

/// A program that one route has loaded, and unloads when dropped. Each method needs an autorelease pool.
///
/// It belongs to no thread and may evaluate several requests at once. Loading and unloading change it, but
/// they happen only before it is shared and in `drop`.
pub trait Resident: Send + Sync {
    fn attributes(&self) -> Option<Retained<AnyObject>>;

    /// # Safety
    ///
    /// The framework must tell queue depths.
    unsafe fn queue_depth(&self) -> i8;

    /// # Safety
    ///
    /// Until the outputs are written, nothing else may use the request or its outputs, or write to its inputs.
    unsafe fn evaluate(&self, request: &RequestObject, error: ErrorSlot) -> bool;
}
