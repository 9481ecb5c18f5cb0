//! Reductions, softmax and layer norm: exact inside, and rounded once.

use anekit_mil::halves::widen;
use anekit_mil::ops::{Call, reduction};
use anekit_mil::{Result, Tensor, f16};

use crate::elementwise::store;
use crate::interpreter::{halves, operand};
use crate::mac::round_ties_away;
use crate::machine::Machine;

/// `x` with the given axes moved last, and the order of axes that this is.
fn axes_last(x: &Tensor, axes: &[usize]) -> (Tensor, Vec<usize>) {
    let order: Vec<_> =
        (0..x.ty().rank()).filter(|axis| !axes.contains(axis)).chain(axes.iter().copied()).collect();
    (if order.is_sorted() { x.clone() } else { x.permute(&order) }, order)
}

pub fn reduce(_: &Machine, call: &Call) -> Result<Tensor> {
    let result = call.result_type();
    let (x, _) = axes_last(&operand(call, "x")?, &reduction::axes(call)?);
    let sum = |group: &[f32]| group.iter().map(|&x| f64::from(x)).sum::<f64>();
    let reduced = |group: &[f32]| match call.op.kind.as_str() {
        "reduce_max" => group.iter().copied().fold(f32::NEG_INFINITY, f32::max).into(),
        "reduce_min" => group.iter().copied().fold(f32::INFINITY, f32::min).into(),
        "reduce_mean" => sum(group) / group.len() as f64,
        _ => sum(group),
    };
    let floats = x.to_f32();
    let groups = floats.chunks_exact(x.count() / result.count());
    Ok(Tensor::new(result.shape.clone(), groups.map(|group| round_ties_away(reduced(group))).collect()))
}

/// The maximum is subtracted first (N-SOFTMAX). Infinity minus itself is 0, so infinite entries share all the mass.
pub fn softmax(Machine { threads, .. }: &Machine, call: &Call) -> Result<Tensor> {
    // exp of anything lower rounds to zero in fp16, and adds nothing that fp32 could hold to a sum of 1 or more.
    const NEGLIGIBLE: f32 = -40.0;
    let (x, order) = axes_last(&operand(call, "x")?, &[reduction::softmax_axis(call)?]);
    let (mut result, width) = (halves(&x).to_vec(), x.ty().width());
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
            store(&floats, row);
        }
    });
    let mut back = vec![0; order.len()];
    order.iter().enumerate().for_each(|(position, &axis)| back[axis] = position);
    let result = Tensor::new(x.shape(), result);
    Ok(if back.is_sorted() { result } else { result.permute(&back) })
}

pub fn layer_norm(_: &Machine, call: &Call) -> Result<Tensor> {
    let exact = call.evaluate()?.remove(0);
    let mut result = vec![f16::ZERO; exact.count()];
    store(&exact.to_f32(), &mut result);
    Ok(Tensor::new(exact.shape(), result))
}
