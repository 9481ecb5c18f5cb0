//! Elementwise ops. They keep the whole fp16 range, subnormals included, and round ties away from zero.

use anekit_cpu::Threads;
use anekit_mil::halves::widen;
use anekit_mil::ops::Call;
use anekit_mil::ops::elementwise::Gelu;
use anekit_mil::shape::BroadcastRows;
use anekit_mil::{Result, Tensor, f16};

use crate::fp16::{halves, operand, store};
use crate::functions::{self, Lookup, Unary};
use crate::machine::Machine;

const TASK_ELEMENTS: usize = 1 << 14;
const BLOCK: usize = 512;

/// Generic over the operation, so that each gets a loop of its own that can be vectorised.
pub fn binary(machine: &Machine, call: &Call, operation: impl Fn(f32, f32) -> f32 + Sync) -> Result<Tensor> {
    let x = operand(call, "x")?;
    let y = operand(call, "y")?;
    Ok(zip(&machine.threads, &x, &y, &call.result_type().shape, operation))
}

/// A product with the reciprocal, which the compiler works out for a constant and the table gives otherwise.
pub fn divide(Machine { threads, .. }: &Machine, call: &Call) -> Result<Tensor> {
    let divisor = operand(call, "y")?;
    let reciprocal = if call.function.constant(call.id("y")?).is_some() {
        Tensor::new(divisor.shape(), halves(&divisor).iter().map(|&y| f16::ONE / y).collect())
    } else {
        look_up(threads, Lookup::of(Unary::Inverse), &divisor)
    };
    Ok(zip(threads, &operand(call, "x")?, &reciprocal, &call.result_type().shape, |x, y| x * y))
}

/// With a computed exponent it is log2, a product and exp2. Nobody has reported how a constant one is compiled.
pub fn power(Machine { threads, .. }: &Machine, call: &Call) -> Result<Tensor> {
    let x = &operand(call, "x")?;
    let y = &operand(call, "y")?;
    let shape = &call.result_type().shape;
    if call.function.constant(call.id("y")?).is_some() {
        return Ok(zip(threads, x, y, shape, |x, y| f64::from(x).powf(y.into()) as f32));
    }
    let logarithms = look_up(threads, Lookup::of(Unary::Log2), x);
    let exponents = zip(threads, &logarithms, y, shape, |x, y| x * y);
    Ok(look_up(threads, Lookup::of(Unary::Exp2), &exponents))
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
    let operands = [halves(x), halves(y)];
    let width = rows.width();
    let mut result = vec![f16::ZERO; shape.iter().product()];
    let task = if width > TASK_ELEMENTS { TASK_ELEMENTS } else { TASK_ELEMENTS.next_multiple_of(width) };
    threads.for_chunks(&mut result, task, |mut at, mut rest| {
        let mut floats = [[0f32; BLOCK]; 2];
        while !rest.is_empty() {
            let column = at % width;
            let length = BLOCK.min(width - at % width).min(rest.len());
            for ((floats, source), operand) in floats.iter_mut().zip(rows.sources(at / width)).zip(operands) {
                match &operand[source] {
                    [only] => floats[..length].fill(only.to_f32()),
                    row => widen(&row[column..][..length], &mut floats[..length]),
                }
            }
            let [left, right] = &mut floats;
            left[..length].iter_mut().zip(&*right).for_each(|(x, &y)| *x = operation(*x, y));
            store(&mut left[..length], rest.split_off_mut(..length).expect("the length fits"));
            at += length;
        }
    });
    Tensor::new(shape, result)
}

pub fn gelu(machine: &Machine, call: &Call) -> Result<Tensor> {
    match Gelu::of(call)? {
        Gelu::Exact | Gelu::Tanh => unary(machine, call, Unary::Gelu),
        Gelu::Sigmoid => unary(machine, call, Unary::SigmoidGelu),
    }
}

pub fn unary(Machine { threads, noise, .. }: &Machine, call: &Call, function: Unary) -> Result<Tensor> {
    let mut x = operand(call, "x")?;
    // An inverse without an epsilon gets none, as measured.
    if call.has("epsilon") {
        x = zip(threads, &x, &operand(call, "epsilon")?.reshape([]), x.shape(), |x, epsilon| x + epsilon);
    }
    let lookup = Lookup::of(function);
    let Some(noise) = *noise else { return Ok(look_up(threads, lookup, &x)) };
    let disturb = |&x: &f16| functions::disturbed(function, x, noise).unwrap_or(lookup.at(x));
    Ok(Tensor::new(x.shape(), halves(&x).iter().map(disturb).collect()))
}

fn look_up(threads: &Threads, lookup: Lookup, x: &Tensor) -> Tensor {
    let source = halves(x);
    let mut result = vec![f16::ZERO; source.len()];
    threads.for_chunks(&mut result, TASK_ELEMENTS, |start, part| {
        part.iter_mut().zip(&source[start..]).for_each(|(y, &x)| *y = lookup.at(x));
    });
    Tensor::new(x.shape(), result)
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::mac::round_ties_away;

    #[test]
    fn sums_and_products_are_the_exact_ones_with_ties_away_from_zero() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        let mut operand = || {
            // Few bits of fraction make ties common.
            let draw =
                |_| f16::from_bits(random.random::<u16>() & [0xFBFF, 0xBF00][random.random_range(0..2)]);
            Tensor::new([20_000], (0..20_000).map(draw).collect())
        };
        let x = operand();
        let y = operand();
        let check = |fast: fn(f32, f32) -> f32, exact: fn(f64, f64) -> f64| {
            let actual = zip(&Threads::new(1), &x, &y, x.shape(), fast);
            for ((actual, x), y) in halves(&actual).iter().zip(x.to_f64()).zip(y.to_f64()) {
                assert_eq!(actual.to_bits(), round_ties_away(exact(x, y)).to_bits(), "{x} and {y}");
            }
        };
        check(|x, y| x + y, |x, y| x + y);
        check(|x, y| x * y, |x, y| x * y);
    }
}
