//! `linear` and `matmul`.

use anekit_cpu::{Cpu, Isa, States, Threads};
use anekit_mil::ops::compressed::{Coding, Compressed};
use anekit_mil::{OpKind, Result, Tensor, ValueId, args};
use rand::Rng;

use crate::case::{Case, compare, compare_some};

#[test]
fn linear_with_every_weight_type_and_epilogue() {
    compare(|case| {
        let [rows, depth, columns] =
            case.pick(&[[2, 150, 100], [30, 150, 100], [900, 9, 40]]).map(|most| case.size(most));
        let x = case.input(&[1, rows, depth]);
        let bias = case.maybe(&[columns]);
        let weight = case.weight(&[columns, depth]);
        let y = case.builder.op(OpKind::Linear, args![x = x, weight = weight, bias = bias])?;
        case.epilogues(y)
    });
}

#[test]
fn products_deep_enough_to_be_summed_in_slices() {
    compare_some(16, |case| {
        let rows = 12 + case.size(6);
        let depth = 1000 + case.size(1300);
        let columns = case.size(40);
        let x = case.input(&[rows, depth]);
        let bias = case.maybe(&[columns]);
        let weight = case.weight(&[columns, depth]);
        let y = case.builder.op(OpKind::Linear, args![x = x, weight = weight, bias = bias])?;
        case.epilogues(y)
    });
}

#[test]
fn products_that_pack_a_large_operand_as_they_go() {
    compare_some(6, |case| {
        let rows = 6 + case.size(8);
        let depth = case.pick(&[300, 900]) + case.size(70);
        let columns = (1 << 18) / depth + case.size(40);
        let x = case.input(&[rows, depth]);
        let (weight, transposed) = (case.input(&[columns, depth]), case.input(&[depth, columns]));
        let forward = case.builder.op(OpKind::Linear, args![x = x, weight = weight])?;
        let backward = case.builder.op(OpKind::Matmul, args![x = x, y = transposed])?;
        let y = case.builder.op(OpKind::Sub, args![x = forward, y = backward])?;
        case.epilogues(y)
    });
}

#[test]
fn tall_products_of_a_transposed_operand() {
    compare_some(10, |case| {
        let rows = 1200 + case.size(60);
        let depth = case.pick(&[0, 64]) + case.size(20);
        let columns = case.size(40);
        let (x, y) = (case.input(&[depth, rows]), case.input(&[depth, columns]));
        let y = case.builder.op(OpKind::Matmul, args![x = x, y = y, transpose_x = true])?;
        case.epilogues(y)
    });
}

#[test]
fn one_row_by_int8_weights() {
    compare_some(20, |case| {
        let shape = [case.size(70), 2 * case.size(100)];
        let codes =
            Tensor::new(shape, (0..shape[0] * shape[1]).map(|_| case.random.random::<i8>()).collect());
        let coding = Coding::Scales(Tensor::new([shape[0]], vec![0.002f32; shape[0]]));
        let x = case.input(&[1, shape[1]]);
        let weight = Compressed { codes, coding }.emit(&mut case.builder)?;
        case.builder.op(OpKind::Linear, args![x = x, weight = weight])
    });
}

#[test]
fn matmul_with_transposes_and_broadcast_batches() {
    compare(|case| {
        let rows = case.size(20);
        let depth = case.size(80);
        let columns = case.size(50);
        let transpose_x = case.pick(&[true, false]);
        let transpose_y = case.pick(&[true, false]);
        let x_batch = case.pick(&[[2, 1], [2, 3], [1, 1]]);
        let y_batch = case.pick(&[&[3][..], &[1], &[]]);
        let x = case.input(&[x_batch, if transpose_x { [depth, rows] } else { [rows, depth] }].concat());
        let y =
            case.input(&[y_batch, &if transpose_y { [columns, depth] } else { [depth, columns] }].concat());
        let y = case
            .builder
            .op(OpKind::Matmul, args![x = x, y = y, transpose_x = transpose_x, transpose_y = transpose_y])?;
        case.epilogues(y)
    });
}

fn int8_weight(case: &mut Case, codes: Tensor, scale: f32) -> Result<ValueId> {
    let outputs = codes.shape()[0];
    let scales = (0..outputs).map(|output| scale * (1 + output % 3) as f32).collect();
    Compressed { codes, coding: Coding::Scales(Tensor::new([outputs], scales)) }.emit(&mut case.builder)
}

#[test]
fn products_in_integers() {
    compare(|case| {
        let [rows, depth, columns] =
            case.pick(&[[2, 300, 100], [30, 150, 70], [200, 9, 40]]).map(|most| case.size(most));
        let x = case.input(&[1, rows, depth]);
        let shift = case.pick(&[0f32, 0.4, 1.5, -1.5]);
        let x = case.builder.op(OpKind::Add, args![x = x, y = shift])?;
        let rounded = case.builder.op(OpKind::DynamicRound, args![x = x])?;
        let mut products = Vec::new();
        for is_int8 in [true, case.pick(&[true, false])] {
            let codes = Tensor::new(
                [columns, depth],
                (0..columns * depth).map(|_| case.random.random::<i8>()).collect(),
            );
            let weight =
                if is_int8 { int8_weight(case, codes, 0.001)? } else { case.weight(&[columns, depth]) };
            let bias = case.maybe(&[columns]);
            products.push(case.builder.op(OpKind::Linear, args![x = rounded, weight = weight, bias = bias])?);
        }
        let y = case.builder.op(OpKind::Sub, args![x = products[0], y = products[1]])?;
        case.epilogues(y)
    });
}

#[test]
fn integer_sums_are_exact_at_the_extremes_and_keep_a_nan() -> Result<()> {
    // Pairs of these products pass 16 bits, and the sum passes 24 before it falls back to 255.
    const HALF: usize = 1016;
    let codes = [vec![-128i8; HALF], vec![127; HALF + 8], vec![1]].concat();
    let depth = codes.len();
    let mut case = Case::new(0);
    let x = case.input(&[1, depth]);
    let x = case.builder.op(OpKind::DynamicRound, args![x = x])?;
    let weight = int8_weight(&mut case, Tensor::new([1, depth], codes), 1.0)?;
    let y = case.builder.op(OpKind::Linear, args![x = x, weight = weight])?;
    let function = case.builder.finish_with(vec![y]);
    for isa in Isa::available() {
        let executable = Cpu::with_isa(Threads::new(1), isa).prepare(function.clone())?;
        let mut numbers = vec![255f32; depth];
        let run = |numbers: &[f32]| {
            executable.run(&[Tensor::new([1, depth], numbers.to_vec())], &mut States::default())
        };
        assert_eq!(run(&numbers)?[0].to_f64(), [255.0], "{isa:?}");
        numbers[5] = f32::NAN;
        assert!(run(&numbers)?[0].to_f64()[0].is_nan(), "{isa:?}");
    }
    Ok(())
}
