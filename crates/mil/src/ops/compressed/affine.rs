//! Integers that stand for `(integer - zero) * scale`, with one pair for a tensor, a channel or a block.

use super::{codes, single};
use crate::ops::Call;
use crate::{DType, Result, Tensor, TensorType, bail, ensure, invalid, shape};

/// The scales and zero points of `quantize`, `dequantize` or `constexpr_affine_dequantize`.
#[derive(Clone, Debug)]
pub struct Affine {
    /// The axis along which they vary, unless one pair serves every element.
    pub axis: Option<usize>,
    pub scales: Vec<f32>,
    /// One for each scale.
    pub zeros: Vec<f32>,
    /// How many elements in a row share a pair.
    pub run: usize,
}

impl Affine {
    /// `data` names the operand that they apply to.
    pub fn of(call: &Call, data: &str) -> Result<Self> {
        let ty = call.ty(data)?;
        let axis = varying_axis(call, data)?;
        let (_, channels, run) = axis.map_or((1, 1, ty.count()), |axis| shape::around(&ty.shape, axis));
        let each = |numbers: Vec<f32>| numbers.into_iter().cycle().take(channels).collect();
        let zeros =
            if call.has("zero_point") { codes::numbers(call.tensor("zero_point")?) } else { vec![0.0] };
        Ok(Self { axis, scales: each(codes::numbers(call.tensor("scale")?)), zeros: each(zeros), run })
    }

    fn apply(&self, numbers: &mut [f32], map: impl Fn(f32, f32, f32) -> f32) {
        let pairs = self.scales.iter().zip(&self.zeros).cycle();
        for (run, (&scale, &zero)) in numbers.chunks_mut(self.run.max(1)).zip(pairs) {
            for number in run.iter_mut() {
                *number = map(*number, scale, zero);
            }
        }
    }
}

fn varying_axis(call: &Call, data: &str) -> Result<Option<usize>> {
    let data = call.ty(data)?;
    let mut varying = None;
    for name in ["scale", "zero_point"].into_iter().filter(|name| call.has(name)) {
        match call.ty(name)?.shape[..] {
            [] | [1] => {}
            [length] => {
                ensure!(call.has("axis"), "`{name}` is a vector, so `axis` must be given");
                let axis = shape::axis(call.integer_or("axis", 0)?, data.rank())?;
                let extent = data.shape[axis];
                ensure!(length == extent, "`{name}` has {length} entries, but axis {axis} has {extent}");
                varying = Some(axis);
            }
            ref other => bail!("`{name}` must be a scalar or a vector, not of the shape {other:?}"),
        }
    }
    Ok(varying)
}

pub fn quantize_type(call: &Call) -> Result<Vec<TensorType>> {
    let name = call.text_or("output_dtype", "")?;
    let dtype = DType::from_name(name)
        .filter(|dtype| dtype.is_integer() && matches!(dtype.bits(), 8 | 16))
        .ok_or_else(|| {
        invalid!("`output_dtype` must be an integer type of 8 or 16 bits, not {name:?}")
    })?;
    call.float("scale")?;
    varying_axis(call, "input")?;
    if call.has("zero_point") {
        let zero = call.ty("zero_point")?.dtype;
        ensure!(zero == dtype, "`zero_point` must hold {dtype}, not {zero}");
    }
    Ok(vec![TensorType::new(dtype, call.float("input")?.shape.clone())])
}

pub fn quantize(call: &Call) -> Result<Vec<Tensor>> {
    let mut numbers = codes::numbers(call.tensor("input")?);
    Affine::of(call, "input")?.apply(&mut numbers, |x, scale, zero| (x / scale).round_ties_even() + zero);
    single(call, numbers)
}

pub fn dequantize_type(call: &Call, data: &str) -> Result<Vec<TensorType>> {
    let ty = call.ty(data)?;
    ensure!(ty.dtype.is_integer(), "`{data}` must hold integers, not {}", ty.dtype);
    varying_axis(call, data)?;
    Ok(vec![call.float("scale")?.with_shape(ty.shape.clone())])
}

pub fn dequantize(call: &Call, data: &str) -> Result<Vec<Tensor>> {
    let mut numbers = codes::numbers(call.tensor(data)?);
    Affine::of(call, data)?.apply(&mut numbers, |code, scale, zero| (code - zero) * scale);
    single(call, numbers)
}

/// The type of data of the given shape once its blocks are shifted and scaled.
pub fn blockwise_type(call: &Call, shape: &[usize]) -> Result<TensorType> {
    let scale = call.float("scale")?;
    codes::check_blocks("scale", &scale.shape, shape)?;
    if call.has("offset") {
        let offset = &call.ty("offset")?.shape;
        ensure!(*offset == scale.shape, "`offset` is {offset:?}, but `scale` is {:?}", scale.shape);
    }
    Ok(scale.with_shape(shape))
}

pub fn blockwise(call: &Call, shape: &[usize], mut numbers: Vec<f32>) -> Result<Vec<f32>> {
    let scale = call.tensor("scale")?;
    let scales = scale.to_f32();
    let offsets =
        if call.has("offset") { codes::numbers(call.tensor("offset")?) } else { vec![0.0; scales.len()] };
    for (run, block) in codes::runs(scale.shape(), shape) {
        for number in numbers[run].iter_mut() {
            *number = (*number - offsets[block]) * scales[block];
        }
    }
    Ok(numbers)
}
