//! `AnekitExecutionProvider`, a plugin for ONNX Runtime.
//!
//! ONNX Runtime loads this library and gets a [factory](factory), which makes a [provider](provider) for each session. That
//! is shown the graph and [claims](claims) parts of it. Each part is turned back into an ONNX graph and loaded as a file
//! would be, so it has the guard, the cache and the buckets of any model. It then runs as one [kernel](kernel).

mod api;
mod claims;
mod factory;
mod graph;
mod interface;
mod kernel;
mod log;
mod partition;
mod provider;
mod remarks;
mod settings;

use std::ffi::{CStr, c_char};

use ort_sys::{OrtApiBase, OrtLogger, OrtStatusPtr};
pub use settings::Settings;

use api::Api;
use factory::Factory;
use interface::OrtEpFactory;

pub const NAME: &CStr = c"AnekitExecutionProvider";

/// Called when the library is registered, under whatever name.
///
/// # Safety
/// The arguments are those of `CreateEpApiFactoriesFn` in `onnxruntime_ep_c_api.h`.
#[unsafe(no_mangle)]
unsafe extern "C" fn CreateEpFactories(
    _registered_name: *const c_char,
    base: &OrtApiBase,
    _logger: *const OrtLogger,
    factories: *mut *mut OrtEpFactory,
    capacity: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    // Version 1.22 passes other arguments after `base`, so none of those is touched before this check.
    let api = match Api::of(base) {
        Ok(api) => api,
        Err(refusal) => return refusal,
    };
    api.status_of(|| {
        anekit_mil::ensure!(capacity > 0, "ONNX Runtime has no room for a factory");
        // SAFETY: ONNX Runtime has made room for `capacity` factories, and for their count.
        unsafe {
            factories.write(Box::into_raw(Box::new(Factory::new(api))).cast());
            count.write(1);
        }
        Ok(())
    })
}

/// ONNX Runtime gives back what [`CreateEpFactories`] made.
#[unsafe(no_mangle)]
extern "C" fn ReleaseEpFactory(_factory: Option<Box<Factory>>) -> OrtStatusPtr {
    OrtStatusPtr::default()
}
