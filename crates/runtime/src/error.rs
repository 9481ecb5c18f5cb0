//! The library's error type.

use std::fmt;

pub use anekit_mil::Setting;

/// What went wrong. The message names the cause and, where there is one, the way out.
#[derive(Clone, Debug)]
pub struct Error(anekit_mil::Error);

/// Whose fault an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, a file or a model cannot be used.
    Input,
    /// The device, the network or the operating system failed.
    System,
}

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Whose fault this is.
    pub fn kind(&self) -> ErrorKind {
        match self.0.kind() {
            anekit_mil::ErrorKind::Input => ErrorKind::Input,
            anekit_mil::ErrorKind::System => ErrorKind::System,
        }
    }

    /// The id of the hardware rule that was broken, such as `R-DIM`.
    pub fn rule(&self) -> Option<&str> {
        anekit_compiler::rules::id_of(&self.0)
    }

    /// The kind of the op at fault, such as `conv`.
    pub fn op(&self) -> Option<&str> {
        self.0.op().map(|op| op.name())
    }

    /// The layer or the value at fault.
    pub fn name(&self) -> Option<&str> {
        self.0.origin()?.scope.as_deref().or(self.0.value())
    }

    /// The line at fault in the MIL text, from 1.
    pub fn line(&self) -> Option<usize> {
        self.0.origin()?.line
    }

    /// The settings that the message names.
    pub fn settings(&self) -> impl Iterator<Item = &Setting> {
        self.0.message().settings()
    }

    /// The message, with each setting in your own program's words, such as the flag that sets it.
    pub fn spelt(&self, spell: impl Fn(&Setting) -> String) -> String {
        self.0.message().spelt(spell)
    }
}

#[doc(hidden)]
impl From<anekit_mil::Error> for Error {
    fn from(error: anekit_mil::Error) -> Self {
        Self(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Error {}
