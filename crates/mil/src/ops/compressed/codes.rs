//! Reads packed integers in bulk, and walks a tensor by blocks.

use std::ops::Range;

use crate::ops::Call;
use crate::{DType, Result, Tensor, TensorType, ensure, shape};

/// The unsigned fields of `bits` bits, at most 8, with the given positions in a bit stream.
pub fn fields(bytes: &[u8], bits: usize, positions: Range<usize>) -> impl Iterator<Item = u8> + '_ {
    positions.map(move |position| {
        let first = position * bits / 8;
        let shift = position * bits % 8;
        let pair = u16::from_le_bytes([bytes[first], bytes.get(first + 1).copied().unwrap_or(0)]);
        (pair >> shift & ((1 << bits) - 1)) as u8
    })
}

/// All of a tensor's elements, whatever their width.
pub fn numbers(tensor: &Tensor) -> Vec<f32> {
    let dtype = tensor.dtype();
    let bits = tensor.dtype().bits();
    if bits > 8 {
        return tensor.to_f32().into_owned();
    }
    let fields = fields(tensor.bytes(), bits, 0..tensor.count());
    if dtype.is_signed_integer() {
        fields.map(|field| f32::from((field << (8 - bits)) as i8 >> (8 - bits))).collect()
    } else {
        fields.map(f32::from).collect()
    }
}

/// The type of an operand that holds fields of `dtype`: its own, or in ios16 the `shape` of a flat run of bytes.
pub fn unpacked_type(call: &Call, name: &str, dtype: DType) -> Result<TensorType> {
    let stored = call.ty(name)?;
    if !call.has("shape") {
        ensure!(stored.dtype == dtype, "`{name}` must hold {dtype}, not {}", stored.dtype);
        return Ok(stored.clone());
    }
    let extents = call.integers("shape")?;
    ensure!(extents.iter().all(|&extent| extent >= 0), "`shape` cannot be {extents:?}");
    let ty = TensorType::new(dtype, extents.iter().map(|&extent| extent as usize).collect::<Vec<_>>());
    let needed = TensorType::new(DType::UInt8, [dtype.bytes(shape::checked_count(&ty.shape)?)]);
    ensure!(*stored == needed, "`{name}` must be {needed} to hold {ty}, not {stored}");
    Ok(ty)
}

/// Checks that `name`, with one entry for each block, cuts `shape` into equal blocks.
pub fn check_blocks(name: &str, blocks: &[usize], shape: &[usize]) -> Result<()> {
    let divides = |(&blocks, extent): (&usize, &usize)| blocks > 0 && extent.is_multiple_of(blocks);
    ensure!(
        !shape.is_empty() && blocks.len() == shape.len() && blocks.iter().zip(shape).all(divides),
        "`{name}` has {blocks:?} blocks, which do not divide data of the shape {shape:?}"
    );
    Ok(())
}

/// Each run of elements, in order, that lies within one block, with that block's index.
pub fn runs<'a>(blocks: &'a [usize], shape: &'a [usize]) -> impl Iterator<Item = (Range<usize>, usize)> + 'a {
    let count = shape.iter().product();
    let strides = shape::strides(shape);
    let last_cut = blocks.iter().rposition(|&blocks| blocks > 1);
    let length = last_cut.map_or(count, |axis| shape[axis] / blocks[axis] * strides[axis] as usize);
    (0..count).step_by(length.max(1)).map(move |start| {
        let block = (0..shape.len()).fold(0, |block, axis| {
            block * blocks[axis] + start / strides[axis] as usize % shape[axis] / (shape[axis] / blocks[axis])
        });
        (start..start + length, block)
    })
}
