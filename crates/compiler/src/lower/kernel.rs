//! The constant weights of a product, dense or compressed, as the kernel of a convolution.

use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::{DType, Result, Tensor, TensorType, ValueId, ensure, f16, invalid};

use super::Lowerer;
use super::range::{LARGEST_SCALE, Range, scale_for};
use crate::compress::Int8Op;

/// With int8 weights, a larger activation becomes infinite (R-INT8-RANGE).
const LARGEST_BESIDE_INT8: f64 = 4094.0;

/// Sums a term over two slices, in lanes that the compiler can vectorise. Every weight passes through here, so it
/// makes no calls, which a lightly optimised build would not inline.
macro_rules! sum {
    ($left:expr, $right:expr, |$x:pat_param, $y:pat_param| $term:expr) => {{
        let ((left, left_rest), (right, right_rest)) = ($left.as_chunks::<16>(), $right.as_chunks::<16>());
        let mut lanes = [0f32; 16];
        for (left, right) in left.iter().zip(right) {
            let mut lane = 0;
            while lane < 16 {
                let ($x, $y) = (left[lane], right[lane]);
                lanes[lane] += $term;
                lane += 1;
            }
        }
        let rest = left_rest.iter().zip(right_rest).map(|(&$x, &$y)| $term);
        lanes.into_iter().chain(rest).map(f64::from).sum::<f64>()
    }};
}

#[derive(Clone)]
enum Weights {
    Dense(Tensor),
    Compressed(Compressed),
}

#[derive(Clone)]
pub struct Kernel {
    weights: Weights,
    /// `[outputs, inputs, height, width]`
    pub shape: [usize; 4],
    /// Subtracted from every output's weights, unless empty.
    centre: Vec<f32>,
    /// What each output's sum starts from, and the value that it is taken from.
    bias: Option<(Tensor, ValueId)>,
    /// Where it came from and what was done to it, so that a kernel used many times is stored once.
    name: String,
}

/// The powers of two that suit a product for some range of inputs, and the bound on its unscaled results.
#[derive(Clone, Copy)]
pub struct Scaling {
    pub input: f64,
    pub weights: f64,
    pub worst_sum: f64,
}

impl Scaling {
    /// What the results come out multiplied by.
    pub fn total(self) -> f64 {
        self.input * self.weights
    }
}

impl Kernel {
    pub fn depth(&self) -> usize {
        self.shape[1..].iter().product()
    }

    pub fn is_int8(&self) -> bool {
        matches!(&self.weights, Weights::Compressed(Compressed { coding: Coding::Scales(_), .. }))
    }

    fn derived(&self, step: impl std::fmt::Debug, weights: Weights, shape: [usize; 4]) -> Self {
        Self { weights, shape, name: format!("{} {step:?}", self.name), ..self.clone() }
    }

    pub fn with_bias(self, numbers: &Tensor, value: ValueId) -> Self {
        Self { bias: Some((numbers.clone(), value)), ..self }
    }

    pub fn has_bias(&self) -> bool {
        self.bias.is_some()
    }

    pub fn expanded(&self) -> Self {
        let Weights::Compressed(compressed) = &self.weights else { return self.clone() };
        self.derived("dense", Weights::Dense(compressed.dense()), self.shape)
    }

    /// Of the parts whose results are added up, the first keeps the bias.
    pub fn narrow(&self, axis: usize, start: usize, length: usize) -> Self {
        let bias = match &self.bias {
            Some((numbers, value)) if axis == 0 => Some((numbers.narrow(0, start, length), *value)),
            _ if start > 0 => None,
            bias => bias.clone(),
        };
        Self { bias, ..self.narrow_weights(axis, start, length) }
    }

