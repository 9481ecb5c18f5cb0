//! Matrix products and convolutions, scaled to suit the engine's fixed-point sums.

use anekit_mil::ops::Call;
use anekit_mil::ops::convolution::Conv;
use anekit_mil::ops::matrix::Matmul;
use anekit_mil::{Arg, DType, Result, Tensor, TensorType, ValueId, args, ensure, f16, invalid};

use super::Lowerer;
use super::dynamic::COLUMN_TOTAL;
use super::forms::{Form, rank_four};
use super::range::{Matrix, Range};
use crate::rules::MAX_EXTENT;

/// An operand of a product, with a bound on it.
struct Bounded {
    value: ValueId,
    range: Range,
    /// What the operand was divided by to get that bound.
    divisors: Vec<ValueId>,
}

fn constant<'a>(call: &Call<'a>, name: &str) -> Result<Option<&'a Tensor>> {
    let tensor = |id| call.function.constant(id).ok_or_else(|| invalid!("its `{name}` is not a constant"));
    call.op.arg(name).map(tensor).transpose()
}

impl Lowerer<'_, '_> {
    pub(super) fn linear(&mut self, call: &Call) -> Result<Form> {
        let (weight, bias) = (call.id("weight")?, call.op.arg("bias"));
        let baked_bias = bias.and_then(|bias| call.function.constant(bias));
        let (product, bias) = match call.function.constant(weight) {
            Some(weight) => (self.dense(call, weight, baked_bias)?, bias.filter(|_| baked_bias.is_none())),
            None => (self.by_runtime_weight(call.id("x")?, weight, true)?, bias),
        };
        let (Some(bias), Form::Channels { rows, tiles }) = (bias, &product) else { return Ok(product) };
        self.knowledge.ranges.remove(&call.op.results[0]);
        let (joined, bias) =
            (self.join(tiles, 1)?, self.plain_as(bias, [1, call.result_type().width(), 1, 1])?);
        Ok(Form::channels(*rows, self.binary("add", joined, bias)?))
    }

    /// `x` times a constant `[outputs, inputs]` matrix, as 1x1 convolutions over tiles of its outputs.
    fn dense(&mut self, call: &Call, weight: &Tensor, bias: Option<&Tensor>) -> Result<Form> {
        let (x, result) = (call.id("x")?, call.op.results[0]);
        let rows = call.ty("x")?.rows();
        let value = self.channels(x, rows)?;
        let input = match self.knowledge.ranges.get(&x) {
            Some(range @ Range::Normalised { .. }) => {
                Bounded { value, range: range.clone(), divisors: Vec::new() }
            }
            _ if self.knowledge.options.training => {
                let (value, divisors) = self.spread(value)?;
                Bounded { value, range: Range::TotalAtMost(COLUMN_TOTAL), divisors }
            }
            _ => self.bounded(value, &[1])?,
        };
        let source = self.source();
        let has_runtime_bias = call.has("bias") && bias.is_none();
        let are_logits = self.knowledge.options.outputs_are_logits
            && !has_runtime_bias
            && source.body.outputs.contains(&result);
        let matrix = if are_logits { Matrix::new(weight).centred() } else { Matrix::new(weight) };
        let scaling = matrix.scaling(&input.range)?;
        if input.divisors.is_empty() {
            let largest_bias =
                bias.map_or(0.0, |bias| bias.to_f64().into_iter().map(f64::abs).fold(0.0, f64::max));
            self.knowledge.ranges.insert(result, Range::AtMost(scaling.worst_sum + largest_bias));
        }
        let mut tiles = Vec::new();
        for first in (0..matrix.outputs()).step_by(MAX_EXTENT) {
            let outputs = MAX_EXTENT.min(matrix.outputs() - first);
            let kernel = self.kernel(&matrix, first, [outputs, weight.ty().width(), 1, 1], scaling.scale);
            let geometry = args![
                strides = [1, 1],
                pad_type = "valid",
                pad = [0, 0, 0, 0],
                dilations = [1, 1],
                groups = 1
            ];
            tiles.push(self.scaled_conv(
                &input,
                kernel,
                scaling.scale,
                geometry,
                bias.map(|bias| bias.narrow(0, first, outputs)),
            )?);
        }
        Ok(Form::Channels { rows, tiles })
    }

