//! What a Mac says of itself. Whatever it does not say is `None`, never zero.

use std::time::{Duration, Instant};

use anekit_apple::Channel;

use crate::Result;

/// This machine and its engine. Away from a Mac every field is `None`.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Machine {
    /// Such as `Apple M4 Pro`.
    pub chip: Option<String>,
    /// Such as `15.4`.
    pub os_version: Option<String>,
    /// Such as `24E248`.
    pub os_build: Option<String>,
    /// The runtime's name for the engine, such as `h16g`.
    pub architecture: Option<String>,
    /// The engine's cores, as the runtime counts them.
    pub cores: Option<u32>,
    /// How many engines there are: two on an Ultra.
    pub engines: Option<u32>,
    /// Whether this is a virtual machine, which has no engine.
    pub virtual_machine: Option<bool>,
}

impl Machine {
    /// Asks the system.
    pub fn current() -> Self {
        let anekit_apple::Mac { chip, os_version, os_build } = anekit_apple::mac();
        let anekit_apple::DeviceInfo { architecture, cores, engines, is_virtual_machine } =
            anekit_apple::device_info();
        Self { chip, os_version, os_build, architecture, cores, engines, virtual_machine: is_virtual_machine }
    }
}

/// Reads the engine's energy and time in each state, for the whole Mac and without root.
///
/// The energy is macOS's own estimate, and some Macs publish it in batches: measure over seconds.
pub struct PowerMeter {
    meter: anekit_apple::Meter,
    since: Instant,
}

/// What a [`PowerMeter`] counted over an interval.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PowerReading {
    /// The length of the interval.
    pub duration: Duration,
    /// The engine's energy. `None` if no channel moved: an idle engine and a dead channel look the same.
    pub joules: Option<f64>,
    /// The channels of power and frequency states that counted any time.
    pub residency: Vec<Residency>,
}

/// How one channel's time was divided.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Residency {
    /// Its IOReport group and name.
    pub channel: String,
    /// Each state's name, and its share of the time.
    pub states: Vec<(String, f64)>,
}

impl PowerReading {
    /// The mean power over the interval.
    pub fn watts(&self) -> Option<f64> {
        Some(self.joules? / self.duration.as_secs_f64())
    }
}

impl PowerMeter {
    /// Starts an interval, or says why this machine has no counters.
    pub fn start() -> Result<Self> {
        Ok(Self { meter: anekit_apple::Meter::start()?, since: Instant::now() })
    }

    /// Ends the interval, and starts the next.
    pub fn read(&mut self) -> Result<PowerReading> {
        let channels = self.meter.read()?;
        let duration = std::mem::replace(&mut self.since, Instant::now()).elapsed();
        let mut total = 0.0;
        let mut residency = Vec::new();
        for channel in channels {
            match channel {
                Channel::Energy { joules, .. } => total += joules,
                Channel::Residency { name, states } => {
                    let ticks: f64 = states.iter().map(|(_, ticks)| *ticks as f64).sum();
                    let states = states.into_iter().map(|(state, own)| (state, own as f64 / ticks)).collect();
                    residency.extend((ticks > 0.0).then_some(Residency { channel: name, states }));
                }
            }
        }
        Ok(PowerReading { duration, joules: (total > 0.0).then_some(total), residency })
    }
}
