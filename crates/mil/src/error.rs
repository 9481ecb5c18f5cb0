//! The one error type of the internal crates: a message, and whose fault it is.

use std::fmt;

use crate::{Message, message};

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
    /// macOS refused the staged files; the other route may work.
    BadBundle,
    /// Too many or too large programs are loaded, in any process.
    Full,
    /// The program ran, and its numbers were wrong.
    WrongResult,
}

#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    fault: Option<Fault>,
    message: Message,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub fn input(message: impl Into<Message>) -> Self {
        Self { kind: ErrorKind::Input, fault: None, message: message.into() }
    }

    pub fn system(message: impl Into<Message>) -> Self {
        Self { kind: ErrorKind::System, fault: None, message: message.into() }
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
}

impl<T> Context<T> for Result<T> {
    fn at<P: fmt::Display>(self, place: impl FnOnce() -> P) -> Result<T> {
        self.map_err(|error| Error { message: message!("{}: {}", place(), error.message), ..error })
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
