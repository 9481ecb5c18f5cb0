//! Quantisation. Products of quantised tensors are computed in floats, between a dequantise and a quantise.

use anekit_mil::{DType, OpKind, Result, Tensor, args, ensure};

use super::convolution::{self, convolve};
use super::matrix::product;
use super::{Definition, Node, Value, op};
use crate::onnx::emitter::Rounded;
use crate::onnx::weights::Quantized;

const INTEGERS: &str = "Integer types only";

pub const OPS: &[Definition] = &[
    op("QuantizeLinear", 3, "axis block_size output_dtype precision saturate", |node| {
        let x = node.input(0)?;
        let grid = Grid::of(node, 1, node.int("axis", 1)?)?;
        let dtype = grid.zero_point.map(Value::dtype).or(node.dtype("output_dtype")?).unwrap_or(DType::UInt8);
        grid.quantize(x, dtype)
    })
    .limited(INTEGERS),
    op("DequantizeLinear", 3, "axis block_size output_dtype", |node| {
        let floats = Grid::of(node, 1, node.int("axis", 1)?)?.dequantize(node.input(0)?)?;
        floats.cast(node.dtype("output_dtype")?.unwrap_or(floats.dtype()))
    })
    .limited(INTEGERS),
    op("QLinearMatMul", 8, "", |node| {
        let floats = product(node, dequantized(node, 0, -2)?, dequantized(node, 3, -1)?)?;
        Grid::of(node, 6, -2)?.quantize(floats, node.input(7)?.dtype())
    })
    .in_fp32(),
    op("QLinearConv", 9, convolution::ATTRIBUTES, |node| {
        let scale = node.input(1)?.flatten()?.mul(node.input(4)?.flatten()?)?;
        let bias = node.optional(8)?.map(|bias| bias.cast(scale.dtype())?.mul(scale)).transpose()?;
        let floats = convolve(node, dequantized(node, 0, 1)?, dequantized(node, 3, 0)?, bias)?;
        Grid::of(node, 6, 1)?.quantize(floats, node.input(7)?.dtype())
    }),
    op("MatMulInteger", 4, "", integer_product),
    op("ConvInteger", 4, convolution::ATTRIBUTES, |node| {
        convolve(node, centred(node, 0, 1, DType::Fp64)?, centred(node, 1, 0, DType::Fp64)?, None)?
            .cast(DType::Int32)
    })
    .limited("Sums are exact up to 2^24"),
];

/// The numbers that integers stand for: `(integer - zero_point) * scale`.
pub struct Grid<'a> {
    node: Node<'a>,
    scale: Value<'a>,
    zero_point: Option<Value<'a>>,
    axis: i64,
    /// How many neighbours along the axis share a scale, or 0 if there is one scale for each index.
    block: i64,
}

/// Shapes a scale or a zero point to broadcast against `x`.
fn spread<'a>(parameter: Value<'a>, x: Value<'a>, axis: i64, block: i64) -> Result<Value<'a>> {
    match (parameter.count(), parameter.rank()) {
        (1, _) => parameter.reshape(&[]),
        _ if block > 0 => {
            let axis = x.axis(axis)?;
            let blocks =
                x.emitter.table(DType::Int32, &[x.shape()[axis]], |index| (index / block as usize) as f64)?;
            parameter.gather(axis, blocks)
        }
        (_, 1) => parameter.along(x.axis(axis)?, x.rank()),
        _ => Ok(parameter),
    }
}

impl<'a> Grid<'a> {
    /// From the scale at input `first` and the zero point after it.
    pub fn of(node: Node<'a>, first: usize, axis: i64) -> Result<Self> {
        Self::at(node, first, first + 1, axis)
    }

    /// From the inputs at these positions.
    pub fn at(node: Node<'a>, scale: usize, zero_point: usize, axis: i64) -> Result<Self> {
        let block = node.int("block_size", 0)?;
        ensure!(block >= 0, "`block_size` cannot be {block}");
        Ok(Self { node, scale: node.input(scale)?, zero_point: node.optional(zero_point)?, axis, block })
    }

    /// One pair for a whole tensor, or one for each index along `axis`.
    pub fn along(node: Node<'a>, scale: Value<'a>, zero_point: Value<'a>, axis: i64) -> Self {
        Self { node, scale, zero_point: Some(zero_point), axis, block: 0 }
    }

    /// The scale and the zero point as constants, if MIL's `quantize` and `dequantize` can take them.
    fn native(&self, dtype: DType) -> Option<(Tensor, Option<Tensor>)> {
        let compact = |value: Value| {
            value.constant().map(|tensor| if tensor.count() == 1 { tensor.reshape([]) } else { tensor })
        };
        let scale = compact(self.scale)?;
        let zero_point = self.zero_point.map_or(Some(None), |zero| compact(zero).map(Some))?;
        let is_plain =
            self.block == 0 && scale.ty().rank() <= 1 && scale.to_f64().iter().all(|&scale| scale > 0.0);
        (is_plain && dtype.bits() == 8).then_some((scale, zero_point))
    }

    fn axis_for(&self, x: Value) -> Result<Option<usize>> {
        (self.scale.count() > 1).then(|| x.axis(self.axis)).transpose()
    }

