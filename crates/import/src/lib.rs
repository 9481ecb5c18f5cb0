//! Internal to `anekit`: nothing here is a stable interface.
//!
//! Reads Hugging Face models with their tokenizers, from a folder or from the hub.
//! Nothing here prints, or knows of devices.

mod checkpoint;
mod decoder;
pub mod encoder;
pub mod hub;
mod json;
mod text;

pub use anekit_formats::files;
pub use decoder::{Adapter, Decoder, Lora, Trainable, number_layers};
pub use text::{GenerationDefaults, TEXT_FILES, TextStream, Tokenizer, byte_tokenizer_files};
