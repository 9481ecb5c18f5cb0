//! Runs neural networks directly on the Apple Neural Engine, on a simulator of it, or on the CPU.
//!
//! [`LanguageModel`] generates and scores text. [`Model`] runs any graph: one from a MIL file, or one
//! built with [`Graph`]. [`compile`] saves either for later. [`Options`] chooses the [`Device`].
//!
//! ```
//! use anekit::{DType, Device, Graph, Model, Options, Tensor};
//!
//! let mut graph = Graph::new();
//! let x = graph.input("x", DType::Fp32, &[1, 2])?;
//! let weight = graph.constant(&Tensor::from_f32(&[1, 2], vec![3.0, 4.0])?);
//! let y = graph.linear(x, weight, None)?;
//! graph.output("y", y)?;
//!
//! let mut model = Model::from_graph(&graph, &Options::new().device(Device::Sim))?;
//! let outputs = model.run(&[("x", Tensor::from_f32(&[1, 2], vec![1.0, 2.0])?)])?;
//! assert_eq!(outputs["y"].to_f32(), [11.0]);
//! # Ok::<(), anekit::Error>(())
//! ```

#![warn(missing_docs)]
#![forbid(unsafe_code)]

mod bench;
mod cache;
mod calibrate;
mod check;
mod compile;
mod compression;
pub mod doctor;
mod embed;
pub mod engine;
mod error;
mod estimate;
mod folder;
mod graph;
mod inspect;
mod job;
mod language;
mod model;
mod options;
mod profile;
mod report;
mod runtime;
mod source;
mod tensor;
mod train;
mod train_language;
mod verify;

pub use cache::{Cache, CacheEntry};
pub use calibrate::Samples;
pub use check::{Check, Finding, Severity, check, check_graph};
pub use compile::{EntrySummary, HostOp, PlanSummary, compile, compile_calibrated};

pub use estimate::{
    Bound, Breakdown, Estimate, EstimateOptions, LayerEstimate, Route, StepEstimate, estimate,
    estimate_graph, estimate_training,
};
pub use inspect::{
    BlobInfo, Content, E5, E5Dispatch, FunctionInfo, Hwx, HwxPort, HwxRegisters, HwxSection, HwxSegment,
    HwxTask, Inspection, ModelInfo, ValueInfo, inspect, mil_text,
};
pub use verify::{Cause, Divergence, LayerAccuracy, Verification, VerifyOptions, verify, verify_graph};

pub use bench::{BenchOptions, BenchResult, Benchmark, Suite, bench};
pub use embed::{Embedder, Embedding};
pub use error::{Error, ErrorKind, Result, Setting};
pub use graph::{Graph, Operand, Value};
pub use language::{Finish, GenerateOptions, Generation, LanguageModel, Message, Prompt, Score, read_text};
pub use model::{Model, Outputs};
pub use options::{Chip, Device, Event, Options, Placement, Runtime, Weights};
pub use profile::{OpTime, Profile};
pub use source::Port;
pub use tensor::{DType, Tensor};
pub use train::{Cost, Step, TrainOptions, Trainer};
pub use train_language::{Progress, TrainingRun, TrainingSummary, train_language_model};

/// The manual's Rust examples are tested with the rest.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct Manual;
