//! Writes a [`Structure`] as a grammar, in llguidance's dialect of Lark.
//!
//! Its lexer takes the longest match and never goes back. A `lazy` rule ends at its first match, which is how free
//! text is left at a marker.

use anekit_models::{CallSyntax, Thoughts, Tokenizer};
use serde_json::Value;

use super::{Schema, Structure, Thinking, Tool};

/// A model that was not trained to call tools may go on calling for as long as it is let.
const MAX_CALLS: usize = 32;

const LEXEMES: &str = r"
ANY: /(?s:.*)/
BLANK: /\s*/
SPACE: /[ \n]{1,4}/
";

/// A literal, which is nothing at all if it is empty.
fn quoted(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}

fn json(schema: &Schema) -> String {
    format!("%json {}", schema.for_grammar())
}

impl Structure<'_> {
    pub(super) fn grammar(&self, tokenizer: &Tokenizer) -> String {
        let thoughts = self.thoughts.unwrap_or(&Thoughts::USUAL);
        let mut rules = match self.syntax {
            Some(syntax) if self.allows_prose() => self.prose_or_calls(thoughts, syntax),
            _ => self.json_or_calls(thoughts),
        };
        if let Some(syntax) = self.syntax {
            rules.push(format!("calls: {}", self.calls(syntax, tokenizer)));
            let calls: Vec<_> = self.offer.callable().iter().map(|tool| call(tool, syntax)).collect();
            rules.push(format!("call: {}", calls.join("\n    | ")));
        }
        rules.join("\n") + LEXEMES
    }

    fn prose_or_calls(&self, thoughts: &Thoughts, syntax: &CallSyntax) -> Vec<String> {
        let (open, close) = (quoted(thoughts.open), quoted(thoughts.close));
        let mut rules = if self.thinking == Thinking::Begun {
            vec!["start: thought answer?".into(), format!("thought[lazy]: ANY {close}")]
        } else {
            vec!["start: thought? answer?".into(), format!("thought[lazy]: BLANK {open} ANY {close}")]
        };
        if syntax.is_bare() {
            rules.push("answer: PROSE | SPACE? calls".into());
            rules.push(format!("PROSE: /(?s:.+)/ & ~(BLANK ({open} | \"{{\") ANY)"));
        } else {
            rules.push("answer: PROSE | opening calls".into());
            rules.push(format!("opening[lazy]: PROSE? {}", quoted(syntax.open)));
            // A marker within the thoughts opens no call.
            rules.push(format!("PROSE: /(?s:.+)/ & ~(BLANK {open} ANY)"));
        }
        rules
    }

    fn json_or_calls(&self, thoughts: &Thoughts) -> Vec<String> {
        let (open, close) = (quoted(thoughts.open), quoted(thoughts.close));
        // SentencePiece begins any text with a space.
        let mut rules = match self.thinking {
            Thinking::Begun => {
                vec!["start: thought SPACE? answer".into(), format!("thought[lazy]: ANY {close}")]
            }
            Thinking::Invited => {
                vec![
                    r#"start: " "? (thought SPACE?)? answer"#.into(),
                    format!("thought[lazy]: {open} ANY {close}"),
                ]
            }
            Thinking::Unasked => vec![r#"start: " "? answer"#.into()],
        };
        let mut answers = Vec::new();
        if let Some(syntax) = self.syntax {
            answers.push(format!("{} calls", quoted(syntax.open)));
        }
        if let Some(schema) = self.schema
            && !self.offer.needs_call()
        {
            answers.push(json(schema));
        }
        rules.push(format!("answer: {}", answers.join("\n    | ")));
        rules
    }

    /// All that follows the opening marker.
    fn calls(&self, syntax: &CallSyntax, tokenizer: &Tokenizer) -> String {
        if syntax.is_bare() {
            let announcement = syntax.announcement.and_then(|token| tokenizer.id_of(token));
            return announcement.map_or("call".into(), |id| format!("<[{id}]>? call"));
        }
        // Some of Mistral's models put a space before their list.
        let space = if syntax.before_first == "[" { "\" \"?" } else { "" };
        let more = match syntax.between {
            Some(between) if self.offer.allows_several() => {
                format!("({} call){{0,{}}}", quoted(between), MAX_CALLS - 1)
            }
            _ => String::new(),
        };
        let closing = quoted(&[syntax.after_last, syntax.close].concat());
        format!("{space} {} call {more} {closing}", quoted(syntax.before_first))
    }
}

fn call(tool: &Tool, syntax: &CallSyntax) -> String {
    if syntax.is_bare() {
        // It may have to be told from JSON that is the answer, and for that both need the same lexemes.
        return json(&tool.arguments().after_name(tool.name(), "parameters"));
    }
    let head = quoted(&[syntax.before_name, tool.name(), syntax.before_arguments].concat());
    format!("{head} {} {}", json(&tool.arguments()), quoted(syntax.after_arguments))
}
