//! Why a command stopped, and its exit code.

use std::io;

use crate::flags::as_flag;

pub enum Failure {
    /// The command worked, has said what it found, and the answer is no.
    AnswerIsNo,
    Input(String),
    System(String),
    /// Whoever read our output has had enough, as `head` does.
    OutputClosed,
}

pub type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    /// The outcome of printing an answer. A no must reach the exit code even if nobody read it all.
    pub fn unless_yes(is_yes: bool, printed: Outcome) -> Outcome {
        match printed {
            Ok(()) | Err(Self::OutputClosed) if !is_yes => Err(Self::AnswerIsNo),
            printed => printed,
        }
    }

    pub fn of_output(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::OutputClosed,
            _ => Self::System(format!("cannot write the output: {error}")),
        }
    }
}

impl From<anekit::Error> for Failure {
    fn from(error: anekit::Error) -> Self {
        match error.kind() {
            anekit::ErrorKind::Input => Self::Input(error.spelt(as_flag)),
            _ => Self::System(error.spelt(as_flag)),
        }
    }
}

impl From<anekit_mil::Error> for Failure {
    fn from(error: anekit_mil::Error) -> Self {
        anekit::Error::from(error).into()
    }
}
