//! Takes an answer apart into thoughts, text and calls, as it comes.
//!
//! Whatever may yet turn out to be a marker is held back, with the blank space before it. So the pieces add up to the
//! same, however the text is cut into tokens.

use anekit_models::{CallSyntax, Thoughts};
use serde_json::Value;

use super::{Structure, Thinking};
use crate::language::{Piece, ToolCall};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Nothing but blank space has come, and thoughts may open.
    Start,
    Thought,
    Text,
    /// What is held begins with a call's marker.
    Call,
}

pub struct Reader {
    thoughts: Option<&'static Thoughts>,
    syntax: Option<&'static CallSyntax>,
    tools: Vec<Value>,
    /// If not, a marker within the text is in a JSON string.
    may_call_within_text: bool,
    /// Markers that are dropped from the text.
    tags: &'static [&'static str],
    state: State,
    held: String,
    /// Blank space here is only layout, as it also is before JSON.
    follows_marker: bool,
    has_text: bool,
    pieces: Vec<Piece>,
}

impl Reader {
    pub fn new(structure: &Structure) -> Self {
        let state = match structure.thoughts {
            Some(_) if structure.thinking == Thinking::Begun => State::Thought,
            Some(_) => State::Start,
            None => State::Text,
        };
        let has_marker = structure.syntax.is_some_and(|syntax| !syntax.is_bare());
        let tags = match structure.thoughts {
            Some(thoughts) if structure.allows_prose() => thoughts.answer_tags,
            _ => &[],
        };
        Self {
            thoughts: structure.thoughts,
            syntax: structure.syntax,
            tools: structure.offer.definitions(),
            may_call_within_text: structure.allows_prose() && has_marker,
            tags,
            state,
            held: String::new(),
            follows_marker: state == State::Thought || !structure.allows_prose(),
            has_text: false,
            pieces: Vec::new(),
        }
    }

    pub fn is_thinking(&self) -> bool {
        self.state == State::Thought
    }

    /// The pieces that `text` completes. After the last text, nothing is held back.
    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<Piece> {
        self.held += text;
        while self.advance(is_last) {}
        std::mem::take(&mut self.pieces)
    }

    /// Reads up to the next marker, and says whether there was one.
    fn advance(&mut self, is_last: bool) -> bool {
        match (self.state, self.thoughts, self.syntax) {
            (State::Start, Some(thoughts), _) => self.read_start(thoughts, is_last),
            (State::Thought, Some(thoughts), _) => self.read_thought(thoughts, is_last),
            (State::Call, _, Some(syntax)) => self.read_call(syntax, is_last),
            _ => self.read_text(is_last),
        }
    }

    fn read_start(&mut self, thoughts: &Thoughts, is_last: bool) -> bool {
        let start = self.held.trim_start();
        if let Some(rest) = start.strip_prefix(thoughts.open) {
            self.pass_marker(self.held.len() - rest.len(), State::Thought);
        } else if thoughts.open.starts_with(start) && !is_last {
            return false;
        } else {
            // They only come after thoughts, so here they are the model's own words.
            self.tags = &[];
            self.state = State::Text;
        }
        true
    }

    fn read_thought(&mut self, thoughts: &Thoughts, is_last: bool) -> bool {
        let Some(at) = self.held.find(thoughts.close) else {
            self.release(self.safe_length(&[thoughts.close], is_last), Piece::Reasoning);
            return false;
        };
        self.release(self.held[..at].trim_end().len(), Piece::Reasoning);
        self.pass_next(thoughts.close);
        true
    }

    fn read_text(&mut self, is_last: bool) -> bool {
        let opening = self.opening();
        let markers: Vec<_> = opening.iter().chain(self.tags).copied().collect();
        let found = markers.iter().filter_map(|&marker| Some((self.held.find(marker)?, marker))).min();
        let Some((at, marker)) = found else {
            self.release(self.safe_length(&markers, is_last), Piece::Text);
            return false;
        };
        self.release(self.held[..at].trim_end().len(), Piece::Text);
        if Some(marker) != opening {
            self.pass_next(marker);
        } else if self.opening().is_some() {
            self.state = State::Call;
        }
        true
    }

    /// The marker that would open a call here.
    fn opening(&self) -> Option<&'static str> {
        let syntax = self.syntax?;
        let marker = if syntax.is_bare() { "{" } else { syntax.open };
        (self.may_call_within_text || !self.has_text).then_some(marker)
    }

    fn read_call(&mut self, syntax: &CallSyntax, is_last: bool) -> bool {
        let body = &self.held.trim_start()[syntax.open.len()..];
        // An argument may spell the closing marker, so each one is tried. A model may also leave it out.
        let mut ends = Vec::new();
        if !syntax.close.is_empty() {
            ends.extend(body.match_indices(syntax.close).map(|(at, _)| (at, at + syntax.close.len())));
        }
        if is_last {
            ends.push((body.len(), body.len()));
        }
        for (end, after) in ends {
            if let Some(calls) = syntax.read(&body[..end], &self.tools) {
                let calls = calls.into_iter().map(|call| ToolCall::with_new_id(call.name, call.arguments));
                self.pieces.extend(calls.map(Piece::ToolCall));
                self.pass_marker(self.held.len() - body.len() + after, State::Text);
                return true;
            }
        }
        // A call that is cut short or malformed is no call, but it is not lost.
        if is_last {
            self.release(self.held.len(), Piece::Text);
        }
        false
    }

    /// How much of what is held can be no start of a marker, nor the blank space before one.
    fn safe_length(&self, markers: &[&str], is_last: bool) -> usize {
        if is_last || markers.is_empty() {
            return self.held.len();
        }
        let mut starts = self.held.char_indices().map(|(at, _)| at);
        let start = starts.find(|&at| markers.iter().any(|marker| marker.starts_with(&self.held[at..])));
        self.held[..start.unwrap_or(self.held.len())].trim_end().len()
    }

    fn pass_next(&mut self, marker: &str) {
        let at = self.held.find(marker).expect("it was found before");
        self.pass_marker(at + marker.len(), State::Text);
    }

    fn pass_marker(&mut self, end: usize, next: State) {
        self.held.drain(..end);
        self.follows_marker = true;
        self.state = next;
    }

    fn release(&mut self, length: usize, piece: fn(String) -> Piece) {
        let released: String = self.held.drain(..length).collect();
        if released.is_empty() || (self.follows_marker && released.trim().is_empty()) {
            return;
        }
        // Text on both sides of a call keeps the space between.
        let text = if self.follows_marker && !self.has_text { released.trim_start() } else { &released };
        self.follows_marker = false;
        self.has_text |= !self.is_thinking();
        self.pieces.push(piece(text.into()));
    }
}
