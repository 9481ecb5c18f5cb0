//! Ops that move elements, and those that combine them along axes.

use anekit_mil::{OpKind, Tensor, args};
use rand::seq::SliceRandom;

use crate::case::{compare, compare_some};

#[test]
fn norms_and_softmax() {
    compare(|case| {
        let rows = case.size(200);
        let width = case.size(70);
        let x = case.input(&[rows, width]);
        let gamma = case.maybe(&[width]);
        let beta = case.maybe(&[width]);
        match case.size(3) {
            1 => case.builder.op(OpKind::Softmax, args![x = x]),
            2 => case.builder.op(OpKind::RmsNorm, args![x = x, axes = [1], gamma = gamma]),
            _ => case.builder.op(OpKind::LayerNorm, args![x = x, axes = [1], gamma = gamma, beta = beta]),
        }
    });
}

#[test]
fn reductions_along_any_axes() {
    use OpKind::{
        LayerNorm, ReduceArgmax, ReduceArgmin, ReduceL2Norm, ReduceLogSumExp, ReduceMax, ReduceMean,
        ReduceMin, ReduceSum, Softmax,
    };
    compare_some(160, |case| {
        let shape = case.pick(&[[3, 9, 70], [2, 700, 40], [2, 9000, 3]]).map(|most| case.size(most));
        let x = case.input(&shape);
        let axes = case.pick(&[&[0usize][..], &[1], &[1], &[2], &[0, 1], &[1, 2], &[0, 2]]);
        match case.pick(&[
            ReduceSum,
            ReduceMean,
            ReduceMax,
            ReduceMin,
            ReduceL2Norm,
            ReduceLogSumExp,
            ReduceArgmax,
            ReduceArgmin,
            LayerNorm,
            Softmax,
        ]) {
            kind @ (ReduceArgmax | ReduceArgmin | Softmax) => {
                case.builder.op(kind, args![x = x, axis = axes[0]])
            }
            kind => case.builder.op(kind, args![x = x, axes = axes]),
        }
    });
}

#[test]
fn running_sums_and_the_top_few() {
    compare(|case| {
        let shape = [3, 50, 70].map(|most| case.size(most));
        let axis = case.size(3) - 1;
        let x = case.input(&shape);
        if case.size(3) == 1 {
            return case.builder.op(OpKind::Cumsum, args![x = x, axis = axis]);
        }
        // Rounding makes many equals.
        let x = case.builder.op(OpKind::Mul, args![x = x, y = 9f32])?;
        let x = case.builder.op(OpKind::Round, args![x = x])?;
        let operands = args![x = x, axis = axis, k = case.size(shape[axis]), ascending = case.size(2) == 1];
        let results = case.builder.op_with_results(OpKind::Topk, operands)?;
        Ok(case.pick(&results))
    });
}

#[test]
fn resampling() {
    compare(|case| {
        let shape = [2, 5, 9, 9].map(|most| case.size(most));
        let grid = [shape[0], case.size(9), case.size(9), 2];
        let coordinates = case.input(&grid);
        let operands = args![
            x = case.input(&shape),
            coordinates = case.builder.op(OpKind::Mul, args![x = coordinates, y = 1.5f32])?,
            sampling_mode = "bilinear",
            padding_mode = case.pick(&["constant", "border"]),
            padding_value = 0.5f32,
            coordinates_mode = "normalized_minus_one_to_one",
            align_corners = case.size(2) == 1
        ];
        case.builder.op(OpKind::Resample, operands)
    });
}

#[test]
fn gathers_slices_repeats_and_joins() {
    compare_some(160, |case| {
        let shape = [3, 50, 130].map(|most| case.size(most));
        let x = case.input(&shape);
        match case.size(4) {
            4 => {
                let axis = case.size(3) - 1;
                let count = case.size(60);
                let indices =
                    (0..count).map(|_| case.size(2 * shape[axis]) as i32 - 1 - shape[axis] as i32).collect();
                case.builder
                    .op(OpKind::Gather, args![x = x, indices = Tensor::new([count], indices), axis = axis])
            }
            1 => {
                let begin = shape.map(|extent| case.size(extent) - 1).map(|start| case.pick(&[0, start]));
                let stride = [(); 3].map(|_| case.pick(&[1, 1, 1, 2, -1]));
                let end = Tensor::new([3], stride.map(|step: i32| 1000 * step).to_vec());
                let stride = Tensor::new([3], stride.to_vec());
                let operands = args![x = x, begin = begin, end = end, stride = stride];
                case.builder.op(OpKind::SliceByIndex, operands)
            }
            2 => {
                let reps = [(); 3].map(|_| case.size(2));
                case.builder.op(OpKind::Tile, args![x = x, reps = reps])
            }
            _ => {
                let axis = case.size(3) - 1;
                let mut other = shape;
                other[axis] = case.size(5);
                let other = case.input(&other);
                case.builder.op(OpKind::Concat, args![values = vec![other, x, other], axis = axis])
            }
        }
    });
}

#[test]
fn transposes() {
    compare(|case| {
        let mut shape = [3, 6, 40, 70].map(|most| case.size(most));
        let mut perm = [0, 1, 2, 3];
        shape.shuffle(&mut case.random);
        perm.shuffle(&mut case.random);
        let x = case.input(&shape);
        case.builder.op(OpKind::Transpose, args![x = x, perm = perm])
    });
}
