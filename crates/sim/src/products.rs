//! The ops that go through the multiply-accumulate path.

use anekit_mil::ops::Call;
use anekit_mil::ops::convolution::Conv;
use anekit_mil::ops::matrix::Matmul;
use anekit_mil::{Result, Tensor};

use crate::elementwise::zip;
use crate::interpreter::{halves, operand};
use crate::mac;
use crate::machine::Machine;

pub fn matmul(Machine { threads, .. }: &Machine, call: &Call) -> Result<Tensor> {
    let product @ Matmul { rows, depth, columns, .. } = &Matmul::of(call)?;
    let (x, y) = product.depth_last(&operand(call, "x")?, &operand(call, "y")?);
    let pairs = halves(&x).chunks_exact(rows * depth).zip(halves(&y).chunks_exact(columns * depth));
    let results: Vec<_> = pairs.map(|(x, y)| mac::multiply(threads, x, y, *depth)).collect();
    Ok(Tensor::new(call.result_type().shape.clone(), results.concat()))
}

pub fn linear(Machine { threads, .. }: &Machine, call: &Call) -> Result<Tensor> {
    let (x, weight, shape) = (operand(call, "x")?, operand(call, "weight")?, &call.result_type().shape);
    let sums =
        Tensor::new(shape.clone(), mac::multiply(threads, halves(&x), halves(&weight), x.ty().width()));
    Ok(if call.has("bias") {
        zip(threads, &sums, &operand(call, "bias")?, shape, |sum, bias| sum + bias)
    } else {
        sums
    })
}

pub fn conv(Machine { threads, noise, .. }: &Machine, call: &Call) -> Result<Tensor> {
    let (conv, x, weight) = (Conv::of(call)?, operand(call, "x")?, operand(call, "weight")?);
    let (shape, depth) = (&call.result_type().shape, conv.patch_length());
    let mut result = Vec::with_capacity(call.result_type().count());
    for item in 0..conv.batch {
        for (group, kernels) in halves(&weight).chunks_exact(conv.group_outputs * depth).enumerate() {
            let patches = conv.patches(halves(&x), item, group);
            if depth == 1 {
                // One product is no sum, and is exempt from the ceiling (N-CEILING).
                let (kernels, patches) = (
                    Tensor::new([kernels.len(), 1], kernels.to_vec()),
                    Tensor::new([patches.len()], patches),
                );
                result.extend_from_slice(halves(&zip(
                    threads,
                    &kernels,
                    &patches,
                    &[kernels.count(), patches.count()],
                    |x, y| x * y,
                )));
            } else {
                result.extend(mac::multiply(threads, kernels, &patches, depth));
            }
        }
    }
    noise.iter().for_each(|noise| noise.disturb_sums(&mut result));
    Ok(Tensor::new(shape.clone(), result))
}
