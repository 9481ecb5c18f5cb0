//! Activations in eight bits. From the M4 on they double the speed of products with int8 weights, so a
//! `quantize` to int8 and its `dequantize` pass through. Anywhere else the same numbers are worked out in fp16.

use anekit_mil::ops::Call;
use anekit_mil::ops::compressed::Affine;
use anekit_mil::{DType, OpKind, Result, Tensor, ValueId, args, f16};

use super::Lowerer;
use super::ports::check_type;
use super::range::Range;
use super::storage::Storage;
use crate::features::INT8_ACTIVATIONS;

impl Lowerer<'_, '_> {
    pub(super) fn quantize(&mut self, call: &Call) -> Result<Storage> {
        let (low, high) = call.result_type().dtype.integer_range().into_inner();
        self.with_affine(call, |this, x, scale, zero| {
            let steps = match scale {
                Scale::One(scale) => this.times(x, scale.recip())?,
                Scale::Many(scales) => this.binary(OpKind::RealDiv, x, scales)?,
            };
            let whole = this.round_to_even(steps)?;
            let shifted = zero.map_or(Ok(whole), |zero| this.binary(OpKind::Add, whole, zero))?;
            let codes = this.clamp(call, shifted, low as f64, high as f64)?;
            this.made.insert(("quantized from".into(), vec![codes]), x);
            Ok(codes)
        })
    }

    pub(super) fn dequantize(&mut self, call: &Call) -> Result<Storage> {
        let source = call.id("input")?;
        let dtype = call.ty("input")?.dtype;
        let affine = Affine::of(call, "input")?;
        check_type(dtype)?;
        let (low, high) = dtype.integer_range().into_inner();
        let reach = |(scale, zero): (&f32, &f32)| scale.abs() * (high as f32 - zero).max(zero - low as f32);
        let largest = affine.scales.iter().zip(&affine.zeros).map(reach).fold(0.0, f32::max);
        self.analysis.ranges.insert(call.op.results[0], Range::Near(largest.into()));
        let producer = self.analysis.producer(source).filter(|producer| producer.kind == OpKind::Quantize);
        let pair = producer
            .and_then(|producer| native_scale(&Call::new(call.function, producer)).zip(native_scale(call)));
        let is_native = dtype == DType::Int8 && INT8_ACTIVATIONS.applies_to(self.chip());
        self.with_affine(call, |this, codes, scale, zero| {
            if is_native
                && let Some((before, after)) = pair
                && let Some(&x) = this.made.get(&("quantized from".into(), vec![codes]))
            {
                let codes =
                    this.emit(OpKind::Quantize, args![input = x, output_dtype = "int8", scale = before])?;
                return this.emit(OpKind::Dequantize, args![input = codes, scale = after]);
            }
            let centred = zero.map_or(Ok(codes), |zero| this.binary(OpKind::Sub, codes, zero))?;
            match scale {
                Scale::One(scale) => this.times(centred, scale),
                Scale::Many(scales) => this.binary(OpKind::Mul, centred, scales),
            }
        })
    }

    /// Calls `apply` with the op's input, its scale, and its zero point unless that is 0.
    fn with_affine(
        &mut self,
        call: &Call,
        apply: impl Fn(&mut Self, ValueId, Scale, Option<ValueId>) -> Result<ValueId>,
    ) -> Result<Storage> {
        let source = call.id("input")?;
        let Affine { axis, scales, zeros, .. } = Affine::of(call, "input")?;
        let has_zero = zeros.iter().any(|&zero| zero != 0.0);
        let Some(axis) = axis else {
            let zero = has_zero.then(|| self.scalar(zeros[0].into()));
            return self.any_storage(source)?.map(|x| apply(self, x, Scale::One(scales[0].into()), zero));
        };
        let mut x = self.placed(source, &call.ty("input")?.shape)?;
        let (tensor, along) = self.expose(&x, axis)?;
        let mut shape = [1; 4];
        shape[along] = scales.len();
        let mut vector = |numbers: Vec<f32>| self.constant(&Tensor::new([numbers.len()], numbers), shape);
        let scales = vector(scales)?;
        let zeros = has_zero.then(|| vector(zeros)).transpose()?;
        x.tensor = apply(self, tensor, Scale::Many(scales), zeros)?;
        self.storage_of(x)
    }
}

#[derive(Clone, Copy)]
enum Scale {
    One(f64),
    Many(ValueId),
}

/// The scale for the engine's own op, which has been seen with one scale and no zero point.
fn native_scale(call: &Call) -> Option<f16> {
    let Affine { axis: None, scales, zeros, .. } = Affine::of(call, "input").ok()? else { return None };
    let scale = f16::from_f32(scales[0]);
    (zeros[0] == 0.0 && scale.is_normal()).then_some(scale)
}
