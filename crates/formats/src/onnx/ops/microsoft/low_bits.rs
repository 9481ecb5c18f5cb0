//! Weights of two, four or eight bits, packed into bytes, with a scale for each block.

use anekit_mil::{DType, OpKind, Result, Tensor, TensorType, bail, ensure, invalid};

use crate::onnx::ops::lookup::pick;
use crate::onnx::ops::matrix::{linear, times};
use crate::onnx::ops::weight::{Use, Weight};
use crate::onnx::ops::{Definition, Node, Value, op};
use crate::onnx::weights::Quantized;

pub const OPS: &[Definition] = &[
    op("com.microsoft.MatMulNBits", 6, "K N accuracy_level bits block_size weight_prepacked", matmul)
        .limited("No `g_idx` or `weight_prepacked`"),
    op("com.microsoft.GatherBlockQuantized", 4, "bits block_size gather_axis quantize_axis", gather)
        .limited("Integer types only; an index out of range is an error"),
    op("com.microsoft.MatMulBnb4", 3, "K N block_size quant_type training_mode transB", matmul_by_table),
];

/// The `accuracy_level` at which activations may be rounded to 8 bits.
const INT8_ACCURACY: i64 = 4;

/// The levels of bitsandbytes' two formats. The second half of the first is the negative of these.
const FP4: [f32; 8] = [0.0, 1.0 / 192.0, 2.0 / 3.0, 1.0, 1.0 / 3.0, 0.5, 1.0 / 6.0, 0.25];
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

fn stored(node: Node, input: usize, name: &str) -> Result<Tensor> {
    node.input(input)?.constant().ok_or_else(|| invalid!("`{name}` must be a constant"))
}

fn code_type(node: Node) -> Result<DType> {
    match node.int("bits", 4)? {
        2 => Ok(DType::UInt2),
        4 => Ok(DType::UInt4),
        8 => Ok(DType::UInt8),
        bits => bail!("`bits` must be 2, 4 or 8, not {bits}"),
    }
}

/// The code that stands for 0 if no zero point is given.
fn middle(dtype: DType) -> Tensor {
    Tensor::scalar(1u8 << (dtype.bits() - 1))
}

/// Bytes as a tensor of `shape`, each of whose rows is stored in a multiple of `unit` codes.
fn unpacked(node: Node, name: &str, bytes: &Tensor, ty: TensorType, unit: usize) -> Result<Tensor> {
    ensure!(bytes.dtype() == DType::UInt8, "`{name}` must hold uint8, not {}", bytes.dtype());
    let last = ty.rank().checked_sub(1).ok_or_else(|| invalid!("`{name}` must have an axis"))?;
    let mut padded = ty.shape.clone();
    padded[last] = ty.width().next_multiple_of(unit).next_multiple_of(8 / ty.dtype.bits());
    let codes = Tensor::from_bytes(ty.with_shape(padded), bytes.bytes().clone())
        .map_err(|_| invalid!("`{name}` is {}, which does not hold {ty}", bytes.ty()))?;
    if *codes.ty() == ty {
        return Ok(codes);
    }
    Ok(node.scope.store().derived(&format!("{ty}"), &[&codes], || codes.narrow(last, 0, ty.width())))
}

fn shaped(name: &str, tensor: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let count: usize = shape.iter().product();
    ensure!(tensor.count() == count, "`{name}` must be {shape:?}, not {:?}", tensor.shape());
    Ok(tensor.reshape(shape))
}

