//! Internal to `anekit`: nothing here is a stable interface.
//!
//! Reads Hugging Face models with their tokenizers, from a folder or from the hub.
//! Nothing here prints, or knows of devices.

mod checkpoint;
mod decoder;
pub mod encoder;
pub mod gguf;
pub mod hub;
mod json;
mod layers;
mod listing;
pub mod mlx;
mod peft;
pub mod speech;
mod text;
mod wanted;

pub use anekit_formats::files;
pub use checkpoint::has_weights;
pub use decoder::{Adapter, Decoder, Trainable, number_layers};
pub use layers::lora::{Lora, LoraConfig};
pub use listing::Listing;
pub use peft::write_merged;
pub use text::{
    Call, CallSyntax, Chat, GenerationDefaults, TEXT_FILES, TOKENIZER_FILE, TextStream, Thoughts, Tokenizer,
    Truncation, byte_tokenizer_files, text_files, thinking_in, thinking_variables,
};
pub use wanted::Wanted;
