//! Runs neural networks directly on the Apple Neural Engine, on a simulator of it, or on the CPU.
//!
//! [`LanguageModel`] generates and scores text, and [`Transcriber`] writes down speech. [`Model`] runs any graph: one from a MIL file, or one
//! built with [`Graph`]. [`compile`] saves any of them for later. [`Options`] chooses the [`Device`].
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

#[doc(inline)]
pub use anekit_runtime::{
    Cache, CacheEntry, Chip, Device, EntrySummary, Error, ErrorKind, Event, Guard, HostOp, OpTime, Placement,
    PlanSummary, Profile, Result, Runtime, Setting,
};
#[doc(inline)]
pub use anekit_tasks::{
    Audio, Batch, Cost, DType, Draft, Embedder, Embedding, Finish, GenerateOptions, Generation, Graph,
    LanguageModel, Logprob, Loss, Message, Model, Operand, Options, Outputs, Piece, Port, Progress, Prompt,
    Relevance, Reranker, Samples, Schema, Score, Segment, Step, Tensor, Tool, ToolCall, ToolChoice,
    TrainOptions, Trainer, TrainingRun, TrainingSummary, TranscribeOptions, Transcriber, Transcript,
    Transcription, Value, Weights, compile, compile_calibrated, engine, merge, read_text,
    train_language_model,
};
#[doc(inline)]
pub use anekit_tools::{
    BenchOptions, BenchResult, Benchmark, BlobInfo, Bound, Breakdown, Cause, Check, CheckpointInfo, Content,
    Divergence, E5, E5Dispatch, Estimate, EstimateOptions, Finding, FunctionInfo, Hwx, HwxPort, HwxRegisters,
    HwxSection, HwxSegment, HwxTask, Inspection, LayerAccuracy, LayerEstimate, ModelInfo, Route, Severity,
    StepEstimate, Suite, TensorInfo, ValueInfo, Verification, VerifyOptions, bench, check, check_graph,
    doctor, estimate, estimate_graph, estimate_training, inspect, mil_text, verify, verify_graph,
};

/// The manual's Rust examples are tested with the rest.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct Manual;
