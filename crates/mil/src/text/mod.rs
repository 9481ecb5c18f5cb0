//! MIL as text, in both dialects. Printing follows `coremlc`'s layout, so its files come back unchanged.

mod lexer;
mod literal;
mod number;
mod parser;
mod printer;

pub use number::print_float;
pub use parser::parse;
pub use printer::print;

/// The longest text that is parsed, in bytes.
pub const MAX_TEXT_BYTES: usize = 256 << 20;
/// How deeply types, literals and blocks may nest.
pub const MAX_NESTING: usize = 64;

pub fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
}
