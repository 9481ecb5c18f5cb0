//! Convolutions, pooling, and the ops that stay channel-last between them.

use anekit_mil::{DType, OpKind, Result, Tensor, ValueId, args};

use crate::case::{Case, compare, compare_some};

#[test]
fn convolutions_of_every_kind() {
    compare(|case| {
        let (groups, inputs, outputs) = match case.size(4) {
            1 => (case.size(70), 1, 1),
            2 => (case.size(3), case.size(5), case.size(35)),
            _ => (1, case.size(40), case.size(35)),
        };
        let kind = case.pick(&[OpKind::Conv, OpKind::Conv, OpKind::ConvTranspose]);
        let axes = case.size(2);
        let mut each = |most: usize| (0..axes).map(|_| case.size(most)).collect::<Vec<_>>();
        let kernel = each(3);
        let strides = each(2);
        let dilations = each(2);
        let pad = [each(2), each(2)].concat();
        let channels =
            if kind == OpKind::Conv { [groups * outputs, inputs] } else { [groups * inputs, outputs] };
        let shape = [case.size(2), groups * inputs, 6, 5];
        let x = case.input(&shape[..2 + axes]);
        let bias = case.maybe(&[groups * outputs]);
        let weight = case.weight(&[&channels[..], &kernel].concat());
        let pad_type = case.pick(&["same", "valid", "custom"]);
        let mut operands = args![x = x, weight = weight, bias = bias, groups = groups, pad_type = pad_type];
        operands.extend(args![strides = &strides[..], dilations = &dilations[..], pad = &pad[..]]);
        let y = case.builder.op(kind, operands)?;
        case.epilogues(y)
    });
}

#[test]
fn convolutions_deep_enough_to_be_summed_in_slices() {
    compare_some(12, |case| {
        let kind = case.pick(&[OpKind::Conv, OpKind::Conv, OpKind::ConvTranspose]);
        let groups = case.size(2);
        let outputs = case.size(3);
        let kernel = case.pick(&[[1, 1], [3, 2], [2, 3]]);
        let inputs = 1030 + case.size(90);
        let (inputs, channels) = match kind {
            OpKind::Conv => (inputs / kernel[1], [groups * outputs, inputs / kernel[1]]),
            _ => (inputs, [groups * inputs, outputs]),
        };
        let x = case.input(&[1, groups * inputs, 4, 4]);
        let bias = case.maybe(&[groups * outputs]);
        let weight = case.weight(&[channels, kernel].concat());
        let operands = args![x = x, weight = weight, bias = bias, groups = groups, pad_type = "same"];
        let y = case.builder.op(kind, operands)?;
        case.epilogues(y)
    });
}

#[test]
fn winograd_convolution() {
    compare_some(30, |case| {
        let inputs = case.pick(&[16, 32, 37, 70]);
        let outputs = case.pick(&[15, 31, 45]) + case.size(3);
        let pad = [(); 4].map(|_| case.size(2) - 1);
        let shape = [1, inputs, 8 + case.size(2), 8 + case.size(2)];
        let x = case.input(&shape);
        let bias = case.maybe(&[outputs]);
        let weight = case.weight(&[outputs, inputs, 3, 3]);
        let y = case
            .builder
            .op(OpKind::Conv, args![x = x, weight = weight, bias = bias, pad_type = "custom", pad = pad])?;
        case.epilogues(y)
    });
}

#[test]
fn pooling_and_the_ops_that_follow_its_layout() {
    compare(|case| {
        let shape = [case.size(2), case.size(40), 3 + case.size(5), 3 + case.size(5)];
        let x = case.input(&shape);
        let kind = case.pick(&[OpKind::MaxPool, OpKind::AvgPool]);
        let flag = case.pick(&[true, false]);
        let mut operands = args![
            x = x,
            pad_type = "custom",
            pad = [(); 4].map(|_| case.size(2) - 1),
            ceil_mode = case.size(2) == 1
        ];
        operands.extend(args![kernel_sizes = [1 + case.size(2), 2], strides = [case.size(3), case.size(2)]]);
        operands.extend(args![exclude_padding_from_average = (kind == OpKind::AvgPool).then_some(flag)]);
        let y = case.builder.op(kind, operands)?;
        let y = case.epilogues(y)?;
        let axis = case.size(4) - 1;
        let axes = case.pick(&[&[2usize, 3][..], &[1], &[2], &[3], &[0, 2], &[1, 2, 3]]);
        match case.pick(&[
            OpKind::Concat,
            OpKind::Transpose,
            OpKind::Softmax,
            OpKind::ReduceMean,
            OpKind::ReduceMax,
            OpKind::ReduceSum,
        ]) {
            OpKind::Concat => {
                case.builder.op(OpKind::Concat, args![values = vec![y, y], axis = axis, interleave = flag])
            }
            OpKind::Transpose => case.builder.op(OpKind::Transpose, args![x = y, perm = [2, 0, 3, 1]]),
            OpKind::Softmax => case.builder.op(OpKind::Softmax, args![x = y, axis = axis]),
            kind => case.builder.op(kind, args![x = y, axes = axes, keep_dims = flag]),
        }
    });
}

#[test]
fn depthwise_convolutions_along_long_lines() {
    compare(|case| {
        let channels = 1 + case.size(40);
        let kernel = [case.size(3), case.pick(&[3, 4, 5, 7])];
        let shape = [case.size(2), channels, case.size(4), case.size(40)];
        let operands = args![
            x = case.input(&shape),
            weight = case.weight(&[channels, 1, kernel[0], kernel[1]]),
            bias = case.maybe(&[channels]),
            groups = channels,
            strides = [case.size(2), case.size(2)],
            dilations = [1, case.pick(&[1, 1, 1, 3])],
            pad_type = "same"
        ];
        let y = case.builder.op(OpKind::Conv, operands)?;
        case.epilogues(y)
    });
}

