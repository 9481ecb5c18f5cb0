//! Before the Neural Engine is trusted, it must get one small program right.
//!
//! The program has weights, several ports and padded rows, so a misread weight file, swapped ports or a
//! wrong stride all show. So a broken engine is told apart from a rejected op before any search for one.

use anekit_compiler::{Chip, PlanOptions};
use anekit_cpu::{Cpu, States};
use anekit_mil::device::Engine;
use anekit_mil::{Builder, Context, Error, Result, Tensor, args};

use super::runner::{Run, Runner};

/// Results are about 1 in size, and a healthy chip's tables and rounding stay below a tenth of this.
const TOLERANCE: f32 = 0.05;

pub fn run(engine: &(impl Engine + Clone), cpu: &Cpu) -> Result<()> {
    let wave = |shape: &[usize], pitch: f32| {
        Tensor::new(shape, (0..shape.iter().product()).map(|at| (at as f32 * pitch).sin()).collect())
    };
    let inputs = [wave(&[5, 64], 0.37), wave(&[5, 96], 0.91)];
    let mut builder = Builder::new("main");
    let (x, skip) =
        (builder.input("x", inputs[0].ty().clone())?, builder.input("skip", inputs[1].ty().clone())?);
    let normed = builder.op("rms_norm", args![x = x, axes = [1]])?;
    let hidden = builder.op("linear", args![x = normed, weight = wave(&[96, 64], 1.73)])?;
    let active = builder.op("silu", args![x = hidden])?;
    let sum = builder.op("add", args![x = active, y = skip])?;
    builder.output("sum", sum)?;
    builder.output("normed", normed)?;
    let function = builder.finish();

    let options = PlanOptions { force_engine: true, ..PlanOptions::new(Chip::STRICTEST) };
    let plan = anekit_compiler::plan(std::slice::from_ref(&function), &options)?;
    let on_engine =
        Runner::load(engine.clone(), cpu, &plan).and_then(|mut runner| runner.run("main", &inputs));
    let actual = on_engine.at(|| "the Neural Engine failed its self-check")?;
    for (actual, expected) in actual.iter().zip(cpu.prepare(function)?.run(&inputs, &mut States::default())?)
    {
        let (actual, expected) = (actual.to_f32(), expected.to_f32());
        if let Some((actual, expected)) = actual
            .iter()
            .zip(&*expected)
            .find(|(actual, expected)| actual.is_nan() || (*actual - *expected).abs() > TOLERANCE)
        {
            return Err(Error::system(format!(
                "the Neural Engine failed its self-check, giving {actual} for {expected}"
            )));
        }
    }
    Ok(())
}
