//! The ops that are matrix products.

use anekit_mil::ops::convolution::Conv;
use anekit_mil::ops::matrix::Matmul;
use anekit_mil::ops::{Call, layout};
use anekit_mil::{Result, shape};

use super::elementwise::Binary;
use super::optional_floats;
use crate::buffers::Buffer;
use crate::fusion::Tail;
use crate::gemm::{Machine, PANEL, Panels};
use crate::weights::Packed;

pub fn linear(machine: &Machine, call: &Call, packed: Option<&Packed>, tails: &[Tail]) -> Result<Buffer> {
    let (x, weight, bias) = (call.tensor("x")?, call.tensor("weight")?, optional_floats(call, "bias")?);
    let sizes @ [rows, depth, columns] = [x.ty().rows(), x.ty().width(), weight.ty().rows()];
    let packed_now;
    let right = match packed {
        Some(packed) => packed.panels(),
        None => {
            packed_now = machine.pack(&weight.to_f32(), depth, true);
            Panels::of_floats(&packed_now)
        }
    };
    let operand = |tail: &Tail| match *tail {
        Tail::Combine(_, other) => Ok(call.value(other)?.to_f32()),
        Tail::Activate(_) => Ok(Default::default()),
    };
    let operands = tails.iter().map(operand).collect::<Result<Vec<_>>>()?;
    let mut result = machine.buffers.take(rows * columns);
    machine.multiply(&x.to_f32(), right, sizes, &mut result, |place, tile| {
        let combine = |tile: &mut [f32], operation: Binary, other: &[f32], row_stride: usize| {
            for (row, sums) in (place.row..).zip(tile.as_chunks_mut::<PANEL>().0) {
                operation.apply(sums, &other[row * row_stride + place.column..][..place.columns]);
            }
        };
        if let Some(bias) = &bias {
            combine(tile, Binary::Add, bias, 0);
        }
        for (tail, other) in tails.iter().zip(&operands) {
            match *tail {
                Tail::Activate(activation) => activation.apply(tile),
                Tail::Combine(operation, _) => combine(tile, operation, other, columns),
            }
        }
    });
    Ok(result)
}

pub fn matmul(machine: &Machine, call: &Call) -> Result<Buffer> {
    let product @ Matmul { rows, depth, columns, .. } = &Matmul::of(call)?;
    let (x, y) = (call.tensor("x")?.to_f32(), call.tensor("y")?.to_f32());
    let turned = product.transpose_x.then(|| machine.transposed(&x, [*depth, *rows]));
    let x = turned.as_deref().unwrap_or(&x);
    let batch_strides =
        |shape: &[usize]| shape::broadcast_strides(&shape[..shape.len() - 2], product.batch.len());
    let (x_strides, y_strides) = (batch_strides(&product.x_shape), batch_strides(&product.y_shape));
    let mut result = machine.buffers.take(call.result_type().count());
    machine.threads.for_chunks(&mut result, rows * columns, |start, result| {
        let item = |strides: &[isize], size: usize| {
            let first = shape::offset(start / (rows * columns), &product.batch, strides) as usize * size;
            first..first + size
        };
        let right = machine.pack(&y[item(&y_strides, depth * columns)], *depth, product.transpose_y);
        let left = &x[item(&x_strides, rows * depth)];
        machine.multiply(left, Panels::of_floats(&right), [*rows, *depth, *columns], result, |_, _| {});
    });
    Ok(result)
}

pub fn conv(machine: &Machine, call: &Call) -> Result<Buffer> {
    let (conv, x, weight) = (Conv::of(call)?, call.tensor("x")?.to_f32(), call.tensor("weight")?.to_f32());
    let bias = optional_floats(call, "bias")?;
    let sizes @ [channels, depth, positions] = [conv.group_outputs, conv.patch_length(), conv.positions()];
    let mut result = machine.buffers.take(call.result_type().count());
    machine.threads.for_chunks(&mut result, channels * positions, |start, result| {
        let index = start / (channels * positions);
        let (item, group) = (index / conv.groups, index % conv.groups);
        let right = match conv.is_pointwise() {
            true => machine.pack(&x[index * depth * positions..][..depth * positions], depth, false),
            false => machine.pack(&conv.patches(&x, item, group), depth, true),
        };
        machine.multiply(
            &weight[group * channels * depth..],
            Panels::of_floats(&right),
            sizes,
            result,
            |place, tile| {
                let biases = bias.iter().flat_map(|bias| &bias[group * channels + place.row..]);
                tile.chunks_mut(PANEL).zip(biases).for_each(|(sums, &bias)| Binary::Add.apply(sums, &[bias]));
            },
        );
    });
    Ok(result)
}

/// Swaps the last two axes of floats.
pub fn transpose(machine: &Machine, call: &Call) -> Result<Option<Buffer>> {
    let (x, order) = (call.tensor("x")?, layout::permutation(call)?);
    Ok(match (x.as_slice(), x.shape().last_chunk(), order.split_last_chunk()) {
        (Some(floats), Some(&matrix), Some((outer, &[last, before])))
            if before + 1 == last && before == outer.len() && outer.is_sorted() =>
        {
            Some(machine.transposed(floats, matrix))
        }
        _ => None,
    })
}