    fn narrow_weights(&self, axis: usize, start: usize, length: usize) -> Self {
        let mut shape = self.shape;
        shape[axis] = length;
        let step = (axis, start, length);
        match &self.weights {
            _ if shape == self.shape => self.clone(),
            Weights::Compressed(compressed) if axis == 0 => {
                self.derived(step, Weights::Compressed(compressed.narrow(start, length)), shape)
            }
            _ => {
                let mut part =
                    self.within_outputs(step, false, |weights| weights.narrow(axis, start, length));
                if axis > 0 && !self.centre.is_empty() {
                    let centre = Tensor::new(&self.shape[1..], self.centre.clone());
                    part.centre = centre.narrow(axis - 1, start, length).to_f32().into_owned();
                }
                part
            }
        }
    }

    /// Moves each output's weights about, perhaps adding zeros, which a table of 16 numbers may not have.
    pub fn within_outputs(
        &self,
        step: impl std::fmt::Debug,
        adds_zeros: bool,
        apply: impl FnOnce(&Tensor) -> Tensor,
    ) -> Self {
        let (weights, shape) = match &self.weights {
            Weights::Compressed(_) if adds_zeros && !self.is_int8() => {
                return self.expanded().within_outputs(step, adds_zeros, apply);
            }
            Weights::Compressed(Compressed { codes, coding }) => {
                let codes = apply(codes);
                let shape = codes.shape().to_vec();
                (Weights::Compressed(Compressed { codes, coding: coding.clone() }), shape)
            }
            Weights::Dense(tensor) => {
                let tensor = apply(tensor);
                (Weights::Dense(tensor.clone()), tensor.shape().to_vec())
            }
        };
        self.derived(step, weights, shape.try_into().expect("a kernel has rank 4"))
    }

    /// Subtracts the mean row, which shifts all of a product's outputs by the same amount. Compressed
    /// weights stay as they are.
    pub fn centred(self) -> Self {
        let Weights::Dense(_) = self.weights else { return self };
        let mut sums = vec![0f64; self.depth()];
        self.for_rows(0..self.shape[0], |row| {
            sums.iter_mut().zip(row).for_each(|(sum, weight)| *sum += f64::from(*weight))
        });
        let centre = sums.iter().map(|sum| (sum / self.shape[0] as f64) as f32).collect();
        Self { centre, name: self.name + " centred", ..self }
    }

    fn for_rows(&self, rows: std::ops::Range<usize>, mut visit: impl FnMut(&mut [f32])) {
        let mut row = vec![0.0; self.depth()];
        for index in rows {
            match &self.weights {
                Weights::Dense(tensor) => tensor.read_f32(index * row.len(), &mut row),
                Weights::Compressed(compressed) => compressed.read_rows(index, &mut row),
            }
            for (weight, centre) in row.iter_mut().zip(&self.centre) {
                *weight -= centre;
            }
            visit(&mut row);
        }
    }

    /// Bounds every partial sum of every output, by the Cauchy-Schwarz inequality after a norm.
    fn scaling(&self, input: &Range) -> Result<Scaling> {
        let mut worst_sums = Vec::new();
        let mut longest = 0f64;
        self.for_rows(0..self.shape[0], |row| {
            let worst = match input {
                Range::AtMost(bound) | Range::Near(bound) => {
                    bound * sum!(row, row, |weight, _| if weight < 0.0 { -weight } else { weight })
                }
                Range::TotalAtMost(total) => {
                    total * f64::from(row.iter().fold(0f32, |largest, weight| largest.max(weight.abs())))
                }
                Range::Normalised { gain, offset } => {
                    sum!(row, gain, |weight, gain| (weight * gain) * (weight * gain)).sqrt()
                        + sum!(row, offset, |weight, offset| if weight * offset < 0.0 {
                            -weight * offset
                        } else {
                            weight * offset
                        })
                }
            };
            let length = sum!(row, row, |weight, _| weight * weight).sqrt();
            // `max` would let a NaN slip by.
            worst_sums.push(if (worst + length).is_nan() { f64::INFINITY } else { worst });
            longest = longest.max(length);
        });
        let worst_sum = worst_sums.iter().copied().fold(0.0, f64::max);
        let input = self.input_scale(input, &worst_sums);
        // The scaled weights must fit fp16 too, even where a tiny gain keeps the sums small.
        let weights = scale_for((input * worst_sum).max(longest)).min(LARGEST_SCALE / input);
        let is_held = [input, input * weights].iter().all(|&scale| scale >= LARGEST_SCALE.recip());
        ensure!(is_held, "its weights are too large for fp16, or not finite");
        Ok(Scaling { input, weights, worst_sum })
    }

