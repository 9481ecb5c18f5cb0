//! The one error type of the internal crates: a message, and as fields whatever a caller may want to know of it.
//!
//! Nothing reads an error's text. A tool that needs the rule, the line or the op asks for it.

use std::fmt;

use crate::{Function, Message, Op, OpKind, Origin, message};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The caller's arguments or files are at fault.
    Input,
    /// The device, the network or the operating system failed.
    System,
}

/// A failure of the engine that a caller can do something about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Apple's compiler refused the program. Only this says anything against the program's ops.
    Rejected,
    /// Apple's compiler crashed, perhaps on another process's job.
    Crashed,
    /// The program compiled, but the driver refused it though there was room; a smaller one may pass.
    Unloadable,
    /// A program of several functions was refused, which each may not be alone.
    SeveralFunctions,
    /// macOS refused the staged files; the other route may work.
    BadBundle,
    /// Too many or too large programs are loaded, in any process.
    Full,
    /// The program ran, and its numbers were wrong.
    WrongResult,
}

/// A way in which MIL text or a weight file is malformed, where the engine's compiler is known to refuse it too.
/// The compiler's rule table says which rule each one breaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Defect {
    PixelBuffer,
    NegativeDimension,
    UndefinedOutput,
    UntypedLiteral,
    /// No blob's record starts at the offset that the program gives.
    BlobOffset,
    /// A blob's record does not describe its data.
    BlobHeader,
}

/// Where in a program an error arose.
#[derive(Clone, Debug, Default)]
pub struct Place {
    pub origin: Origin,
    pub op: Option<OpKind>,
    /// The name of the op's first result, or of the value at fault.
    pub value: Option<String>,
    /// The offset of a blob in its weight file.
    pub blob: Option<u64>,
    /// What is wrong there, in one line, without the file, the origin or an excerpt.
    pub complaint: Message,
}

#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    fault: Option<Fault>,
    defect: Option<Defect>,
    rule: Option<&'static str>,
    /// Boxed, because every `Result` pays for an error's size.
    place: Option<Box<Place>>,
    message: Message,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    fn new(kind: ErrorKind, message: Message) -> Self {
        Self { kind, fault: None, defect: None, rule: None, place: None, message }
    }

    pub fn input(message: impl Into<Message>) -> Self {
        Self::new(ErrorKind::Input, message.into())
    }

    pub fn system(message: impl Into<Message>) -> Self {
        Self::new(ErrorKind::System, message.into())
    }

    /// A failed file operation, such as `"read"`, blamed on the path where the path explains it.
    pub fn file(action: &str, path: &std::path::Path, error: std::io::Error) -> Self {
        use std::io::ErrorKind::*;
        let message = format!("cannot {action} {}: {error}", path.display());
        match error.kind() {
            NotFound | IsADirectory | NotADirectory | InvalidFilename | InvalidInput => Self::input(message),
            _ => Self::system(message),
        }
    }

    pub fn with_fault(self, fault: Option<Fault>) -> Self {
        Self { fault, ..self }
    }

    pub fn with_defect(self, defect: Defect) -> Self {
        Self { defect: Some(defect), ..self }
    }

    pub fn with_rule(self, id: &'static str) -> Self {
        Self { rule: Some(id), ..self }
    }

    pub fn with_place(self, place: Place) -> Self {
        Self { place: Some(Box::new(place)), ..self }
    }

    /// The same error in other words.
    pub fn with_message(self, message: impl Into<Message>) -> Self {
        Self { message: message.into(), ..self }
    }

    /// Blames an op, and begins the message with its origin, its kind and its result.
    pub fn in_op(self, function: &Function, op: &Op) -> Self {
        let message = message!("{}: {}", function.describe(op), self.message);
        // An op in a block has a line of its own. One in a composite's definition has none, so its user is blamed.
        if self.origin().is_some_and(|origin| origin.line.is_some()) {
            return self.with_message(message);
        }
        let place = Place {
            origin: op.origin.clone(),
            op: Some(op.kind),
            value: op.results.first().map(|&result| function[result].name.clone()),
            blob: None,
            complaint: self.message.clone(),
        };
        self.with_place(place).with_message(message)
    }

    pub fn defect(&self) -> Option<Defect> {
        self.defect
    }

    /// The id of the hardware rule that was broken.
    pub fn rule(&self) -> Option<&'static str> {
        self.rule
    }

    pub fn place(&self) -> Option<&Place> {
        self.place.as_deref()
    }

    /// The line or the layer at fault.
    pub fn origin(&self) -> Option<&Origin> {
        self.place().map(|place| &place.origin)
    }

    /// The kind of the op at fault.
    pub fn op(&self) -> Option<OpKind> {
        self.place()?.op
    }

    /// The name of the value at fault.
    pub fn value(&self) -> Option<&str> {
        self.place()?.value.as_deref()
    }

    pub fn fault(&self) -> Option<Fault> {
        self.fault
    }

    pub fn message(&self) -> &Message {
        &self.message
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.fmt(f)
    }
}

impl std::error::Error for Error {}

pub trait Context<T> {
    /// Puts the place where an error arose in front of its message.
    fn at<P: fmt::Display>(self, place: impl FnOnce() -> P) -> Result<T>;

    /// See [`Error::in_op`].
    fn in_op(self, function: &Function, op: &Op) -> Result<T>;
}

impl<T> Context<T> for Result<T> {
    fn at<P: fmt::Display>(self, place: impl FnOnce() -> P) -> Result<T> {
        self.map_err(|error| Error { message: message!("{}: {}", place(), error.message), ..error })
    }

    fn in_op(self, function: &Function, op: &Op) -> Result<T> {
        self.map_err(|error| error.in_op(function, op))
    }
}

/// An input error with a formatted message.
#[macro_export]
macro_rules! invalid {
    ($($message:tt)+) => { $crate::Error::input($crate::message!($($message)+)) };
}

/// Returns an input error.
#[macro_export]
macro_rules! bail {
    ($($message:tt)+) => { return Err($crate::invalid!($($message)+).into()) };
}

/// Returns an input error unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if $condition {
        } else {
            $crate::bail!($($message)+);
        }
    };
}
