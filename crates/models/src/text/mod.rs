//! Between text and tokens: the tokenizer, the chat template and a model's sampling defaults.

mod byte_tokenizer;
mod chat;
mod encode;
mod generation;
mod literal;
mod pieces;
mod setup;
mod stream;
mod token_bytes;
mod tokenizer;
mod tokenizer_config;

use std::path::Path;

use anekit_mil::Result;
pub use byte_tokenizer::byte_tokenizer_files;
pub(crate) use byte_tokenizer::byte_tokenizer_with;
pub use chat::{Call, CallSyntax, Chat, Thoughts, thinking_in, thinking_variables};
pub use encode::Truncation;
pub use generation::GenerationDefaults;
pub(crate) use generation::is_generation_key;
pub use stream::TextStream;
pub use tokenizer::Tokenizer;

use crate::checkpoint::CONFIG_FILE;
use crate::{files, gguf};

pub const TOKENIZER_FILE: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG_FILE: &str = "tokenizer_config.json";
const SPECIAL_TOKENS_FILE: &str = "special_tokens_map.json";
const CHAT_TEMPLATE_FILE: &str = "chat_template.jinja";
pub(crate) const GENERATION_FILE: &str = "generation_config.json";

/// Every file that [`Tokenizer`] and [`GenerationDefaults`] read. Only `tokenizer.json` must exist.
pub const TEXT_FILES: &[&str] = &[
    CONFIG_FILE,
    TOKENIZER_FILE,
    TOKENIZER_CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    CHAT_TEMPLATE_FILE,
    GENERATION_FILE,
];

/// Those of [`TEXT_FILES`] that a folder has, or that a GGUF file stands for, with their contents.
pub fn text_files(model: &Path) -> Result<Vec<(&'static str, Vec<u8>)>> {
    if gguf::recognises(model) {
        return gguf::Model::open(model)?.text_files();
    }
    let present = TEXT_FILES.iter().filter(|name| model.join(name).is_file());
    present.map(|&name| Ok((name, files::map(&model.join(name))?.to_vec()))).collect()
}

/// A library's message, which may quote the user's file, on one line.
fn one_line(message: impl ToString) -> String {
    message.to_string().split_whitespace().collect::<Vec<_>>().join(" ")
}
