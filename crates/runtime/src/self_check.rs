//! Before the Neural Engine is trusted, it must get one small program right.
//!
//! The program has weights, several ports and padded rows, so a misread weight file, swapped ports or a
//! wrong stride all show. So a broken engine is told apart from a rejected op before any search for one.
//!
//! A failure turns the whole engine off. So the program is not lowered, and holds only a convolution and
//! additions, which every chip is known to take.

use anekit_mil::device::Engine;
use anekit_mil::{Builder, Context, DType, Error, OpKind, Result, TensorType, args};

use super::sample::{Sample, pointwise, pointwise_weight};

/// A share of the largest output. A healthy chip's rounding stays below a tenth of it.
const TOLERANCE: f32 = 0.02;
const NARROW: usize = 64;
const WIDE: usize = 96;
/// Rows this short are mostly padding.
const WIDTH: usize = 5;

fn sample() -> Result<Sample> {
    let ty = |channels| TensorType::new(DType::Fp16, [1, channels, 1, WIDTH]);
    let mut builder = Builder::new("main");
    // The ports are in order of both name and size, which suits every report.
    let narrow = builder.input("in0", ty(NARROW))?;
    let wide = builder.input("in1", ty(WIDE))?;
    let double = builder.op(OpKind::Add, args![x = narrow, y = narrow])?;
    let product = pointwise(&mut builder, narrow, pointwise_weight(WIDE, NARROW, 0))?;
    let sum = builder.op(OpKind::Add, args![x = product, y = wide])?;
    builder.output("out0", double)?;
    builder.output("out1", sum)?;
    Ok(Sample::of(vec![builder.finish()]))
}

pub fn run(engine: &impl Engine) -> Result<()> {
    let sample = sample()?;
    let error = engine.load(&sample.source).and_then(|loaded| sample.error(engine, &loaded));
    let error = error.at(|| "the Neural Engine failed its self-check")?;
    if error <= TOLERANCE {
        return Ok(());
    }
    Err(Error::system(format!(
        "the Neural Engine failed its self-check, with an error of {error:.2} times the largest output"
    )))
}
