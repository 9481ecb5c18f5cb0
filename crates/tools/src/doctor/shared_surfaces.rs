//! Is it slower to bind one program's output surface as the next one's input than to copy between two surfaces?
//!
//! Plans and sequences share surfaces on the belief that it is not.

use std::time::{Duration, Instant};

use anekit_mil::device::{Engine, Surface};
use anekit_mil::{OpKind, Result, args};
use anekit_tasks::internal::ReadOptions;

use super::Status::Noted;
use super::experiments::{Finding, needs_the_runtime};
use super::programs::{Sample, open};
use crate::Options;

/// About the size of a residual stream during prefill.
const SHAPE: [usize; 4] = [1, 2048, 1, 64];
const ROUNDS: std::ops::Range<usize> = 9..500;
const PATIENCE: Duration = Duration::from_secs(2);
/// A smaller difference is within the noise.
const MARGIN: f64 = 1.1;

fn microseconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let started = Instant::now();
    work()?;
    Ok(started.elapsed().as_secs_f64() * 1e6)
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

pub fn run(options: &Options) -> Finding {
    needs_the_runtime!(options);
    let engine = open(options, options.settings().for_apple())?;
    let load = |kind| {
        let sample = Sample::new(&[("x", SHAPE)], |builder, x| builder.op(kind, args![x = x[0], y = x[0]]))?;
        engine.load(&sample.source)
    };
    let (producer, ports) = load(OpKind::Add)?;
    let (consumer, _) = load(OpKind::Mul)?;
    let surface = || engine.surface(ports.outputs[0].layout.bytes()).map(|surface| [surface]);
    let [input, middle, copy, output] = [surface()?, surface()?, surface()?, surface()?];
    let mut produce = engine.bind(&producer, &input, &middle)?;
    let mut consume_shared = engine.bind(&consumer, &middle, &output)?;
    let mut consume_copy = engine.bind(&consumer, &copy, &output)?;

    // The two ways take turns, so that a change of clock speed affects both alike.
    let started = Instant::now();
    let mut shared = Vec::new();
    let mut copied = Vec::new();
    while shared.len() < ROUNDS.start || (shared.len() < ROUNDS.end && started.elapsed() < PATIENCE) {
        shared.push(microseconds(|| {
            engine.evaluate(&mut produce)?;
            engine.evaluate(&mut consume_shared)
        })?);
        copied.push(microseconds(|| {
            engine.evaluate(&mut produce)?;
            middle[0].read(|from| copy[0].write(|to| to.copy_from_slice(from)))??;
            engine.evaluate(&mut consume_copy)
        })?);
    }
    let shared = median(shared);
    let copied = median(copied);
    let answer = if shared > MARGIN * copied { "sharing is slower" } else { "sharing is no slower" };
    let times =
        format!("two programs take {shared:.0} microseconds over one surface, and {copied:.0} with a copy");
    Ok((Noted, format!("{answer}: {times}")))
}