    /// The chip may sum the codes of int8 weights and apply their scale afterwards. Scaling the weights would then
    /// not reach the accumulator, so the input is scaled to suit the codes.
    fn input_scale(&self, input: &Range, worst_sums: &[f64]) -> f64 {
        let Weights::Compressed(Compressed { coding: Coding::Scales(scales), .. }) = &self.weights else {
            return 1.0;
        };
        let in_codes = worst_sums.iter().zip(scales.to_f64()).map(|(sum, scale)| sum / scale.abs());
        let saturation = (LARGEST_BESIDE_INT8 / input.largest()).log2().floor().exp2();
        match scale_for(in_codes.fold(0.0, f64::max)).min(saturation) {
            // Codes are whole numbers, so such sums are far above the accumulator's step as they are.
            1.0..=256.0 => 1.0,
            scale => scale,
        }
    }

    /// The dense weights, times `scale`, as fp16.
    fn halves(&self, scale: f64) -> Tensor {
        let mut halves = vec![f16::ZERO; self.shape[0] * self.depth()];
        let mut targets = halves.chunks_exact_mut(self.depth());
        self.for_rows(0..self.shape[0], |row| {
            for weight in row.iter_mut() {
                *weight *= scale as f32;
            }
            anekit_mil::halves::narrow(row, targets.next().expect("there is one for each row"));
        });
        Tensor::new(self.shape, halves)
    }
}

impl Lowerer<'_, '_> {
    /// A baked value as a kernel of the given shape, whose first axis it shares.
    pub(super) fn kernel(&mut self, value: ValueId, shape: [usize; 4]) -> Result<Kernel> {
        let (weights, address) = match (self.source().constant(value), self.analysis.compressed.get(&value)) {
            (Some(tensor), _) => (Weights::Dense(tensor.reshape(shape)), tensor.identity().0),
            (_, Some(compressed)) => (Weights::Compressed(compressed.reshape(&shape)), value.0),
            _ => return Err(invalid!("its weights are not constants")),
        };
        Ok(Kernel { weights, shape, centre: Vec::new(), bias: None, name: format!("{address} {shape:?}") })
    }

    pub(super) fn scaling(&self, kernel: &Kernel, input: &Range) -> Result<Scaling> {
        if self.is_trial {
            Ok(Scaling { input: 1.0, weights: 2.0, worst_sum: 1.0 })
        } else {
            kernel.scaling(input)
        }
    }

    /// Puts a kernel, times `scale`, into the program.
    pub(super) fn bake(&mut self, kernel: &Kernel, scale: f64) -> Result<ValueId> {
        self.once(format!("{} times {scale}", kernel.name), &[], |this| match &kernel.weights {
            Weights::Compressed(compressed) => {
                Int8Op::of(this.chip()).emit(&compressed.scaled(scale, DType::Fp16), &mut this.builder)
            }
            _ if this.is_trial => {
                Ok(this.builder.tensor(Tensor::zeros(TensorType::new(DType::Fp16, kernel.shape))))
            }
            _ => Ok(this.builder.tensor(kernel.halves(scale))),
        })
    }

    /// Puts a kernel's bias, times `scale`, into the program.
    pub(super) fn bake_bias(&mut self, kernel: &Kernel, scale: f64) -> Result<Option<ValueId>> {
        let Some((numbers, value)) = &kernel.bias else { return Ok(None) };
        let bias = self.once(format!("{value:?} of {} times {scale}", kernel.name), &[], |this| {
            let scaled = numbers.to_f64().into_iter().map(|number| number * scale);
            Ok(this
                .builder
                .tensor(Tensor::from_numbers(TensorType::new(DType::Fp16, numbers.shape()), scaled)))
        });
        bias.map(Some)
    }
}
