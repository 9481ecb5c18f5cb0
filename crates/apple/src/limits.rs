//! What a process allows itself of Apple's runtime.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anekit_mil::{Result, ensure, invalid};

/// Others saw failures from the 113th loaded program, and after 119 compiles.
const DEFAULT_BUDGET: usize = 100;
/// Failures in quick succession stall the compiler for every process on the Mac.
const DEFAULT_BACKOFF: Duration = Duration::from_secs(15);

/// Apple's own queue gives up after 10 s, and no published evaluation comes near that.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// Others have timed healthy compiles at up to three minutes.
const DEFAULT_COMPILE_TIMEOUT: Duration = Duration::from_secs(600);

static CHOSEN: Mutex<Option<Limits>> = Mutex::new(None);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Beyond this many loaded programs, the one that has been idle longest is unloaded.
    pub loaded: usize,
    /// Beyond this many compiles, only programs in Apple's cache load.
    pub compiles: usize,
    /// How long after a failed compile the next one may start.
    pub backoff: Duration,
    /// How long a request or an unload may go without an answer.
    pub timeout: Duration,
    /// How long one program may take to compile and load.
    pub compile_timeout: Duration,
}

/// What this process has used so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub loaded: usize,
    pub compiles: usize,
    pub evictions: usize,
    /// How long a compile that began now would wait.
    pub backoff: Duration,
}

impl Limits {
    /// The limits last set, else those of the environment.
    pub fn current() -> Result<Self> {
        let chosen = *CHOSEN.lock().unwrap_or_else(PoisonError::into_inner);
        let variable = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
        chosen.map_or_else(|| Self::read(variable), Ok)
    }

    /// Applies these limits to the whole process, from its next load on.
    pub fn set(self) -> Result<()> {
        ensure!(self.loaded > 0, "the budget of loaded programs must be at least 1");
        *CHOSEN.lock().unwrap_or_else(PoisonError::into_inner) = Some(self);
        Ok(())
    }

    fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let given = |name| variable(name).filter(|text| !text.trim().is_empty());
        let count = |name, least: usize| {
            let Some(text) = given(name) else { return Ok(DEFAULT_BUDGET) };
            let count = text.trim().parse().ok().filter(|&count| count >= least);
            count.ok_or_else(|| invalid!("{name} must be a whole number from {least} up, not {text:?}"))
        };
        let time = |name, default| {
            let Some(text) = given(name) else { return Ok(default) };
            let seconds = text.trim().parse().ok().filter(|seconds| (0.0..=86_400.0).contains(seconds));
            seconds
                .map(Duration::from_secs_f64)
                .ok_or_else(|| invalid!("{name} must be from 0 to 86400 seconds, not {text:?}"))
        };
        Ok(Self {
            loaded: count("ANEKIT_MAX_LOADED", 1)?,
            compiles: count("ANEKIT_MAX_COMPILES", 0)?,
            backoff: time("ANEKIT_COMPILE_BACKOFF", DEFAULT_BACKOFF)?,
            timeout: time("ANEKIT_TIMEOUT", DEFAULT_TIMEOUT)?,
            compile_timeout: time(
                "ANEKIT_COMPILE_TIMEOUT",
                time("ANEKIT_TIMEOUT", DEFAULT_COMPILE_TIMEOUT)?,
            )?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Limits> {
        Limits::read(|asked| (asked == name).then(|| value.into()))
    }

    #[test]
    fn reads_each_variable_and_refuses_nonsense() {
        let defaults = Limits {
            loaded: 100,
            compiles: 100,
            backoff: Duration::from_secs(15),
            timeout: Duration::from_secs(30),
            compile_timeout: Duration::from_secs(600),
        };
        assert_eq!(with("ANEKIT_MAX_LOADED", "").unwrap(), defaults);
        assert_eq!(with("ANEKIT_MAX_LOADED", "3").unwrap(), Limits { loaded: 3, ..defaults });
        assert_eq!(with("ANEKIT_MAX_COMPILES", "0").unwrap(), Limits { compiles: 0, ..defaults });
        assert_eq!(with("ANEKIT_COMPILE_BACKOFF", "0.25").unwrap().backoff, Duration::from_millis(250));
        let second = Duration::from_secs(1);
        assert_eq!(
            with("ANEKIT_COMPILE_TIMEOUT", "1").unwrap(),
            Limits { compile_timeout: second, ..defaults }
        );
        assert_eq!(
            with("ANEKIT_TIMEOUT", "1").unwrap(),
            Limits { timeout: second, compile_timeout: second, ..defaults }
        );
        for (name, value) in [
            ("ANEKIT_MAX_LOADED", "0"),
            ("ANEKIT_MAX_COMPILES", "many"),
            ("ANEKIT_COMPILE_BACKOFF", "-1"),
            ("ANEKIT_COMPILE_BACKOFF", "inf"),
        ] {
            assert!(with(name, value).unwrap_err().to_string().starts_with(name), "{name}={value}");
        }
    }
}
