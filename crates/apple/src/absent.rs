//! The interface on platforms that have no Neural Engine, where no value of these types can exist.

use std::convert::Infallible;
use std::env::consts::{ARCH, OS};

use anekit_mil::device::{Engine, Ports, Source, Surface};
use anekit_mil::{Error, Result};

/// This Mac's Neural Engine.
#[derive(Clone, Debug)]
pub struct NeuralEngine(Infallible);

#[derive(Clone)]
pub struct Absent(Infallible);

impl NeuralEngine {
    /// Fails with the reason why this platform has no engine.
    pub fn open() -> Result<Self> {
        Err(Error::system(format!(
            "the Neural Engine needs an Apple silicon Mac, and this is {OS} on {ARCH}"
        )))
    }
}

/// A Mac's processor name, such as "Apple M4 Pro". Always `None` on this platform.
pub fn chip_name() -> Option<String> {
    None
}

impl Engine for NeuralEngine {
    type Program = Absent;
    type Surface = Absent;
    type Request = Absent;

    fn load(&self, _: &Source) -> Result<(Absent, Ports)> {
        match self.0 {}
    }

    fn surface(&self, _: usize) -> Result<Absent> {
        match self.0 {}
    }

    fn bind(&self, _: &Absent, _: &[Absent], _: &[Absent]) -> Result<Absent> {
        match self.0 {}
    }

    fn evaluate(&self, _: &mut Absent) -> Result<()> {
        match self.0 {}
    }
}

impl Surface for Absent {
    fn read<R>(&self, _: impl FnOnce(&[u8]) -> R) -> Result<R> {
        match self.0 {}
    }

    fn write<R>(&self, _: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        match self.0 {}
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn open_names_the_platform() {
        let error = super::NeuralEngine::open().unwrap_err();
        assert_eq!(error.kind(), anekit_mil::ErrorKind::System);
        assert!(error.to_string().ends_with(&format!("this is {} on {}", super::OS, super::ARCH)));
    }
}
