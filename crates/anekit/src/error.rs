//! The library's error type.

use std::fmt;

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
