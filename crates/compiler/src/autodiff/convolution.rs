//! Convolutions as matrix products over patches. The engine takes no batch through a `conv` with a run-time weight.
//!
//! Images are held as `[groups, batch, height, width, channels]`, so that a patch is a row of the product.

use anekit_mil::ops::Call;
use anekit_mil::ops::convolution::Conv;
use anekit_mil::{OpKind, Result, ValueId, args};

use super::Tape;
use super::expand::{Operands, combine, take};
use super::windows::is_small;
use crate::rules::MAX_EXTENT;

const HEIGHT: usize = 2;
const WIDTH: usize = 3;
const CHANNELS: usize = 4;

/// More parts than this make a program that is slow to compile.
const MOST_PARTS: usize = 8;

impl Tape {
    /// Spells a `conv` or a `conv_transpose`. A large batch goes in parts, whose rows fit every chip's width.
    pub(super) fn spell_convolution(&mut self, call: &Call, mut operands: Operands) -> Result<ValueId> {
        let is_transposed = call.op.kind == OpKind::ConvTranspose;
        let whole = if is_transposed { Conv::of_transposed(call) } else { Conv::of(call) }?;
        let items = (MAX_EXTENT / whole.positions()).max(whole.batch.div_ceil(MOST_PARTS)).max(1);
        let x = self.builder.op(OpKind::Identity, args![x = take(&mut operands, "x")])?;
        let mut parts = Vec::new();
        for first in (0..whole.batch).step_by(items) {
            let conv = Conv { batch: items.min(whole.batch - first), ..whole };
            let mut operands = operands.clone();
            operands.extend(args![x = self.narrow(x, 0, first, conv.batch)?]);
            let image = if is_transposed {
                self.transposed(conv, operands)
            } else {
                self.forward(call, conv, operands)
            }?;
            let planes = self.permute(image, &[1, 0, 4, 2, 3])?;
            parts.push(self.reshape(planes, &[&[conv.batch], &call.result_type().shape[1..]].concat())?);
        }
        self.join(parts, 0)
    }

    fn forward(&mut self, call: &Call, conv: Conv, mut operands: Operands) -> Result<ValueId> {
        let Conv { batch, groups, group_inputs, group_outputs, height, width } = conv;
        let weight = take(&mut operands, "weight");
        let bias = take(&mut operands, "bias");
        let kernels = [groups * group_outputs, group_inputs, conv.taps()];
        let weight = self.builder.op(OpKind::Reshape, args![x = weight, shape = kernels])?;
        let rows = [groups, batch * conv.positions(), conv.patch_length()];
        let is_depthwise = groups > 1 && group_inputs == 1 && group_outputs == 1;
        let is_large = !is_small(height) || !is_small(width);
        let sums = if is_large {
            operands.extend(args![kernel_sizes = &call.ty("weight")?.shape[2..]]);
            let patches = self.builder.op(OpKind::Unfold, operands)?;
            self.by_group(patches, weight, rows)?
        } else if is_depthwise {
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
        // A depthwise sum has its groups as the channels of one.
        let parts = if is_depthwise && !is_large { 1 } else { groups };
        let channels = groups * group_outputs / parts;
        let sums = self.reshape(sums, &[parts, batch * conv.positions(), channels])?;
        let biased = combine(&mut self.builder, OpKind::Add, sums, bias, &[parts, 1, channels])?;
        self.reshape(biased, &[parts, batch, height.output, width.output, channels])
    }

    /// Each position gives a whole patch, and the patches add up where they overlap.
    ///
    /// `conv` is the convolution that leads back, so its inputs are the op's outputs.
    fn transposed(&mut self, conv: Conv, mut operands: Operands) -> Result<ValueId> {
        let Conv { batch, groups, group_inputs, group_outputs, height, width } = conv;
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
        combine(&mut self.builder, OpKind::Add, image, bias, &[groups, 1, 1, 1, group_inputs])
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
