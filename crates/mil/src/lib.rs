//! Internal to `anekit`: nothing here is a stable interface.
//!
//! Apple's Model Intermediate Language (MIL) is our only IR, so an imported model, a portable graph and
//! a program for the Neural Engine all share one builder, verifier, printer and reference evaluator.

pub mod blob;
pub mod block;
mod builder;
mod bytes;
pub mod derived;
pub mod device;
mod dtype;
mod error;
pub mod halves;
mod ir;
mod message;
pub mod module;
pub mod ops;
pub mod reference;
pub mod shape;
mod spool;
pub mod stages;
mod strided;
mod tensor;
pub mod text;
mod types;
mod verify;

pub use block::BlockForm;
pub use builder::{Arg, Builder};
pub use bytes::Bytes;
pub use dtype::{DType, Element};
pub use error::{Context, Defect, Error, ErrorKind, Fault, Place, Result};
pub use half::{bf16, f16};
pub use ir::{BlobRef, Block, Dialect, Function, Literal, Op, Origin, Payload, Program, Value, ValueId};
pub use message::{Message, Setting};
pub use module::Module;
pub use ops::OpKind;
pub use spool::spool;
pub use tensor::Tensor;
pub use types::{TensorType, Type};
pub use verify::{check_types, verify};
