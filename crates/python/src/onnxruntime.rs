//! The provider for ONNX Runtime is linked into this library, which ONNX Runtime then loads as its plugin.
//!
//! So the wheel holds the code once, and a process that uses both keeps one count of its compiles and loaded programs.

use anekit_onnxruntime::Settings;
use anekit_tasks::internal::ByName;
use pyo3::prelude::*;

use crate::settings::unknown;
use crate::task::raise;

/// Raises now what a session would raise later.
#[pyfunction]
pub fn check_provider_option(name: &str, value: &str) -> PyResult<()> {
    if !Settings::NAMES.contains(&name) {
        return Err(unknown(name, Settings::NAMES));
    }
    Settings::default().set(name, value).map(drop).map_err(raise)
}
