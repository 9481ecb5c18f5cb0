//! Tokens, a cursor over them, and errors that point into the text.

use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use logos::Logos;

use super::MAX_NESTING;
use crate::{Defect, Error, Message, Origin, Place, Result};

#[derive(Logos, Clone, Copy, Debug, PartialEq)]
#[logos(skip r"[ \t\r\n\u{feff}]+")]
#[logos(skip(r"//[^\n]*", allow_greedy = true))]
pub enum Kind {
    /// No word is reserved: `input`, `offset` and `inf` all occur as names.
    #[regex("[A-Za-z_][A-Za-z0-9_]*")]
    Word,
    #[regex(r"[-+]?\.?[0-9]([0-9A-Za-z.]|[eEpP][-+])*|[-+](inf|nan)")]
    Number,
    #[regex(r#""([^"\\\n]|\\[^\n])*""#)]
    Text,
    #[regex(r"->|[()\[\]{}<>,;=?]")]
    Symbol,
    Invalid,
    End,
}

#[derive(Clone, Debug)]
pub struct Token<'a> {
    pub kind: Kind,
    pub text: &'a str,
    pub span: Range<usize>,
}

pub struct Cursor<'a> {
    lexer: logos::Lexer<'a, Kind>,
    pub current: Token<'a>,
    pub following: Token<'a>,
    depth: usize,
    line: usize,
    line_counted_to: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(source: &'a str) -> Self {
        let mut lexer = Kind::lexer(source);
        let current = Self::lex(&mut lexer);
        let following = Self::lex(&mut lexer);
        Self { lexer, current, following, depth: 0, line: 1, line_counted_to: 0 }
    }

    fn lex(lexer: &mut logos::Lexer<'a, Kind>) -> Token<'a> {
        let end = lexer.source().len();
        match lexer.next() {
            Some(kind) => {
                Token { kind: kind.unwrap_or(Kind::Invalid), text: lexer.slice(), span: lexer.span() }
            }
            None => Token { kind: Kind::End, text: "", span: end..end },
        }
    }

    pub fn advance(&mut self) -> Token<'a> {
        let next = std::mem::replace(&mut self.following, Self::lex(&mut self.lexer));
        std::mem::replace(&mut self.current, next)
    }

    pub fn at(&self, text: &str) -> bool {
        self.current.text == text
    }

    pub fn eat(&mut self, text: &str) -> bool {
        let found = self.at(text);
        if found {
            self.advance();
        }
        found
    }

    pub fn expect(&mut self, text: &str) -> Result<()> {
        if self.eat(text) { Ok(()) } else { Err(self.expected(&format!("`{text}`"))) }
    }

    pub fn take(&mut self, kind: Kind, what: &str) -> Result<Token<'a>> {
        if self.current.kind == kind { Ok(self.advance()) } else { Err(self.expected(what)) }
    }

    /// The line of the current token.
    pub fn line(&mut self) -> usize {
        let passed = &self.lexer.source().as_bytes()[self.line_counted_to..self.current.span.start];
        self.line += passed.iter().filter(|&&byte| byte == b'\n').count();
        self.line_counted_to = self.current.span.start;
        self.line
    }

    /// Opens a bracket, refusing nesting that could overflow the stack.
    pub fn open(&mut self, bracket: &str) -> Result<()> {
        self.depth += 1;
        if self.depth > MAX_NESTING {
            return Err(self.error(&self.current, format!("brackets nest more than {MAX_NESTING} deep")));
        }
        self.expect(bracket)
    }

    pub fn close(&mut self, bracket: &str) -> Result<()> {
        self.depth -= 1;
        self.expect(bracket)
    }

    /// A comma-separated list between two brackets.
    pub fn list<T>(
        &mut self,
        [open, close]: [&str; 2],
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.open(open)?;
        let mut items = Vec::new();
        while !self.at(close) {
            items.push(item(self)?);
            if !self.eat(",") && !self.at(close) {
                return Err(self.expected(&format!("`,` or `{close}`")));
            }
        }
        self.close(close)?;
        Ok(items)
    }

    pub fn expected(&self, what: &str) -> Error {
        let found = match self.current.kind {
            Kind::End => "the end of the text".to_string(),
            _ => format!("`{}`", self.current.text.chars().take(40).collect::<String>().escape_debug()),
        };
        self.error(&self.current, format!("expected {what}, found {found}"))
    }

    /// As [`error`](Self::error), for a defect that a hardware rule speaks of.
    pub fn defect(&self, token: &Token, defect: Defect, message: impl std::fmt::Display) -> Error {
        let error = self.error(token, message).with_defect(defect);
        match error.place().cloned() {
            Some(place) if defect == Defect::UndefinedOutput => {
                error.with_place(Place { value: Some(token.text.into()), ..place })
            }
            _ => error,
        }
    }

    /// A message followed by the offending part of the line.
    pub fn error(&self, token: &Token, message: impl std::fmt::Display) -> Error {
        const REACH: usize = 60;
        let source = self.lexer.source();
        let at = source.floor_char_boundary(token.span.start);
        let line_start = source[..at].rfind('\n').map_or(0, |newline| newline + 1);
        let line_end = source[at..].find(['\r', '\n']).map_or(source.len(), |newline| at + newline);
        let start = source.ceil_char_boundary(line_start.max(at.saturating_sub(REACH)));
        let end = source.floor_char_boundary(line_end.min(at + REACH));
        let line = source[..at].matches('\n').count() + 1;
        let marked = at - start..source.floor_char_boundary(token.span.end.min(end)) - start;
        let snippet = Snippet::source(&source[start..end])
            .line_start(line)
            .annotation(AnnotationKind::Primary.span(marked));
        let title = format!("line {line}: {message}");
        let text = Renderer::plain().render(&[Level::ERROR.no_name().primary_title(title).element(snippet)]);
        let origin = Origin { line: Some(line), ..Origin::default() };
        Error::input(text).with_place(Place { origin, complaint: Message::of(message), ..Place::default() })
    }
}

/// The content of a quoted string.
pub fn unquote(quoted: &str) -> String {
    let mut letters = quoted[1..quoted.len() - 1].chars();
    let mut text = String::new();
    while let Some(letter) = letters.next() {
        text.push(match (letter == '\\').then(|| letters.next()).flatten() {
            None => letter,
            Some('n') => '\n',
            Some('r') => '\r',
            Some('t') => '\t',
            Some(escaped) => escaped,
        });
    }
    text
}

pub fn quote(text: &str) -> String {
    let escaped = text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n").replace('\r', "\\r");
    format!("\"{escaped}\"")
}
