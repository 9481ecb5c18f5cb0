//! The settings that the tools' messages name.

use anekit_mil::Setting;
pub use anekit_tasks::internal::names::*;

pub const INPUTS: Setting = Setting::new("input");
pub const PACKAGE: Setting = Setting::new("package");
pub const POSITION: Setting = Setting::new("position");
pub const TOLERANCE: Setting = Setting::new("tolerance");
pub const TRACE: Setting = Setting::new("trace");

/// Where a caller finds all that a shortened text leaves out.
pub const JSON: Setting = Setting::new("to_json");
pub const REPORT: Setting = Setting::new("to_html");
