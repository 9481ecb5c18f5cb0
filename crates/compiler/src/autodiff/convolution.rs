//! Convolutions as matrix products over patches. The engine takes no batch through a `conv` with a run-time weight.
//!
//! Images are held as `[groups, batch, height, width, channels]`, so that a patch is a row of the product.

use anekit_mil::ops::Call;
use anekit_mil::ops::convolution::Conv;
use anekit_mil::{OpKind, Result, ValueId, args};

use super::Tape;
use super::expand::{Operands, combine, take};
use super::windows::is_small;

const HEIGHT: usize = 2;
const WIDTH: usize = 3;
const CHANNELS: usize = 4;

impl Tape {
    pub(super) fn spell_conv(&mut self, call: &Call, mut operands: Operands) -> Result<ValueId> {
        let conv @ Conv { batch, groups, group_inputs, group_outputs, height, width } = Conv::of(call)?;
        let weight = take(&mut operands, "weight");
        let bias = take(&mut operands, "bias");
        let kernels = [groups * group_outputs, group_inputs, conv.taps()];
        let weight = self.builder.op(OpKind::Reshape, args![x = weight, shape = kernels])?;
        let rows = [groups, batch * conv.positions(), conv.patch_length()];
        let sums = if !is_small(height) || !is_small(width) {
            operands.extend(args![kernel_sizes = &call.ty("weight")?.shape[2..]]);
            let patches = self.builder.op(OpKind::Unfold, operands)?;
            self.by_group(patches, weight, rows)?
        } else if groups > 1 && group_inputs == 1 && group_outputs == 1 {
            let x = self.channel_last(&mut operands, [batch, 1, groups, height.input, width.input])?;
            self.depthwise(&conv, x, weight)?
        } else {
            let mut x =
                self.channel_last(&mut operands, [batch, groups, group_inputs, height.input, width.input])?;
            for (axis, window) in [(WIDTH, width), (HEIGHT, height)] {
                let taps = self.taps(x, axis, window, 0.0)?;
                x = self.join(taps, CHANNELS)?;
            }
            // The patches have their taps outside their channels.
            let weight = if conv.taps() == 1 { weight } else { self.permute(weight, &[0, 2, 1])? };
            self.by_group(x, weight, rows)?
        };
        let parts = if self.shape(sums).len() == 3 { groups } else { 1 };
        let channels = groups * group_outputs / parts;
        let sums = self.reshape(sums, &[parts, batch * conv.positions(), channels])?;
        let biased = combine(&mut self.builder, OpKind::Add, sums, bias, &[parts, 1, channels])?;
        let image = self.reshape(biased, &[parts, batch, height.output, width.output, channels])?;
        self.channel_first(call, image)
    }

    /// Each position gives a whole patch, and the patches add up where they overlap.
    pub(super) fn spell_conv_transpose(&mut self, call: &Call, mut operands: Operands) -> Result<ValueId> {
        // This is the convolution that leads back, so its inputs are the op's outputs.
        let conv @ Conv { batch, groups, group_inputs, group_outputs, height, width } =
            Conv::of_transposed(call)?;
        let weight = take(&mut operands, "weight");
        let bias = take(&mut operands, "bias");
        let kernels = [groups, group_outputs, group_inputs, conv.taps()];
        let weight = self.builder.op(OpKind::Reshape, args![x = weight, shape = kernels])?;
        let weight = self.permute(weight, &[0, 3, 2, 1])?;
        let x =
            self.channel_last(&mut operands, [batch, groups, group_outputs, height.output, width.output])?;
        let patches = self.by_group(x, weight, [groups, batch * conv.positions(), group_outputs])?;
        let mut image =
            self.reshape(patches, &[groups, batch, height.output, width.output, conv.patch_length()])?;
        for (axis, window) in [(HEIGHT, height), (WIDTH, width)] {
            let length = self.shape(image)[CHANNELS] / window.size;
            let taps = (0..window.size).map(|tap| self.narrow(image, CHANNELS, tap * length, length));
            let taps = taps.collect::<Result<Vec<_>>>()?;
            image = self.overlap(&taps, axis, window)?;
        }
        let biased = combine(&mut self.builder, OpKind::Add, image, bias, &[groups, 1, 1, 1, group_inputs])?;
        self.channel_first(call, biased)
    }

    /// The gradient at the input of a convolution that was kept whole, because its weights are frozen.
    pub(super) fn frozen_conv(&mut self, call: &Call, gradient: ValueId) -> Result<ValueId> {
        let conv = Conv::of(call)?;
        let shape = &call.ty("x")?.shape;
        let windows = &[conv.height, conv.width][4 - shape.len()..];
        let pad: Vec<_> = windows.iter().flat_map(|window| [window.pad_before, window.pad_after]).collect();
        let operands = args![
            x = gradient,
            weight = call.id("weight")?,
            strides = call.op.arg("strides"),
            dilations = call.op.arg("dilations"),
            groups = conv.groups,
            pad_type = "custom",
            pad = &pad[..],
            output_shape = &shape[..]
        ];
        self.builder.op(OpKind::ConvTranspose, operands)
    }

    /// The operand `x`, which is `[batch, groups, channels, height, width]`, in this file's order.
    fn channel_last(&mut self, operands: &mut Operands, shape: [usize; 5]) -> Result<ValueId> {
        let x = self.builder.op(OpKind::Reshape, args![x = take(operands, "x"), shape = shape])?;
        self.permute(x, &[1, 0, 3, 4, 2])
    }

    fn channel_first(&mut self, call: &Call, image: ValueId) -> Result<ValueId> {
        let planes = self.permute(image, &[1, 0, 4, 2, 3])?;
        self.reshape(planes, &call.result_type().shape)
    }

    /// Each group's rows times its own weights, as `[groups, rows, outputs]`.
    fn by_group(
        &mut self,
        x: ValueId,
        weight: ValueId,
        shape @ [groups, _, depth]: [usize; 3],
    ) -> Result<ValueId> {
        let x = self.reshape(x, &shape)?;
        let outputs = self.builder.ty(weight).count() / (groups * depth);
        if groups == 1 {
            let weight = self.reshape(weight, &[outputs, depth])?;
            return self.builder.op(OpKind::Linear, args![x = x, weight = weight]);
        }
        let weight = self.reshape(weight, &[groups, outputs, depth])?;
        self.builder.op(OpKind::Matmul, args![x = x, y = weight, transpose_y = true])
    }

    /// With one channel to a group there is no matrix, only each tap times one weight for each channel.
    fn depthwise(&mut self, conv: &Conv, x: ValueId, weight: ValueId) -> Result<ValueId> {
        let weight = self.reshape(weight, &[conv.groups, conv.taps()])?;
        let weight = self.permute(weight, &[1, 0])?;
        let mut sum = None;
        for (column, seen) in self.taps(x, WIDTH, conv.width, 0.0)?.into_iter().enumerate() {
            for (row, tap) in self.taps(seen, HEIGHT, conv.height, 0.0)?.into_iter().enumerate() {
                let factors = self.narrow(weight, 0, row * conv.width.size + column, 1)?;
                let term = self.binary(OpKind::Mul, tap, factors)?;
                sum = Some(self.add_to(sum, term)?);
            }
        }
        Ok(sum.expect("a kernel has a tap"))
    }
}
