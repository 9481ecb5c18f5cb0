//! Internal to `anekit`: nothing here is a stable interface.
//!
//! Reads what other tools wrote: MIL files, and Hugging Face models with their tokenizers, from a folder
//! or from the hub. Nothing here prints, or knows of devices.

mod checkpoint;
mod decoder;
pub mod files;
pub mod hub;
mod json;
mod text;

pub use decoder::{Adapter, Decoder, Lora, Trainable};
pub use text::{GenerationDefaults, TEXT_FILES, TextStream, Tokenizer, byte_tokenizer_files};
