//! The binding against the stand-in framework. `scripts/check-standin` runs it.
#![cfg(ane_standin)]

mod common;
mod engine;
mod faults;
mod gpu;
mod memory;
mod process;
mod queue;
mod strictness;
mod timeouts;
