//! Internal to `anekit`: only what that crate exports from here is a stable interface.
//!
//! The tools that examine a model or a machine, each with its results as text, as JSON and as a page.

#![forbid(unsafe_code)]

mod bench;
mod check;
pub mod doctor;
mod estimate;
mod inspect;
mod names;
mod verify;

use anekit_runtime::{Chip, Device, Guard, HostOp, Placement, PlanSummary, Result};
use anekit_tasks::{Audio, Graph, Options, Tensor, Weights};
pub use bench::{BenchOptions, BenchResult, Benchmark, Suite, bench};
pub use check::{Check, Finding, Severity, check, check_graph};
pub use estimate::{
    Bound, Breakdown, Estimate, EstimateOptions, LayerEstimate, Route, StepEstimate, estimate,
    estimate_graph, estimate_training,
};
pub use inspect::{
    BlobInfo, CheckpointInfo, Content, E5, E5Dispatch, FunctionInfo, Hwx, HwxPort, HwxRegisters, HwxSection,
    HwxSegment, HwxTask, Inspection, ModelInfo, TensorInfo, ValueInfo, inspect, mil_text,
};
pub use verify::{Cause, Divergence, LayerAccuracy, Verification, VerifyOptions, verify, verify_graph};
