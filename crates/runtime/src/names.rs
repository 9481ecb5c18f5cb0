//! The settings that the runtime's messages name.

use anekit_mil::Setting;

pub const AS_IS: Setting = Setting::new("as_is");
pub const CHIP: Setting = Setting::new("chip");
pub const CONTEXT: Setting = Setting::new("context");
pub const DESTINATION: Setting = Setting::new("destination");
pub const DEVICE_ANE: Setting = Setting::with("device", "ane");
pub const DEVICE_CPU: Setting = Setting::with("device", "cpu");
pub const DEVICE_SIM: Setting = Setting::with("device", "sim");
pub const GUARD_OFF: Setting = Setting::with("guard", "off");
pub const LAYERS_PER_PROGRAM: Setting = Setting::new("layers_per_program");
pub const PLACEMENT_ENGINE: Setting = Setting::with("placement", "engine");
pub const SAMPLES: Setting = Setting::new("samples");
pub const THREADS: Setting = Setting::new("threads");
pub const WEIGHTS: Setting = Setting::new("weights");
