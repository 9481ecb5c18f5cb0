//! The constant weights of a product, dense or compressed, as the kernel of a convolution.

use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::{DType, Result, Tensor, TensorType, ValueId, ensure, f16, invalid};

use super::Lowerer;
use super::range::{LARGEST_SCALE, Range, scale_for};
use super::recipe::Recipe;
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

impl Weights {
    /// The numbers, or their codes.
    fn data(&self) -> &Tensor {
        let (Self::Dense(data) | Self::Compressed(Compressed { codes: data, .. })) = self;
        data
    }

    /// Rearranges the data within each output.
    fn map(&self, apply: impl FnOnce(&Tensor) -> Tensor) -> Self {
        match self {
            Self::Dense(tensor) => Self::Dense(apply(tensor)),
            Self::Compressed(Compressed { codes, coding }) => {
                Self::Compressed(Compressed { codes: apply(codes), coding: coding.clone() })
            }
        }
    }
}

#[derive(Clone)]
pub struct Kernel {
    /// They may have more inputs than the kernel, which are cut off only when the numbers are needed.
    weights: Weights,
    first_input: usize,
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

    pub fn is_dense(&self) -> bool {
        matches!(self.weights, Weights::Dense(_))
    }

    pub fn is_int8(&self) -> bool {
        matches!(&self.weights, Weights::Compressed(Compressed { coding: Coding::Scales(_), .. }))
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// The tensor that it is taken from.
    pub(super) fn data(&self) -> &Tensor {
        self.weights.data()
    }

    /// Whether both take the same part of their data, and subtract the same.
    pub(super) fn is_cut_like(&self, other: &Self) -> bool {
        self.first_input == other.first_input && self.shape == other.shape && self.centre == other.centre
    }

    /// Its weights without the inputs of other kernels.
    fn own_weights(&self) -> Weights {
        if self.data().shape() == self.shape {
            return self.weights.clone();
        }
        self.weights.map(|data| data.narrow(1, self.first_input, self.shape[1]))
    }

    fn name_after(&self, step: impl std::fmt::Debug) -> String {
        format!("{} {step:?}", self.name)
    }

    fn derived(&self, step: impl std::fmt::Debug, weights: Weights) -> Self {
        let shape = weights.data().shape().try_into().expect("a kernel has rank 4");
        Self { weights, first_input: 0, shape, name: self.name_after(step), ..self.clone() }
    }

    pub fn with_bias(self, numbers: &Tensor, value: ValueId) -> Self {
        Self { bias: Some((numbers.clone(), value)), ..self }
    }

    pub fn has_bias(&self) -> bool {
        self.bias.is_some()
    }

    pub fn expanded(&self) -> Self {
        let Weights::Compressed(compressed) = self.own_weights() else { return self.clone() };
        self.derived("dense", Weights::Dense(compressed.dense()))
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
        if length == self.shape[axis] {
            return self.clone();
        }
        let step = (axis, start, length);
        let mut part = Self { name: self.name_after(step), ..self.clone() };
        match (axis, &self.weights) {
            (0, Weights::Dense(tensor)) => part.weights = Weights::Dense(tensor.narrow(0, start, length)),
            (0, Weights::Compressed(compressed)) => {
                part.weights = Weights::Compressed(compressed.narrow(start, length));
            }
            (1, _) => part.first_input += start,
            _ => part = self.within_outputs(step, false, |weights| weights.narrow(axis, start, length)),
        }
        part.shape[axis] = length;
        if axis > 0 && !self.centre.is_empty() {
            let centre = Tensor::new(&self.shape[1..], self.centre.clone());
            part.centre = centre.narrow(axis - 1, start, length).to_f32().into_owned();
        }
        part
    }

    /// Moves each output's weights about, perhaps adding zeros, which a table of 16 numbers may not have.
    pub fn within_outputs(
        &self,
        step: impl std::fmt::Debug,
        adds_zeros: bool,
        apply: impl FnOnce(&Tensor) -> Tensor,
    ) -> Self {
        let has_table = !self.is_dense() && !self.is_int8();
        if adds_zeros && has_table {
            return self.expanded().within_outputs(step, adds_zeros, apply);
        }
        self.derived(step, self.own_weights().map(apply))
    }

    pub(super) fn mean_row(&self) -> Vec<f32> {
        let mut sums = vec![0f64; self.depth()];
        self.for_rows(|row| sums.iter_mut().zip(row).for_each(|(sum, weight)| *sum += f64::from(*weight)));
        sums.iter().map(|sum| (sum / self.shape[0] as f64) as f32).collect()
    }

    fn for_rows(&self, mut visit: impl FnMut(&mut [f32])) {
        let weights = self.own_weights();
        let mut row = vec![0.0; self.depth()];
        for index in 0..self.shape[0] {
            match &weights {
                Weights::Dense(tensor) => tensor.read_f32(index * row.len(), &mut row),
                Weights::Compressed(compressed) => compressed.read_rows(index, &mut row),
            }
            for (weight, centre) in row.iter_mut().zip(&self.centre) {
                *weight -= centre;
            }
            visit(&mut row);
        }
        self.data().bytes().release();
    }

    /// Bounds every partial sum of every output, by the Cauchy-Schwarz inequality after a norm.
    pub(super) fn scaling(&self, input: &Range) -> Result<Scaling> {
        let mut worst_sums = Vec::new();
        let mut longest = 0f64;
        self.for_rows(|row| {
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

    pub(super) fn stored_type(&self) -> TensorType {
        match &self.weights {
            Weights::Dense(_) => TensorType::new(DType::Fp16, self.shape),
            Weights::Compressed(compressed) => compressed.codes.ty().with_shape(self.shape),
        }
    }

    /// What a weight file holds of the kernel: its codes, or else its weights times `scale`.
    pub(super) fn stored(&self, scale: f64) -> Tensor {
        if self.is_dense() {
            return self.halves(scale);
        }
        let codes = self.own_weights().data().clone();
        self.data().bytes().release();
        codes
    }

    /// The dense weights, times `scale`, as fp16.
    fn halves(&self, scale: f64) -> Tensor {
        let mut halves = vec![f16::ZERO; self.shape[0] * self.depth()];
        let mut targets = halves.chunks_exact_mut(self.depth());
        self.for_rows(|row| {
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
        let (weights, coding) = match (self.source().constant(value), self.analysis.compressed.get(&value)) {
            (Some(tensor), _) => (Weights::Dense(tensor.reshape(shape)), String::new()),
            // Equal codes may stand for different weights.
            (_, Some(compressed)) => (
                Weights::Compressed(compressed.reshape(&shape)),
                compressed.coding.numbers().bytes().digest(),
            ),
            _ => return Err(invalid!("its weights are not constants")),
        };
        let name = format!("{:?} {coding}", weights.data().identity());
        Ok(Kernel { weights, first_input: 0, shape, centre: Vec::new(), bias: None, name })
    }

    fn reads_weights(&self) -> bool {
        !self.is_trial && !self.analysis.options.outline
    }

    /// Subtracts the mean row, which shifts all of a product's outputs by the same amount. Compressed
    /// weights stay as they are.
    pub(super) fn centred(&mut self, kernel: Kernel) -> Kernel {
        if !self.reads_weights() || !kernel.is_dense() {
            return kernel;
        }
        Kernel {
            centre: self.analysis.kernels.mean_row(&kernel),
            name: kernel.name_after("centred"),
            ..kernel
        }
    }

    pub(super) fn scaling(&mut self, kernel: &Kernel, input: &Range) -> Result<Scaling> {
        if self.reads_weights() {
            self.analysis.kernels.scaling(kernel, input)
        } else {
            Ok(Scaling { input: 1.0, weights: 2.0, worst_sum: 1.0 })
        }
    }

    /// Puts a kernel, times `scale`, into the program, as a [`Recipe`].
    pub(super) fn bake(&mut self, kernel: &Kernel, scale: f64) -> Result<ValueId> {
        self.once(format!("{} times {scale}", kernel.name), &[], |this| {
            let Weights::Compressed(compressed) = &kernel.weights else {
                let weights = this.analysis.kernels.refer_to(Recipe { kernel: kernel.clone(), scale });
                return Ok(this.builder.constant(weights));
            };
            // The scale goes on what the codes stand for.
            let codes = this.analysis.kernels.refer_to(Recipe { kernel: kernel.clone(), scale: 1.0 });
            let coding = compressed.scaled(scale, DType::Fp16).coding;
            Int8Op::of(this.chip()).emit(codes, &coding, &mut this.builder)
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
