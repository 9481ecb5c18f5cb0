//! Internal to `anekit`: nothing here is a stable interface.
//!
//! Runs portable graphs in fp32. Weights keep their stored type and are widened in registers, so
//! decoding streams half the bytes of an fp32 engine. Weights in blocks are multiplied in integers.
//! An op without a kernel runs its plain definition.

mod blocks;
mod buffers;
mod channel_last;
mod editing;
mod executable;
mod fusion;
mod gemm;
mod integers;
mod kernels;
mod memory;
mod optimizer;
mod pointwise;
mod shared_heads;
mod smooth;
mod stages;
mod states;
mod task;
mod threads;
mod view;
mod weights;

pub use executable::{Cpu, Executable, Observation};
pub use gemm::Isa;
pub use memory::{Floats, physical_memory};
pub use optimizer::{AdamW, sum_of_squares};
pub use states::States;
pub use threads::Threads;