#[test]
fn convolutions_of_few_channels_along_long_lines() {
    compare(|case| {
        let kind = case.pick(&[OpKind::Conv, OpKind::ConvTranspose]);
        let inputs = case.size(4);
        let outputs = case.size(70);
        let channels = if kind == OpKind::Conv { [outputs, inputs] } else { [inputs, outputs] };
        let kernel = [case.size(2), case.size(7)];
        let shape = [1, inputs, case.size(3), 20 + case.size(30)];
        let operands = args![
            x = case.input(&shape),
            weight = case.weight(&[channels, kernel].concat()),
            bias = case.maybe(&[outputs]),
            strides = [1, case.size(4)],
            dilations = [1, case.pick(&[1, 1, 2, 12])],
            pad_type = "same"
        ];
        let y = case.builder.op(kind, operands)?;
        case.epilogues(y)
    });
}

#[test]
fn large_kernels_that_see_mostly_padding() {
    compare_some(4, |case| {
        let groups = case.size(2);
        let outputs = groups * (100 + case.size(20));
        let operands = args![
            x = case.input(&[1, groups * 120, 3, 3]),
            weight = case.weight(&[outputs, 120, 3, 3]),
            groups = groups,
            dilations = [2, 3],
            pad_type = "same"
        ];
        let y = case.builder.op(OpKind::Conv, operands)?;
        case.epilogues(y)
    });
}

fn pooled(case: &mut Case, x: ValueId) -> Result<ValueId> {
    case.builder.op(OpKind::AvgPool, args![x = x, kernel_sizes = [2, 2], pad_type = "same"])
}

/// An op that can work on an image in either layout.
fn layout_follower(case: &mut Case, x: ValueId) -> Result<ValueId> {
    let shape = case.builder.ty(x).shape.clone();
    let (kind, mut operands) = match case.size(9) {
        1 => {
            let begin: Vec<_> = shape.iter().map(|&extent| case.size(extent) - 1).collect();
            let stride = [1, 1, case.size(2), case.size(2)];
            (OpKind::SliceByIndex, args![begin = &begin[..], end = &shape[..], stride = stride])
        }
        2 => {
            let mode = case.pick(&["constant", "constant", "reflect", "replicate"]);
            let pad: Vec<_> = (0..case.pick(&[2, 4, 6])).map(|_| case.size(3) - 1).collect();
            (OpKind::Pad, args![pad = &pad[..], mode = mode, constant_val = case.pick(&[0f32, 0.0, 0.5])])
        }
        3 => {
            let factors = args![scale_factor_height = case.size(3), scale_factor_width = case.size(3)];
            (case.pick(&[OpKind::UpsampleBilinear, OpKind::UpsampleNearestNeighbor]), factors)
        }
        4 => (
            OpKind::ResizeBilinear,
            args![target_size_height = case.size(9), target_size_width = case.size(9)],
        ),
        5 => {
            let axes = case.pick(&[&[2usize, 3][..], &[1], &[2], &[1, 2, 3]]);
            let along: Vec<_> = axes.iter().map(|&axis| shape[axis]).collect();
            let kind = case.pick(&[OpKind::LayerNorm, OpKind::RmsNorm]);
            (kind, args![axes = axes, gamma = case.maybe(&along), epsilon = 0.01f32])
        }
        6 => (OpKind::Reshape, args![shape = [shape[0], shape[1], 1, shape[2] * shape[3]]]),
        7 => (OpKind::Transpose, args![perm = case.pick(&[[0, 2, 3, 1], [0, 3, 1, 2]])]),
        8 => {
            // Rounding would tell apart results that differ in their last bits.
            let x = case.builder.op(OpKind::Sign, args![x = x])?;
            return case.builder.op(OpKind::DynamicRound, args![x = x]);
        }
        _ => (OpKind::Softmax, args![axis = case.size(3)]),
    };
    operands.extend(args![x = x]);
    case.builder.op(kind, operands)
}

#[test]
fn ops_before_between_and_after_convolutions() {
    compare_some(240, |case| {
        let shape = [case.size(2), case.size(20), 1 + case.size(6), 1 + case.size(6)];
        let mut y = case.input(&shape);
        if case.size(4) > 1 {
            y = pooled(case, y)?;
        }
        y = layout_follower(case, y)?;
        if case.size(2) == 1 {
            y = case.epilogues(y)?;
        }
        if case.size(3) == 1 {
            return Ok(y);
        }
        let channels = case.builder.ty(y).shape[1];
        let weight = case.weight(&[3, channels, 2, 3]);
        case.builder.op(OpKind::Conv, args![x = y, weight = weight, pad_type = "same"])
    });
}

#[test]
fn a_nan_wins_every_maximum() {
    compare(|case| {
        let shape = [1, case.size(40), 4, case.pick(&[2, 20])];
        let numbers =
            case.tensor(&shape).to_f32().iter().map(|&x| if x > 0.9 { f32::NAN } else { x }).collect();
        let x = case.given(Tensor::new(shape, numbers));
        let y = match case.pick(&[OpKind::MaxPool, OpKind::ReduceMax, OpKind::ReduceMin]) {
            OpKind::MaxPool => case.builder.op(OpKind::MaxPool, args![x = x, kernel_sizes = [2, 2]])?,
            kind => {
                let axes = [1 + case.size(2)];
                case.builder.op(kind, args![x = x, axes = axes])?
            }
        };
        let is_nan = case.builder.op(OpKind::NotEqual, args![x = y, y = y])?;
        case.builder.op(OpKind::Cast, args![x = is_nan, dtype = DType::Fp32.name()])
    });
}
