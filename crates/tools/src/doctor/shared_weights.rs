//! Do the functions of one program keep one copy of the weights that they share?
//!
//! The driver wires the pages of a loaded program. So this compares what one function adds to the Mac's wired memory
//! with what several add. The count is for the whole Mac, so other work can spoil it.

use std::time::Duration;

use anekit_mil::device::Engine;
use anekit_mil::{Builder, DType, Error, Result, Tensor, TensorType};
use anekit_runtime::first_run;
use anekit_runtime::sample::{pointwise, pointwise_weight};
use anekit_tasks::internal::ReadOptions;

use super::Status::Noted;
use super::experiments::{Finding, needs_the_runtime};
use super::programs::{Sample, open};
use crate::Options;

const CHANNELS: usize = 2048;
const LAYERS: usize = 4;
const FUNCTIONS: usize = 4;
const WEIGHT_MB: f64 = ((LAYERS * CHANNELS * CHANNELS * 2) >> 20) as f64;
/// macOS repeats its last count for a process that asks more than twice a second.
const SETTLING: Duration = Duration::from_millis(600);

/// The only names that others have given to several functions.
fn name(function: usize) -> String {
    format!("procedure{function:03}")
}

/// Repeats a short run of numbers, which is quicker than making them all.
fn weight(layer: usize) -> Tensor {
    let run = pointwise_weight(CHANNELS / 64, CHANNELS, layer);
    Tensor::concat(&vec![run; 64], 0)
}

/// Functions that differ in width alone, as prefill and decode do.
fn sample(weights: &[Tensor], functions: usize) -> Result<Sample> {
    let function = |index: usize| {
        let mut builder = Builder::new(&name(index));
        let mut value = builder.input("x", TensorType::new(DType::Fp16, [1, CHANNELS, 1, 1 << index]))?;
        for weight in weights {
            value = pointwise(&mut builder, value, weight.clone())?;
        }
        builder.output("y", value)?;
        Ok(builder.finish())
    };
    Ok(Sample::of((0..functions).map(function).collect::<Result<_>>()?))
}

fn wired_mb() -> Result<f64> {
    std::thread::sleep(SETTLING);
    let bytes =
        anekit_apple::wired_bytes().ok_or_else(|| Error::system("macOS does not count wired memory"))?;
    Ok(bytes as f64 / f64::from(1 << 20))
}

/// What the program adds to wired memory, once each of its functions has run.
fn added_mb(engine: &impl Engine, weights: &[Tensor], functions: usize) -> Result<f64> {
    let sample = sample(weights, functions)?;
    let before = wired_mb()?;
    let (program, _) = engine.load(&sample.source)?;
    for index in 0..functions {
        first_run::evaluate(engine, &engine.function(&program, &name(index))?, |port| {
            first_run::probe(port, &[])
        })?;
    }
    Ok(wired_mb()? - before)
}

fn compare(engine: &impl Engine) -> Result<String> {
    let weights: Vec<_> = (0..LAYERS).map(weight).collect();
    let one = added_mb(engine, &weights, 1)?;
    let several = added_mb(engine, &weights, FUNCTIONS)?;
    let answer = if one.min(several) < WEIGHT_MB / 2.0 {
        "no answer, as the weights do not show in wired memory"
    } else if several < 1.5 * one {
        "they keep one copy"
    } else {
        "they keep several copies"
    };
    Ok(format!(
        "{answer}: with {WEIGHT_MB} MB of weights, one function wires {one:.0} MB and {FUNCTIONS} wire {several:.0} MB"
    ))
}

pub fn run(options: &Options) -> Finding {
    needs_the_runtime!(options);
    let engine = open(options, options.settings().for_apple())?;
    Ok((Noted, compare(&engine).unwrap_or_else(|error| format!("no answer: {error}"))))
}
