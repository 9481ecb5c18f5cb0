//! Products with constant weights, scaled to suit the engine's fixed-point sums.

use anekit_mil::ops::Call;
use anekit_mil::ops::convolution::Window;
use anekit_mil::{OpKind, Result, ValueId};

use super::Lowerer;
use super::dynamic::COLUMN_TOTAL;
use super::kernel::{Kernel, Scaling};
use super::layout::{Layout, factors};
use super::range::Range;
use super::storage::Storage;
use crate::rules::{MAX_EXTENT, SUM_CEILING};

/// A bias counts toward the ceiling of a sum. Up to this, it fits into the room that the scale leaves.
const LARGEST_OWN_BIAS: f64 = 8192.0;

/// The input of a product, and the scale under which none of its sums can overflow.
pub struct Bounded {
    pub x: ValueId,
    pub scaling: Scaling,
    /// What the input was divided by at run time.
    pub divisors: Vec<ValueId>,
}

impl Bounded {
    /// The kernel with the op's bias, if the convolution itself can add it. It cannot once its input has been divided,
    /// nor with int8 weights, whose scale may come after the sum.
    pub fn with_own_bias(&self, call: &Call, kernel: Kernel) -> Kernel {
        let Some(value) = call.op.arg("bias") else { return kernel };
        let Some(bias) = call.function.constant(value) else { return kernel };
        let fits =
            bias.to_f64().iter().all(|number| (number * self.scaling.total()).abs() <= LARGEST_OWN_BIAS);
        if fits && self.divisors.is_empty() && !kernel.is_int8() {
            kernel.with_bias(bias, value)
        } else {
            kernel
        }
    }
}

impl Lowerer<'_, '_> {
    pub(super) fn linear(&mut self, call: &Call) -> Result<Storage> {
        let weight = call.id("weight")?;
        let ty = call.ty("weight")?;
        if self.analysis.is_baked(weight) {
            let kernel = self.kernel(weight, [ty.rows(), ty.width(), 1, 1])?;
            return self.dense(call, kernel);
        }
        let product = self.by_runtime_weight(call.id("x")?, weight, true)?;
        let (true, Storage::Channels { rows, tiles }) = (call.has("bias"), &product) else {
            return Ok(product);
        };
        let joined = self.join(tiles, 1)?;
        Ok(Storage::channels(*rows, self.add_bias(call, joined, 1, 0)?))
    }

    /// `x` times a constant matrix, as 1x1 convolutions over tiles of its outputs.
    pub(super) fn dense(&mut self, call: &Call, kernel: Kernel) -> Result<Storage> {
        let source = call.id("x")?;
        let result = call.op.results[0];
        let rows = call.ty("x")?.rows();
        let [outputs, inputs, ..] = kernel.shape;
        let plane = if self.has_room_for(rows) { None } else { factors(rows) };
        let is_vector = self.is_vector(call.ty("x")?) && outputs <= MAX_EXTENT;
        let x = match plane {
            Some([height, width]) => {
                self.arranged(source, &Layout::channels(rows, inputs), [1, inputs, height, width])?
            }
            None if is_vector => self.plain_as(source, [1, 1, 1, inputs])?,
            None => self.channels(source, rows)?,
        };
        let bias = call.op.arg("bias").map(|bias| call.function.constant(bias));
        let are_logits =
            self.analysis.options.outputs_are_logits && self.source().body.outputs.contains(&result);
        let kernel = if are_logits && bias != Some(None) { self.centred(kernel) } else { kernel };
        let input = self.bounded(call, x, &kernel, &[if is_vector { 3 } else { 1 }])?;
        if input.divisors.is_empty() && bias != Some(None) {
            let largest_bias =
                bias.flatten().iter().flat_map(|bias| bias.to_f64()).map(f64::abs).fold(0.0, f64::max);
            self.analysis.ranges.insert(result, Range::AtMost(input.scaling.worst_sum + largest_bias));
        }
        let kernel = input.with_own_bias(call, kernel);
        let x = if is_vector { self.reshape(input.x, [1, inputs, 1, 1])? } else { input.x };
        let [.., height, width] = self.shape(x);
        let mut tiles = Vec::new();
        for first in (0..outputs).step_by(MAX_EXTENT) {
            let tile = kernel.narrow(0, first, MAX_EXTENT.min(outputs - first));
            let sums = self.convolve(x, &tile, input.scaling.weights, [height, width].map(point), 1)?;
            let sums = if is_vector { self.reshape(sums, [1, 1, 1, outputs])? } else { sums };
            let y = self.restore(sums, input.scaling.total(), &input.divisors)?;
            let axis = if is_vector { 3 } else { 1 };
            tiles.push(if kernel.has_bias() { y } else { self.add_bias(call, y, axis, first)? });
        }
        match plane {
            Some(_) => {
                let y = self.join(&tiles, 1)?;
                self.storage(y, Layout::channels(rows, outputs))
            }
            None if is_vector => Ok(Storage::Plain(tiles[0])),
            None => Ok(Storage::Channels { rows, tiles }),
        }
    }

