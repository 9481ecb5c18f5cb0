//! The published numerics probes, run again on this chip.
//!
//! The expected values are those that sbryngelson/ane-guide (CC BY 4.0) and sbryngelson/ANEForge measured.

use anekit_compiler::rules::SLICE_SATURATION;
use anekit_mil::device::Engine;
use anekit_mil::{DType, OpKind, Result, Tensor, args, f16};
use anekit_runtime::first_run;
use anekit_tasks::internal::ReadOptions;

use super::Status::{Noted, Passed};
use super::experiments::Finding;
use super::programs::{Sample, open, simulator};
use crate::Options;

const WIDTH: usize = 64;
const INFINITY: f32 = f32::INFINITY;

/// Runs a program on an input that starts with `numbers` and is zero after them.
fn run(engine: &impl Engine, sample: &Sample, numbers: &[f32]) -> Result<Vec<f32>> {
    let input = |port: &anekit_mil::device::Port| {
        let count = port.layout.rows() * port.layout.width();
        Tensor::new([count], numbers.iter().copied().chain(std::iter::repeat(0.0)).take(count).collect())
    };
    Ok(first_run::evaluate(engine, &engine.load(&sample.source)?, input)?.remove("y").unwrap_or_default())
}

fn unary(kind: OpKind, rows: usize) -> Result<Sample> {
    Sample::new(&[("x", [1, rows, 1, WIDTH])], |builder, x| match kind {
        OpKind::Add => builder.op(kind, args![x = x[0], y = f16::ZERO]),
        OpKind::Sub => builder.op(kind, args![x = x[0], y = x[0]]),
        OpKind::Gelu => builder.op(kind, args![x = x[0], mode = "EXACT"]),
        OpKind::Log | OpKind::Rsqrt | OpKind::Inverse => {
            builder.op(kind, args![x = x[0], epsilon = f16::ZERO])
        }
        OpKind::Softmax => builder.op(kind, args![x = x[0], axis = -1]),
        OpKind::ReduceSum => builder.op(kind, args![x = x[0], axes = [3], keep_dims = true]),
        OpKind::SliceBySize => {
            builder.op(kind, args![x = x[0], begin = [0, 0, 0, 1], size = [1, rows, 1, WIDTH / 2]])
        }
        _ => builder.op(kind, args![x = x[0]]),
    })
}

fn summary(probes: usize, differences: Vec<String>) -> Finding {
    Ok(match differences.len() {
        0 => (Passed, format!("all {probes} probes give the published bits")),
        count => (Noted, format!("{count} of {probes} probes differ: {}", differences.join("; "))),
    })
}

pub fn special_values(options: &Options) -> Finding {
    let sliced =
        if SLICE_SATURATION.applies_to(options.settings().chosen_chip()) { INFINITY } else { 4096.0 };
    let least = f16::from_bits(1).to_f32();
    let probes: [(OpKind, &[f32], &[f32]); 12] = [
        (OpKind::Add, &[f32::NAN, least, -0.0], &[INFINITY, least, 0.0]),
        (OpKind::Sub, &[INFINITY], &[0.0]),
        (OpKind::Sigmoid, &[f32::NAN], &[1.0]),
        (OpKind::Exp, &[f32::NAN, 11.094], &[INFINITY, INFINITY]),
        (OpKind::Sqrt, &[-1.0, -0.0], &[0.0, 0.0]),
        (OpKind::Log, &[-1.0, 0.0], &[0.0, -45440.0]),
        (OpKind::Inverse, &[-0.0], &[INFINITY]),
        (OpKind::Softplus, &[INFINITY], &[0.0]),
        (OpKind::Softsign, &[INFINITY], &[0.0]),
        (OpKind::Softmax, &[1000.0, 1.0, 2.0, 3.0], &[1.0, 0.0, 0.0, 0.0]),
        (OpKind::ReduceSum, &[257.0, 256.0, 256.0, 256.0, 256.0, 256.0, 256.0, 256.0], &[2050.0]),
        (OpKind::SliceBySize, &[0.0, 4094.0, 4096.0], &[4094.0, sliced]),
    ];
    let engine = open(options, options.settings().for_apple())?;
    let differs = |(kind, input, expected): (OpKind, &[f32], &[f32])| match unary(kind, 1)
        .and_then(|sample| run(&engine, &sample, input))
    {
        Ok(actual)
            if actual
                .iter()
                .zip(expected)
                .all(|(actual, expected)| actual.to_bits() == expected.to_bits()) =>
        {
            None
        }
        Ok(actual) => Some(format!(
            "{kind} of {input:?} gave {:?} for {expected:?}",
            &actual[..expected.len().min(actual.len())]
        )),
        Err(error) => Some(format!("{kind}: {error}")),
    };
    summary(probes.len(), probes.into_iter().filter_map(differs).collect())
}

