//! Internal to `anekit`: nothing here is a stable interface.
//!
//! Turns a portable graph into a [`Plan`] for one chip: programs in the forms that others have run on
//! the Neural Engine, and host steps for the rest. It touches no file and no device.

pub mod autodiff;
pub mod calibration;
mod chip;
pub mod compress;
pub mod estimate;
mod features;
mod fp16;
mod lower;
mod options;
pub mod padding;
pub mod passes;
pub mod plan;
mod planner;
pub mod rules;
mod scores;
pub mod training;
mod validate;
pub mod witness;

pub use chip::{Chip, Tier};
pub use lower::{DECODE_LANES, LANES};
pub use options::{PlanOptions, Progress, Veto};
pub use passes::finished;
pub use plan::Plan;
pub use planner::{lower_alone, plan, plan_as_is, written};

/// Differs between any two builds that could make different plans.
pub const FINGERPRINT: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("SOURCE_FINGERPRINT"));
