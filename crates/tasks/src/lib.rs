//! Internal to `anekit`: only what that crate exports from here is a stable interface.
//!
//! What people do with a model: run a graph, generate text, embed, rerank, transcribe, train and compile. Each task opens a
//! [`Source`](internal::Source), makes a module of it and calls that through the runtime, so none knows its device.

#![forbid(unsafe_code)]

mod by_name;
mod calibrate;
mod compile;
mod embed;
pub mod engine;
mod graph;
pub mod internal;
mod language;
mod manifest;
mod merge;
mod model;
mod names;
mod options;
mod rerank;
mod source;
mod speech;
mod tensor;
mod train;
mod train_language;

use anekit_runtime::{Device, Error, ErrorKind, PlanSummary, Result};
pub use calibrate::Samples;
pub use compile::{compile, compile_calibrated};
pub use embed::{Embedder, Embedding};
pub use graph::{Graph, Operand, Value};
pub use language::{
    Batch, Draft, Finish, GenerateOptions, Generation, LanguageModel, Logprob, Message, Piece, Prompt,
    Schema, Score, Tool, ToolCall, ToolChoice, read_text,
};
pub use merge::merge;
pub use model::{Model, Outputs};
pub use options::{Options, Weights};
pub use rerank::{Relevance, Reranker};
pub use source::Port;
pub use speech::{Audio, Segment, TranscribeOptions, Transcriber, Transcript, Transcription};
pub use tensor::{DType, Tensor};
pub use train::{Cost, Step, TrainOptions, Trainer};
pub use train_language::{Loss, Progress, TrainingRun, TrainingSummary, train_language_model};
