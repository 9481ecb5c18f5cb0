//! Fourier transforms, as products with constant matrices, and the windows that go with them.

use std::f64::consts::TAU;

use anekit_mil::{DType, Result, Tensor, ensure};

use super::{Definition, Node, Value, op};
use crate::onnx::tensors::extents;

const WINDOW: &str = "output_datatype periodic";

pub const OPS: &[Definition] = &[
    op("HannWindow", 1, WINDOW, |node| window(node, [0.5, 0.5, 0.0])),
    op("BlackmanWindow", 1, WINDOW, |node| window(node, [0.42, 0.5, 0.08])),
    op("HammingWindow", 1, "alpha beta output_datatype periodic", |node| {
        let (alpha, beta) = if node.opset < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (0.54, 0.46) };
        window(node, [node.float("alpha", alpha)?, node.float("beta", beta)?, 0.0])
    }),
    op("DFT", 3, "axis inverse onesided", fourier)
        .in_fp32()
        .limited("Lengths up to 4096; `inverse` only with `onesided`"),
    op("STFT", 4, "onesided", short_time).in_fp32().limited("Lengths up to 4096"),
];

/// Added to the imaginary parts of a short-time transform. PyTorch exports `angle` in a form that gives NaN for a silent bin,
/// and minus pi for a negative one whose imaginary part is zero, as that of the first bin always is.
const NUDGE: f32 = 1e-30;

fn length(value: Value) -> Result<usize> {
    Ok(extents(&[value.known_integer()?])?[0])
}

fn window(node: Node, [constant, first, second]: [f64; 3]) -> Result<Value> {
    let size = length(node.input(0)?)?;
    let period = size as f64 - if node.flag("periodic", true)? { 0.0 } else { 1.0 };
    node.emitter.table(node.dtype("output_datatype")?.unwrap_or(DType::Fp32), &[size], |index| {
        let angle = TAU * index as f64 / period;
        constant - first * angle.cos() + second * (2.0 * angle).cos()
    })
}

/// Transforms `[..., samples, parts]`, where a real signal has one part and a complex one two. The signal is
/// cut, or taken to continue with zeros, to make `length`. The inverse takes one side, and gives a real signal.
fn transform(x: Value, length: usize, is_inverse: bool, is_one_sided: bool) -> Result<Value> {
    let own = x.shape_from_rank(2)?;
    let axis = own.len() - 2;
    let parts = own[own.len() - 1];
    ensure!(matches!(parts, 1 | 2), "the last axis must hold 1 or 2 parts, but the shape is {own:?}");
    ensure!((1..=4096).contains(&length), "a transform's length must be from 1 to 4096, not {length}");
    let half = length / 2 + 1;
    let samples = own[axis].min(if is_inverse { half } else { length });
    let (bins, made) = if is_inverse { (length, 1) } else { (if is_one_sided { half } else { length }, 2) };
    let matrix = x.emitter.table(x.dtype(), &[samples * parts, bins * made], |index| {
        let row = index / (bins * made);
        let column = index % (bins * made);
        let sample = row / parts;
        let bin = column / made;
        let angle =
            TAU * (sample * bin % length) as f64 / length as f64 * if is_inverse { 1.0 } else { -1.0 };
        let (mut sin, cos) = angle.sin_cos();
        if !is_inverse && parts == 1 && (2 * bin).is_multiple_of(length) {
            sin = 0.0;
        }
        // A bin that has a mirror image stands for both.
        let copies = if !(2 * sample).is_multiple_of(length) { 2.0 } else { 1.0 };
        [[cos, sin], [-sin, cos]][row % parts][column % made]
            * if is_inverse { copies / length as f64 } else { 1.0 }
    })?;
    let rows = x.narrow(axis, 0, samples)?.reshape(&[own[..axis].iter().product(), samples * parts])?;
    rows.matmul(matrix)?.reshape(&[&own[..axis], &[bins, made]].concat())
}

fn fourier(node: Node) -> Result<Value> {
    let x = node.input(0)?;
    let is_inverse = node.flag("inverse", false)?;
    let is_one_sided = node.flag("onesided", false)?;
    ensure!(!is_inverse || is_one_sided, "`inverse` is supported only with `onesided`");
    let axis = node
        .optional(2)?
        .map_or_else(|| node.int("axis", if node.opset < 20 { 1 } else { -2 }), Value::known_integer)?;
    let axis = x.axis(axis)?;
    let last = x.shape_from_rank(2)?.len() - 2;
    ensure!(axis <= last, "the last axis holds the parts of a number, so it cannot be transformed");
    let samples = x.shape()[axis];
    let default = if is_inverse { 2 * samples.saturating_sub(1) } else { samples };
    transform(
        x.move_axis(axis, last)?,
        node.optional(1)?.map_or(Ok(default), length)?,
        is_inverse,
        is_one_sided,
    )?
    .move_axis(last, axis)
}

fn short_time(node: Node) -> Result<Value> {
    let x = node.input(0)?;
    // PyTorch leaves out the axis of a real signal's one part.
    let x = if x.rank() == 2 { x.insert_axis(2)? } else { x };
    let step = length(node.input(1)?)?;
    let window = node.optional(2)?;
    let [_, samples, _] = x.dims()?;
    let size = node.optional(3)?.map_or(Ok(window.map_or(samples, Value::count)), length)?;
    ensure!(
        step > 0 && (1..=samples).contains(&size),
        "frames of {size} in steps of {step} do not fit {samples} samples"
    );
    let places = node.emitter.table(DType::Int32, &[(samples - size) / step + 1, size], |at| {
        (at / size * step + at % size) as f64
    })?;
    let frames = x.gather(1, places)?;
    let frames = window.map_or(Ok(frames), |window| frames.mul(window.along(2, 4)?))?;
    let bins = transform(frames, size, false, node.flag("onesided", true)?)?;
    bins.add(node.emitter.tensor(Tensor::new([2], vec![0.0, NUDGE]).cast(bins.dtype())))
}
