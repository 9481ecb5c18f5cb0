//! The ops that go through the multiply-accumulate path.

use anekit_cpu::Threads;
use anekit_mil::ops::Call;
use anekit_mil::ops::convolution::{Conv, Window};
use anekit_mil::ops::matrix::Matmul;
use anekit_mil::{Result, Tensor, f16, shape};

use crate::elementwise::zip;
use crate::fp16::{halves, operand, rounded};
use crate::mac::{Batch, dot};
use crate::machine::Machine;
use crate::reductions::softmax_of_rows;

/// `[..., rows, depth]` times `[..., depth, columns]`, where the leading axes broadcast.
fn multiply(threads: &Threads, x: &Tensor, y: &Tensor) -> Result<Tensor> {
    multiply_onto(threads, &[], x, y)
}

/// The same, where each row's sums start from a bias.
fn multiply_onto(threads: &Threads, biases: &[f16], x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let split = |operand: &Tensor| {
        let (batch, matrix) = operand.shape().split_last_chunk::<2>().expect("it is a batch of matrices");
        (batch.to_vec(), *matrix)
    };
    let (x_batch, [rows, depth]) = split(x);
    let (y_batch, [_, columns]) = split(y);
    let batch = shape::broadcast(&x_batch, &y_batch)?;
    let whole = |matrix: [usize; 2]| [&batch[..], &matrix].concat();
    let x = x.broadcast_to(&whole([rows, depth]));
    let y = y.broadcast_to(&whole([depth, columns]));
    let product = Batch { biases, count: batch.iter().product(), rows, depth, columns };
    Ok(Tensor::new(whole([rows, columns]), product.multiply(threads, halves(&x), halves(&y))))
}

/// The op's bias for each output. Empty if it has none.
fn biases(call: &Call) -> Result<Vec<f16>> {
    Ok(if call.has("bias") { halves(&operand(call, "bias")?).to_vec() } else { Vec::new() })
}

pub fn matmul(Machine { threads, .. }: &Machine, call: &Call) -> Result<Tensor> {
    let Matmul { x_shape, y_shape, transpose_x, transpose_y, .. } = Matmul::of(call)?;
    let arrange = |name, shape: Vec<usize>, transpose: bool| {
        operand(call, name).map(|x| if transpose { x.reshape(shape).transpose() } else { x.reshape(shape) })
    };
    let x = arrange("x", x_shape, transpose_x)?;
    let y = arrange("y", y_shape, transpose_y)?;
    Ok(multiply(threads, &x, &y)?.reshape(call.result_type().shape.clone()))
}

pub fn linear(Machine { threads, .. }: &Machine, call: &Call) -> Result<Tensor> {
    let x = operand(call, "x")?;
    let columns = x.reshape([x.ty().rows(), x.ty().width()]).transpose();
    let sums = multiply_onto(threads, &biases(call)?, &operand(call, "weight")?, &columns)?;
    Ok(sums.transpose().reshape(call.result_type().shape.clone()))
}

/// MIL's own equation, `nchw,nwhr->nchr`, is a matrix product for each `h`. Any other is exact, and rounded.
pub fn einsum(Machine { threads, .. }: &Machine, call: &Call) -> Result<Tensor> {
    let equation = call.text_or("equation", "")?.replace(' ', "");
    let pattern = |equation: &str| equation.chars().map(|letter| equation.find(letter)).collect::<Vec<_>>();
    if ["nchw,nwhr->nchr", "chw,whr->chr"].map(pattern).contains(&pattern(&equation)) {
        let swap = |x: &Tensor| x.reshape(shape::with_rank(x.shape(), 4)).permute(&[0, 2, 1, 3]);
        let operand = |at: usize| call.value(call.op.list("values")[at]).map(|x| swap(&rounded(x)));
        let x = operand(0)?;
        let y = operand(1)?;
        if x.shape()[3] == y.shape()[2] {
            return Ok(swap(&multiply(threads, &x, &y)?).reshape(call.result_type().shape.clone()));
        }
    }
    Ok(rounded(&call.evaluate()?[0]))
}

/// The mask is ignored (R-SDPA-MASK).
pub fn attention(Machine { threads, .. }: &Machine, call: &Call) -> Result<Tensor> {
    let query = operand(call, "query")?;
    let scores = multiply(threads, &query, &operand(call, "key")?.transpose())?;
    let scale = Tensor::scalar(f16::from_f32((query.ty().width() as f32).sqrt().recip()));
    let scores = zip(threads, &scores, &scale, scores.shape(), |score, scale| score * scale);
    multiply(threads, &softmax_of_rows(threads, &scores), &operand(call, "value")?)
}

