//! Internal to `anekit`: only what that crate exports from here is a stable interface.
//!
//! A [`Module`](anekit_mil::Module) is made ready for one [`Target`] as an [`Executable`], which any number of
//! [`Session`]s can call. This crate is the only place that tells the CPU from the engine, and everything in it above
//! the [`Engine`](anekit_mil::device::Engine) trait is shared by `ane` and `sim`.

#![forbid(unsafe_code)]

pub mod any;
mod cache;
mod call;
pub mod capacity;
mod choices;
pub mod compare;
mod convert;
mod error;
mod executable;
pub mod first_run;
pub mod folder;
mod guard;
mod host;
mod job;
mod loader;
pub mod names;
mod profile;
mod runner;
pub mod sample;
mod self_check;
mod session;
mod settings;
mod summary;
mod target;

pub use cache::{Cache, CacheEntry, TensorCache};
pub use call::{Outcome, Want};
pub use choices::{Chip, Device, Guard, Placement, Runtime, Wrapper};
pub use convert::convert_faithfully;
pub use error::{Error, ErrorKind, Result, Setting};
pub use executable::{Executable, is_for_engine, pad, plan_entry};
pub use job::Job;
pub use loader::Loader;
pub use profile::{OpTime, Profile};
pub use runner::{HostBytes, Runner};
pub use session::Session;
pub use settings::{Event, Settings};
pub use summary::{EntrySummary, HostOp, PlanSummary, summarise};
pub use target::{Capabilities, Target};
