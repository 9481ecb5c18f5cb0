//! Is an output right when other ops read it too, as a decoder's new keys and values are?
//!
//! One project reports NaN there on an M5, and gets round it with an `identity`.

use anekit_mil::device::Engine;
use anekit_mil::{Builder, DType, OpKind, Result, TensorType, args};
use anekit_runtime::sample::{pointwise, pointwise_weight};
use anekit_tasks::internal::ReadOptions;

use super::Status::{Failed, Noted, Passed};
use super::experiments::{Finding, TOLERANCE};
use super::programs::{Sample, open};
use crate::Options;

const CHANNELS: usize = 64;

/// Two convolutions in a row, with the result of each as an output.
fn sample(through_identity: bool) -> Result<Sample> {
    let mut builder = Builder::new("main");
    let x = builder.input("x", TensorType::new(DType::Fp16, [1, CHANNELS, 1, 64]))?;
    let first = pointwise(&mut builder, x, pointwise_weight(CHANNELS, CHANNELS, 0))?;
    let second = pointwise(&mut builder, first, pointwise_weight(CHANNELS, CHANNELS, 1))?;
    let exposed = if through_identity { builder.op(OpKind::Identity, args![x = first])? } else { first };
    builder.output("out0", exposed)?;
    builder.output("out1", second)?;
    Ok(Sample::of(vec![builder.finish()]))
}

/// What is wrong with the engine's answer, if anything.
fn problem(engine: &impl Engine, sample: &Sample) -> Option<String> {
    match engine.load(&sample.source).and_then(|loaded| sample.error(engine, &loaded)) {
        Ok(error) if error <= TOLERANCE => None,
        Ok(error) => Some(format!("wrong (by {error:.1e} of the largest output)")),
        Err(error) => Some(format!("refused ({error})")),
    }
}

pub fn run(options: &Options) -> Finding {
    let engine = open(options, options.settings().for_apple())?;
    let direct = problem(&engine, &sample(false)?);
    let through_identity = problem(&engine, &sample(true)?);
    let status = match (&direct, &through_identity) {
        (None, None) => Passed,
        (Some(_), Some(_)) => Failed,
        _ => Noted,
    };
    let [direct, through_identity] =
        [direct, through_identity].map(|problem| problem.unwrap_or("right".into()));
    Ok((
        status,
        format!("an output that another op reads is {direct}; through identity it is {through_identity}"),
    ))
}