fn matmul(node: Node) -> Result<Value> {
    node.refuse_inputs(&[(4, "g_idx")])?;
    node.only("weight_prepacked", 0)?;
    let accuracy = node.int("accuracy_level", 0)?;
    ensure!((0..=4).contains(&accuracy), "`accuracy_level` must be from 0 to 4, not {accuracy}");
    let shape = [node.count("N", None)?, node.count("K", None)?];
    let block = node.count("block_size", None)?;
    let dtype = code_type(node)?;
    let blocks = [shape[0], shape[1].div_ceil(block)];
    let codes = unpacked(node, "B", &stored(node, 1, "B")?, TensorType::new(dtype, shape), block)?;
    let scales = shaped("scales", &stored(node, 2, "scales")?, &blocks)?;
    let zeros = match node.optional(3)?.map(|_| stored(node, 3, "zero_points")).transpose()? {
        None => middle(dtype),
        Some(zeros) if zeros.dtype().is_float() => shaped("zero_points", &zeros, &blocks)?,
        Some(zeros) => unpacked(node, "zero_points", &zeros, TensorType::new(dtype, blocks), 1)?,
    };
    let weight = Quantized::new(node.scope.store(), codes, scales, Some(zeros), 1, block)?;
    let weight = node.emitter.dequantized(weight);
    if accuracy != INT8_ACCURACY {
        return linear(node, node.input(0)?, weight, false, node.optional(5)?);
    }
    let usage = Use { kind: OpKind::Linear, is_transposed: false, takes_offsets: false };
    times(node.input(0)?, Weight::new(node, weight, usage)?, node.optional(5)?)
}

fn gather(node: Node) -> Result<Value> {
    let data = node.input(0)?;
    let mut codes = stored(node, 0, "data")?;
    let scales = stored(node, 2, "scales")?;
    let mut zeros = node.optional(3)?.map(|_| stored(node, 3, "zero_points")).transpose()?;
    let quantized_axis = data.axis(node.int("quantize_axis", 1)?)?;
    let dtype = code_type(node)?;
    if codes.dtype() == DType::UInt8 {
        let mut shape = data.shape();
        shape[data.axis(-1)?] *= 8 / dtype.bits();
        codes = unpacked(node, "data", &codes, TensorType::new(dtype, shape), 1)?;
        zeros = Some(match zeros {
            Some(zeros) => unpacked(node, "zero_points", &zeros, TensorType::new(dtype, scales.shape()), 1)?,
            None => middle(dtype),
        });
    } else {
        ensure!(
            codes.dtype().bits() == dtype.bits(),
            "`bits` is {}, but `data` holds {}",
            dtype.bits(),
            codes.dtype()
        );
    }
    let block = node.count("block_size", Some(128))?;
    let table = Quantized::new(node.scope.store(), codes, scales, zeros, quantized_axis, block)?;
    pick(node.emitter.dequantized(table), data.axis(node.int("gather_axis", 0)?)?, node.input(1)?)
}

/// No device has a form with both a table and scales by block, so the weight is expanded.
fn matmul_by_table(node: Node) -> Result<Value> {
    node.only("transB", 1)?;
    node.only("training_mode", 0)?;
    let shape = [node.count("N", None)?, node.count("K", None)?];
    let count = anekit_mil::shape::checked_count(&shape)?;
    let block = node.count("block_size", None)?;
    let format = node.required_int("quant_type")?;
    let levels = match format {
        0 => std::array::from_fn(|code| if code < 8 { FP4[code] } else { -FP4[code - 8] }),
        1 => NF4,
        _ => bail!("`quant_type` must be 0 or 1, not {format}"),
    };
    let pairs = shaped("B", &stored(node, 1, "B")?, &[count.div_ceil(2)])?;
    ensure!(pairs.dtype() == DType::UInt8, "`B` must hold uint8, not {}", pairs.dtype());
    let scales = shaped("absmax", &stored(node, 2, "absmax")?, &[count.div_ceil(block)])?;
    let purpose = format!("table {format} {shape:?} {block}");
    let weight = node.scope.store().derived(&purpose, &[&pairs, &scales], || {
        let factors = scales.to_f32();
        let codes = pairs.bytes().iter().flat_map(|pair| [pair >> 4, pair & 15]).take(count);
        let weights =
            codes.enumerate().map(|(index, code)| levels[usize::from(code)] * factors[index / block]);
        Tensor::new(shape, weights.collect()).cast(scales.dtype())
    });
    linear(node, node.input(0)?, node.emitter.tensor(weight), false, None)
}
