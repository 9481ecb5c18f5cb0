//! Reductions, softmax and layer norm: exact inside and rounded once, but for the logarithms of sums.

use anekit_cpu::Threads;
use anekit_mil::halves::widen;
use anekit_mil::ops::{Call, reduction};
use anekit_mil::{OpKind, Result, Tensor, f16};

use crate::fp16::{halves, operand, rounded, store};
use crate::functions::{Lookup, Unary};
use crate::mac::round_ties_away;
use crate::machine::Machine;

/// `x` with the given axes moved last, and the order of axes that this is.
fn axes_last(x: &Tensor, axes: &[usize]) -> (Tensor, Vec<usize>) {
    let order: Vec<_> =
        (0..x.ty().rank()).filter(|axis| !axes.contains(axis)).chain(axes.iter().copied()).collect();
    (if order.is_sorted() { x.clone() } else { x.permute(&order) }, order)
}

/// Undoes [`axes_last`].
fn axes_back(x: Tensor, order: &[usize]) -> Tensor {
    let mut back = vec![0; order.len()];
    order.iter().enumerate().for_each(|(position, &axis)| back[axis] = position);
    if back.is_sorted() { x } else { x.permute(&back) }
}

pub fn reduce(_: &Machine, call: &Call) -> Result<Tensor> {
    let result = call.result_type();
    let (x, _) = axes_last(&operand(call, "x")?, &reduction::axes(call)?);
    let sum = |group: &[f32]| group.iter().map(|&x| f64::from(x)).sum::<f64>();
    let reduced = |group: &[f32]| match call.op.kind {
        OpKind::ReduceMax => group.iter().copied().fold(f32::NEG_INFINITY, f32::max).into(),
        OpKind::ReduceMin => group.iter().copied().fold(f32::INFINITY, f32::min).into(),
        OpKind::ReduceMean => sum(group) / group.len() as f64,
        _ => sum(group),
    };
    let floats = x.to_f32();
    let groups = floats.chunks_exact(x.count() / result.count());
    Ok(Tensor::new(result.shape.clone(), groups.map(|group| round_ties_away(reduced(group))).collect()))
}

/// Unlike softmax, this subtracts no maximum, so the exponential of a large logit overflows.
pub fn log_sum(_: &Machine, call: &Call) -> Result<Tensor> {
    let result = call.result_type();
    let (x, _) = axes_last(&operand(call, "x")?, &reduction::axes(call)?);
    let exp = Lookup::of(Unary::Exp);
    let log = Lookup::of(Unary::Log);
    let term = |&x: &f16| if call.op.kind == OpKind::ReduceLogSum { x } else { exp.at(x) }.to_f64();
    let groups = halves(&x).chunks_exact(x.count() / result.count());
    let logarithms = groups.map(|group| log.at(round_ties_away(group.iter().map(term).sum())));
    Ok(Tensor::new(result.shape.clone(), logarithms.collect()))
}

pub fn softmax(Machine { threads, .. }: &Machine, call: &Call) -> Result<Tensor> {
    let (x, order) = axes_last(&operand(call, "x")?, &[reduction::softmax_axis(call)?]);
    Ok(axes_back(softmax_of_rows(threads, &x), &order))
}

/// The maximum is subtracted first (N-SOFTMAX). Infinity minus itself is 0, so infinite entries share all the mass.
pub fn softmax_of_rows(threads: &Threads, x: &Tensor) -> Tensor {
    // exp of anything lower rounds to zero in fp16, and adds nothing that fp32 could hold to a sum of 1 or more.
    const NEGLIGIBLE: f32 = -40.0;
    let mut result = halves(x).to_vec();
    let width = x.ty().width();
    threads.for_chunks(&mut result, 4096usize.next_multiple_of(width), |_, rows| {
        let mut floats = vec![0.0; width];
        for row in rows.chunks_exact_mut(width) {
            widen(row, &mut floats);
            let top = floats.iter().fold(f32::NEG_INFINITY, |top, &x| if x > top { x } else { top });
            let mut total = 0f64;
            for x in &mut floats {
                let below = if *x == top { 0.0 } else { *x - top };
                *x = 0.0;
                if below > NEGLIGIBLE {
                    *x = below.exp();
                    total += f64::from(*x);
                }
            }
            floats.iter_mut().for_each(|x| *x /= total as f32);
            store(&mut floats, row);
        }
    });
    Tensor::new(x.shape(), result)
}

/// An infinity, which is what a NaN entered as, counts as the largest finite value (N-NAN).
pub fn layer_norm(_: &Machine, call: &Call) -> Result<Tensor> {
    let input = call.id("x")?;
    let x = operand(call, "x")?;
    let finite = halves(&x).iter().map(|half| half.clamp(f16::MIN, f16::MAX)).collect();
    let mut values = vec![None; call.op.operands().max().unwrap_or(input).0 + 1];
    call.op.operands().for_each(|operand| values[operand.0] = call.value(operand).ok().cloned());
    values[input.0] = Some(Tensor::new(x.shape(), finite));
    Ok(rounded(&Call::with_values(call.function, call.op, &values).evaluate()?[0]))
}
