//! Internal to `anekit`: nothing here is a stable interface.
//!
//! Runs programs on the Neural Engine through Apple's private runtime, as `docs/runtime.md` describes.
//! Every platform has the same interface, so callers need no `cfg`: away from macOS,
//! [`NeuralEngine::open`] says why there is no engine.

#[cfg(not(any(target_os = "macos", ane_standin)))]
mod absent;
#[cfg(any(target_os = "macos", ane_standin))]
mod binding;
mod facts;
mod limits;
mod settings;

#[cfg(not(any(target_os = "macos", ane_standin)))]
pub use absent::*;
#[cfg(any(target_os = "macos", ane_standin))]
pub use binding::*;
pub use facts::{Channel, ClassListing, DeviceInfo, Mac, SelectorCheck};
pub use limits::{Limits, Usage};
pub use settings::{Route, Settings};
