//! Does a compressed weight's scale apply to each code before the sum, or to the sum of the codes?
//!
//! One published result suggests after. The accumulator would then hold far larger sums than the weights imply. Two
//! probes tell the orders apart: a sum that overflows only as codes, and one that cancels only as codes.

use anekit_mil::device::Engine;
use anekit_mil::{Arg, DType, OpKind, Result, Tensor, TensorType, args, f16};
use anekit_runtime::first_run;
use anekit_runtime::sample::pointwise;
use anekit_tasks::internal::ReadOptions;

use super::Status::{Failed, Noted};
use super::experiments::Finding;
use super::programs::{Sample, open};
use crate::Options;

const CHANNELS: usize = 64;
const WIDTH: usize = 64;
const SHAPE: [usize; 4] = [CHANNELS, CHANNELS, 1, 1];
/// No power of two, so that a code times it must be rounded.
const SCALE: f16 = f16::from_f32_const(0.01);
/// Each row of the weight starts with these, and repeats the first from then on.
const CODES: [i8; 3] = [127, -63, -1];

/// The probes are the first columns of the input.
#[derive(Clone, Copy)]
enum Probe {
    /// One product, which shows that the weight is read at all.
    Single,
    /// The codes add up to more than fp16 holds, and the weights to about 1200.
    Overflowing,
    /// The codes cancel, and the rounded weights do not.
    Cancelling,
}

const PROBES: [Probe; 3] = [Probe::Single, Probe::Overflowing, Probe::Cancelling];

impl Probe {
    fn input(self, channel: usize) -> f32 {
        match (self, channel) {
            (Self::Single, 0) => 1.0,
            (Self::Overflowing, _) => 16.0,
            (Self::Cancelling, 0 | 2) => 16.0,
            (Self::Cancelling, 1) => 32.0,
            _ => 0.0,
        }
    }

    /// Whether `actual` is the sum over weights that were each scaled and rounded first.
    fn matches_scaling_first(self, actual: f32) -> bool {
        let term = |channel| self.input(channel) * scaled(CODES[code_index(channel)]).to_f32();
        let expected: f32 = (0..CHANNELS).map(term).sum();
        (actual - expected).abs() <= 0.02 * expected.abs()
    }
}

fn code_index(channel: usize) -> usize {
    if channel < CODES.len() { channel } else { 0 }
}

fn scaled(code: i8) -> f16 {
    f16::from(code) * SCALE
}

type Definition = (OpKind, Vec<(&'static str, Arg)>);

/// The same weight in three forms. The table holds the scaled numbers, so it has no scale to apply late.
fn definitions() -> [Definition; 3] {
    let indices = || (0..CHANNELS * CHANNELS).map(|at| code_index(at % CHANNELS));
    let codes = Tensor::new(SHAPE, indices().map(|index| CODES[index]).collect());
    let scales = Tensor::new([CHANNELS], vec![SCALE; CHANNELS]);
    let zeros = Tensor::new([CHANNELS], vec![0i8; CHANNELS]);
    let packed =
        Tensor::from_integers(TensorType::new(DType::UInt4, SHAPE), indices().map(|index| index as i128));
    let table =
        Tensor::new([1, 1, 1, 1, 16, 1], (0..16).map(|index| scaled(CODES[code_index(index)])).collect());
    [
        (
            OpKind::ConstexprAffineDequantize,
            args![axis = 0, quantized_data = codes.clone(), scale = scales.clone(), zero_point = zeros],
        ),
        (
            OpKind::ConstexprBlockwiseShiftScale,
            args![data = codes, scale = scales.reshape([CHANNELS, 1, 1, 1])],
        ),
        (OpKind::ConstexprLutToDense, args![indices = packed, lut = table]),
    ]
}

/// The first output channel's result for each probe.
fn measure(engine: &impl Engine, (kind, arguments): Definition) -> Result<[f32; 3]> {
    let sample = Sample::new(&[("x", [1, CHANNELS, 1, WIDTH])], |builder, x| {
        let weight = builder.op(kind, arguments)?;
        pointwise(builder, x[0], weight)
    })?;
    let element = |at: usize| PROBES.get(at % WIDTH).map_or(0.0, |probe| probe.input(at / WIDTH));
    let input = Tensor::new([CHANNELS, WIDTH], (0..CHANNELS * WIDTH).map(element).collect());
    let outputs = first_run::evaluate(engine, &engine.load(&sample.source)?, |_| input.clone())?;
    let results = outputs.get("y").and_then(|y| y.first_chunk().copied());
    Ok(results.unwrap_or([f32::NAN; 3]))
}

/// `None` if the weight is not even read right.
fn order([single, overflowing, cancelling]: [f32; 3]) -> Option<&'static str> {
    if !Probe::Single.matches_scaling_first(single) {
        return None;
    }
    let has_overflowed = !Probe::Overflowing.matches_scaling_first(overflowing);
    Some(if cancelling == 0.0 && has_overflowed {
        "after the sum, which overflows"
    } else if cancelling == 0.0 {
        "after the sum or without rounding, and nothing overflows"
    } else if Probe::Cancelling.matches_scaling_first(cancelling) && !has_overflowed {
        "before the sum"
    } else {
        "neither order"
    })
}

pub fn run(options: &Options) -> Finding {
    let engine = open(options, options.settings().for_apple())?;
    let mut status = Noted;
    let mut answers = Vec::new();
    for definition in definitions() {
        let kind = definition.0;
        answers.push(match measure(&engine, definition) {
            Err(error) => format!("{kind}: no answer ({error})"),
            Ok(results) => {
                let order = order(results).unwrap_or_else(|| {
                    status = Failed;
                    "wrong numbers"
                });
                format!("{kind}: {order} {results:?}")
            }
        });
    }
    Ok((status, answers.join("; ")))
}
