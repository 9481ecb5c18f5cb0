//! The interface on platforms that have no Neural Engine, where no value of these types can exist.

use std::convert::Infallible;
use std::env::consts::{ARCH, OS};

use anekit_mil::device::{Engine, Ports, Source, Surface};
use anekit_mil::{Error, Result};

use crate::{Channel, ClassListing, DeviceInfo, Mac, Route, SelectorCheck, Settings, Usage};

/// This Mac's Neural Engine.
#[derive(Clone, Debug)]
pub struct NeuralEngine(Infallible);

#[derive(Clone)]
pub struct Absent(Infallible);

impl Absent {
    pub fn was_compiled(&self) -> bool {
        match self.0 {}
    }

    pub fn purge_on_unload(&self) {
        match self.0 {}
    }
}

fn absent<T>() -> Result<T> {
    Err(Error::system(format!("the Neural Engine needs an Apple silicon Mac, and this is {OS} on {ARCH}")))
}

impl NeuralEngine {
    /// Fails with the reason why this platform has no engine.
    pub fn open(_: Settings) -> Result<Self> {
        absent()
    }

    pub fn route(&self) -> Route {
        match self.0 {}
    }

    pub fn take_detour(&self) -> Option<String> {
        match self.0 {}
    }

    pub fn attributes(&self, _: &Absent) -> Result<String> {
        match self.0 {}
    }
}

pub struct CoreMlModel(Infallible);

impl CoreMlModel {
    pub fn load(_: &std::path::Path, _: &str, _: &anekit_mil::Tensor) -> Result<Self> {
        absent()
    }

    pub fn predict(&self) -> Result<Prediction> {
        match self.0 {}
    }
}

pub struct Prediction(Infallible);

impl Prediction {
    pub fn output(&self, _: &str) -> Result<anekit_mil::Tensor> {
        match self.0 {}
    }
}

pub struct Trace(Infallible);

impl Trace {
    pub fn start() -> Result<Self> {
        absent()
    }

    pub fn finish(self) -> Vec<(String, std::time::Duration)> {
        match self.0 {}
    }
}

pub struct Meter(Infallible);

impl Meter {
    pub fn start() -> Result<Self> {
        absent()
    }

    pub fn read(&mut self) -> Result<Vec<Channel>> {
        match self.0 {}
    }
}

pub fn mac() -> Mac {
    Mac::default()
}

pub fn performance_cores() -> Option<usize> {
    None
}

pub fn wired_bytes() -> Option<u64> {
    None
}

pub fn device_info() -> DeviceInfo {
    DeviceInfo::default()
}

pub fn usage() -> Usage {
    Usage::default()
}

pub fn selectors() -> Result<Vec<SelectorCheck>> {
    absent()
}

pub fn classes() -> Result<Vec<ClassListing>> {
    absent()
}

pub fn sweep() {}

impl Engine for NeuralEngine {
    type Program = Absent;
    type Surface = Absent;
    type Request = Absent;

    fn load(&self, _: &Source) -> Result<(Absent, Ports)> {
        match self.0 {}
    }

    fn function(&self, _: &Absent, _: &str) -> Result<(Absent, Ports)> {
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
        let error = super::NeuralEngine::open(Default::default()).unwrap_err();
        assert_eq!(error.kind(), anekit_mil::ErrorKind::System);
        assert!(error.to_string().ends_with(&format!("this is {} on {}", super::OS, super::ARCH)));
    }
}
