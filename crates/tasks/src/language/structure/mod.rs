//! Answers that are more than text: thoughts, calls of tools, and JSON that obeys a schema.
//!
//! A [`Structure`] says what an answer may consist of. Two things are made from it, which know nothing of each other.
//! A [`Constraint`] keeps the sampler to it, and a [`Reader`] takes the text apart as it comes.

mod constraint;
mod grammar;
mod limits;
mod reader;
mod schema;
#[cfg(test)]
mod tests;
mod tool;
mod unions;

use anekit_models::{CallSyntax, Thoughts, Tokenizer};
pub use constraint::{Constraint, Vocabulary};
pub use reader::Reader;
pub use schema::Schema;
pub use tool::{Offer, Tool, ToolChoice};

use super::GenerateOptions;

/// Where a prompt leaves the model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Thinking {
    /// The template has opened the thoughts itself.
    Begun,
    /// The model may open them.
    Invited,
    Unasked,
}

pub struct Structure<'a> {
    /// `None` if thoughts are to stay in the text.
    thoughts: Option<&'static Thoughts>,
    thinking: Thinking,
    /// `None` if no tools are offered.
    syntax: Option<&'static CallSyntax>,
    offer: &'a Offer,
    schema: Option<&'a Schema>,
}

impl<'a> Structure<'a> {
    pub fn new(
        offer: &'a Offer,
        thinking: Thinking,
        options: &'a GenerateOptions,
        tokenizer: &Tokenizer,
    ) -> Self {
        let has_tools = !offer.callable().is_empty();
        let schema = options.schema.as_ref();
        let separates = options.separates_reasoning || has_tools || schema.is_some();
        let thoughts = separates.then(|| tokenizer.thoughts().unwrap_or(&Thoughts::USUAL));
        Self { thoughts, thinking, syntax: has_tools.then(|| tokenizer.call_syntax()), offer, schema }
    }

    /// Whether the answer may be prose. If not, calls and JSON come first, after any thoughts.
    fn allows_prose(&self) -> bool {
        self.schema.is_none() && !self.offer.needs_call()
    }

    /// A family's own notation is given up for JSON only where the caller has asked for a guarantee.
    pub fn is_enforced(&self) -> bool {
        let enforces_calls = |syntax: &CallSyntax| syntax.is_native_json() || self.offer.needs_guarantee();
        self.schema.is_some() || self.syntax.is_some_and(enforces_calls)
    }

    /// The special tokens that the reader must be shown, though they are no text.
    pub fn markers(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        // A grammar takes all of a model's markers for text, so a JSON string may hold any of them.
        if self.schema.is_some() || self.syntax.is_some() {
            return all_markers(tokenizer);
        }
        self.thoughts
            .map_or_else(Vec::new, |thoughts| special_ids(&[thoughts.open, thoughts.close], tokenizer))
    }
}

fn all_markers(tokenizer: &Tokenizer) -> Vec<u32> {
    let thoughts = tokenizer.thoughts().unwrap_or(&Thoughts::USUAL);
    let syntax = tokenizer.call_syntax();
    let outer = [thoughts.open, thoughts.close, syntax.open, syntax.close];
    special_ids(&[&outer, syntax.inner_markers].concat(), tokenizer)
}

/// A marker may be more than a token, as Gemma's `<|channel>thought` is.
fn special_ids(markers: &[&str], tokenizer: &Tokenizer) -> Vec<u32> {
    let ids = markers.iter().flat_map(|marker| tokenizer.encode(marker, false).unwrap_or_default());
    ids.filter(|&id| tokenizer.special_spelling(id).is_some()).collect()
}
