//! Internal to `anekit`: nothing here is a stable interface.
//!
//! Reads sound, graph files that other tools wrote, and the files that Apple's compiler makes of them. Any of them
//! may be damaged, so every reader checks sizes and depths before it allocates or recurses.
//! [`output`] is how every other crate writes.

pub mod coreml;
pub mod e5;
pub mod files;
pub mod gguf;
pub mod hwx;
pub mod onnx;
pub mod output;
pub mod sound;
mod view;
