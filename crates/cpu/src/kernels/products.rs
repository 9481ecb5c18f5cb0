//! `linear` and `matmul`.

use anekit_mil::ops::Call;
use anekit_mil::ops::matrix::Matmul;
use anekit_mil::{DType, Result, shape};

use crate::blocks;
use crate::buffers::Buffer;
use crate::gemm::{Machine, Panels, Sink, Unpacked};
use crate::stages::Stage;
use crate::weights::Matrix;

pub fn linear(machine: &Machine, call: &Call, weight: Option<&Matrix>, stages: &[Stage]) -> Result<Buffer> {
    let x = call.tensor("x")?;
    let ty = call.result_type();
    let mut result = machine.buffers.take(ty.count());
    let sink = Sink::new(machine.isa, &mut result, ty.width(), stages);
    if let DType::Blocks(form) = call.ty("weight")?.dtype {
        blocks::multiply(machine, &x.to_f32(), form, call.tensor("weight")?, &sink);
        return Ok(result);
    }
    let depth = x.ty().width();
    match weight {
        Some(weight) => machine.multiply_rows(&x.to_f32(), depth, weight.panels(0), &sink),
        None => {
            let floats = &call.tensor("weight")?.to_f32();
            machine.multiply_unpacked(&x.to_f32(), Unpacked { floats, depth, depth_last: true }, &sink);
        }
    }
    Ok(result)
}

/// Picks, for each item of a broadcast batch, its matrix from an operand of the given shape.
pub fn matrices<'a>(
    floats: &'a [f32],
    shape: &[usize],
    batch: &'a [usize],
) -> impl Fn(usize) -> &'a [f32] + use<'a> {
    let shape = shape::with_rank(shape, 2);
    let (outer, matrix) = shape.split_at(shape.len() - 2);
    let strides = shape::broadcast_strides(outer, batch.len());
    let size = matrix[0] * matrix[1];
    move |item| &floats[shape::offset(item, batch, &strides) as usize * size..][..size]
}

/// There may only be `stages` when `y` is a single matrix.
pub fn matmul(machine: &Machine, call: &Call, stages: &[Stage]) -> Result<Buffer> {
    let product @ &Matmul { rows, depth, columns, .. } = &Matmul::of(call)?;
    let mut x = call.tensor("x")?.clone();
    let y = call.tensor("y")?.to_f32();
    let are_matrices = x.count() == rows * depth && y.len() == depth * columns;
    if product.transpose_x && are_matrices && machine.suits_transposed(rows, depth) {
        let right = machine.pack(&y, depth, product.transpose_y);
        let mut result = machine.buffers.take(rows * columns);
        let sink = Sink::new(machine.isa, &mut result, columns, stages);
        machine.multiply_transposed(&x.to_f32(), depth, Panels::of_floats(&right), &sink);
        return Ok(result);
    }
    if product.transpose_x {
        x = machine.permute(&x.reshape([x.count() / (depth * rows), depth, rows]), &[0, 2, 1]);
    }
    let multiply = |left: &[f32], right: &[f32], result: &mut [f32]| {
        let right = Unpacked { floats: right, depth, depth_last: product.transpose_y };
        machine.multiply_unpacked(left, right, &Sink::new(machine.isa, result, columns, stages));
    };
    let x = x.to_f32();
    let mut result = machine.buffers.take(call.result_type().count());
    if y.len() == depth * columns {
        multiply(&x, &y, &mut result);
        return Ok(result);
    }
    let left = matrices(&x, &product.x_shape, &product.batch);
    let right = matrices(&y, &product.y_shape, &product.batch);
    machine.threads.for_batch_chunks(&mut result, rows * columns, |start, result| {
        multiply(left(start / (rows * columns)), right(start / (rows * columns)), result);
    });
    Ok(result)
}
