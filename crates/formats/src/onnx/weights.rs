//! Constants that a file stores as integers with scales.
//!
//! A product takes one in a form that stays compressed, and anything else takes its floats. Each form is made only if
//! it is asked for, and then once for the file.

use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::{BlockForm, Bytes, DType, Result, Tensor, TensorType, ensure, f16, shape};

use super::tensors::Store;

/// The weights in a block of the forms that are used here.
const BLOCK: usize = 32;
/// Where a matrix's largest scale must lie for fp16 to hold its scales and offsets well.
const HALF_SCALES: std::ops::RangeInclusive<f32> = 1.0 / 16_384.0..=128.0;

/// A constant that is `(codes - zero_point) * scale`.
#[derive(Clone)]
pub struct Quantized {
    store: Store,
    pub codes: Tensor,
    /// One number, a vector along `axis`, or the shape of `codes` with one entry for each block along `axis`.
    pub scale: Tensor,
    /// One number, or as many as there are scales.
    zero_point: Option<Tensor>,
    pub axis: usize,
    /// How many neighbours along the axis share a scale, or 0 if they are not in blocks.
    pub block: usize,
}

/// A weight of int8 codes with a scale for each output.
pub struct ByChannel {
    pub weight: Compressed,
    /// What zero points add to all the weights of each output, unless that is nothing.
    pub offsets: Option<Tensor>,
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

    /// The zero points in the type of the scales.
    pub fn float_zeros(&self) -> Option<Tensor> {
        let zeros = self.zero_point.as_ref()?;
        Some(self.derived("zeros", || zeros.cast(self.scale.dtype())))
    }

    /// The middle of the codes' range, if they are no wider than a byte.
    fn middle(&self) -> u8 {
        let dtype = self.codes.dtype();
        if dtype.is_signed_integer() { 0 } else { 1 << (dtype.bits().min(8) - 1) }
    }

    /// Whether every zero point is in the middle of the range, so that signed codes need none.
    pub fn is_centred(&self) -> bool {
        let answer = self.derived("centred", || {
            Tensor::scalar(u8::from(self.zeros().iter().all(|&zero| zero == f32::from(self.middle()))))
        });
        answer.integer(0) == 1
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
    pub fn by_channel(&self, transposed: bool) -> Option<ByChannel> {
        let axis = usize::from(transposed);
        let dtype = self.codes.dtype();
        if dtype.bits() > 8
            || self.codes.ty().rank() < 2
            || self.codes.count() == 0
            || !self.is_by_channel(axis)
        {
            return None;
        }
        let middle = self.middle();
        let codes = self.store.derived(&format!("int8 {axis}"), &[&self.codes], || {
            let codes = centred(&self.codes, middle);
            if transposed { codes.transpose() } else { codes }
        });
        let outputs = [codes.shape()[0]];
        let scales = self.derived(&format!("scales {axis}"), || {
            self.scale.reshape([self.scale.count()]).broadcast_to(&outputs)
        });
        let offsets = (!self.is_centred()).then(|| {
            self.derived(&format!("offsets {axis}"), || {
                let zeros = self.zeros().into_iter().cycle();
                let offsets = scales.to_f64().into_iter().zip(zeros);
                let offsets = offsets.map(|(scale, zero)| scale * (f64::from(middle) - f64::from(zero)));
                Tensor::from_numbers(scales.ty().clone(), offsets)
            })
        });
        Some(ByChannel { weight: Compressed { codes, coding: Coding::Scales(scales) }, offsets })
    }

    /// A matrix as the blocks that `cpu` multiplies where they lie, if its own are made of such. Their scales are fp16.
    pub fn in_blocks(&self, transposed: bool) -> Option<Tensor> {
        let depth_axis = usize::from(!transposed);
        let &[rows, columns] = self.codes.shape() else { return None };
        let (outputs, depth) = if transposed { (columns, rows) } else { (rows, columns) };
        let form = match (self.codes.dtype().bits(), self.is_centred()) {
            (..=4, true) => BlockForm::Q4_0,
            (..=4, false) => BlockForm::Q4_1,
            (8, true) => BlockForm::Q8_0,
            (8, false) => BlockForm::Q8_OFFSET,
            _ => return None,
        };
        let is_whole = |extent: usize| extent > 0 && extent.is_multiple_of(form.weights());
        if self.axis != depth_axis || !is_whole(self.block) || !is_whole(depth) || outputs == 0 {
            return None;
        }
        let largest = self.derived("largest scale", || {
            Tensor::scalar(self.scale.to_f32().iter().fold(0f32, |largest, scale| largest.max(scale.abs())))
        });
        if !HALF_SCALES.contains(&largest.to_f32()[0]) {
            return None;
        }
        Some(self.derived(&format!("blocks {transposed}"), || {
            let arranged = |tensor: &Tensor| {
                if transposed && tensor.count() > 1 { tensor.transpose() } else { tensor.clone() }
            };
            let codes = arranged(&self.codes);
            let scales = arranged(&self.scale).to_f32().into_owned();
            let zeros =
                self.zero_point.as_ref().map_or(vec![0.0], |zeros| arranged(zeros).to_f32().into_owned());
            let ty = TensorType::new(DType::Blocks(form), [outputs, depth]);
            let mut bytes = Vec::with_capacity(ty.dtype.bytes(ty.count()));
            let mut run = [0.0; BLOCK];
            for start in (0..ty.count()).step_by(BLOCK) {
                let pair = start / depth * depth.div_ceil(self.block) + start % depth / self.block;
                codes.read_f32(start, &mut run);
                let middle = f32::from(self.middle());
                let zero = zeros[pair % zeros.len()] - middle;
                push_block(
                    &mut bytes,
                    form,
                    run.map(|code| (code - middle) as i8),
                    scales[pair % scales.len()],
                    zero,
                );
            }
            Tensor::from_bytes(ty, Bytes::new(bytes)).expect("the blocks fill the matrix")
        }))
    }
}

/// Appends the block of the weights `(codes - zero) * scale`.
fn push_block(bytes: &mut Vec<u8>, form: BlockForm, codes: [i8; BLOCK], scale: f32, zero: f32) {
    let scale = f16::from_f32(scale);
    bytes.extend(scale.to_le_bytes());
    // What makes a code unsigned.
    let shift = match form {
        BlockForm::Q8_0 => 0,
        BlockForm::Q8_OFFSET => 128,
        _ => 8,
    };
    if form.halves().len() == 2 {
        bytes.extend(f16::from_f32(-(zero + f32::from(shift)) * scale.to_f32()).to_le_bytes());
    }
    let codes = codes.map(|code| (code as u8).wrapping_add(shift));
    if shift == 8 {
        bytes.extend((0..BLOCK / 2).map(|index| codes[index] | codes[index + BLOCK / 2] << 4));
    } else {
        bytes.extend(codes);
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