    /// The scale and the zero point in fp32, shaped for `x`.
    fn spread_over(&self, x: Value<'a>) -> Result<(Value<'a>, Option<Value<'a>>)> {
        let spread = |parameter: Value<'a>| spread(parameter.cast(DType::Fp32)?, x, self.axis, self.block);
        Ok((spread(self.scale)?, self.zero_point.map(spread).transpose()?))
    }

    pub fn quantize(&self, x: Value<'a>, dtype: DType) -> Result<Value<'a>> {
        ensure!(dtype.is_integer(), "quantising to {dtype} is not supported");
        if let Some((scale, zero_point)) = self.native(dtype)
            && x.dtype() == self.scale.dtype()
        {
            let args = args![
                input = x,
                scale = scale,
                zero_point = zero_point,
                axis = self.axis_for(x)?,
                output_dtype = dtype.name()
            ];
            return x.emitter.op(OpKind::Quantize, args);
        }
        let (scale, zero_point) = self.spread_over(x)?;
        let (low, high) = dtype.integer_range().into_inner();
        let codes = x
            .cast(DType::Fp32)?
            .div(scale)?
            .round()?
            .add_optional(zero_point)?
            .clamp(low as f64, high as f64)?;
        // Ops take nothing narrower than a byte.
        codes.cast(if dtype.bits() < 8 { DType::Int8 } else { dtype })
    }

    /// The constant that `codes` stand for, if all its parts are constants.
    fn stored(&self, codes: Value) -> Result<Option<Quantized>> {
        let zero_point = self.zero_point.map(Value::constant);
        let (Some(stored), Some(scale)) = (codes.constant(), self.scale.constant()) else { return Ok(None) };
        // A stack of matrices may have scales that simply broadcast.
        let is_broadcast = self.block == 0 && scale.count() > 1 && scale.ty().rank() > 1 && self.axis < 0;
        if is_broadcast || matches!(zero_point, Some(None)) {
            return Ok(None);
        }
        let varies = scale.count() > 1 || self.zero_point.is_some_and(|zero| zero.count() > 1);
        let axis = if varies { codes.axis(self.axis)? } else { 0 };
        let store = self.node.scope.store();
        Quantized::new(store, stored, scale, zero_point.flatten(), axis, self.block as usize).map(Some)
    }

    pub fn dequantize(&self, codes: Value<'a>) -> Result<Value<'a>> {
        let emitter = self.node.emitter;
        if let Some(stored) = self.stored(codes)? {
            return Ok(emitter.dequantized(stored));
        }
        if let Some(zero_point) = self.zero_point
            && let Some(floats) = emitter.unrounded(Rounded {
                codes: codes.id,
                scale: self.scale.id,
                zero_point: zero_point.id,
            })
        {
            return floats.rounded();
        }
        ensure!(codes.dtype().is_integer(), "dequantising {} is not supported", codes.dtype());
        let has_one_type = self.zero_point.is_none_or(|zero| zero.dtype() == codes.dtype());
        let native = if has_one_type { self.native(codes.dtype()) } else { None };
        let Some((scale, zero_point)) = native else {
            let (scale, zero_point) = self.spread_over(codes)?;
            let floats = codes.cast(DType::Fp32)?;
            return zero_point
                .map_or(Ok(floats), |zero| floats.sub(zero))?
                .mul(scale)?
                .cast(self.scale.dtype());
        };
        let axis = self.axis_for(codes)?;
        emitter
            .op(OpKind::Dequantize, args![input = codes, scale = scale, zero_point = zero_point, axis = axis])
    }
}

/// The floats of an input, whose scale and zero point come next.
pub fn dequantized(node: Node, input: usize, axis: i64) -> Result<Value> {
    Grid::of(node, input + 1, axis)?.dequantize(node.input(input)?)
}

/// A product in parts short enough for the CPU's fp32 sums to be exact. They are declared as fp64, which keeps
/// them off the engine: they are far past its range.
fn integer_product(node: Node) -> Result<Value> {
    const EXACT_DEPTH: usize = 256;
    let x = centred(node, 0, -2, DType::Fp64)?;
    let y = centred(node, 1, -1, DType::Fp64)?;
    let x_axis = x.axis(-1)?;
    let y_axis = y.rank().saturating_sub(2);
    let depth = x.ty().width();
    ensure!(y.shape().get(y_axis) == Some(&depth), "cannot multiply {:?} by {:?}", x.shape(), y.shape());
    let part = |start: usize| {
        let length = EXACT_DEPTH.min(depth - start);
        product(node, x.narrow(x_axis, start, length)?, y.narrow(y_axis, start, length)?)?.cast(DType::Int32)
    };
    (EXACT_DEPTH..depth).step_by(EXACT_DEPTH).try_fold(part(0)?, |sum, start| sum.add(part(start)?))
}

/// An operand of an integer product, less its zero point.
fn centred(node: Node, input: usize, axis: i64, dtype: DType) -> Result<Value> {
    let x = node.input(input)?.cast(dtype)?;
    node.optional(input + 2)?.map_or(Ok(x), |zero_point| x.sub(spread(zero_point.cast(dtype)?, x, axis, 0)?))
}
