//! Repeats a call and summarises its times.

use std::time::{Duration, Instant};

use crate::{Estimate, Result};

/// The engine is reported to reach its speed by the third call.
const WARM_UP_CALLS: usize = 3;
const FEWEST_SAMPLES: usize = 3;
const MOST_SAMPLES: usize = 5000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub median: f64,
    pub low: f64,
    pub high: f64,
    pub samples: usize,
}

impl Spread {
    /// The median and the 10th and 90th percentiles of at least one sample.
    pub fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        let [low, median, high] = [0.1, 0.5, 0.9].map(|share| {
            let place = share * (samples.len() - 1) as f64;
            let below = samples[place.floor() as usize];
            let above = samples[place.ceil() as usize];
            below + (above - below) * place.fract()
        });
        Self { median, low, high, samples: samples.len() }
    }

    /// A figure that follows from others, and has no samples of its own.
    pub fn derived(median: f64, [low, high]: [f64; 2]) -> Self {
        Self { median, low, high, samples: 0 }
    }

    pub fn estimated(estimate: &Estimate) -> Self {
        Self::derived(estimate.ms, [estimate.ms_low, estimate.ms_high])
    }

    pub fn scaled(self, factor: f64) -> Self {
        Self { median: self.median * factor, low: self.low * factor, high: self.high * factor, ..self }
    }
}

pub fn milliseconds<T>(call: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let began = Instant::now();
    let result = call()?;
    Ok((began.elapsed().as_secs_f64() * 1e3, result))
}

/// Warms up, then samples for about `budget`. A slow call is warmed up only once.
pub fn sample(budget: Duration, mut figure: impl FnMut() -> Result<f64>) -> Result<Spread> {
    let began = Instant::now();
    for _ in (0..WARM_UP_CALLS).take_while(|&call| call == 0 || began.elapsed() < budget) {
        figure()?;
    }
    let began = Instant::now();
    let mut samples = Vec::new();
    while samples.len() < FEWEST_SAMPLES || (samples.len() < MOST_SAMPLES && began.elapsed() < budget) {
        samples.push(figure()?);
    }
    Ok(Spread::of(samples))
}

/// The milliseconds that `call` takes.
pub fn time(budget: Duration, mut call: impl FnMut() -> Result<()>) -> Result<Spread> {
    sample(budget, || Ok(milliseconds(&mut call)?.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_numpys_and_leave_out_the_warm_up() {
        let mut figures = [1000.0, 30.0, 10.0, 20.0].into_iter();
        let spread = sample(Duration::ZERO, || Ok(figures.next().unwrap())).unwrap();
        assert_eq!(spread, Spread { median: 20.0, low: 12.0, high: 28.0, samples: 3 });
    }
}