    /// Bounds the tensor that holds the op's `x`: by what is known of it, or else by dividing it at run time by
    /// its largest magnitude along `axes`.
    pub(super) fn bounded(
        &mut self,
        call: &Call,
        x: ValueId,
        kernel: &Kernel,
        axes: &[usize],
    ) -> Result<Bounded> {
        self.repaired("R-MAC-RANGE", "it is scaled so that no sum overflows and small products count");
        if kernel.is_int8() {
            self.repaired(
                "R-INT8-RANGE",
                "its input is kept below 4094, and so that the codes alone cannot overflow a sum",
            );
        }
        let is_by_row = !matches!(call.op.kind, OpKind::Conv | OpKind::ConvTranspose);
        let known = self.analysis.ranges.get(&call.id("x")?).cloned();
        let known = known.filter(|range| matches!(range, Range::Near(_)) || (is_by_row && range.is_by_row()));
        let fixed = known.and_then(|range| self.scaling(kernel, &range).ok());
        let fixed = fixed.map(|scaling| self.without_needless_scale(call, kernel, scaling));
        if let Some(scaling) = fixed.or_else(|| self.fixed_scaling(call, kernel)) {
            return Ok(Bounded { x: self.scale(x, scaling.input)?, scaling, divisors: Vec::new() });
        }
        // With int8 weights, the input and the sums have limits that only a search can keep to.
        if self.analysis.options.training && is_by_row && !kernel.is_int8() {
            let (x, inverse) = self.scaled_operand(x)?;
            let scaling = Scaling { input: 1.0, weights: 1.0, worst_sum: SUM_CEILING };
            return Ok(Bounded { x, scaling, divisors: vec![inverse] });
        }
        let ((x, divisors), range) = if self.analysis.options.training && is_by_row {
            (self.spread(x)?, Range::TotalAtMost(COLUMN_TOTAL))
        } else {
            (self.normalise(x, axes).map(|(x, divisor)| (x, vec![divisor]))?, Range::AtMost(1.0))
        };
        let scaling = self.scaling(kernel, &range)?;
        Ok(Bounded { x: self.scale(x, scaling.input)?, scaling, divisors })
    }

    /// Adds the op's bias to a tile of its outputs, which lie along `axis`.
    pub(super) fn add_bias(&mut self, call: &Call, y: ValueId, axis: usize, first: usize) -> Result<ValueId> {
        let Some(bias) = call.op.arg("bias") else { return Ok(y) };
        let count = call.function.ty(bias).count();
        let channels = self.shape(y)[axis];
        let along = |extent| std::array::from_fn(|other| if other == axis { extent } else { 1 });
        let bias = match call.function.constant(bias) {
            Some(tensor) => self.once(format!("{bias:?} from {first} along {axis}"), &[], |this| {
                // A bias too small for fp16 changes nothing, so it is no reason to refuse the op.
                let part = tensor.narrow(0, first, channels);
                let is_small = part.to_f32().iter().all(|number| number.abs() < 1.0);
                let part =
                    if is_small { part.cast(anekit_mil::DType::Fp16) } else { crate::fp16::to_fp16(&part)? };
                Ok(this.builder.tensor(part.reshape(along(channels))))
            })?,
            None => {
                self.plain_as(bias, along(count)).and_then(|all| self.narrow(all, axis, first, channels))?
            }
        };
        self.binary(OpKind::Add, y, bias)
    }
}

/// The window of a kernel that sees one position.
pub fn point(extent: usize) -> Window {
    Window { input: extent, output: extent, size: 1, stride: 1, dilation: 1, pad_before: 0, pad_after: 0 }
}
