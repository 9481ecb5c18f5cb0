//! Compiles only while `anekit` has every item that the last release had, at the same type.
//!
//! Nothing here runs. An error in `recorded/api.rs` means that a user's code would break in the same way.

#![allow(dead_code, non_snake_case, clippy::all)]
// A match on a `non_exhaustive` enum ends in `_`, which becomes unreachable if the enum loses the attribute.
#![deny(unreachable_patterns)]

/// The value in a tuple, whose type is settled before the compiler can coerce it to the one that is expected.
macro_rules! exactly {
    ($value:expr) => {{
        let settled = ($value,);
        settled
    }};
}

include!("recorded/api.rs");

/// The record is made on Linux, where the feature adds nothing, so these are kept by hand.
#[cfg(all(feature = "metal", target_os = "macos"))]
mod metal {
    use anekit::Result;
    use anekit::engine::{Pending, Request};
    use objc2::rc::Retained;
    use objc2::runtime::ProtocolObject;
    use objc2_metal::{MTLBuffer, MTLDevice, MTLSharedEvent};

    type Buffer = Retained<ProtocolObject<dyn MTLBuffer>>;
    type Device = ProtocolObject<dyn MTLDevice>;
    type SharedEvent = ProtocolObject<dyn MTLSharedEvent>;

    const _: fn(&Request, &str, &Device) -> Result<Buffer> = Request::metal_buffer;
    const _: fn(Request, &SharedEvent, u64, u64) -> Result<Pending> = Request::submit_between;
}