/// The ceiling of a sum, and whole products against the simulator, whose model reproduces the published errors.
pub fn sums(options: &Options) -> Finding {
    let engine = open(options, options.settings().for_apple())?;
    let conv = |weight: Tensor, shape| {
        let margin = weight.shape()[3] / 2;
        let pad_type = if margin == 0 { "valid" } else { "custom" };
        Sample::new(&[("x", shape)], |builder, x| {
            let geometry = args![
                strides = [1, 1],
                pad_type = pad_type,
                pad = [margin; 4],
                dilations = [1, 1],
                groups = 1
            ];
            builder.op(OpKind::Conv, [geometry, args![x = x[0], weight = weight.cast(DType::Fp16)]].concat())
        })
    };
    let mut differences = Vec::new();
    let ones = conv(Tensor::new([16, 8, 1, 1], vec![1f32; 128]), [1, 8, 1, WIDTH])?;
    let edge: Vec<_> = (0..8 * WIDTH).map(|at| [4094.0, 4096.0][at % 2]).collect();
    let ends = run(&engine, &ones, &edge)?;
    if !ends.starts_with(&[32752.0, INFINITY]) {
        differences.push(format!("sums of 32752 and 32768 gave {:?}", &ends[..2.min(ends.len())]));
    }
    let small = |count: usize, pitch: usize| {
        (0..count).map(|at| ((at * at % pitch) as f32).sin() / 32.0).collect::<Vec<_>>()
    };
    for (name, kernel, shape) in
        [("1x1", [64, 1024, 1, 1], [1, 1024, 1, WIDTH]), ("3x3", [64, 64, 3, 3], [1, 64, 16, WIDTH])]
    {
        let sample = conv(Tensor::new(kernel, small(kernel.iter().product(), 1009)), shape)?;
        let input = small(shape.iter().product(), 2003);
        let actual = run(&engine, &sample, &input)?;
        let model = run(&simulator(options), &sample, &input)?;
        let unequal = actual.iter().zip(&model).filter(|(actual, model)| actual != model).count();
        differences.extend((unequal > 0).then(|| {
            format!("a {name} convolution differs from the model in {unequal} of {} elements", model.len())
        }));
    }
    summary(3, differences)
}

/// How far the nine tables are from the simulator's, which has their words but guesses at some roundings.
pub fn tables(options: &Options) -> Finding {
    const ROWS: usize = 64;
    let engine = open(options, options.settings().for_apple())?;
    let describe = |kind| {
        let lowest = if matches!(kind, OpKind::Log | OpKind::Sqrt | OpKind::Rsqrt | OpKind::Inverse) {
            1.0 / 256.0
        } else {
            -8.0
        };
        let input: Vec<_> = (0..ROWS * WIDTH).map(|at| lowest + at as f32 / 256.0).collect();
        let compare = || -> Result<String> {
            let sample = unary(kind, ROWS)?;
            let actual = run(&engine, &sample, &input)?;
            let model = run(&simulator(options), &sample, &input)?;
            let distances = || actual.iter().zip(&model).map(|(actual, model)| (actual - model).abs());
            let unequal = distances().filter(|&distance| distance != 0.0).count();
            Ok(format!("{kind} {unequal}, by up to {:.1e}", distances().fold(0.0, f32::max)))
        };
        compare().unwrap_or_else(|error| format!("{kind}: {error}"))
    };
    let kinds = [
        OpKind::Sigmoid,
        OpKind::Tanh,
        OpKind::Silu,
        OpKind::Gelu,
        OpKind::Exp,
        OpKind::Log,
        OpKind::Sqrt,
        OpKind::Rsqrt,
        OpKind::Inverse,
    ];
    let results = kinds.map(describe).join("; ");
    Ok((Noted, format!("of {} inputs, those that differ from the simulator: {results}", ROWS * WIDTH)))
}
