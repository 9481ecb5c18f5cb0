//! Constants that a file stores as integers with scales.
//!
//! A product takes one in a form that stays compressed, and anything else takes its floats. Each form is made only if
//! it is asked for, and then once for the file.

use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::{DType, Result, Tensor, TensorType, ensure, shape};

use super::tensors::Store;

/// A constant that is `(codes - zero_point) * scale`.
#[derive(Clone)]
pub struct Quantized {
    store: Store,
    codes: Tensor,
    /// One number, a vector along `axis`, or the shape of `codes` with one entry for each block along `axis`.
    scale: Tensor,
    /// One number, or as many as there are scales.
    zero_point: Option<Tensor>,
    axis: usize,
    /// How many neighbours along the axis share a scale, or 0 if they are not in blocks.
    block: usize,
}

impl Quantized {
    pub fn new(
        store: &Store,
        codes: Tensor,
        scale: Tensor,
        zero_point: Option<Tensor>,
        axis: usize,
        block: usize,
    ) -> Result<Self> {
        ensure!(codes.dtype().is_integer(), "dequantising {} is not supported", codes.dtype());
        ensure!(scale.dtype().is_float(), "a scale must be a float, not {}", scale.dtype());
        let mut expected = codes.shape().to_vec();
        match expected.get_mut(axis) {
            Some(extent) if block > 0 => *extent = extent.div_ceil(block),
            Some(&mut extent) => expected = vec![extent],
            None => {}
        }
        for (name, parameter) in [("scale", Some(&scale)), ("zero point", zero_point.as_ref())] {
            let Some(parameter) = parameter else { continue };
            let is_vector =
                block == 0 && parameter.shape().iter().filter(|&&extent| extent != 1).count() == 1;
            ensure!(
                parameter.count() == 1
                    || parameter.shape() == expected
                    || is_vector && [parameter.count()] == expected[..],
                "the {name} of {:?} must be one number or {expected:?}, not {:?}",
                codes.shape(),
                parameter.shape()
            );
        }
        Ok(Self { store: store.clone(), codes, scale, zero_point, axis, block })
    }

    /// The type of the floats.
    pub fn ty(&self) -> TensorType {
        self.scale.ty().with_shape(self.codes.shape())
    }

    fn derived(&self, form: &str, make: impl FnOnce() -> Tensor) -> Tensor {
        let sources: Vec<_> = [&self.codes, &self.scale].into_iter().chain(&self.zero_point).collect();
        self.store.derived(&format!("{form} {} {}", self.axis, self.block), &sources, make)
    }

    fn zeros(&self) -> Vec<f32> {
        self.zero_point.as_ref().map_or(vec![0.0], |zero| zero.to_f32().into_owned())
    }

    pub fn floats(&self) -> Tensor {
        self.derived("floats", || {
            let mut numbers = self.codes.to_f32().into_owned();
            let scales = self.scale.to_f32();
            let zeros = self.zeros();
            let is_one_pair = scales.len() == 1 && zeros.len() == 1;
            let (_, extent, after) = if is_one_pair {
                (1, 1, numbers.len())
            } else {
                shape::around(self.codes.shape(), self.axis)
            };
            for (row, numbers) in numbers.chunks_mut(after.max(1)).enumerate() {
                let index = row % extent;
                for (column, number) in numbers.iter_mut().enumerate() {
                    let pair = match self.block {
                        0 => index,
                        block => (row / extent * extent.div_ceil(block) + index / block) * after + column,
                    };
                    *number = (*number - zeros[pair % zeros.len()]) * scales[pair % scales.len()];
                }
            }
            Tensor::new(self.codes.shape(), numbers).cast(self.scale.dtype())
        })
    }

    /// Whether each index of `axis` has just one scale and one zero point.
    fn is_by_channel(&self, axis: usize) -> bool {
        let is_one_pair = self.scale.count() == 1 && self.zero_point.iter().all(|zero| zero.count() == 1);
        is_one_pair || self.block == 0 && self.axis == axis
    }

    /// The weight as int8 with its outputs first, if it has that form. They come last in a `transposed` matrix.
    pub fn by_channel(&self, transposed: bool) -> Option<Compressed> {
        let axis = usize::from(transposed);
        let dtype = self.codes.dtype();
        if dtype.bits() > 8
            || self.codes.ty().rank() < 2
            || self.codes.count() == 0
            || !self.is_by_channel(axis)
        {
            return None;
        }
        let middle = if dtype.is_signed_integer() { 0 } else { 1u8 << (dtype.bits() - 1) };
        if self.zeros().iter().any(|&zero| zero != f32::from(middle)) {
            return None;
        }
        let codes = self.store.derived(&format!("int8 {axis}"), &[&self.codes], || {
            let codes = centred(&self.codes, middle);
            if transposed { codes.transpose() } else { codes }
        });
        let outputs = [codes.shape()[0]];
        let scales = self.derived(&format!("scales {axis}"), || {
            self.scale.reshape([self.scale.count()]).broadcast_to(&outputs)
        });
        Some(Compressed { codes, coding: Coding::Scales(scales) })
    }
}

/// Codes of up to 8 bits as int8, less the `middle` of their range.
fn centred(codes: &Tensor, middle: u8) -> Tensor {
    match codes.dtype() {
        DType::Int8 => codes.clone(),
        DType::UInt8 => Tensor::new(
            codes.shape(),
            codes.bytes().iter().map(|code| code.wrapping_sub(middle) as i8).collect(),
        ),
        _ => Tensor::new(codes.shape(), codes.integers().map(|code| code as i8 - middle as i8).collect()),
    }
}