pub fn conv(machine: &Machine, call: &Call) -> Result<Tensor> {
    convolve(machine, call, &Conv::of(call)?, &operand(call, "weight")?, Window::source)
}

/// A convolution whose windows run from outputs to inputs.
pub fn conv_transpose(machine: &Machine, call: &Call) -> Result<Tensor> {
    let adjoint @ Conv { groups, group_inputs, group_outputs, .. } = Conv::of_transposed(call)?;
    let turn = |window: Window| Window { input: window.output, output: window.input, ..window };
    let height = turn(adjoint.height);
    let width = turn(adjoint.width);
    let conv = Conv { group_inputs: group_outputs, group_outputs: group_inputs, height, width, ..adjoint };
    let weight = operand(call, "weight")?.reshape([groups, group_outputs, group_inputs, conv.taps()]);
    let source = |window: &Window, position: usize, tap: usize| {
        let offset = (position + window.pad_before).checked_sub(tap * window.dilation)?;
        Some(offset / window.stride).filter(|&at| offset.is_multiple_of(window.stride) && at < window.input)
    };
    convolve(machine, call, &conv, &weight.permute(&[0, 2, 1, 3]), source)
}

/// `kernels` are `[outputs, group inputs, taps...]`, and `source` says what a tap sees at an output position.
fn convolve(
    Machine { threads, noise, .. }: &Machine,
    call: &Call,
    conv: &Conv,
    kernels: &Tensor,
    source: fn(&Window, usize, usize) -> Option<usize>,
) -> Result<Tensor> {
    let x = operand(call, "x")?;
    let depth = conv.patch_length();
    let positions = conv.positions();
    let biases = &biases(call)?;
    let batch = Batch {
        biases,
        count: conv.batch * conv.groups,
        rows: conv.group_outputs,
        depth,
        columns: positions,
    };
    let mut sums = if conv.is_pointwise() && conv.height.pad_before + conv.width.pad_before == 0 && depth > 1
    {
        batch.multiply(threads, halves(kernels), halves(&x))
    } else {
        let places = places(conv, source);
        let plane = conv.height.input * conv.width.input;
        let taps = conv.taps();
        let gather = |index: usize, row: usize, first: usize, target: &mut [f16]| {
            let inputs = &halves(&x)[(index * conv.group_inputs + row / taps) * plane..][..plane];
            for (target, &place) in target.iter_mut().zip(&places[row % taps * positions + first..]) {
                *target = inputs.get(place as usize).copied().unwrap_or(f16::ZERO);
            }
        };
        if depth > 1 {
            batch.multiply_gathered(threads, halves(kernels), &gather)
        } else {
            let mut seen = vec![f16::ZERO; positions];
            let mut sums = Vec::with_capacity(batch.count * batch.rows * positions);
            for index in 0..batch.count {
                gather(index, 0, 0, &mut seen);
                for output in (0..batch.rows).map(|row| index % conv.groups * batch.rows + row) {
                    let bias = biases.get(output).copied().unwrap_or_default();
                    let weight = [halves(kernels)[output]];
                    // One product is no sum, and is exempt from the ceiling (N-CEILING).
                    sums.extend(seen.iter().map(|&x| dot(bias, &weight, &[x], f64::INFINITY)));
                }
            }
            sums
        }
    };
    noise.iter().for_each(|noise| noise.disturb_sums(&mut sums));
    Ok(Tensor::new(call.result_type().shape.clone(), sums))
}

/// For each tap and each output position, the place in an input plane; past its end for padding.
fn places(Conv { height, width, .. }: &Conv, source: fn(&Window, usize, usize) -> Option<usize>) -> Vec<u32> {
    let mut places = Vec::new();
    for (down, across) in (0..height.size).flat_map(|down| (0..width.size).map(move |across| (down, across)))
    {
        let columns: Vec<_> = (0..width.output).map(|position| source(width, position, across)).collect();
        for row in (0..height.output).map(|position| source(height, position, down)) {
            let place = |column: &Option<usize>| Some((row? * width.input + (*column)?) as u32);
            places.extend(columns.iter().map(|column| place(column).unwrap_or(u32::MAX)));
        }
    }
    places
}