    pub(super) fn conv(&mut self, call: &Call) -> Result<Form> {
        let conv @ Conv { height, width, .. } = Conv::of(call)?;
        let matrix = Matrix::new(constant(call, "weight")?.expect("the weight is required"));
        let x = self.plain_as(
            call.id("x")?,
            [conv.batch, conv.groups * conv.group_inputs, height.input, width.input],
        )?;
        // Positions that meet in one sum must share their divisor.
        let input = self.bounded(x, if conv.is_pointwise() { &[1] } else { &[1, 2, 3] })?;
        let scale = matrix.scaling(&input.range)?.scale;
        let kernel =
            self.kernel(&matrix, 0, [matrix.outputs(), conv.group_inputs, height.size, width.size], scale);
        let pad = [height.pad_before, height.pad_after, width.pad_before, width.pad_after];
        let geometry = args![
            strides = [height.stride, width.stride],
            pad_type = if pad == [0; 4] { "valid" } else { "custom" },
            pad = pad,
            dilations = [height.dilation, width.dilation],
            groups = conv.groups
        ];
        Ok(Form::Plain(self.scaled_conv(
            &input,
            kernel,
            scale,
            geometry,
            constant(call, "bias")?.cloned(),
        )?))
    }

    pub(super) fn matmul(&mut self, call: &Call) -> Result<Form> {
        let product = Matmul::of(call)?;
        if let Some(y) = call
            .function
            .constant(call.id("y")?)
            .filter(|_| product.y_shape.len() == 2 && !product.transpose_x)
        {
            let y = y.reshape(product.y_shape);
            return self.dense(call, &if product.transpose_y { y } else { y.transpose() }, None);
        }
        let is_training = self.knowledge.options.training;
        if is_training && call.ty("y")?.rank() == 2 {
            if !product.transpose_x {
                return self.by_runtime_weight(call.id("x")?, call.id("y")?, product.transpose_y);
            } else if product.x_shape.len() == 2 && !product.transpose_y {
                return self.over_rows(call, product);
            }
        }
        let (x_shape, y_shape) = (rank_four(&product.x_shape)?, rank_four(&product.y_shape)?);
        ensure!(
            x_shape[..2] == y_shape[..2] || y_shape[..2] == [1, 1] || x_shape[..2] == [1, 1],
            "its batches broadcast both ways"
        );
        let (x, y) = (self.plain_as(call.id("x")?, x_shape)?, self.plain_as(call.id("y")?, y_shape)?);
        if is_training {
            return Ok(Form::Plain(self.normalised_product(
                x,
                y,
                [product.transpose_x, product.transpose_y],
            )?));
        }
        // Halving one operand lets the sum reach the end of the fp16 range.
        let x = self.scale(x, 0.5)?;
        let half = self.product(x, y, [product.transpose_x, product.transpose_y])?;
        Ok(Form::Plain(self.scale(half, 2.0)?))
    }

    /// The largest magnitude along some axes, plus `floor` so that it can be divided by.
    pub(super) fn magnitude(&mut self, x: ValueId, axes: &[usize], floor: f64) -> Result<ValueId> {
        let mut largest = self.unary("abs", x)?;
        for &axis in axes {
            largest = self.reduce("reduce_max", largest, axis)?;
        }
        self.magnitudes.push(largest);
        self.with_scalar("add", largest, floor.max(f16::MIN_POSITIVE.into()))
    }

    /// Bounds an operand that could hold anything, by dividing it by its largest magnitude at run time.
    fn bounded(&mut self, x: ValueId, axes: &[usize]) -> Result<Bounded> {
        let (value, divisor) = self.normalise(x, axes)?;
        Ok(Bounded { value, range: Range::AtMost(1.0), divisors: vec![divisor] })
    }

    fn kernel(&mut self, matrix: &Matrix, first: usize, shape: [usize; 4], scale: f64) -> ValueId {
        self.builder.tensor(match self.is_trial {
            true => Tensor::zeros(TensorType::new(DType::Fp16, shape)),
            false => matrix.scaled(first..first + shape[0], scale).reshape(shape),
        })
    }

    /// Convolves, undoes the scale and the divisor, and adds the bias, which `conv` itself may not have.
    fn scaled_conv(
        &mut self,
        input: &Bounded,
        kernel: ValueId,
        scale: f64,
        geometry: Vec<(&str, Arg)>,
        bias: Option<Tensor>,
    ) -> Result<ValueId> {
        self.repaired("R-MAC-RANGE", "it is scaled so that no sum overflows and small products count");
        let mut y = self.emit("conv", [geometry, args![x = input.value, weight = kernel]].concat())?;
        // Shrink before the divisor and grow after it, so that only a result beyond fp16 can overflow.
        y = self.scale(y, scale.recip().min(1.0))?;
        for &divisor in &input.divisors {
            y = self.binary("mul", y, divisor)?;
        }
        y = self.scale(y, scale.recip().max(1.0))?;
        self.watch(y)?;
        let Some(bias) = bias else { return Ok(y) };
        let bias = self.constant(&bias, [1, bias.count(), 1, 1])?;
        self.binary("add", y, bias)
    }
}
