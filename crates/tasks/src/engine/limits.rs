//! What a process allows itself of Apple's runtime.

use std::time::Duration;

use crate::Result;

const LONGEST_TIMEOUT: Duration = Duration::from_secs(86_400);

/// The budgets of this process, which keep it within the limits that others have met in Apple's runtime.
///
/// They start from `ANEKIT_MAX_LOADED`, `ANEKIT_MAX_COMPILES`, `ANEKIT_COMPILE_BACKOFF`, `ANEKIT_TIMEOUT` and
/// `ANEKIT_COMPILE_TIMEOUT`.
#[derive(Clone, Copy, Debug)]
pub struct Limits(anekit_apple::Limits);

impl Limits {
    /// The limits in force.
    pub fn current() -> Result<Self> {
        Ok(Self(anekit_apple::Limits::current()?))
    }

    /// How many programs stay loaded; 100 by default. The one idle longest makes room, and comes back when used.
    ///
    /// The programs of a model or a sequence never do, so one that does not fit fails to load.
    pub fn loaded(self, loaded: usize) -> Self {
        Self(anekit_apple::Limits { loaded, ..self.0 })
    }

    /// How many programs may be compiled; 100 by default. Loading one from Apple's cache does not count.
    pub fn compiles(self, compiles: usize) -> Self {
        Self(anekit_apple::Limits { compiles, ..self.0 })
    }

    /// How long after a rejection the next compile waits; 15 s by default.
    pub fn backoff(self, backoff: Duration) -> Self {
        Self(anekit_apple::Limits { backoff, ..self.0 })
    }

    /// How long any call may go without an answer; a day at most. By default a request has 30 s.
    ///
    /// This sets the [`compile_timeout`](Self::compile_timeout) too.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(anekit_apple::Limits { timeout: timeout.min(LONGEST_TIMEOUT), ..self.0 })
            .compile_timeout(timeout)
    }

    /// How long one program may take to compile and load; 10 minutes by default, and a day at most.
    pub fn compile_timeout(self, timeout: Duration) -> Self {
        Self(anekit_apple::Limits { compile_timeout: timeout.min(LONGEST_TIMEOUT), ..self.0 })
    }

    /// Puts these limits in force, from the next load on.
    pub fn apply(self) -> Result<()> {
        Ok(self.0.set()?)
    }
}

/// What this process has used of its [`Limits`]. The simulator uses none.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Usage {
    /// Programs that are loaded now.
    pub loaded: usize,
    /// Compiles so far, failed ones included.
    pub compiles: usize,
    /// How often a program was unloaded to make room.
    pub evictions: usize,
}

impl Usage {
    /// The counts at this moment.
    pub fn current() -> Self {
        let anekit_apple::Usage { loaded, compiles, evictions, .. } = anekit_apple::usage();
        Self { loaded, compiles, evictions }
    }
}
