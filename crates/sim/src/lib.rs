//! Internal to `anekit`: nothing here is a stable interface.
//!
//! Runs the text and weight bytes that Apple's compiler would get, on row-padded surfaces, with the
//! arithmetic that others have measured on the chip. It never sees a portable graph, so a fault in
//! lowering shows here just as it would on a Mac.

mod device;
mod elementwise;
mod fp16;
mod functions;
mod interpreter;
mod late_scales;
mod mac;
mod machine;
mod noise;
mod products;
mod reductions;
mod tables;
mod weights;

pub use device::Simulator;
pub use functions::{SOFTPLUS_LIMIT, is_approximate};
pub use interpreter::SATURATION;
pub use machine::Observer;
