//! Elementwise ops. They keep the whole fp16 range, subnormals included, and round to nearest even.

use anekit_cpu::Threads;
use anekit_mil::halves::{narrow, widen};
use anekit_mil::ops::Call;
use anekit_mil::shape::BroadcastRows;
use anekit_mil::{Result, Tensor, f16};
use half::slice::HalfFloatSliceExt;

use crate::interpreter::{halves, operand};
use crate::machine::Machine;
use crate::tables;

const TASK_ELEMENTS: usize = 1 << 14;
const BLOCK: usize = 512;

/// Rounds results to fp16. What IEEE 754 calls invalid gives zero (N-INVALID), and zero has no sign.
pub fn store(floats: &[f32], target: &mut [f16]) {
    narrow(floats, target);
    for bits in target.reinterpret_cast_mut() {
        *bits = if (1..=0x7C00).contains(&(*bits & 0x7FFF)) { *bits } else { 0 };
    }
}

pub fn is_binary(kind: &str) -> bool {
    matches!(kind, "add" | "sub" | "mul" | "real_div" | "pow" | "maximum" | "minimum")
}

pub fn binary(Machine { threads, .. }: &Machine, call: &Call) -> Result<Tensor> {
    let (x, y, shape) = (&operand(call, "x")?, &operand(call, "y")?, &call.result_type().shape);
    Ok(match call.op.kind.as_str() {
        "add" => zip(threads, x, y, shape, |x, y| x + y),
        "sub" => zip(threads, x, y, shape, |x, y| x - y),
        "mul" => zip(threads, x, y, shape, |x, y| x * y),
        "real_div" => zip(threads, x, y, shape, |x, y| x / y),
        "maximum" => zip(threads, x, y, shape, f32::max),
        "minimum" => zip(threads, x, y, shape, f32::min),
        _ => zip(threads, x, y, shape, |x, y| f64::from(x).powf(y.into()) as f32),
    })
}

/// fp32 has more than twice the bits of fp16, so for the basic operations rounding twice is rounding once.
pub fn zip(
    threads: &Threads,
    x: &Tensor,
    y: &Tensor,
    shape: &[usize],
    operation: impl Fn(f32, f32) -> f32 + Sync,
) -> Tensor {
    let rows = BroadcastRows::new(shape, [x.shape(), y.shape()]);
    let (operands, width) = ([halves(x), halves(y)], rows.width());
    let mut result = vec![f16::ZERO; shape.iter().product()];
    let task = if width > TASK_ELEMENTS { TASK_ELEMENTS } else { TASK_ELEMENTS.next_multiple_of(width) };
    threads.for_chunks(&mut result, task, |mut at, mut rest| {
        let mut floats = [[0f32; BLOCK]; 2];
        while !rest.is_empty() {
            let (column, length) = (at % width, BLOCK.min(width - at % width).min(rest.len()));
            for ((floats, source), operand) in floats.iter_mut().zip(rows.sources(at / width)).zip(operands) {
                match &operand[source] {
                    [only] => floats[..length].fill(only.to_f32()),
                    row => widen(&row[column..][..length], &mut floats[..length]),
                }
            }
            let [left, right] = &mut floats;
            left[..length].iter_mut().zip(&*right).for_each(|(x, &y)| *x = operation(*x, y));
            store(&left[..length], rest.split_off_mut(..length).expect("the length fits"));
            at += length;
        }
    });
    Tensor::new(shape, result)
}

pub fn unary(Machine { threads, noise, .. }: &Machine, call: &Call) -> Result<Tensor> {
    let mut x = operand(call, "x")?;
    // The default epsilons of rsqrt and log round to zero; that of inverse is left out, as measured.
    if call.has("epsilon") {
        x = zip(threads, &x, &operand(call, "epsilon")?.reshape([]), x.shape(), |x, epsilon| x + epsilon);
    }
    let name = tables::name(call)?;
    let (table, source) = (tables::lookup(name), halves(&x));
    if let Some(noise) = *noise {
        let disturb = |x: &f16| tables::disturbed(name, *x, noise).unwrap_or(table[usize::from(x.to_bits())]);
        return Ok(Tensor::new(x.shape(), source.iter().map(disturb).collect()));
    }
    let mut result = vec![f16::ZERO; source.len()];
    threads.for_chunks(&mut result, TASK_ELEMENTS, |start, part| {
        part.iter_mut().zip(&source[start..]).for_each(|(y, x)| *y = table[usize::from(x.to_bits())]);
    });
    Ok(Tensor::new(x.shape(), result))
}
