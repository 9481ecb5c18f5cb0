//! Lookups in a table that may be quantised. Only the rows that are picked become floats.

use anekit_mil::{DType, Result, Tensor, TensorType};

use super::Value;
use crate::onnx::weights::Quantized;

/// The entries of `table` at `indices` along an axis.
pub fn pick<'a>(table: Value<'a>, axis: usize, indices: Value<'a>) -> Result<Value<'a>> {
    match table.emitter.quantized(table.id) {
        Some(stored) if axis == 0 && has_whole_rows(&stored) => rows(&stored, indices),
        _ => table.gather(axis, indices),
    }
}

/// Whether it is a matrix whose rows are whole bytes and whole blocks.
fn has_whole_rows(stored: &Quantized) -> bool {
    let &[_, width] = stored.codes.shape() else { return false };
    let has_whole_blocks = stored.block == 0 || stored.axis == 1 && width.is_multiple_of(stored.block);
    width > 0 && has_whole_blocks && (width * stored.codes.dtype().bits()).is_multiple_of(8)
}

fn rows<'a>(stored: &Quantized, indices: Value<'a>) -> Result<Value<'a>> {
    let width = stored.codes.ty().width();
    let run = if stored.block == 0 { 1 } else { stored.block };
    let shape = |last: &[usize]| [&indices.shape()[..], last].concat();
    let parameter = |numbers: Tensor| {
        let count = numbers.count();
        let numbers = indices.emitter.tensor(numbers);
        match (count, stored.block, stored.axis) {
            (1, _, _) => numbers.reshape(&[]),
            (_, 0, 0) => numbers.reshape(&[count, 1, 1])?.gather(0, indices),
            (_, 0, _) => numbers.reshape(&[count, 1]),
            _ => numbers.gather(0, indices)?.reshape(&shape(&[width / run, 1])),
        }
    };
    let mut numbers = codes(stored, indices)?.reshape(&shape(&[width / run, run]))?;
    if let Some(zeros) = stored.float_zeros() {
        numbers = numbers.sub(parameter(zeros)?)?;
    }
    numbers.mul(parameter(stored.scale.clone())?)?.reshape(&shape(&[width]))
}

/// The codes of some rows, as floats.
fn codes<'a>(stored: &Quantized, indices: Value<'a>) -> Result<Value<'a>> {
    let emitter = indices.emitter;
    let ty = stored.codes.ty();
    let floats = stored.scale.dtype();
    if ty.dtype.bits() >= 8 {
        return emitter.tensor(stored.codes.clone()).gather(0, indices)?.cast(floats);
    }
    // No op takes elements narrower than a byte, so each byte is looked up in turn.
    let per_byte = 8 / ty.dtype.bits();
    let bytes = TensorType::new(DType::UInt8, [ty.rows(), ty.width() / per_byte]);
    let bytes = emitter.tensor(Tensor::from_bytes(bytes, stored.codes.bytes().clone())?);
    let every_byte = Tensor::new([256], (0..=u8::MAX).collect());
    let meanings = Tensor::from_bytes(ty.with_shape([256, per_byte]), every_byte.bytes().clone())?;
    emitter.tensor(meanings.cast(floats)).gather(0, bytes.gather(0, indices)?.cast(DType::Int32)?)
}
