//! The loss, the backward composites, and the sums that gradients need.

use anekit_mil::Result;
use anekit_mil::ops::Call;
use anekit_mil::ops::elementwise::Gelu;
use anekit_mil::ops::reduction::Norm;
use anekit_mil::ops::training::{Activation, scatter_into, targets};
use rten_simd::{SimdOp, SimdUnaryOp};
use rten_vecmath::{Exp, MaxNum, Sigmoid, Softmax, Sum, SumSquareSub};

use super::TASK_ELEMENTS;
use crate::buffers::Buffer;
use crate::gemm::Machine;
use crate::pointwise::Binary;

pub fn cross_entropy(machine: &Machine, call: &Call) -> Result<Buffer> {
    let logits = call.tensor("logits")?.to_f32();
    let (targets, weight) = targets(call)?;
    let width = call.ty("logits")?.width();
    let mut losses = vec![0f64; targets.len()];
    machine.threads.for_chunks(&mut losses, TASK_ELEMENTS.div_ceil(width), |first, losses| {
        for (index, loss) in (first..).zip(losses) {
            let row = &logits[index * width..][..width];
            let mut shares = machine.buffers.take(width);
            let top = MaxNum::new(row).dispatch();
            shares.iter_mut().zip(row).for_each(|(share, logit)| *share = logit - top);
            Exp {}.map_mut(&mut shares);
            *loss = targets[index].map_or(0.0, |target| {
                f64::from(top - row[target]) + f64::from(Sum::new(&shares).dispatch()).ln()
            });
        }
    });
    Ok(machine.fill_rows(call, 1, |_, result| result[0] = (weight * losses.iter().sum::<f64>()) as f32))
}

pub fn cross_entropy_grad(machine: &Machine, call: &Call) -> Result<Buffer> {
    let logits = call.tensor("logits")?;
    let (targets, weight) = targets(call)?;
    let factor = (weight * call.number_or("gradient", 1.0)?) as f32;
    Ok(machine.fill_rows(call, logits.ty().width(), |index, row| {
        let Some(target) = targets[index] else { return row.fill(0.0) };
        logits.read_f32(index * row.len(), row);
        Softmax::new_mut(row).dispatch()[target] -= 1.0;
        Binary::Mul.apply(row, &[factor]);
    }))
}

pub fn activation_grad(machine: &Machine, call: &Call) -> Result<Option<Buffer>> {
    let activation = Activation::of(call)?;
    let x = call.tensor("x")?.to_f32();
    let gradient = call.tensor("gradient")?.to_f32();
    Ok((activation != Activation::Gelu(Gelu::Exact)).then(|| {
        machine.fill_rows(call, TASK_ELEMENTS, |index, part| {
            let operands = || x[index * TASK_ELEMENTS..].iter().zip(&gradient[index * TASK_ELEMENTS..]);
            let Some([linear, cubic]) =
                activation.gate().map(|gate| gate.map(|coefficient| coefficient as f32))
            else {
                return part
                    .iter_mut()
                    .zip(operands())
                    .for_each(|(y, (&x, &gradient))| *y = if x > 0.0 { gradient } else { 0.0 });
            };
            part.iter_mut().zip(operands()).for_each(|(y, (x, _))| *y = x * (linear + cubic * x * x));
            Sigmoid {}.map_mut(part);
            for (gate, (x, gradient)) in part.iter_mut().zip(operands()) {
                *gate = gradient * *gate * (1.0 + x * (1.0 - *gate) * (linear + 3.0 * cubic * x * x));
            }
        })
    }))
}

pub fn norm_grad(machine: &Machine, call: &Call) -> Result<Option<Buffer>> {
    let norm = Norm::of(call)?;
    let ty = call.ty("x")?;
    let x = call.tensor("x")?.to_f32();
    let gradient = call.tensor("gradient")?.to_f32();
    let width = ty.width();
    Ok((norm.axes == [ty.rank().wrapping_sub(1)]).then(|| {
        machine.fill_rows(call, width, |index, row| {
            let x = &x[index * width..][..width];
            let gradient = &gradient[index * width..][..width];
            let mean = |row: &[f32]| Sum::new(row).dispatch() / width as f32;
            let (centre, drift) = if norm.centred { (mean(x), mean(gradient)) } else { (0.0, 0.0) };
            let variance = SumSquareSub::new(x, centre).dispatch() / width as f32 + norm.epsilon as f32;
            row.iter_mut()
                .zip(x.iter().zip(gradient))
                .for_each(|(y, (x, gradient))| *y = gradient * (x - centre));
            let along = mean(row) / variance;
            let scale = variance.sqrt().recip();
            row.iter_mut()
                .zip(x.iter().zip(gradient))
                .for_each(|(y, (x, gradient))| *y = (gradient - drift - along * (x - centre)) * scale);
        })
    }))
}

pub fn scatter(machine: &Machine, call: &Call) -> Result<Buffer> {
    let data = call.tensor("data")?;
    let mut result =
        machine.fill_rows(call, TASK_ELEMENTS, |index, part| data.read_f32(index * TASK_ELEMENTS, part));
    scatter_into(call, &mut result)?;
    Ok(result)
}
